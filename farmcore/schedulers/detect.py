"""What `scheduler="auto"` picks. It goes by what is installed and asks no controller, which may be down."""

import os
import re
from shutil import which

from farmcore.schedulers.base import Unavailable
from farmcore.schedulers.commands import run_command
from farmcore.settings import Settings

_CLUSTER_SETTINGS = ("queue", "account", "directives", "template")

# Slurm comes first because it ships look-alikes of qsub and bsub, and HTCondor last because sites install it
# as a gateway in front of another scheduler.
_SUBMIT_COMMANDS = {
    "slurm": "sbatch",
    "lsf": "bsub",
    **dict.fromkeys(["sge", "pbs", "torque"], "qsub"),
    "htcondor": "condor_submit",
}
_QSUB_SIGNS = {
    "pbs": "pbs_version",
    "torque": "^[Vv]ersion:",
    "sge": r"SGE_ROOT|qmaster|GE \d|invalid option argument",
}


def detect(settings: Settings) -> str:
    if settings.hosts:
        return "ssh"
    if command := next(filter(which, _SUBMIT_COMMANDS.values()), None):
        if command != "qsub":
            return next(name for name, its in _SUBMIT_COMMANDS.items() if its == command)
        kind, said = _kind_of_qsub()
        if kind or "SGE_ROOT" in os.environ:
            return kind or "sge"
        raise ValueError(
            f"Cannot tell which scheduler {which('qsub')} belongs to: `qsub --version` said {said!r}. "
            "Set scheduler to 'sge', 'pbs' or 'torque'"
        )
    if given := [name for name in _CLUSTER_SETTINGS if getattr(settings, name)]:
        raise ValueError(
            f"{' and '.join(given)} can only be meant for a cluster, but none of sbatch, bsub, qsub and "
            "condor_submit is on PATH. Load the scheduler's module, submit through a login node with "
            "via=, or set scheduler='local' to run on this machine"
        )
    return "local"


def check_installed(name: str) -> None:
    """Raise `ValueError` if the scheduler's submit command is missing here, or is another's."""
    if (command := _SUBMIT_COMMANDS.get(name)) and not which(command):
        raise ValueError(
            f"scheduler={name!r} needs {command}, which is not on PATH. Load the scheduler's module, or "
            "submit through a login node with via"
        )
    if command == "qsub" and (kind := _kind_of_qsub()[0]) not in ("", name):
        raise ValueError(f"scheduler={name!r}, but {which('qsub')} belongs to {kind}. Set scheduler to that")


def _kind_of_qsub() -> tuple[str, str]:
    """Its scheduler, or "", and its words. Grid Engine has no `--version`, but names itself as it refuses."""
    try:
        said = run_command(["qsub", "--version"], timeout_s=10).text
    except Unavailable as error:
        said = str(error)
    return next((kind for kind, sign in _QSUB_SIGNS.items() if re.search(sign, said)), ""), said
