"""hpcfarm's core: a few batch jobs, warm workers in them, and calls streamed to the workers.

Names load on first use, because every worker, slot and Snakemake start imports this package.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from farmcore.detached.run import DetachedRun
    from farmcore.detached.store import RunStatus
    from farmcore.errors import (
        CallCrashed,
        CallKilled,
        CallsFailed,
        CallTimeout,
        CheckpointError,
        FarmError,
        FarmWarning,
        RemoteTraceback,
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
    from farmcore.schedulers import resolve_name as scheduler_name
    from farmcore.schedulers import scheduler_traits
    from farmcore.settings import Settings
    from farmcore.summary import Summary
    from farmcore.wire.failures import portable
    from farmcore.wire.modules import nested_code, own_module_file
    from farmcore.wire.shipping import dumps, loads
    from farmcore.worker.call import Call, current_call
    from farmcore.worker.shell import ShellResult, describe_exit, environment_with, run_shell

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
    "DetachedRun",
    "Event",
    "Farm",
    "FarmError",
    "FarmWarning",
    "Options",
    "RemoteTraceback",
    "Resources",
    "Results",
    "RunStatus",
    "Settings",
    "ShellResult",
    "StartupError",
    "Status",
    "SubmitError",
    "Summary",
    "TransferError",
    "WorkerLost",
    "current_call",
    "describe_exit",
    "dumps",
    "environment_with",
    "loads",
    "nested_code",
    "own_module_file",
    "portable",
    "read_checkpoint",
    "run_shell",
    "scheduler_name",
    "scheduler_traits",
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
    "describe_exit": "worker.shell",
    "environment_with": "worker.shell",
    "run_shell": "worker.shell",
    "DetachedRun": "detached.run",
    "RunStatus": "detached.store",
    "scheduler_name": "schedulers",
    "scheduler_traits": "schedulers",
    "portable": "wire.failures",
    "nested_code": "wire.modules",
    "own_module_file": "wire.modules",
    "dumps": "wire.shipping",
    "loads": "wire.shipping",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'farmcore' has no attribute {name!r}")
    home = import_module(f"farmcore.{_HOMES.get(name, 'errors')}")
    value = globals()[name] = getattr(home, "resolve_name" if name == "scheduler_name" else name)
    return value
