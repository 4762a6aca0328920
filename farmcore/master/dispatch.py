"""Which calls go to which worker, and in how large a chunk.

Only two things can make a match: a stream starts to wait, or a worker gains room. Both are noted as they happen
and looked at in `settle`, so an event costs the same however much else is waiting.

Streams take turns, by priority. One that is next but does not fit the free part of a worker may *hold* that
worker, which then takes nothing behind it until it does fit: so large calls are not starved.
"""

import heapq
import math
from collections.abc import Iterable
from itertools import islice
from operator import attrgetter

from farmcore.master.books import Books, ToFront, ToWorker
from farmcore.master.model import NEW, NOTHING, Chunk, Lane, Pool, Span, Stream, Worker
from farmcore.master.pace import budget_s, patience_s
from farmcore.resources import Shape
from farmcore.wire import messages as m

_LOOK_AHEAD = 64
"""How many streams that do not fit a worker may be passed over for one that does."""


def expected_s(stream: Stream) -> float:
    """How long a call of this stream may take; 0 if nobody knows."""
    return stream.spec.needs.walltime_s / 1.1 or stream.pace.longest_s * (stream.spec.chunk_size or 1)


class Dispatch:
    def __init__(self, books: Books) -> None:
        self.books = books
        self._roomy: dict[Worker, None] = {}
        self._new: dict[Stream, None] = {}
        self._cut_s = 0.0

    def review(self, stream: Stream) -> None:
        """Call after the stream's backlog has changed."""
        if stream.backlog and stream.rank is None:
            stream.pool.enqueue(stream, next(self.books.ids))
            stream.waiting_since = self.books.now
            self._new[stream] = None
        elif not stream.backlog and stream.rank is not None:
            stream.pool.dequeue(stream)
            self._end_holds(stream)

    def offer_again(self, stream: Stream) -> None:
        """Calls have come back, which workers may take that would not take the others."""
        self.review(stream)
        self._new[stream] = None

    def wake(self, worker: Worker) -> None:
        """Call after the worker has gained room, or has started or stopped taking calls."""
        self._roomy[worker] = None

    def _end_holds(self, stream: Stream) -> None:
        while stream.holders:
            worker, _ = stream.holders.popitem()
            worker.holding_for = None
            self.wake(worker)

    def settle(self) -> None:
        if self.books.is_away:
            return
        while self._roomy or self._new:
            roomy, self._roomy = self._roomy, {}
            for worker in roomy:
                self._fill(worker)
            new, self._new = self._new, {}
            for stream in new:
                if stream.backlog:
                    self._place(stream)

    def _place(self, stream: Stream) -> None:
        if stream.spec.needs.host:
            return self._pin(stream)
        for pool in self._neighbours(stream.pool):
            passed = []
            while stream.backlog and pool.open and (pool is stream.pool or self._may_visit(stream, pool)):
                worker, _ = pool.open.popitem()
                self._fill(worker)
                if pool.open.pop(worker, 0) is None:
                    passed.append(worker)
            pool.open.update(dict.fromkeys(reversed(passed)))

    def _pin(self, stream: Stream) -> None:
        """A call for one host runs there at once, beside whatever else does."""
        for worker in self.books.workers.values():
            if worker.host == stream.spec.needs.host and worker.takes_calls:
                while stream.backlog:
                    self._cut(
                        stream, (stream.spans or stream.choosy)[0], self._new_lane(worker, stream, NOTHING)
                    )
                return self.review(stream)

    def _neighbours(self, pool: Pool) -> list[Pool]:
        """The pools whose calls may share a job with this one's, itself first."""
        if len(self.books.pools) == 1:
            return [pool]
        site = pool.shape.site
        return [
            pool,
            *(other for other in self.books.pools.values() if other is not pool and other.shape.site == site),
        ]

    def _may_visit(self, stream: Stream, pool: Pool) -> bool:
        """Other pools' calls fill a job's gaps, unless they would keep a large or GPU job alive."""
        needs = stream.spec.needs
        if needs.gpu_model not in ("", pool.shape.gpu_model) or needs.walltime_s > (
            pool.shape.walltime_s or math.inf
        ):
            return False
        if needs.memory_bytes and not pool.shape.memory_bytes and self.books.policy.is_queued:
            return False
        if needs.walltime_s and not pool.shape.walltime_s and self.books.policy.is_queued:
            return False
        return (
            self._keeps_alive(stream, pool) or 0 < stream.pace.longest_s <= self.books.policy.idle_timeout_s
        )

    @staticmethod
    def _keeps_alive(stream: Stream, pool: Pool) -> bool:
        if pool is stream.pool or not pool.is_special:
            return True
        wanted, has = stream.pool.shape, pool.shape
        is_like = 2 * wanted.cores >= has.cores and 4 * wanted.memory_bytes >= has.memory_bytes
        return stream.pool.is_special and is_like and bool(wanted.gpus) == bool(has.gpus)

    def _candidates(self, pool: Pool) -> Iterable[Stream]:
        """A special job serves its own calls first; an ordinary one goes by rank alone."""
        own = pool.queue[:_LOOK_AHEAD]
        if len(self.books.pools) == 1:
            return own
        others = heapq.merge(*(other.queue for other in self._neighbours(pool)[1:]), key=attrgetter("rank"))
        visitors = [stream for stream in islice(others, _LOOK_AHEAD) if self._may_visit(stream, pool)]
        return own + visitors if pool.is_special else sorted(own + visitors, key=attrgetter("rank"))

    def _fill(self, worker: Worker) -> None:
        pool = worker.job.pool
        pool.open.pop(worker, None)
        if worker.holding_for:
            worker.holding_for.holders.pop(worker, None)
            worker.holding_for = None
        if not worker.takes_calls:
            return
        served = []
        for stream in self._candidates(pool):
            if stream.spec.needs.host or not worker.could_hold(stream.spec.needs):
                continue
            backlog = stream.backlog
            goes_on = self._serve(worker, stream)
            if stream.backlog < backlog:
                served.append(stream)
            if not goes_on:
                break
        for stream in served:  # to the back of the queue
            self._end_holds(stream)
            if stream.backlog and len(stream.pool.queue) + len(self.books.pools) > 2:
                stream.pool.dequeue(stream)
                stream.pool.enqueue(stream, next(self.books.ids))
            self.review(stream)
        if worker.free_cores:
            pool.open[worker] = None
            if served and not any(stream.backlog for stream in served) and pool.queue:
                self.wake(worker)  # more streams may have come within sight

    def _serve(self, worker: Worker, stream: Stream) -> bool:
        """Give the worker what it can take of this stream. Returns whether later streams may have the rest."""
        needs = stream.spec.needs
        while span := self._next_span(worker, stream):
            if not worker.has_room(needs):
                break
            self._cut(stream, span, self._new_lane(worker, stream, needs))
        else:
            return True
        self._prefetch(worker, stream)
        if not stream.backlog:
            return True
        for lane in worker.shallow:
            if worker.has_room(needs, without=lane.holds):
                return False  # that lane is about to end, if it is given nothing more
        if needs.cores == 1 and not worker.free_cores:
            return False
        return not self._hold(worker, stream)

    def _hold(self, worker: Worker, stream: Stream) -> bool:
        if worker.job.pool is not stream.pool:
            return False
        if any(lane.chunks[0].stream is stream for lane in worker.lanes.values()):
            return False
        # A held worker may be busy for hours yet, so a stream that has waited long may hold a few.
        waited_s = self.books.now - max(stream.waiting_since, stream.progress_at)
        if len(stream.holders) >= 1 + math.log2(1 + waited_s / 5):
            return False
        stream.holders[worker] = None
        worker.holding_for = stream
        return True

    def _next_span(self, worker: Worker, stream: Stream) -> Span | None:
        now = self.books.now
        for span in stream.choosy[:8]:
            history = span.history
            # Two suspects on one worker would both be charged for what one of them does.
            is_crowded = history.is_suspect and any(c.history.is_suspect for c in worker.chunks())
            if not is_crowded and worker.has_time(2 * history.ran_s or expected_s(stream), now):
                return span
        return stream.spans[0] if stream.spans and worker.has_time(expected_s(stream), now) else None

    def _prefetch(self, worker: Worker, stream: Stream) -> None:
        """Put short calls behind short calls, so that a slot never waits for the network."""
        spec, budget = stream.spec, self._budget(stream)
        if spec.chunk_size == 1 or not stream.pace.is_short(budget / (spec.chunk_size or 1)):
            return
        if stream in self._new or (stream.pool.open and stream.backlog <= len(stream.pool.open)):
            return  # a free slot elsewhere may yet take them
        for lane in list(worker.shallow):
            if not stream.spans or stream.spans[0].history.is_suspect:
                return
            if lane.spec is spec or _slot_of(lane.spec) == _slot_of(spec):
                self._cut(stream, stream.spans[0], lane)

    def _budget(self, stream: Stream) -> float:
        return budget_s(stream.pool.n_cores // stream.spec.needs.cores, self._cut_s)

    def _new_lane(self, worker: Worker, stream: Stream, holds: Shape) -> Lane:
        is_own = self._keeps_alive(stream, worker.job.pool)
        lane = Lane(next(self.books.ids), worker, stream.spec, holds, is_own)
        worker.lanes[lane.id] = lane
        worker.free_cores -= holds.cores
        worker.free_memory_bytes -= holds.memory_bytes
        worker.free_gpus -= holds.gpus
        return lane

    def _cut(self, stream: Stream, span: Span, lane: Lane) -> None:
        books, spec, budget = self.books, stream.spec, self._budget(stream)
        if (size := span.stop - span.start) > 1:
            n_slots = max(1, stream.pool.n_cores // spec.needs.cores)
            size = min(spec.chunk_size, m.MAX_CHUNK) or stream.pace.chunk_size(
                budget, stream.backlog, n_slots
            )
            size = min(size, span.history.most, spec.max_calls_per_slot or size)
        span = stream.take(span, size)
        chunk = Chunk(
            next(books.ids), stream, lane, span.start, span.stop - span.start, span.history, books.now
        )
        if not stream.chunks:
            stream.progress_at = books.now
        books.chunks[chunk.id] = stream.chunks[chunk.id] = chunk
        lane.chunks.append(chunk)
        self._sort_lane(lane)
        if lane.worker not in stream.workers:
            self._introduce(stream, lane.worker)
        if span.parts:
            self._send(chunk, span.parts, budget)
        else:
            books.out.append(ToFront(m.Cut(chunk.id, stream.id, span.start, span.stop)))

    def _sort_lane(self, lane: Lane) -> None:
        if len(lane.chunks) == 1 and not lane.is_stuck and lane.holds is not NOTHING:
            stream = lane.chunks[0].stream
            if stream.pace.is_short(self._budget(stream) / (stream.spec.chunk_size or 1)):
                lane.worker.shallow[lane] = None
                return
        lane.worker.shallow.pop(lane, None)

    def _introduce(self, stream: Stream, worker: Worker) -> None:
        stream.workers.add(worker)
        worker.streams.add(stream)
        for name in stream.spec.blobs:
            if name not in worker.blobs:
                worker.blobs.add(name)
                self.books.out.append(ToWorker(worker.id, m.Blob(name), self.books.blobs[name]))
        self.books.out.append(ToWorker(worker.id, m.Open(stream.id, stream.spec)))

    def filled(self, chunk: Chunk, parts: m.Parts) -> None:
        """The front end has cut this chunk."""
        self._cut_s += 0.1 * (min(self.books.now - chunk.since, 1) - self._cut_s)
        self._send(chunk, parts, self._budget(chunk.stream))

    def _send(self, chunk: Chunk, parts: m.Parts, budget: float) -> None:
        now, spec, job = self.books.now, chunk.stream.spec, chunk.lane.worker.job
        chunk.is_sent, chunk.since = True, now
        sees_all_gpus = not job.pool.shape.gpus or (not spec.is_declared and job.pool is chunk.stream.pool)
        if spec.needs.gpus or (spec.is_declared and chunk.lane.worker.granted.gpus):
            sees_all_gpus = False
        if chunk.stream.pace.is_rough(chunk.count):
            chunk.is_rough = spec.may_hurry and not spec.call_timeout_s and chunk.history == NEW
        order = m.Run(
            chunk.id,
            chunk.stream.id,
            chunk.lane.id,
            chunk.count,
            patience_s=0
            if spec.chunk_size and not chunk.stream.pace.is_short(budget)
            else patience_s(budget),
            gpus=-1 if sees_all_gpus else spec.needs.gpus,
            seconds_left=None if job.deadline == math.inf else job.deadline - now,
            memory_limit_bytes=chunk.lane.worker.granted.memory_bytes if job.pool.watches_memory else 0,
            is_rough=chunk.is_rough,
        )
        self.books.out.append(ToWorker(chunk.lane.worker.id, order, parts))

    def overran(self, chunk: Chunk) -> None:
        """The chunk is in a long call, so nothing more goes behind it."""
        chunk.lane.is_stuck = True
        chunk.stream.pace.overran(patience_s(self._budget(chunk.stream)))
        self._sort_lane(chunk.lane)

    def remove(self, chunk: Chunk) -> None:
        """Take a chunk off its lane. What becomes of its unfinished calls is the caller's to say."""
        lane, worker = chunk.lane, chunk.lane.worker
        del self.books.chunks[chunk.id], chunk.stream.chunks[chunk.id]
        was_running = lane.chunks[0] is chunk
        lane.chunks.remove(chunk)
        if not lane.chunks:
            del worker.lanes[lane.id]
            worker.free_cores += lane.holds.cores
            worker.free_memory_bytes += lane.holds.memory_bytes
            worker.free_gpus += lane.holds.gpus
        elif was_running:
            lane.is_stuck = False
            if lane.chunks[0].is_sent:
                lane.chunks[0].since = self.books.now
        elif chunk.is_sent and not chunk.n_done:
            lane.is_stuck = True
        if lane.is_own:
            worker.job.needed_at = self.books.now
        self._sort_lane(lane)
        self.wake(worker)


def _slot_of(spec: m.Spec) -> tuple[object, ...]:
    """Streams that agree in this can follow each other on one lane."""
    return spec.needs, spec.epoch, spec.slot_setup, spec.is_declared
