"""The calls that `map` and `doctor` send. Slots import this, so it uses only the standard library."""

import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

LINE_VARIABLE = "HPCFARM_LINE"


class Finished(NamedTuple):
    host: str
    returncode: int
    stdout: bytes
    stderr: bytes


def run_line(line: str, script: str) -> Finished:
    done = subprocess.run(
        ["bash", "-c", script],
        env=os.environ | {LINE_VARIABLE: line},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    return Finished(platform.node(), done.returncode, done.stdout, done.stderr)


class Machine(NamedTuple):
    host: str
    python: str
    executable: str
    folder: str
    usable_cpus: int
    packages: dict[str, str]


def describe_machine() -> Machine:
    # The folders' names say enough. Opening hundreds of metadata files takes long on a network file system.
    names = [path.name for folder in sys.path[::-1] for path in Path(folder).glob("*-*.*-info")]
    found = (name.rpartition(".")[0].split("-") for name in names)
    packages = {words[0].lower().replace("_", "-"): words[1] for words in found}
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Machine(platform.node(), platform.python_version(), sys.executable, os.getcwd(), cpus, packages)
