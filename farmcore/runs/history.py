"""What happened in a run, as sums whose size does not grow with its length.

Times are seconds since the run began. They are cut into bins of equal width, which doubles whenever there
are too many. Call durations go into logarithmic buckets. The oldest ended jobs are folded into totals.
"""

import copy
import math
from collections.abc import Iterator

from msgspec import Struct, field

from farmcore.events import WorkerFigures

BUCKETS_PER_DOUBLING = 2


class Cell(Struct, array_like=True, gc=False):
    """One worker in one bin."""

    finished_s: float = 0
    """Core-seconds of calls that have finished."""
    seen_s: float = 0
    """Core-seconds of long calls seen running, which also tells of those that never finish."""
    label: int = -1
    """The position in `History.labels` of the work that took most of the bin, if any did."""
    lead_s: float = 0

    def add(self, label: int, core_s: float) -> None:
        self.finished_s += core_s
        self._vote(label, core_s)

    def merge(self, other: Cell) -> None:
        self.finished_s += other.finished_s
        self.seen_s += other.seen_s
        self._vote(other.label, other.lead_s)

    def _vote(self, label: int, weight: float) -> None:
        """The Boyer-Moore majority vote, which needs no tally for each label."""
        self.lead_s += weight if label == self.label else -weight
        if self.lead_s < 0:
            self.label, self.lead_s = label, -self.lead_s


class Worker(WorkerFigures, kw_only=True):
    joined: float
    left: float | None = None
    is_lost: bool = False
    reason: str = ""
    finished_s: float = 0
    seen_s: float = 0
    cells: dict[int, Cell] = field(default_factory=dict)

    def measured(self, cpu_s: float, peak_memory_bytes: int) -> None:
        self.cpu_s = max(self.cpu_s, cpu_s)
        self.peak_memory_bytes = max(self.peak_memory_bytes, peak_memory_bytes)

    @property
    def used_s(self) -> float:
        return max(self.finished_s, self.seen_s)


class Job(Struct, kw_only=True):
    id: str = ""
    cores: int = 0
    memory_bytes: int = 0
    walltime_s: float = 0
    submitted: float
    started: float | None = None
    ended: float | None = None
    reason: str = ""
    workers: list[Worker] = []

    def end(self) -> float | None:
        """Workers tell of the end sooner than the scheduler, which is asked only now and then."""
        if self.workers and all(worker.left is not None for worker in self.workers):
            return max(worker.left or 0 for worker in self.workers)
        return self.ended


class Label(Struct, kw_only=True):
    """The calls of one function, task or rule."""

    name: str
    n_done: int = 0
    n_failed: int = 0
    seconds: float = 0
    core_s: float = 0
    done_by_bin: dict[int, int] = {}
    durations: dict[int, int] = {}
    """Calls by bucket. Those that were timed together count at their mean."""


def bucket_of(seconds: float) -> int:
    return math.floor(math.log2(max(seconds, 1e-9)) * BUCKETS_PER_DOUBLING)


def bucket_start(bucket: float) -> float:
    return math.pow(2, bucket / BUCKETS_PER_DOUBLING)


class Failure(Struct, kw_only=True):
    label: str
    type: str
    message: str
    count: int = 1
    index: int | None = None
    traceback: str = ""


class Note(Struct, array_like=True):
    time: float
    text: str


class Totals(Struct, kw_only=True):
    n_jobs: int = 0
    n_started: int = 0
    n_workers: int = 0
    n_lost: int = 0
    held_s: float = 0
    used_s: float = 0
    cpu_s: float = 0
    wait_s: float = 0
    longest_wait_s: float = 0
    longest_job_s: float = 0
    walltimes_s: frozenset[float] = frozenset()
    peaks: dict[int, int] = {}
    """The highest peak of a worker's memory, for each amount that was requested; 0 is no request."""

    def add(self, job: Job, now: float) -> None:
        self.n_jobs += 1
        if job.started is None:
            return
        length = max((job.end() or now) - job.started, 0)
        self.n_started += 1
        self.held_s += length * (sum(worker.cores for worker in job.workers) or job.cores or 1)
        self.wait_s += job.started - job.submitted
        self.longest_wait_s = max(self.longest_wait_s, job.started - job.submitted)
        self.longest_job_s = max(self.longest_job_s, length)
        self.walltimes_s |= {job.walltime_s}
        for worker in job.workers:
            self.n_workers += 1
            self.n_lost += worker.is_lost
            self.used_s += worker.used_s
            self.cpu_s += worker.cpu_s
            self.peaks[job.memory_bytes] = max(self.peaks.get(job.memory_bytes, 0), worker.peak_memory_bytes)


class History(Struct, kw_only=True):
    is_queued: bool = True
    now: float = 0
    bin_s: float = 1 / 64
    jobs: dict[int, Job] = {}
    folded: Totals | None = None
    """Of the jobs that are no longer in `jobs`."""
    labels: list[Label] = []
    failures: list[Failure] = []
    notes: list[Note] = []

    @property
    def memory_word(self) -> str:
        """Without a queue, a job gets its share of the machine unasked."""
        return "requested" if self.is_queued else "available"

    def workers(self) -> Iterator[Worker]:
        return (worker for job in self.jobs.values() for worker in job.workers)

    def totals(self) -> Totals:
        totals = copy.deepcopy(self.folded) or Totals()
        for job in self.jobs.values():
            totals.add(job, self.now)
        return totals

    def widen_bins(self) -> None:
        self.bin_s *= 2
        for worker in self.workers():
            cells, worker.cells = worker.cells, {}
            for at, cell in cells.items():
                if (first := worker.cells.setdefault(at // 2, cell)) is not cell:
                    first.merge(cell)
        for label in self.labels:
            counts, label.done_by_bin = label.done_by_bin, {}
            for at, count in counts.items():
                label.done_by_bin[at // 2] = label.done_by_bin.get(at // 2, 0) + count
