"""Single submits. Those of one function share a stream, so the ones that wait together share a chunk."""

import pickle
import time
from collections.abc import Hashable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from farmcore.errors import CallKilled
from farmcore.front.bulletin import logger
from farmcore.front.lifetime import wait
from farmcore.front.plan import Plan
from farmcore.front.stream import Cut, Stream
from farmcore.wire.messages import Buffer, Kill, Offer, Spec
from farmcore.wire.outcomes import Outcomes
from farmcore.wire.pickling import ATOMS
from farmcore.wire.shipping import ChunkPacker, Frozen

if TYPE_CHECKING:
    from farmcore.front.desk import Desk

_IDLE_S = 5
_WARM_S = 0.5


class CallFuture[T](Future[T]):
    """A future whose call can be stopped even while it runs."""

    _stream: SubmitStream
    _number: int

    def result(self, timeout: float | None = None) -> T:
        self._wait(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(0)

    def _wait(self, timeout: float | None) -> None:
        if self._state != "FINISHED":
            with self._condition:
                if not self.done():
                    self._stream.desk.check_may_wait()
                    wait(lambda seconds: self._condition.wait(seconds) or self.done(), timeout)

    def cancel(self) -> bool:
        is_cancelled = super().cancel()
        if is_cancelled and self._stream.withdraw(self._number):
            self.set_running_or_notify_cancel()
        return is_cancelled

    def kill(self) -> None:
        """Stop the call, with every process that it started. Unless it ends first, it raises `CallKilled`."""
        if not self._stream.withdraw(self._number):
            self._stream.desk.send(Kill(self._stream.id, self._number))
        elif self.set_running_or_notify_cancel():
            self.set_exception(CallKilled("The call was killed before it started"))


def _is_flat(function: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return ATOMS.issuperset(map(type, args)) and (not kwargs or ATOMS.issuperset(map(type, kwargs.values())))


class SubmitStream(Stream):
    """Whoever removes a call from `_waiting` moves its future on from pending, so that happens just once."""

    def __init__(self, desk: Desk, plan: Plan, spec: Spec, blobs: list[Frozen], key: Hashable) -> None:
        super().__init__(desk, plan, spec, blobs)
        self.key = key
        self._waiting: dict[int, tuple[CallFuture[Any], object, int]] = {}
        self._started: dict[int, tuple[CallFuture[Any], object, int]] = {}
        self._n_added = 0
        self._is_announcing = False
        self._used_at = 0.0
        self._classes: set[type] = set()  # results name them by token
        self._is_cancelling = False

    def add(
        self, future: CallFuture[Any], function: Frozen, args: object, kwargs: object, index: int
    ) -> None:
        """On the user's thread, under the desk's lock. `announce` must follow, outside it."""
        future._stream, future._number = self, self._n_added
        packed = None if self.spec.function else function.whole
        self._waiting[self._n_added] = future, (packed, args, kwargs), index
        if function.classes:
            self._classes.update(function.classes)
        self._n_added += 1
        self.desk.count_open(self, 1)

    def announce(self, number: int) -> None:
        """A lone call to a warm farm goes out at once, which saves a trip. Others go when a slot is ready."""
        if self.desk.n_open == 1 and time.monotonic() - self._used_at < _WARM_S:
            try:
                self.desk.send(Offer(self.id, number + 1), self.fill(number, number + 1)[1])
            except BaseException:  # Ctrl-C: the call is counted, so it must still be offered
                self.desk.post(self._offer)
                raise
        elif not self._is_announcing:
            self._is_announcing = True
            self.desk.post(self._offer)

    def _offer(self) -> None:
        self._is_announcing = False
        self.desk.send(Offer(self.id, self._n_added))

    def withdraw(self, number: int) -> bool:
        """From any thread: take back a call that has not been cut."""
        if self._waiting.pop(number, None) is None:
            return False
        self.desk.send(Offer(self.id, number + 1))  # the master may not have heard of it yet
        self.desk.send(Kill(self.id, number))
        self.desk.count_settled(self, 1, was_run=False)
        return True

    def returned(self, start: int, stop: int) -> None:
        for number in range(start, stop):
            if entry := self._started.pop(number, None):
                with entry[0]._condition:  # `Future` has no way back from running
                    entry[0]._state = "PENDING"
                    self._waiting[number] = entry
                if self._is_cancelling:
                    entry[0].cancel()

    def _pack(self, calls: Cut) -> list[Buffer]:
        """Each call gets its own copy of its arguments, as it would if it travelled alone."""
        indices, _, items = calls
        if all(item is None or _is_flat(*item) for item in items):
            return [pickle.dumps(([], calls), 5)]  # as `ChunkPacker` would, with less ado
        packer = ChunkPacker()
        if len(items) > 1:
            items = [i if i is None or _is_flat(*i) else (i[0], packer.apart(i[1:]), None) for i in items]
        return packer.pack((indices, None, items))

    def cancel_waiting(self) -> None:
        self._is_cancelling = True
        for future, _, _ in list(self._waiting.values()):
            future.cancel()

    def cut(self, start: int, stop: int) -> Cut:
        waiting, started = self._waiting, self._started
        indices, items = [], []
        for number in range(start, stop):
            if entry := waiting.pop(number, None):
                if entry[0].set_running_or_notify_cancel():
                    started[number] = entry
                else:
                    self.desk.count_settled(self, 1, was_run=False)
            _, item, index = started.get(number, (None, None, -1))
            indices.append(index)
            items.append(item)
        return indices, None, items

    def take(self, start: int, outcomes: Outcomes) -> None:
        values, errors, warned = outcomes
        self.warn_again(warned)
        if self._waiting and errors:  # failed without ever being cut
            self.cut(start, start + len(values))
        entries = [self._started.pop(number, None) for number in range(start, start + len(values))]
        n_failed = 0
        for place, error in errors.items():
            if entry := entries[place]:
                n_failed += 1
                self.desk.bulletin.failure(self.spec.label, entry[2], error)
        self._used_at = time.monotonic()
        with self.desk.settling(self, len(entries) - entries.count(None), n_failed):
            for place, entry in enumerate(entries):
                if entry is None:
                    continue
                try:
                    if place in errors:
                        entry[0].set_exception(errors[place])
                    else:
                        entry[0].set_result(values[place])
                except BaseException:  # `Future` lets a callback's SystemExit through
                    logger.exception("A future's callback failed")

    def tend(self, now: float) -> None:
        with self.desk.lock:
            if not self.n_open:
                self._classes.clear()
                if now - self._used_at > _IDLE_S or self.spec.function:
                    self.desk.close(self)

    def closed(self) -> None:
        if isinstance(self.error, CallKilled):
            self.cancel_waiting()
        for number in sorted([*self._waiting, *self._started]):
            self.cut(number, number + 1)
            if (entry := self._started.pop(number, None)) and self.error:
                entry[0].set_exception(self.error)
