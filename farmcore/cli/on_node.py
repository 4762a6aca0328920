"""The calls that `map` and `doctor` send. Slots import this, so it uses only the standard library."""

import os
import platform
import subprocess
import sys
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
    from importlib.metadata import distributions

    found = [item.metadata for item in distributions()]
    packages = {
        item["Name"].lower().replace("_", "-"): item["Version"] for item in found[::-1] if "Name" in item
    }
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Machine(platform.node(), platform.python_version(), sys.executable, os.getcwd(), cpus, packages)
