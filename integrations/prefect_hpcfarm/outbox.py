"""A slot's way out for the events, logs and requests of the task that it runs.

Reports leave at once, up to the task run's final state. That one, and all after it, travel with the result,
so a run is never reported finished and then run again.
"""

import asyncio
import threading
from typing import Any, NamedTuple
from uuid import uuid4

from prefect.events import Event, emit_event
from prefect.logging.handlers import APILogHandler

from farmcore import Call, current_call
from prefect_hpcfarm import internals
from prefect_hpcfarm.api import Listen, Request
from prefect_hpcfarm.reports import Report, from_event

_MARK = "hpcfarm.mark"
_MARK_TIMEOUT_S = 60


class Sender(NamedTuple):
    run: str
    attempt: str


class Outbox:
    def __init__(self, inline: bool) -> None:
        self._inline = inline
        self._lock = threading.RLock()
        self._reports: list[Report] = []
        self._call: Call | None = None
        self._sender = Sender("", "")
        self._holding, self._may_wait = True, False
        self._marked = threading.Event()
        if inline:
            internals.capture(self.on_event, lambda log: self._add(Report("log", log)))

    def open(self, run: str, *, may_wait: bool) -> str:
        """Start an attempt, and name it. Pending leaves with Running, unless a tag may hold the run up."""
        with self._lock:
            self._call, self._sender = current_call(), Sender(run, uuid4().hex)
            self._holding, self._may_wait = False, may_wait
        return self._sender.attempt

    def close(self) -> list[Report]:
        """End the task run, and return what has to travel with its result."""
        if not self._inline:
            self._wait_for_background_workers()
        with self._lock:
            reports, self._reports = self._reports, []
            self._call, self._holding = None, True
        return reports

    def ask(self, request: Request | Listen) -> Any:
        if (call := self._call) is not None:
            return call.request((self._sender, request))
        if isinstance(request, Listen):
            return []
        raise ConnectionError("no task is running in this process")

    def on_event(self, event: Event) -> None:
        if event.event == _MARK:
            self._marked.set()
        else:
            self._add(from_event(event))

    def _add(self, report: Report) -> None:
        with internals.uninterrupted(), self._lock:
            self._reports.append(report)
            own = report.run == self._sender.run
            self._holding |= own and report.ends_run
            if (
                self._call
                and not self._holding
                and not (own and report.name == "Pending" and not self._may_wait)
            ):
                reports, self._reports = self._reports, []
                self._call.emit((self._sender, reports))

    def _wait_for_background_workers(self) -> None:
        asyncio.run(APILogHandler.aflush())  # `flush` gives up after five seconds
        self._marked.clear()
        emit_event(_MARK, {"prefect.resource.id": _MARK})
        self._marked.wait(_MARK_TIMEOUT_S)
