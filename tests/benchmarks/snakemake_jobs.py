"""Snakemake jobs per second of the whole command, on two slots, against other executors.

    python -m tests.benchmarks.snakemake_jobs [shell] [run] [conda] [local] [scale] [start]

The first three need Slurm, and conda needs tests/snakemake_executor/install-tools. BENCH_SCALE=0.1 runs a
tenth of the jobs.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.snakemake_executor.helper import TOOLS

SCALE = float(os.environ.get("BENCH_SCALE", 1))
BODIES = {
    "shell": 'shell: "echo {wildcards.n} > {output}"',
    "run": 'run: Path(output[0]).write_text(wildcards.n + "\\n")',
    "conda": f'conda: "{TOOLS}"\n    shell: "test $CONDA_PREFIX; echo {{wildcards.n}} > {{output}}"',
}
SNAKEFILE = """
rule all:
    input: expand("out/{{n}}", n=range({n}))
rule work:
    output: "out/{{n}}"
    {body}
"""

TWO_SLOTS = ["--executor", "hpcfarm", "--jobs", "500", "--hpcfarm-max-jobs", "2", "--hpcfarm-cores", "1"]
ON_SLURM = [*TWO_SLOTS, "--hpcfarm-scheduler", "slurm"]
ON_LOCAL = [*TWO_SLOTS, "--hpcfarm-scheduler", "local"]
TUNED = ["--jobs", "2", "--scheduler", "greedy", "--max-jobs-per-timespan", "100000/1s"]
# The plug-in adds 10 s to a poll that finds nothing, so it does best when a job fits in one interval.
SLURM = [
    *TUNED,
    "--executor",
    "slurm",
    "--slurm-init-seconds-before-status-checks",
    "6",
    "--slurm-no-account",
]
SLURM += ["--slurm-status-command", "squeue", "--default-resources", "mem_mb=10"]
GENERIC = [*TUNED, "--executor", "cluster-generic", "--seconds-between-status-checks", "1"]
GENERIC += ["--cluster-generic-submit-cmd", "sbatch --parsable"]


def in_two_groups(n):
    return ["--groups", "work=batch", "--group-components", f"batch={-(-n // 2)}", "--cores", "1"]


def scaled(n):
    return max(2, round(n * SCALE))


def rate(kind, n, arguments):
    """Jobs per second, with every output checked."""
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:{TOOLS}/bin"}
    env.setdefault("HPCFARM_ADDRESS", "127.0.0.1")
    deployment = ["--software-deployment-method", "conda"] * (kind == "conda")
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("w+") as log:
        Path(name, "Snakefile").write_text(SNAKEFILE.format(n=n, body=BODIES[kind]))
        command = [sys.executable, "-m", "snakemake", *arguments, *deployment]
        started = time.perf_counter()
        failed = subprocess.run(command, cwd=name, env=env, stdout=log, stderr=log).returncode
        seconds = time.perf_counter() - started
        if failed or any(Path(name, "out", str(i)).read_text() != f"{i}\n" for i in range(n)):
            log.seek(0)
            sys.exit(f"{command} went wrong:\n{log.read()[-3000:]}")
    return round(n / seconds, 2)


def row(work, ours, peers, targets, unit="jobs/s", better="higher"):
    fields = {
        "work": work,
        "unit": unit,
        "better": better,
        "hpcfarm": ours,
        "peers": peers,
        "targets": targets,
    }
    print(json.dumps(fields), flush=True)


def shell():
    n, few = scaled(2000), scaled(16)
    peers = {
        "Slurm plug-in, two groups": rate("shell", few, SLURM + in_two_groups(few)),
        "cluster-generic, two groups": rate("shell", n, GENERIC + in_two_groups(n)),
    }
    work = f"Snakemake: {n:,} shell jobs on Slurm ({few} for the Slurm plug-in)"
    row(work, rate("shell", n, ON_SLURM), peers, dict(zip(peers, (50, 2), strict=True)))


def ungrouped(kind, target):
    n, few, fewer = scaled(200), scaled(8), scaled(4)
    peers = {"Slurm plug-in": rate(kind, fewer, SLURM), "cluster-generic": rate(kind, few, GENERIC)}
    work = f"Snakemake: {n} {kind} jobs on Slurm (ungrouped peers: {fewer} and {few})"
    row(work, rate(kind, n, ON_SLURM), peers, dict.fromkeys(peers, target))


@functools.cache
def local_rate(n):
    return rate("shell", n, ON_LOCAL)


def local():
    n, fewer = scaled(2000), scaled(400)
    peers = {"local executor": rate("shell", fewer, ["--cores", "2"])}
    work = f"Snakemake: {n:,} shell jobs on local workers ({fewer} for the local executor)"
    row(work, local_rate(n), peers, dict.fromkeys(peers, 2))


def scale():
    n = scaled(2000)
    peers = {f"hpcfarm at {n:,} jobs": local_rate(n)}
    work = f"Snakemake: {10 * n:,} shell jobs on local workers"
    row(work, local_rate(10 * n), peers, dict.fromkeys(peers, 0.667))


def start():
    """What the plug-in adds where it is not used: its import, and its flags in Snakemake's parser."""
    script = """
import argparse, time
import snakemake.io, snakemake.settings.types, snakemake_interface_executor_plugins.registry as registry
import snakemake_interface_executor_plugins.executors.real
started = time.process_time()
import snakemake_executor_plugin_hpcfarm as ours
plugin = registry.Plugin(ours.Executor, ours.common_settings, ours.ExecutorSettings, "hpcfarm")
plugin.register_cli_args(argparse.ArgumentParser(), "executor")
print(1000 * (time.process_time() - started))
"""
    ms = min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3))
    row("Snakemake: time added to a start", round(ms, 1), {"budget": 30}, {"budget": 1}, "ms", "lower")


ROWS = {
    "shell": shell,
    "run": lambda: ungrouped("run", 20),
    "conda": lambda: ungrouped("conda", 10),
    "local": local,
    "scale": scale,
    "start": start,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or ROWS:
        ROWS[name]()
