"""`map`: results in input order as they come, with a bound on how far the input is read ahead."""

import math
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from farmcore.errors import CallKilled
from farmcore.front.lifetime import GRACE_S, wait
from farmcore.front.plan import Plan
from farmcore.front.stream import Cut, Stream
from farmcore.wire.messages import MAX_CHUNK, Offer, Release, Spec
from farmcore.wire.outcomes import Outcomes
from farmcore.wire.shipping import Frozen

if TYPE_CHECKING:
    from farmcore.front.desk import Desk


class MapStream(Stream):
    """The input is read on the thread that reads the results, never on the front end's."""

    def __init__(self, desk: Desk, plan: Plan, spec: Spec, blobs: list[Frozen]) -> None:
        super().__init__(desk, plan, spec, blobs)
        self._items: Any = []
        self._base = self._n_offered = self._buffersize = 0
        self._source: Iterator[Any] | None = None
        self._source_error: Exception | None = None
        self._ready: dict[int, Outcomes] = {}
        self._changed = threading.Condition()
        self._is_closed = False
        self._kill_due = math.inf

    def start_all(self, items: Sequence[Any]) -> None:
        self._items = items
        self._offer(len(items))

    def start_some(self, source: Iterator[Any], buffersize: int) -> None:
        self._source, self._buffersize = source, buffersize
        self._read(buffersize)

    def _offer(self, count: int) -> None:
        if count:
            with self.desk.lock:
                self.desk.check_accepts()
                if self.is_closing:
                    return
                self._n_offered += count
                self.desk.count_open(self, count)
            self.desk.send(Offer(self.id, self._n_offered))
        self._close_if_done()

    def _read(self, count: int) -> None:
        """An error of the input is raised in its place, after the results before it."""
        while count > 0 and self._source:
            block: list[Any] = []
            step = min(count, MAX_CHUNK, max(16, self._n_offered))  # small at first, so that work starts
            try:
                block.extend(islice(self._source, step))
            except Exception as error:
                self._source_error = error
            with self._changed:
                self._items += block
            try:
                self._offer(len(block))
            except RuntimeError as error:
                self._source_error = error
            if len(block) < step or self._source_error or self.is_closing:
                self._source = None
                self._close_if_done()
            count -= step

    def _close_if_done(self) -> None:
        with self.desk.lock:
            if self._source is None and not self.n_open:
                self.desk.close(self)

    def cut(self, start: int, stop: int) -> Cut:
        with self._changed:
            return range(start, stop), None, self._items[start - self._base : stop - self._base]

    def take(self, start: int, outcomes: Outcomes) -> None:
        self.warn_again(outcomes.warnings)
        for place, error in outcomes.errors.items():
            self.desk.bulletin.failure(self.spec.label, start + place, error)
        with self.desk.settling(self, len(outcomes.values), len(outcomes.errors)), self._changed:
            self._ready[start] = outcomes
            self._changed.notify()
        self._close_if_done()

    def tend(self, now: float) -> None:
        if now >= self._kill_due:
            self._kill_due = math.inf
            self.desk.close(self, kill=True)
            self.desk.send(Release())

    def closed(self) -> None:
        with self._changed:
            self._is_closed, self._items = True, []
            self._changed.notify()

    def results(self, timeout: float | None) -> Iterator[Any]:
        """As with `Executor.map`, the timeout counts from now, and leaving early cancels the rest."""
        results = self._results(None if timeout is None else time.monotonic() + timeout)
        weakref.finalize(results, self.desk.post, self._end_input).atexit = False
        return results

    def _end_input(self) -> None:
        """Nobody can read on, even if they never began, so no more of the input will be wanted."""
        self._source = None
        self._close_if_done()

    def _results(self, deadline: float | None) -> Iterator[Any]:
        n_read = 0
        try:
            while n_read < self._n_offered:
                values, errors, _ = self._wait_for(n_read, deadline)
                if errors:
                    yield from values[: min(errors)]
                    raise errors[min(errors)]
                yield from values
                n_read += len(values)
                room = self._buffersize - (self._n_offered - n_read)
                if self._source and 8 * room >= self._buffersize:  # in blocks, so that chunks can stay large
                    self._forget(n_read)
                    self._read(room)
            if self._source_error:
                raise self._source_error
            if self.error:
                raise self.error
        except KeyboardInterrupt:
            self._kill_due = time.monotonic() + GRACE_S
            raise
        finally:  # the collector may run this, on any thread
            self.desk.post(lambda: self.desk.close(self))

    def _wait_for(self, start: int, deadline: float | None) -> Outcomes:
        with self._changed:
            if start not in self._ready:
                self.desk.check_may_wait()
            timeout = None if deadline is None else deadline - time.monotonic()
            if not wait(
                partial(self._changed.wait_for, lambda: start in self._ready or self._is_closed), timeout
            ):
                raise TimeoutError(f"The result of call {start} did not come within map's timeout")
            if start in self._ready:
                return self._ready.pop(start)
        raise CancelledError(str(self.error)) if isinstance(self.error, CallKilled | None) else self.error

    def _forget(self, n_read: int) -> None:
        with self._changed:
            if 2 * (n_read - self._base) > len(self._items):
                del self._items[: n_read - self._base]
                self._base = n_read
