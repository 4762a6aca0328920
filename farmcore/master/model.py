"""What the master knows.

Each call that has been offered and not yet reported is in exactly one place: in a span that waits in its stream,
or in a chunk on one lane of one worker. A worker's lanes never hold more than it was granted.
"""

import math
from bisect import bisect_right, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal, NamedTuple

from msgspec import Struct

from farmcore.master.pace import Pace
from farmcore.resources import Shape
from farmcore.wire.messages import MAX_CHUNK, Parts, Spec

_START = attrgetter("start")
NOTHING = Shape()


class History(NamedTuple):
    """What has happened to some calls before."""

    charges: int = 0
    """Failed attempts that count against `retries`."""
    interruptions: int = 0
    most: int = MAX_CHUNK
    """The largest chunk that they may run in."""
    is_suspect: bool = False
    """They were on a worker that was lost, so the next loss is charged to them."""
    has_crashed: bool = False
    """One of them has crashed its slot in a rough chunk. The first to do so again is charged for both."""
    ran_s: float = 0
    """How long they had run when a job's time was up."""

    @property
    def is_choosy(self) -> bool:
        """Such calls cannot go to just any worker."""
        return bool(self.ran_s or (self.is_suspect and self.charges))


NEW = History()


class Span(Struct, eq=False):
    start: int
    stop: int
    history: History = NEW
    parts: Parts = ()
    """Its payload, if that came ahead of need."""


@dataclass(slots=True, eq=False)
class Stream:
    id: int
    spec: Spec
    pool: Pool
    pace: Pace
    n_offered: int = 0
    backlog: int = 0
    spans: list[Span] = field(default_factory=list)
    """In order."""
    choosy: list[Span] = field(default_factory=list)
    chunks: dict[int, Chunk] = field(default_factory=dict)
    doomed: set[int] = field(default_factory=set)
    """Calls to be killed, which were in a chunk when that was asked."""
    workers: set[Worker] = field(default_factory=set)
    """Those that have been told of it."""
    rank: tuple[float, int] | None = None
    """Its place in its pool's queue, while it has a backlog."""
    waiting_since: float = 0
    progress_at: float = 0
    holders: dict[Worker, None] = field(default_factory=dict)
    """Workers that take nothing else until they have room for it."""
    has_run: bool = False
    n_load_crashes: int = 0
    is_halted: bool = False
    is_closing: bool = False
    is_killed: bool = False

    def add(self, span: Span) -> None:
        self.backlog += span.stop - span.start
        if span.history.is_choosy:
            self.choosy.append(span)
            return
        spans = self.spans
        place = bisect_right(spans, span.start, key=_START)
        if place < len(spans) and _can_merge(span, spans[place]):
            span.stop = spans.pop(place).stop
        if place and _can_merge(spans[place - 1], span):
            spans[place - 1].stop = span.stop
        else:
            spans.insert(place, span)

    def take(self, span: Span, count: int) -> Span:
        """Remove up to `count` calls from the head of this span."""
        if span.start + count < span.stop:
            span.start += count
            span = Span(span.start - count, span.start, span.history, span.parts)
        else:
            (self.choosy if span.history.is_choosy else self.spans).remove(span)
        self.backlog -= span.stop - span.start
        return span

    def withdraw(self, number: int) -> bool:
        """Remove one call, if it is waiting."""
        place = bisect_right(self.spans, number, key=_START) - 1
        if place >= 0 and number < self.spans[place].stop:
            span = self.spans.pop(place)
        elif found := [span for span in self.choosy if span.start <= number < span.stop]:
            self.choosy.remove(span := found[0])
        else:
            return False
        self.backlog -= span.stop - span.start
        for start, stop in ((span.start, number), (number + 1, span.stop)):
            if start < stop:
                self.add(Span(start, stop, span.history))
        return True


def _can_merge(first: Span, second: Span) -> bool:
    return (
        first.stop == second.start and first.history == second.history and not (first.parts or second.parts)
    )


class Chunk(Struct, eq=False):
    id: int
    stream: Stream
    lane: Lane
    start: int
    count: int
    history: History
    since: float
    """When it was asked for, then when it was sent or came to the head of its lane."""
    n_done: int = 0
    is_sent: bool = False
    is_rough: bool = False


class Lane(Struct, eq=False):
    """Resources set aside on a worker for one slot: a running chunk, and perhaps the next."""

    id: int
    worker: Worker
    spec: Spec
    holds: Shape
    is_own: bool
    """Its calls need a job like this one, so they keep the job alive."""
    chunks: list[Chunk] = []
    is_stuck: bool = False


@dataclass(slots=True, eq=False)
class Worker:
    id: int
    job: Job
    host: str
    granted: Shape
    joined_at: float
    free_cores: int
    free_memory_bytes: float
    free_gpus: int
    lanes: dict[int, Lane] = field(default_factory=dict)
    shallow: dict[Lane, None] = field(default_factory=dict)
    """The lanes that could hold a next chunk."""
    streams: set[Stream] = field(default_factory=set)
    blobs: set[str] = field(default_factory=set)
    holding_for: Stream | None = None
    cut_off_at: float | None = None
    retiring: str = ""
    """Why it takes no more calls."""
    told_to_leave_at: float | None = None
    n_done: int = 0
    cpu_s: float = 0
    peak_memory_bytes: int = 0

    @property
    def takes_calls(self) -> bool:
        return self.cut_off_at is None and not self.retiring and self.job.state != "suspended"

    @property
    def life_s(self) -> float:
        """All the time that it ever had."""
        return self.job.deadline - self.joined_at

    def chunks(self) -> Iterator[Chunk]:
        return (chunk for lane in list(self.lanes.values()) for chunk in lane.chunks[:])

    def could_hold(self, needs: Shape) -> bool:
        granted = self.granted
        has_memory = needs.memory_bytes <= (granted.memory_bytes or math.inf)
        return needs.cores <= granted.cores and needs.gpus <= granted.gpus and has_memory

    def has_room(self, needs: Shape, without: Shape = NOTHING) -> bool:
        return (
            needs.cores <= self.free_cores + without.cores
            and needs.memory_bytes <= self.free_memory_bytes + without.memory_bytes
            and needs.gpus <= self.free_gpus + without.gpus
        )

    def has_time(self, need_s: float, now: float) -> bool:
        """Work of unknown length (0) wants most of a job's time. Work too long for any job gets a fresh one."""
        left_s = self.job.deadline - now
        if left_s == math.inf:
            return True
        if not need_s:
            return left_s > self.life_s / 2
        return left_s > 1.1 * need_s or (left_s > 0 and now - self.joined_at <= min(60, self.life_s / 10))


@dataclass(slots=True, eq=False)
class Job:
    number: int
    pool: Pool
    id: str = ""
    """The scheduler's name for it, once submitted."""
    state: Literal["submitting", "pending", "running", "suspended", "by_hand"] = "submitting"
    reason: str = ""
    running_since: float | None = None
    polled_at: float = 0
    deadline: float = math.inf
    """When its calls are stopped, a margin before the scheduler would kill it."""
    workers: set[Worker] = field(default_factory=set)
    has_joined: bool = False
    needed_at: float = 0
    is_inspected: bool = False

    @property
    def is_needed(self) -> bool:
        return any(lane.is_own for worker in self.workers for lane in worker.lanes.values())


@dataclass(slots=True, eq=False)
class Pool:
    """The jobs of one shape, and the streams that wait for such jobs."""

    shape: Shape
    is_special: bool = False
    watches_memory: bool = False
    queue: list[Stream] = field(default_factory=list)
    """By rank."""
    jobs: dict[Job, None] = field(default_factory=dict)
    starting: dict[Job, None] = field(default_factory=dict)
    """The jobs that no worker has joined from yet."""
    open: dict[Worker, None] = field(default_factory=dict)
    """The workers with a free core, the most recently used last."""
    n_cores: int = 0
    up_since: float = 0
    """Since when it has had any."""
    cores_per_job: int = 0
    """As last seen; the shape may not say."""
    has_joined: bool = False
    n_failures: int = 0
    n_barren: int = 0
    """Workers in a row that were lost soon after joining, with nothing done."""
    not_before: float = 0
    wanted_at: float = 0
    """When the backlog could last have used all the starting jobs."""

    def enqueue(self, stream: Stream, turn: int) -> None:
        stream.rank = -stream.spec.priority, turn
        insort(self.queue, stream, key=attrgetter("rank"))

    def dequeue(self, stream: Stream) -> None:
        assert stream.rank
        del self.queue[bisect_right(self.queue, stream.rank, key=attrgetter("rank")) - 1]
        stream.rank = None
