"""The calls of `map` and `doctor`. Slots import this, so it imports nothing that a worker does not."""

import os
import platform
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from farmcore.worker.grant import usable

LINE_VARIABLE = "HPCFARM_LINE"


class Finished(NamedTuple):
    host: str
    returncode: int
    stdout: bytes
    stderr: bytes


def run_line(script: str, line: str) -> Finished:
    done = subprocess.run(
        ["bash", "-c", script],
        env=os.environb | {LINE_VARIABLE.encode(): line.encode(errors="surrogateescape")},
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
    usable_memory_bytes: int
    """The least of the machine's, the scheduler's word, the control group's and the address space."""
    gpus: int | None
    """Those that `nvidia-smi` lists, where there is one."""
    packages: dict[str, str]


def describe_machine() -> Machine:
    grant = usable()
    memory_bytes = min(grant.memory_bytes, resource.getrlimit(resource.RLIMIT_AS)[0] % 2**63)
    gpus = subprocess.getoutput("nvidia-smi -L").count("UUID: GPU-") if shutil.which("nvidia-smi") else None
    python = platform.python_version()
    return Machine(
        grant.host, python, sys.executable, os.getcwd(), grant.cores, memory_bytes, gpus, _packages()
    )


def _packages() -> dict[str, str]:
    """The folders' names say enough: opening hundreds of files takes long on a network file system."""
    names = [path.name for folder in sys.path[::-1] for path in Path(folder).glob("*-*.*-info")]
    found = (name.rpartition(".")[0].split("-") for name in names)
    return {words[0].lower().replace("_", "-"): words[1] for words in found}
