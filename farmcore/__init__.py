"""hpcfarm's core: a few batch jobs, warm workers in them, and calls streamed to the workers.

Names load on first use, because every worker, slot and Snakemake start imports this package.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from farmcore.errors import (
        CallCrashed,
        CallKilled,
        CallsFailed,
        CallTimeout,
        CheckpointError,
        FarmError,
        FarmWarning,
        StartupError,
        SubmitError,
        TransferError,
        WorkerLost,
    )
    from farmcore.events import Event, Status
    from farmcore.farm import Farm
    from farmcore.front.futures import CallFuture
    from farmcore.options import Options
    from farmcore.resources import Resources
    from farmcore.results import NOT_RUN, Results
    from farmcore.runs.checkpoint import read_checkpoint
    from farmcore.settings import Settings
    from farmcore.summary import Summary
    from farmcore.worker.call import Call, current_call
    from farmcore.worker.shell import ShellResult, run_shell

__version__ = "0.1.0"

__all__ = [
    "NOT_RUN",
    "Call",
    "CallCrashed",
    "CallFuture",
    "CallKilled",
    "CallTimeout",
    "CallsFailed",
    "CheckpointError",
    "Event",
    "Farm",
    "FarmError",
    "FarmWarning",
    "Options",
    "Resources",
    "Results",
    "Settings",
    "ShellResult",
    "StartupError",
    "Status",
    "SubmitError",
    "Summary",
    "TransferError",
    "WorkerLost",
    "current_call",
    "read_checkpoint",
    "run_shell",
]

_HOMES = {
    "NOT_RUN": "results",
    "Call": "worker.call",
    "CallFuture": "front.futures",
    "Event": "events",
    "Farm": "farm",
    "Options": "options",
    "Resources": "resources",
    "Results": "results",
    "Settings": "settings",
    "ShellResult": "worker.shell",
    "Status": "events",
    "Summary": "summary",
    "current_call": "worker.call",
    "read_checkpoint": "runs.checkpoint",
    "run_shell": "worker.shell",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'farmcore' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"farmcore.{_HOMES.get(name, 'errors')}"), name)
    return value
