"""What the master asks of a scheduler.

The master calls every method from one thread of its own, so a method may block, but never for ever.
"""

import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from farmcore.errors import FarmError, FarmWarning
from farmcore.resources import Shape
from farmcore.runs.folder import RunFolder
from farmcore.settings import Settings
from farmcore.wire.ticket import Ticket

type Cause = Literal["", "walltime", "preempted", "memory", "node", "cancelled", "unstartable"]


class Unavailable(FarmError):
    """The scheduler cannot answer now. That says nothing about any job."""


class Postponed(Unavailable):
    """`submit_interval` allows no further submit command yet."""

    def __init__(self, wait_s: float) -> None:
        super().__init__(f"submit_interval allows the next submit in {wait_s:.0f} s")
        self.wait_s = wait_s
        self.ids: list[str] = []
        """Of the request's jobs that were queued before that."""


@dataclass(frozen=True)
class JobRequest:
    """Jobs of one shape. Job `i` of them runs `python -m farmcore.worker TICKET --job first_job+i`."""

    first_job: int
    count: int
    shape: Shape
    least: Shape
    """What the calls need. A scheduler may trim `shape` down to this, to fit the limits of a queue."""
    settings: Settings
    """The farm's settings, or those of the shape's profile."""
    ticket: Ticket | None = None
    """Needed to submit workers; not to print their script, nor to run a `command`."""
    command: tuple[str, ...] = ()
    """What the job runs in place of a worker. Such a job is meant to outlive us, so `close` leaves it."""

    def part(self, offset: int, count: int) -> JobRequest:
        """The request for `count` of these jobs, after the first `offset`."""
        return replace(self, first_job=self.first_job + offset, count=count)


@dataclass(frozen=True)
class JobStatus:
    state: Literal["pending", "running", "suspended", "ended"]
    """A job that is held or can never start is "ended" with cause "unstartable"; the master cancels it."""
    reason: str = ""
    """In the scheduler's words: why it waits, or how it ended."""
    cause: Cause = ""
    exit_code: int | None = None
    seconds_left: float | None = None
    """Of a running job's time limit, where the scheduler tells."""


class Scheduler(ABC):
    name: ClassVar[str]

    is_local: ClassVar[bool] = False
    """All workers run on this machine, so the master listens on loopback alone."""

    is_queued: ClassVar[bool] = True
    """Jobs wait in a shared queue, so the master asks only for those that the backlog is worth."""

    template: ClassVar[str | None] = None
    """The path of a plug-in's own template. Unset: the one with this scheduler's name."""

    poll_s: ClassVar[tuple[float, float]] = (2, 60)
    """Seconds between status calls: after a change, and at most while nothing changes."""

    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        self.settings = settings
        self.folder = folder
        self.warn: Callable[[str], None] = lambda text: warnings.warn(text, FarmWarning, stacklevel=2)
        """Tells the user of something that does not stop the work. The master puts its own here."""
        self._next_submit_at = 0.0

    @property
    def job_name(self) -> str:
        """Says whose run a job belongs to."""
        return f"hpcfarm-{self.folder.name}"

    def max_jobs(self) -> int:
        """The most jobs at once."""
        return self.settings.max_jobs or 10

    def ordinary(self) -> Shape:
        """The ordinary job: the settings' own, with whatever this scheduler knows of the unset parts."""
        return self.settings.shape()

    def largest(self) -> Shape:
        """The most cores, memory and GPUs that one job can have; -1 where that is not known at once."""
        return Shape(cores=-1, memory_bytes=-1, gpus=-1)

    def hosts(self) -> Sequence[str]:
        """Hosts on which a job can be started by name, through `Shape.host`."""
        return ()

    def pace(self) -> None:
        """Call before each submit command, to keep to `submit_interval`. Long waits are the master's."""
        wait_s = self._next_submit_at - time.monotonic()
        if wait_s > 5:
            raise Postponed(wait_s)
        time.sleep(max(0, wait_s))
        self._next_submit_at = time.monotonic() + self.settings.submit_interval

    def check(self, request: JobRequest) -> None:  # noqa: B027
        """Raise `SubmitError` or `ValueError` if it is certain that these jobs could never start."""

    def trimmed(self, job_id: str) -> Shape | None:
        """What a submitted job asks for, if that may be less than its request's `shape`."""
        return None

    @abstractmethod
    def submit(self, request: JobRequest) -> list[str]:
        """Queue the jobs and return their ids, in order.

        Fewer ids than asked for means that a limit is reached for now. Raises `Unavailable` when trying
        later may help, and `SubmitError` when it will not.
        """

    @abstractmethod
    def status(self, ids: Sequence[str]) -> dict[str, JobStatus]:
        """The state of these jobs, from one query. An id left out is unknown. Raises `Unavailable`."""

    @abstractmethod
    def cancel(self, ids: Sequence[str]) -> None:
        """End these jobs, whatever their state. Raises `Unavailable`, naming the command to run by hand."""

    @abstractmethod
    def log_tail(self, job_id: str) -> str:
        """The path and the end of the job's log, or a line saying that it is not visible yet."""

    @abstractmethod
    def script(self, request: JobRequest) -> str:
        """The job script that `submit` would use. Nothing is submitted, and it holds no secret."""

    @abstractmethod
    def find_jobs(self) -> list[str]:
        """This run folder's live jobs, whichever process submitted them. Raises `Unavailable`."""

    def close(self) -> None:  # noqa: B027
        """Called last, after the final `cancel`: remove whatever else this farm may have left."""
