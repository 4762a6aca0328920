"""Snakemake jobs per second of the whole command, on two slots, against other executors.

    python -m tests.benchmarks.snakemake_jobs [shell] [run] [conda] [local] [scale] [start]

The first three need Slurm, and conda needs tests/snakemake_executor/install-tools. BENCH_SCALE=0.1 runs a
tenth of the jobs.

hpcfarm's rate is always that of the whole command. A peer that would take many minutes runs fewer jobs, and is
credited with its steady rate, which leaves out its start, its first wait in the queue and its last poll.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from tests.snakemake_executor.helper import TOOLS

SCALE = float(os.environ.get("BENCH_SCALE", 1))
ECHO = "echo {wildcards.n} $EPOCHREALTIME > {output}"
BODIES = {
    "shell": f'shell: "{ECHO}"',
    "run": 'run: import time; Path(output[0]).write_text(f"{wildcards.n} {time.time()}")',
    "conda": f'conda: "{TOOLS}"\n    shell: "test $CONDA_PREFIX; {ECHO}"',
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
TUNED = ["--jobs", "500", "--scheduler", "greedy", "--max-jobs-per-timespan", "100000/1s"]
SLURM = [*TUNED, "--executor", "slurm", "--slurm-no-account", "--slurm-status-command", "squeue"]
SLURM += ["--slurm-init-seconds-before-status-checks", "2"]
GENERIC = [*TUNED, "--executor", "cluster-generic", "--seconds-between-status-checks", "1"]
GENERIC += ["--cluster-generic-submit-cmd", "sbatch --parsable --mem {resources.mem_mb}"]


def all_queued():
    """A peer queues all its jobs at once, so that no poll holds one up. Their memory lets two run at a time."""
    node_mb = int(subprocess.check_output(["sinfo", "--noheader", "--format", "%m"]).split()[0])
    return ["--default-resources", f"mem_mb={node_mb // 3 + 1}"]


def in_two_groups(n):
    groups = ["--groups", "work=batch", "--group-components", f"batch={-(-n // 2)}"]
    return [*groups, "--cores", "1", "--default-resources", "mem_mb=1000"]


def scaled(n):
    return max(4, 2 * round(n * SCALE / 2))


def run(kind, n, arguments):
    """The command's seconds, and the moment at which each job wrote its output, which is checked."""
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:{TOOLS}/bin"}
    env.setdefault("HPCFARM_ADDRESS", "127.0.0.1")
    deployment = ["--software-deployment-method", "conda"] * (kind == "conda")
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("w+") as log:
        Path(name, "Snakefile").write_text(SNAKEFILE.format(n=n, body=BODIES[kind]))
        command = [sys.executable, "-m", "snakemake", *arguments, *deployment]
        started = time.perf_counter()
        failed = subprocess.run(command, cwd=name, env=env, stdout=log, stderr=log).returncode
        seconds = time.perf_counter() - started
        outputs = [] if failed else [Path(name, "out", str(i)).read_text().split() for i in range(n)]
        if [int(number) for number, _ in outputs] != list(range(n)):
            log.seek(0)
            sys.exit(f"{command} went wrong:\n{log.read()[-3000:]}")
    return seconds, sorted(float(moment.replace(",", ".")) for _, moment in outputs)


def rate(kind, n, arguments):
    return round(n / run(kind, n, arguments)[0], 2)


def steady_rate(kind, n, arguments):
    """From the first output of each slot to its last."""
    _, moments = run(kind, n, arguments)
    return round((n - 2) / (mean(moments[-2:]) - mean(moments[:2])), 2)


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
    n, few = scaled(2000), scaled(30)
    peers = {
        "Slurm plug-in, two groups, steady": steady_rate("shell", few, SLURM + in_two_groups(few)),
        "cluster-generic, two groups": rate("shell", n, GENERIC + in_two_groups(n)),
    }
    work = f"Snakemake: {n:,} shell jobs on Slurm ({few} for the Slurm plug-in)"
    row(work, rate("shell", n, ON_SLURM), peers, dict(zip(peers, (50, 2), strict=True)))


def ungrouped(kind, target):
    n, few, fewer = scaled(200), scaled(24), scaled(12)
    peers = {
        "Slurm plug-in, steady": steady_rate(kind, fewer, SLURM + all_queued()),
        "cluster-generic, steady": steady_rate(kind, few, GENERIC + all_queued()),
    }
    work = f"Snakemake: {n} {kind} jobs on Slurm (ungrouped peers: {fewer} and {few})"
    row(work, rate(kind, n, ON_SLURM), peers, dict.fromkeys(peers, target))


@functools.cache
def local_rate(n):
    return rate("shell", n, ON_LOCAL)


def local():
    n, fewer = scaled(2000), scaled(600)  # the local executor slows down as more jobs are ready
    peers = {"local executor, steady": steady_rate("shell", fewer, ["--cores", "2"])}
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
