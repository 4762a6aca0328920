"""Progress for whoever watches: a bar on a terminal or in a notebook, and otherwise a line now and then."""

import html
import logging
import os
import sys
import threading
import traceback
from collections import deque
from typing import NamedTuple, Protocol

from farmcore.events import Event, Status
from farmcore.units import format_time

BAR_AFTER_S = 2.0
LINE_AFTER_S = 10.0
"""Also the least time between lines, which grows with the length of the work up to `_LINE_AT_LEAST_S`."""
_LINE_AT_LEAST_S = 600.0
_WINDOW = 30


class Frame(NamedTuple):
    done: int
    total: int
    text: str


class _Spell:
    """A time in which the farm is never without work. The farm's counts run over its whole life."""

    def __init__(self, began: float, done_before: int, failed_before: int) -> None:
        self.began = began
        self._done_before, self._failed_before = done_before, failed_before
        self._total = 0
        self._marks: deque[tuple[float, int]] = deque(maxlen=_WINDOW)

    def frame(self, now: float, status: Status) -> Frame:
        done, left = status.n_done - self._done_before, status.n_running + status.n_waiting
        n_failed = status.n_failed - self._failed_before
        self._total = done + left if left else max(self._total, done)  # work that was stopped is not all done
        counts = f"{done:,}/{self._total:,} calls" + (f" ({n_failed:,} failed)" if n_failed else "")
        if not left:
            return Frame(done, self._total, f"{counts} in {format_time(round(now - self.began))}")
        parts = [counts]
        if rate := self._rate(now, done, status):
            parts += [format_rate(rate), f"ETA {format_time(round(left / rate))}"]
        parts.append(describe_workers(status))
        return Frame(done, self._total, ", ".join(parts))

    def _rate(self, now: float, done: int, status: Status) -> float:
        """Over the last moments at which calls finished, however far apart; the first wait does not count."""
        if not done and not status.n_running:
            self._marks.clear()
        if not self._marks or self._marks[-1][1] != done:
            self._marks.append((now, done))
        (first_at, first), (last_at, _) = self._marks[0], self._marks[-1]
        # Between two slow calls the rate holds. It sinks once nothing has finished for unusually long.
        span_s = max(last_at - first_at, now - last_at)
        return (done - first) / span_s if span_s > 0 and status.workers else 0


def format_rate(per_s: float) -> str:
    unit, size = ("s", 1) if per_s >= 1 else ("min", 60) if per_s >= 1 / 60 else ("h", 3600)
    return f"{per_s * size:,.{0 if per_s * size >= 10 else 1}f}/{unit}"


def describe_workers(status: Status) -> str:
    text = f"{len(status.workers):,} worker{'s' * (len(status.workers) != 1)} up"
    if status.jobs_pending:
        text += f", {status.jobs_pending:,} pending"
    reasons = ", ".join(reason for reason in status.reasons if reason != "pending")
    return f"{text} ({reasons})" if reasons else text


def _say(text: str) -> None:
    """To the log where one is set up to take it, and else to standard error."""
    log = logging.getLogger("hpcfarm")
    if log.isEnabledFor(logging.INFO) and log.hasHandlers():
        log.info("%s", text)
    else:
        print(f"hpcfarm: {text}", file=sys.stderr, flush=True)


class _View(Protocol):
    def show(self, frame: Frame, elapsed_s: float) -> None: ...

    def close(self, frame: Frame) -> None: ...


class _Lines:
    def __init__(self) -> None:
        self._next_s = LINE_AFTER_S
        self._has_spoken = False

    def show(self, frame: Frame, elapsed_s: float) -> None:
        if elapsed_s >= self._next_s:
            _say(frame.text)
            self._has_spoken = True
            self._next_s = elapsed_s + min(max(elapsed_s / 4, LINE_AFTER_S), _LINE_AT_LEAST_S)

    def close(self, frame: Frame) -> None:
        if self._has_spoken:
            _say(frame.text)


class _TerminalBar:
    turn = threading.Lock()
    """Two live displays would draw over each other, so a second farm prints lines."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        # What is printed meanwhile passes through this console to stay above the bar, and must not change.
        console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._live = Live(console=console, auto_refresh=False, redirect_stdout=sys.stdout.isatty())
        self._live.start()
        console.show_cursor()  # a kill would leave it hidden

    def show(self, frame: Frame, elapsed_s: float) -> None:
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        width = max(min(self._live.console.width - len(frame.text) - 2, 30), 10)
        row = Table.grid(padding=(0, 1))
        row.add_column(width=width)
        row.add_row(ProgressBar(frame.total, frame.done, width), frame.text)
        self._live.update(row, refresh=True)

    def close(self, frame: Frame) -> None:
        try:
            self.show(frame, 0)
            self._live.stop()
        finally:
            self.turn.release()


class _NotebookBar:
    """Plain HTML that is updated in place, so that no widget extension is needed."""

    def __init__(self) -> None:
        self._handle = sys.modules["IPython.display"].DisplayHandle()
        self._send = self._handle.display

    def show(self, frame: Frame, elapsed_s: float) -> None:
        bar = f'<progress value="{frame.done}" max="{frame.total}"></progress> {html.escape(frame.text)}'
        self._send({"text/html": bar, "text/plain": frame.text}, raw=True)
        self._send = self._handle.update

    def close(self, frame: Frame) -> None:
        self.show(frame, 0)


def _is_notebook() -> bool:
    return "IPython.display" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def _open_view() -> _View:
    if _is_notebook():
        return _NotebookBar()
    is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return _TerminalBar() if is_terminal and _TerminalBar.turn.acquire(blocking=False) else _Lines()


def _is_at_prompt() -> bool:
    """Whether the user of an interactive shell may be typing, and is not waiting for a farm or a future."""
    if not hasattr(sys, "ps1") or _is_notebook():
        return False
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    homes = (each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame)) if frame else ()
    return not any(home.startswith(("farmcore.", "concurrent.futures.")) for home in homes)


class Progress:
    """A subscriber to a farm's events. It shows nothing of work that is soon over."""

    def __init__(self) -> None:
        self._first_at: float | None = None
        self._spell: _Spell | None = None
        self._view: _View | None = None

    def __call__(self, event: Event) -> None:
        if self._first_at is None:
            self._first_at = event.time
        if event.kind == "scheduler" and event.data.get("auto"):
            _say(event.text)
        if event.status is None:
            return
        if event.kind == "progress" and event.status.n_running + event.status.n_waiting:
            self._spell = self._spell or _Spell(event.time, *event.data["before"])
            self._show(self._spell.frame(event.time, event.status), event.time - self._spell.began)
        else:
            self._end_spell(event.time, event.status)
        if event.kind == "summary" and event.time - self._first_at >= LINE_AFTER_S:
            for line in event.status.usage.splitlines():
                _say(line)

    def _show(self, frame: Frame, elapsed_s: float) -> None:
        if _is_at_prompt():
            self._close_view(frame)
        elif elapsed_s >= BAR_AFTER_S:
            self._view = self._view or _open_view()
            self._view.show(frame, elapsed_s)

    def _end_spell(self, now: float, status: Status) -> None:
        spell, self._spell = self._spell, None
        if spell:
            self._close_view(spell.frame(now, status))

    def _close_view(self, frame: Frame) -> None:
        view, self._view = self._view, None
        if view:
            view.close(frame)
