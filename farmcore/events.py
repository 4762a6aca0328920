"""What a farm tells its subscribers and its record."""

from typing import Any, Literal

from msgspec import Struct

type EventKind = Literal[
    "scheduler",  # the master is up; data: name, folder
    "job_submitted",  # data: id, cores, memory_bytes, gpus, walltime_s
    "job_state",  # data: id, state (pending, running, suspended), reason
    "job_ended",  # data: id, reason
    "worker_joined",  # data: host, cores, memory_bytes, gpus
    "worker_disconnected",
    "worker_reconnected",
    "worker_left",  # in good order; data: reason
    "worker_lost",  # data: reason
    "call_failed",  # the first of each kind; data: label, index, type, message, traceback
    "failures",  # totals of a run or function, as they grow; data: label, type, message, count
    "warning",
    "progress",  # about once a second while there is work or a job; `status` is set
    "summary",  # the last event; `status` is set
]


class WorkerFigures(Struct, kw_only=True):
    """What a worker has and has done, whether it is live or in the record."""

    id: int
    host: str
    cores: int
    memory_bytes: int
    """Granted; 0 if unknown."""
    n_done: int = 0
    cpu_s: float = 0
    peak_memory_bytes: int = 0


class WorkerStatus(WorkerFigures, kw_only=True):
    job: int
    job_id: str
    """The scheduler's name for the job; empty for a worker started by hand."""
    state: Literal["busy", "idle", "leaving", "disconnected"]
    busy_cores: int
    seconds_left: float | None


class Status(Struct, kw_only=True):
    """The farm at one moment. Calls are counted over the farm's whole life."""

    scheduler: str = ""
    folder: str = ""
    n_done: int = 0
    """Finished, the failed ones included."""
    n_failed: int = 0
    n_running: int = 0
    """In chunks that workers hold."""
    n_waiting: int = 0
    jobs_pending: int = 0
    jobs_running: int = 0
    reasons: dict[str, int] = {}
    """Why jobs have not started, with how many for each reason."""
    workers: list[WorkerStatus] = []
    usage: str = ""
    """A line or two: core-hours held and used, queue wait, peak memory and advice."""

    def __str__(self) -> str:
        total = self.n_done + self.n_running + self.n_waiting
        failed = f" ({self.n_failed:,} failed)" if self.n_failed else ""
        why = f" ({', '.join(self.reasons)})" if self.reasons else ""
        return (
            f"{self.n_done:,} of {total:,} calls done{failed}; "
            f"workers: {len(self.workers)} up, {self.jobs_pending} pending{why}"
        )


class Event(Struct, kw_only=True):
    kind: EventKind
    text: str
    """One sentence, fit for a log."""
    time: float = 0
    """Seconds since the epoch."""
    job: int | None = None
    worker: int | None = None
    data: dict[str, Any] = {}
    status: Status | None = None
