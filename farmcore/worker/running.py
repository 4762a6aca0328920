"""One chunk while a slot runs it: passing on its outcomes, and watching its position."""

import logging
import math
import os
import time
from collections.abc import Callable

from farmcore.units import format_time
from farmcore.wire.messages import (
    STRIDE,
    Aborted,
    Buffer,
    Cause,
    Done,
    Logged,
    Message,
    Parts,
    Run,
    Shortened,
    Spec,
)
from farmcore.wire.outcomes import starts_with_buffers
from farmcore.worker.board import LOADING, PACKING, UNPACKING
from farmcore.worker.process import SlotProcess

_SLOW_LOAD_S = 60
_SETTLE_S = 0.005
"""After so long the slot sees a closed gate, so the position can no longer move on."""


class Running:
    def __init__(
        self, order: Run, spec: Spec, slot: SlotProcess, send: Callable[[Message, Parts], None], now: float
    ) -> None:
        self.order, self.spec, self.slot, self._send = order, spec, slot, send
        self._n_done = self._n_failed = self._n_bytes = 0
        self._seconds = 0.0
        self._position, self._since, self._checked = LOADING, now, now
        self._is_shortened = False
        self._doomed: list[range] = []
        self.is_closed = False
        """The gate is closed: the chunk is to end with the call that it is in."""
        self.due = now + min(0.05, order.patience_s or 1, spec.call_timeout_s or 1)
        slot.board.reset()

    def report(self, done: Done, payload: Buffer) -> None:
        """Pass on the slot's own report, behind what it had shelved."""
        shelved = self.slot.board.committed()
        if shelved[0] and starts_with_buffers(payload):  # then it goes alone, so that they stay aligned
            self._forward_shelf(shelved, done.seconds * shelved[0] / done.stop)
        parts = [self._take_shelf(shelved[2]), payload]
        self._forward(done.stop, done.n_failed, done.seconds, parts, is_last=done.is_last)

    def _take_shelf(self, n_bytes: int) -> bytes:
        start, self._n_bytes = self._n_bytes, max(self._n_bytes, n_bytes)
        return bytes(self.slot.board.shelf[start:n_bytes])

    def _forward_shelf(self, shelved: tuple[int, int, int], seconds: float) -> None:
        n_done, n_failed, n_bytes = shelved
        if n_done > self._n_done:
            self._forward(n_done, n_failed, seconds, [self._take_shelf(n_bytes)], is_last=False)

    def _forward(self, n_done: int, n_failed: int, seconds: float, parts: Parts, *, is_last: bool) -> None:
        seconds = max(seconds, self._seconds)
        done = Done(
            self.order.chunk,
            self._n_done,
            n_done,
            n_failed - self._n_failed,
            seconds - self._seconds,
            is_last,
        )
        self.slot.n_calls += n_done - self._n_done
        self._n_done, self._n_failed, self._seconds = n_done, n_failed, seconds
        self._send(done, parts)

    def _elapsed(self) -> float:
        return (time.monotonic_ns() - self.slot.board.words[2]) / 1e9

    def collect(self) -> None:
        """Pass on all that the slot has said and shelved so far. That may end the chunk."""
        shelved = self.slot.board.committed()
        for _ in range(1000):  # what a call emitted goes ahead of its result
            if not self.slot.read():
                break
        if shelved[0] > self._n_done:
            self.slot.flush_output()
            position = max(self.slot.board.words[0], shelved[0])  # a tight loop is far past what it shelved
            self._forward_shelf(shelved, self._elapsed() * shelved[0] / position)

    def close(self, now: float, doomed: range = range(0)) -> None:
        """Start no further call, and kill the running one if it is among `doomed`."""
        self.slot.board.close_gate()
        self.is_closed, self.due = True, now + _SETTLE_S
        if doomed:
            self._doomed.append(doomed)

    def check(self, now: float) -> tuple[Cause, str] | None:
        """Returns why the slot must be killed, if it must."""
        position, timeout = self.slot.board.words[0], self.spec.call_timeout_s
        if position != self._position:
            self._position, self._since = position, now
        elif now - self.due > 2:  # the whole job was suspended, and the call with it
            self._since += now - self._checked
        self._checked = now
        self.due = now + min(0.25, max(0.02, (now - self._since) / 2), timeout / 10 or 1)
        in_call = position >= self._n_done
        if any(
            len(doomed) >= self.order.count or (in_call and position in doomed) for doomed in self._doomed
        ):
            return "killed", "was killed on request"
        if timeout and (in_call or position == UNPACKING) and now - self._since >= timeout:
            return "timeout", f"was killed after its call_timeout of {format_time(timeout)}"
        if position == LOADING and now - self._since > _SLOW_LOAD_S:
            self._since = math.inf  # say so once
            text = f"A slot on {os.uname().nodename} has been loading {self.spec.label} and its imports for a minute"
            self._send(Logged("hpcfarm", logging.WARNING, text), [])
        if not in_call:
            return None
        if not self.is_closed:
            if 0 < self.order.patience_s < self._elapsed():
                self.close(now)
        elif not self._is_shortened and now > self._since:
            self._is_shortened = True
            self._send(Shortened(self.order.chunk, position + (STRIDE if self.order.is_rough else 1)), [])
        return None

    def abort(self, cause: Cause, text: str) -> None:
        """Report the end of a chunk whose slot is dead, after `collect`."""
        position = self.slot.board.words[0]
        if cause in ("crash", "timeout") and position < 0:
            causes: dict[int, tuple[Cause, str]] = {
                LOADING: ("load_crash", "while it loaded the function and the common data"),
                UNPACKING: ("arguments_crash", "while it loaded the call's arguments"),
                PACKING: ("results", "while it pickled results"),
            }
            cause, when = causes[position]
            text = f"{text} ({when})"
        elif position == PACKING:
            cause = "results"
        seconds = 0 if position == LOADING else self._elapsed() - self._seconds
        self._send(
            Aborted(self.order.chunk, position if position >= self._n_done else -1, cause, text, seconds), []
        )
