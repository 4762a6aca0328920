"""Schedulers: who runs a farm's jobs. A scheduler's module is imported only when it is used."""

from pkgutil import resolve_name as import_object
from typing import NamedTuple

from farmcore.parsers import unknown
from farmcore.runs.folder import RunFolder
from farmcore.schedulers.base import JobRequest, JobStatus, Postponed, Scheduler, Unavailable
from farmcore.schedulers.detect import detect
from farmcore.schedulers.hooks import with_hooks
from farmcore.settings import Settings

__all__ = [
    "JobRequest",
    "JobStatus",
    "Postponed",
    "Scheduler",
    "Unavailable",
    "create_scheduler",
    "names",
    "resolve_name",
    "scheduler_traits",
]

_BUILT_IN = {
    "local": "Local",
    "slurm": "Slurm",
    "sge": "GridEngine",
    "lsf": "Lsf",
    "pbs": "PbsPro",
    "torque": "Torque",
    "htcondor": "HTCondor",
    "ssh": "SshPool",
    "mpi": "Mpi",
    "script": "Script",
    "manual": "Manual",
}


class Traits(NamedTuple):
    """As a `Scheduler` says of itself."""

    is_queued: bool
    is_local: bool


def names() -> list[str]:
    """Every value that the `scheduler` setting may take here."""
    return ["auto", "serial", *_BUILT_IN, *_plug_ins()]


def resolve_name(settings: Settings) -> str:
    """The scheduler that these settings mean: never "auto", and known to exist."""
    name = settings.scheduler
    if name == "auto":
        return detect(settings)
    if name in _BUILT_IN or name == "serial" or name in _plug_ins():
        return name
    raise ValueError(unknown("scheduler", name, names()))


def create_scheduler(settings: Settings, folder: RunFolder) -> Scheduler:
    name = resolve_name(settings)
    if name == "serial":
        raise ValueError("scheduler='serial' runs calls in this process, so it has no jobs")
    kind = _class_of(name)
    if settings.before_submit or settings.after_submit or settings.before_cancel or settings.after_cancel:
        kind = with_hooks(kind)
    return kind(settings, folder)


def scheduler_traits(name: str) -> Traits:
    """A scheduler that is not known here, as one that only the `via` host has, counts as a queue."""
    if name == "serial":
        return Traits(is_queued=False, is_local=True)
    kind = _class_of(name) if name in _BUILT_IN or name in _plug_ins() else Scheduler
    return Traits(kind.is_queued, kind.is_local)


def _class_of(name: str) -> type[Scheduler]:
    home = f"{__name__}.{name}:{_BUILT_IN[name]}" if name in _BUILT_IN else _plug_ins()[name]
    kind = import_object(home)
    if not (isinstance(kind, type) and issubclass(kind, Scheduler)):
        raise TypeError(f"scheduler={name!r} names {home}, which is not a subclass of {__name__}.Scheduler")
    return kind


def _plug_ins() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group="hpcfarm.schedulers")}
