"""A bootstrap confidence interval for a mean, as a Prefect flow on a farm.

    python examples/prefect_bootstrap.py                            # two local workers
    HPCFARM_SCHEDULER=slurm python examples/prefect_bootstrap.py    # two Slurm jobs

It uses your Prefect server if you have set one up, and a temporary one if not.
"""

import atexit
import math
import os
import random
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

# Prefect reads these when it is imported.
os.environ.update(DO_NOT_TRACK="1", PREFECT_SERVER_ANALYTICS_ENABLED="false")
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "120")
profiles = Path(os.environ.get("PREFECT_HOME", "~/.prefect"), "profiles.toml").expanduser()
if "PREFECT_API_URL" not in os.environ and not (
    profiles.exists() and "PREFECT_API_URL" in profiles.read_text()
):
    os.environ["PREFECT_HOME"] = tempfile.mkdtemp(prefix="prefect-")
    atexit.register(shutil.rmtree, os.environ["PREFECT_HOME"], ignore_errors=True)

from prefect import flow, get_run_logger, task, unmapped  # noqa: E402

from prefect_hpcfarm import HPCTaskRunner  # noqa: E402


@task
def measure(n: int) -> list[float]:
    """Skewed data, like waiting times."""
    rng = random.Random(0)
    return [rng.expovariate(1 / 10) for _ in range(n)]


@task
def resample(seed: int, sample: list[float], repeats: int) -> list[float]:
    rng = random.Random(seed)
    return [statistics.fmean(rng.choices(sample, k=len(sample))) for _ in range(repeats)]


@task
def interval(batches: list[list[float]]) -> tuple[float, float]:
    cuts = statistics.quantiles((mean for batch in batches for mean in batch), n=40)
    get_run_logger().info("%d resamples", sum(map(len, batches)))
    return cuts[0], cuts[-1]


@flow(task_runner=HPCTaskRunner(scheduler=os.environ.get("HPCFARM_SCHEDULER", "local"), max_jobs=2, cores=1))
def bootstrap(n: int = 1000, batches: int = 20, repeats: int = 200) -> tuple[list[float], float, float]:
    sample = measure.submit(n)
    means = resample.map(range(1, batches + 1), unmapped(sample), repeats)
    low, high = interval.submit(means).result()
    return sample.result(), low, high


if __name__ == "__main__":
    sample, low, high = bootstrap()
    # With this many observations, the central limit theorem gives nearly the same interval.
    mean, margin = statistics.fmean(sample), 1.96 * statistics.stdev(sample) / math.sqrt(len(sample))
    print(f"95% interval of the mean: {low:.3f} to {high:.3f}")
    print(f"By the normal approximation: {mean - margin:.3f} to {mean + margin:.3f}")
    if max(abs(mean - margin - low), abs(mean + margin - high)) > 0.15 * margin:
        sys.exit("The two intervals disagree.")
