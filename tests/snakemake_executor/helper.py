"""Run the real `snakemake` command, and look at what it leaves."""

import os
import re
import shutil
import stat
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support import wait_until

WORKFLOWS = Path(__file__).with_name("workflows")
TOOLS = Path(os.environ.get("SNAKEMAKE_TEST_TOOLS", "/var/tmp/hpcfarm-snakemake-tools"))

ARGV = "--mode", "remote", "--scheduler", "greedy", "--nolock", "--no-hooks"
HPCFARM = ("--executor", "hpcfarm", "--jobs", "50")
LOCAL_FARM = (*HPCFARM, "--hpcfarm-scheduler", "local", "--hpcfarm-cores", "2")
SLURM_FARM = (*HPCFARM, "--hpcfarm-scheduler", "slurm")
LOCAL = ("--executor", "local", "--cores", "2")
# A batch system in one line: each job is Snakemake's own job script, in a process of its own.
CLUSTER = (
    *("--executor", "cluster-generic", "--jobs", "4", "--seconds-between-status-checks", "1"),
    *("--cluster-generic-submit-cmd", 'submit() {{ PLACE=node sh "$1" >&2 & echo $!; }}; submit'),
)


def tools():
    """The prefix that holds real conda, environment modules and Apptainer."""
    if not (TOOLS / "bin/apptainer").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run tests/snakemake_executor/install-tools")
    return TOOLS


def make(folder, snakefile):
    folder.mkdir(exist_ok=True)
    (folder / "Snakefile").write_text(textwrap.dedent(snakefile))
    return folder


def copy(name, folder):
    return shutil.copytree(WORKFLOWS / name, folder)


def start(folder, *arguments, env=None):
    """Snakemake, as the leader of a process group, with its output in `folder`.log."""
    variables = os.environ | {"XDG_CACHE_HOME": str(folder.with_name("cache"))} | (env or {})
    variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
    command = [sys.executable, "-m", "snakemake", *arguments]
    with folder.with_suffix(".log").open("w") as log:
        return subprocess.Popen(
            command, cwd=folder, env=variables, stdout=log, stderr=log, start_new_session=True
        )


def wait_for(process, condition):
    """For something that this Snakemake is to bring about."""
    wait_until(lambda: condition() or process.poll() is not None, 200)
    assert process.poll() is None, "Snakemake has ended"


def finish(process, folder, returncode=0, seconds=200):
    try:
        process.wait(seconds)
    finally:
        process.kill()
    log = folder.with_suffix(".log").read_text()
    assert process.returncode == returncode, log[-8000:]
    return log


def snakemake(folder, *arguments, returncode=0, env=None):
    return finish(start(folder, *arguments, env=env), folder, returncode)


def ways(log):
    """Rule -> "shell", "fork" or "plain"."""
    names = {"directly": "shell", "in a fork": "fork", "by Snakemake": "plain"}
    return {rule: names[way] for rule, way in re.findall(rf"hpcfarm: (\S+) runs ({'|'.join(names)})", log)}


def files(folder):
    """Everything but Snakemake's own state: path -> (permissions, content)."""
    found = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if not {".snakemake", "__pycache__"} & set(name.parts):
            text = path.read_text().replace(str(folder), "FOLDER") if path.is_file() else None
            if "benchmarks" in name.parts and text:
                text = text.splitlines()[0], len(text.splitlines())
            found[str(name)] = stat.filemode(path.stat().st_mode), text
    return found


def queued(ids):
    """Those of these Slurm jobs that are pending or running."""
    listing = subprocess.check_output(["squeue", "-h", "-r", "-t", "PD,R,S,CF", "-o", "%i %A"], text=True)
    return set(ids) & set(listing.split())
