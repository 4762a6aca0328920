"""What `scheduler="auto"` picks. It goes by what is installed and asks no controller, which may be down."""

import os
import re
from shutil import which

from farmcore.schedulers.base import Unavailable
from farmcore.schedulers.commands import run_command
from farmcore.settings import Settings

_CLUSTER_SETTINGS = ("queue", "account", "directives", "template")


def detect(settings: Settings) -> str:
    if settings.hosts:
        return "ssh"
    # Slurm comes first because it ships look-alikes of qsub and bsub, and HTCondor last because sites
    # install it as a gateway in front of another scheduler.
    if which("sbatch"):
        return "slurm"
    if which("bsub"):
        return "lsf"
    if qsub := which("qsub"):
        return _kind_of_qsub(qsub)
    if which("condor_submit"):
        return "htcondor"
    if given := [name for name in _CLUSTER_SETTINGS if getattr(settings, name)]:
        raise ValueError(
            f"{' and '.join(given)} can only be meant for a cluster, but none of sbatch, bsub, qsub and "
            "condor_submit is on PATH. Load the scheduler's module, submit through a login node with "
            "via=, or set scheduler='local' to run on this machine"
        )
    return "local"


def _kind_of_qsub(qsub: str) -> str:
    """Only PBS Pro and Torque know `--version`; Grid Engine names itself when it refuses the option."""
    try:
        said = run_command([qsub, "--version"], timeout_s=10).text
    except Unavailable as error:
        said = str(error)
    if "pbs_version" in said:
        return "pbs"
    if said.lower().startswith("version:"):
        return "torque"
    if "SGE_ROOT" in os.environ or re.search(r"SGE_ROOT|qmaster|GE \d|invalid option argument", said):
        return "sge"
    raise ValueError(
        f"Cannot tell which scheduler {qsub} belongs to: `qsub --version` said {said!r}. "
        "Set scheduler to 'sge', 'pbs' or 'torque'"
    )
