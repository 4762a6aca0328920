"""Seeing that no farm outlives its program: at exit, and on the signals that would end it without a word."""

import atexit
import math
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from farmcore.front.desk import Desk

GRACE_S = 2.0
"""After an interruption, how long running calls may take to finish."""
_SIGNALS = signal.SIGTERM, signal.SIGHUP

_desks: weakref.WeakSet[Desk] = weakref.WeakSet()
_was_signalled = False
os.register_at_fork(after_in_child=_desks.clear)


class Terminated(SystemExit):
    """SIGTERM or SIGHUP, raised like Ctrl-C so that checkpoints are written and jobs are cancelled."""


def wait(until: Callable[[float], object], timeout: float | None = None) -> bool:
    """Call a wait such as `Event.wait` until it succeeds, a second at a time.

    Any thread may take a signal, but its handler runs only once the main thread wakes.
    """
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while not until(max(0, min(1, left := deadline - time.monotonic()))):
        if left <= 1:
            return False
    return True


def _live() -> list[Desk]:
    return [desk for desk in list(_desks) if desk.is_running]


def _on_signal(number: int, frame: FrameType | None) -> None:
    global _was_signalled
    if not (desks := _live()):
        signal.signal(number, signal.SIG_DFL)
        return signal.raise_signal(number)
    for desk in desks:  # other threads may be waiting for it, and exit waits for them
        desk.post(desk.cancel if _was_signalled else desk.wind_down)
    _was_signalled = True
    raise Terminated(128 + number)


def guard(desk: Desk) -> None:
    """A signal that is ignored, as under nohup, or that somebody handles is left alone."""
    _desks.add(desk)
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, _on_signal)


def unguard(desk: Desk) -> None:
    _desks.discard(desk)
    if not _desks and threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if signal.getsignal(number) is _on_signal:
                signal.signal(number, signal.SIG_DFL)


@atexit.register
def _at_exit() -> None:
    """Like the standard executors, finish what was submitted; unless the program is failing, or was a prompt."""
    is_failing = _was_signalled or hasattr(sys, "last_exc") or hasattr(sys, "ps1")
    for desk in _live():
        desk.stop() if is_failing else desk.shutdown(wait=True)
