"""The master's state, and the actions that its decisions come out as."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from farmcore.events import Event, EventKind, Status, WorkerStatus
from farmcore.master.model import Chunk, Job, Pool, Stream, Worker
from farmcore.resources import Shape
from farmcore.wire.messages import Buffer, Message, Note, Parts


class ToFront(Struct):
    message: Message
    payload: Buffer = b""


class ToWorker(Struct):
    worker: int
    message: Message
    parts: Parts = ()
    is_urgent: bool = False


class Forget(Struct):
    """Refuse this worker from now on."""

    worker: int


class SubmitJobs(Struct):
    first_job: int
    n_jobs: int
    shape: Shape
    least: Shape


class CancelJob(Struct):
    job: int


class InspectJob(Struct):
    """Report this job as ended for this reason, with its log."""

    job: int
    reason: str


class PollJobs(Struct):
    """Something has happened that the scheduler may know more of."""


class RecordCalls(Struct):
    worker: int
    label: str
    n_calls: int
    n_failed: int
    seconds: float
    cores: int


type Action = ToFront | ToWorker | Forget | SubmitJobs | CancelJob | InspectJob | PollJobs | RecordCalls


@dataclass(frozen=True, kw_only=True)
class Policy:
    ordinary: Shape
    max_jobs: int
    max_cores: int = 0
    max_gpus: int = 0
    is_queued: bool = True
    hosts: tuple[str, ...] = ()
    start_timeout_s: float = 600
    idle_timeout_s: float = 60
    lease_s: float = 360
    """`lost_after`, and a margin after which the worker has surely killed its calls."""


@dataclass
class Books:
    policy: Policy
    now: float = 0
    out: list[Action] = field(default_factory=list)
    streams: dict[int, Stream] = field(default_factory=dict)
    chunks: dict[int, Chunk] = field(default_factory=dict)
    workers: dict[int, Worker] = field(default_factory=dict)
    jobs: dict[int, Job] = field(default_factory=dict)
    pools: dict[Shape, Pool] = field(default_factory=dict)
    blobs: dict[str, Parts] = field(default_factory=dict)
    ids: itertools.count[int] = field(default_factory=lambda: itertools.count(1))
    n_done: int = 0
    n_failed: int = 0
    is_away: bool = False

    def note(self, kind: EventKind, text: str, about: Job | Worker | None = None, **data: Any) -> None:
        event = Event(kind=kind, text=text, data=data)
        if isinstance(about, Worker):
            event.worker, about = about.id, about.job
        if about:
            event.job = about.number
        self.out.append(ToFront(Note(event)))

    def status(self) -> Status:
        status = Status(
            n_done=self.n_done,
            n_failed=self.n_failed,
            n_running=sum(chunk.count - chunk.n_done for chunk in self.chunks.values()),
            n_waiting=sum(stream.backlog for stream in self.streams.values()),
            workers=[self._worker_status(worker) for worker in self.workers.values()],
        )
        for job in self.jobs.values():
            if job.has_joined:
                status.jobs_running += 1
            else:
                status.jobs_pending += 1
                reason = "starting" if job.state == "running" else job.reason or job.state
                status.reasons[reason] = status.reasons.get(reason, 0) + 1
        return status

    def _worker_status(self, worker: Worker) -> WorkerStatus:
        left_s = worker.job.deadline - self.now
        return WorkerStatus(
            id=worker.id,
            job=worker.job.number,
            job_id=worker.job.id,
            host=worker.host,
            state="disconnected"
            if worker.cut_off_at is not None
            else "leaving"
            if worker.retiring
            else "busy"
            if worker.lanes
            else "idle",
            cores=worker.granted.cores,
            busy_cores=worker.granted.cores - worker.free_cores,
            memory_bytes=worker.granted.memory_bytes,
            n_done=worker.n_done,
            cpu_s=worker.cpu_s,
            peak_memory_bytes=worker.peak_memory_bytes,
            seconds_left=None if left_s == float("inf") else left_s,
        )
