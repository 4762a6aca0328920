"""What becomes of calls: outcomes, hand-backs, crashes, losses, kills, and the end of their stream.

A crash is charged only to the call that a supervisor names. When a whole worker is lost nobody can name one, so
its calls run again free of charge but singly, and pay for the next loss. The end of a job's time is free, unless
the call had nearly all of that time.
"""

from farmcore.master.books import Books, RecordCalls, ToFront, ToWorker
from farmcore.master.dispatch import Dispatch
from farmcore.master.model import Chunk, History, Pool, Span, Stream, Worker
from farmcore.master.pace import Pace
from farmcore.units import format_time
from farmcore.wire import messages as m

_MOST_PACES = 10_000
_MOST_INTERRUPTIONS = 20
"""A call may bring down its own job in a way that looks like pre-emption."""
_SINGLY_UP_TO = 256
"""A larger lost chunk is of calls so short that it is first cut in this many parts."""


def _place_of(worker: Worker) -> str:
    return f"on {worker.host}" + (f" (job {worker.job.id})" if worker.job.id else "")


class Calls:
    def __init__(self, books: Books, dispatch: Dispatch) -> None:
        self.books, self._dispatch = books, dispatch
        self._paces: dict[str, Pace] = {}

    def open(self, stream_id: int, spec: m.Spec) -> None:
        pool = self.books.pools.setdefault(spec.job, Pool(spec.job, spec.is_special))
        pool.watches_memory |= spec.watch_memory
        pace = self._paces[spec.label] = self._paces.pop(spec.label, Pace())
        if len(self._paces) > _MOST_PACES:
            del self._paces[next(iter(self._paces))]
        self.books.streams[stream_id] = Stream(stream_id, spec, pool, pace)

    def offer(self, stream: Stream, stop: int, parts: m.Parts) -> None:
        start, stream.n_offered = stream.n_offered, max(stop, stream.n_offered)
        if start < stop and not stream.is_halted:
            stream.add(Span(start, stop, parts=parts if stop - start == 1 else ()))
            self._dispatch.review(stream)

    def filled(self, chunk: Chunk, count: int, parts: m.Parts) -> None:
        self._shorten(chunk, count)
        if parts:
            self._dispatch.filled(chunk, parts)
        else:
            self.books.n_done += chunk.count
            self.books.n_failed += chunk.count
            chunk.n_done = chunk.count
            self._end(chunk)

    def done(self, chunk: Chunk, done: m.Done, payload: m.Buffer) -> None:
        books, stream, worker = self.books, chunk.stream, chunk.lane.worker
        if done.start != chunk.n_done:
            return
        stop = min(done.stop, chunk.count)
        if count := stop - done.start:
            chunk.n_done = stop
            books.n_done += count
            books.n_failed += done.n_failed
            worker.n_done += count
            worker.job.pool.n_barren = stream.n_load_crashes = 0
            stream.has_run, stream.progress_at = True, books.now
            stream.pace.observe(count, done.seconds, len(payload))
            settled = m.Settled(stream.id, chunk.start, chunk.start + done.start, chunk.start + stop)
            books.out.append(ToFront(settled, payload))
            spec = stream.spec
            books.out.append(
                RecordCalls(worker.id, spec.label, count, done.n_failed, done.seconds, spec.needs.cores)
            )
        if done.is_last:
            self._end(chunk)
        if done.n_failed and stream.spec.stop_on_error:
            # The failure may lie in the part that was taken back, where the front end won't look.
            if done.stop > stop:
                self.stop(
                    stream,
                    "CallsFailed",
                    f"A call of {stream.spec.label} failed as its chunk was being split",
                )
            self.halt(stream)

    def shortened(self, chunk: Chunk, stop: int) -> None:
        self._shorten(chunk, max(stop, chunk.n_done))
        self._dispatch.overran(chunk)

    def _shorten(self, chunk: Chunk, count: int) -> None:
        if count < chunk.count:
            self._requeue(chunk.stream, chunk.start + count, chunk.start + chunk.count, chunk.history)
            chunk.count = count

    def _end(self, chunk: Chunk, history: History | None = None) -> None:
        """The chunk is over, and its calls that have no outcome wait again."""
        stream = chunk.stream
        self._dispatch.remove(chunk)
        self._requeue(stream, chunk.start + chunk.n_done, chunk.start + chunk.count, history or chunk.history)
        if stream.doomed:
            stream.doomed = {n for n in stream.doomed if not chunk.start <= n < chunk.start + chunk.count}
        self._close_if_drained(stream)

    def _requeue(self, stream: Stream, start: int, stop: int, history: History) -> None:
        if start < stop and not stream.is_halted:
            stream.add(Span(start, stop, history))
            if stream.spec.style == "submit":
                self.books.out.append(ToFront(m.Returned(stream.id, start, stop)))
            for number in [number for number in stream.doomed if start <= number < stop]:
                self.kill(stream, number)
            self._dispatch.offer_again(stream)

    def _fail(self, stream: Stream, start: int, stop: int, error: str, text: str) -> None:
        if start < stop and not stream.is_killed:
            self.books.n_done += stop - start
            self.books.n_failed += stop - start
            self.books.out.append(ToFront(m.Failed(stream.id, start, stop, error, text)))
            if stream.spec.stop_on_error:
                self.halt(stream)

    def aborted(self, chunk: Chunk, aborted: m.Aborted, payload: m.Buffer) -> None:
        stream, worker, history = chunk.stream, chunk.lane.worker, chunk.history
        text = f"The call's process {_place_of(worker)} {aborted.text}"
        if aborted.seconds:
            spec = stream.spec
            self.books.out.append(RecordCalls(worker.id, spec.label, 0, 0, aborted.seconds, spec.needs.cores))
        if aborted.cause == "load":
            self.stop(stream, "TransferError", aborted.text, payload)
        elif aborted.cause == "load_crash":
            stream.n_load_crashes += 1
            if stream.n_load_crashes >= (20 if stream.has_run else 3):
                self.stop(stream, "CallCrashed", text)
        elif aborted.cause.startswith("arguments") and chunk.count == 1:
            chunk.n_done = 1
            error, text = (
                ("TransferError", aborted.text) if aborted.cause == "arguments" else ("CallCrashed", text)
            )
            self._fail(stream, chunk.start, chunk.start + 1, error, text)
        elif aborted.cause.startswith("arguments"):
            history = history._replace(most=max(1, chunk.count // 16))
        elif aborted.cause == "results":
            history = history._replace(most=m.CAREFUL_CHUNK)
        elif chunk.n_done <= aborted.position < chunk.count:
            if not (chunk.is_rough and aborted.cause == "crash"):
                return self._blame(chunk, aborted, text)
            self._narrow(chunk, aborted.position, text)
            history = history._replace(has_crashed=True)
        self._end(chunk, history)

    def _narrow(self, chunk: Chunk, position: int, text: str) -> None:
        """Leave only the stride in the chunk that the crash was in. It will run carefully, which names the call."""
        self._shorten(chunk, position + m.STRIDE)
        self._requeue(chunk.stream, chunk.start + chunk.n_done, chunk.start + position, chunk.history)
        chunk.n_done = position
        self._warn_of_retry(chunk.stream, text)

    def _blame(self, chunk: Chunk, aborted: m.Aborted, text: str) -> None:
        """Calls before the named one ran in a tight loop and lost their results; those after it did not start."""
        stream, number = chunk.stream, chunk.start + aborted.position
        charges = chunk.history.charges + chunk.history.has_crashed
        history = chunk.history = chunk.history._replace(has_crashed=False)
        self._shorten(chunk, aborted.position + 1)
        self._requeue(stream, chunk.start + chunk.n_done, number, history)
        chunk.n_done = chunk.count
        if aborted.cause == "timeout":
            self._fail(stream, number, number + 1, "CallTimeout", text)
        elif aborted.cause == "killed":
            self._fail(stream, number, number + 1, "CallKilled", text)
        elif aborted.cause == "crash":
            self._charge(stream, number, history._replace(charges=charges), "CallCrashed", text)
        else:
            # A first call also had to wait for its imports, as it would in any other job.
            ran_s = aborted.seconds if aborted.position else self.books.now - chunk.since
            self._interrupted(chunk, number, ran_s, chunk.lane.worker.life_s, text)
        self._end(chunk)

    def _charge(self, stream: Stream, number: int, history: History, error: str, text: str) -> None:
        if history.charges < stream.spec.retries:
            self._requeue(stream, number, number + 1, history._replace(charges=history.charges + 1, most=1))
            if not history.charges:
                self._warn_of_retry(stream, text)
        else:
            attempts = f"All {history.charges + 1} attempts failed. " if history.charges else ""
            self._fail(stream, number, number + 1, error, attempts + text)

    def _warn_of_retry(self, stream: Stream, text: str) -> None:
        if not stream.is_halted:
            self.books.note("warning", f"A call of {stream.spec.label} will run again. {text}")

    def _interrupted(self, chunk: Chunk, number: int, ran_s: float, life_s: float, text: str) -> None:
        stream = chunk.stream
        history = chunk.history._replace(interruptions=chunk.history.interruptions + 1, most=1)
        if chunk.lane.worker.job.deadline - self.books.now < ran_s:
            history = history._replace(ran_s=max(ran_s, history.ran_s))
        if ran_s >= 0.8 * life_s:
            text += (
                f". It ran for {format_time(ran_s)}, nearly all of a fresh job's time, so it outlasts every job. "
                "Raise walltime, or split the work with until="
            )
            self._charge(stream, number, history, "WorkerLost", text)
            if history.charges >= stream.spec.retries and stream.spec.style != "submit":
                self.stop(stream, "WorkerLost", text)
        elif not stream.spec.retries or history.interruptions > _MOST_INTERRUPTIONS:
            self._fail(stream, number, number + 1, "WorkerLost", text)
        else:
            self._requeue(stream, number, number + 1, history)

    def left(self, worker: Worker) -> None:
        """The worker has reported on every call that it started."""
        for chunk in worker.chunks():
            if chunk.id in self.books.chunks:
                self._end(chunk)

    def lost(self, worker: Worker, reason: str, cause: str) -> None:
        text = f"The call's worker {_place_of(worker)} was lost: {reason}"
        for chunk, was_running in [(chunk, chunk is chunk.lane.chunks[0]) for chunk in worker.chunks()]:
            if chunk.id not in self.books.chunks:  # its stream has just been halted
                continue
            stream, history = chunk.stream, chunk.history
            start, stop = chunk.start + chunk.n_done, chunk.start + chunk.count
            is_alone = was_running and chunk.count == 1 == stop - start
            if not chunk.is_sent:
                self._end(chunk)
                continue
            chunk.n_done = chunk.count
            if not stream.spec.retries:
                self._fail(
                    stream, start, stop, "WorkerLost", text + ". It may have started, and retries is 0"
                )
            elif cause in ("walltime", "preempted") and is_alone:
                life_s = self.books.now - worker.joined_at if cause == "walltime" else worker.life_s
                self._interrupted(chunk, start, self.books.now - chunk.since, life_s, text)
            elif cause in ("walltime", "preempted"):
                self._requeue(stream, start, stop, history)
            elif history.is_suspect and is_alone:
                self._charge(stream, start, history, "WorkerLost", text)
            else:
                most = -((start - stop) // _SINGLY_UP_TO)
                self._requeue(stream, start, stop, history._replace(most=max(1, most), is_suspect=most == 1))
            self._end(chunk)

    def kill(self, stream: Stream, number: int) -> None:
        if stream.withdraw(number):
            stream.doomed.discard(number)
            self._dispatch.review(stream)
            return self._fail(
                stream, number, number + 1, "CallKilled", "The call was killed before it started"
            )
        for chunk in stream.chunks.values():
            if chunk.n_done <= (position := number - chunk.start) < chunk.count:
                stream.doomed.add(number)
                return self._recall(chunk, position, position + 1)

    def _recall(self, chunk: Chunk, start: int, stop: int) -> None:
        if chunk.is_sent:
            self.books.out.append(
                ToWorker(chunk.lane.worker.id, m.Recall(chunk.id, start, stop), is_urgent=True)
            )
        else:
            self._end(chunk)

    def unask(self) -> None:
        """Stop waiting for the chunks that the front end has yet to cut."""
        for chunk in [chunk for chunk in self.books.chunks.values() if not chunk.is_sent]:
            self._end(chunk)

    def halt(self, stream: Stream, *, kill: bool = False) -> None:
        """Start nothing more of the stream."""
        if stream.is_halted and not kill:
            return
        stream.is_halted = True
        stream.is_killed |= kill
        stream.spans, stream.choosy, stream.backlog = [], [], 0
        self._dispatch.review(stream)
        for chunk in list(stream.chunks.values()):
            self._recall(chunk, 0, chunk.count if kill else 0)

    def stop(self, stream: Stream, error: str, text: str, payload: m.Buffer = b"") -> None:
        """No further call of the stream can run. The front end will close it."""
        if not stream.is_closing:
            self.books.out.append(ToFront(m.Broken(stream.id, error, text), payload))
        self.halt(stream)

    def close(self, stream: Stream, *, kill: bool) -> None:
        stream.is_closing = True
        self.halt(stream, kill=kill)
        self._close_if_drained(stream)

    def _close_if_drained(self, stream: Stream) -> None:
        if stream.is_closing and not stream.chunks and stream.id in self.books.streams:
            del self.books.streams[stream.id]
            for worker in stream.workers:
                worker.streams.remove(stream)
                self.books.out.append(ToWorker(worker.id, m.Close(stream.id)))
            self.books.out.append(ToFront(m.Closed(stream.id)))
