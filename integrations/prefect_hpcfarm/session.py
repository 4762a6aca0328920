"""A farm with its line to Prefect's server. A flow run opens one, and its subflows share it."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, Any

from prefect.client.schemas import State
from prefect.context import FlowRunContext
from prefect.logging import get_logger, get_run_logger
from prefect.states import Cancelled, Crashed

from farmcore import Event, Farm, Options, Status
from prefect_hpcfarm import internals, slot
from prefect_hpcfarm.api import Api, Listen, Request, Response
from prefect_hpcfarm.outbox import Sender
from prefect_hpcfarm.reporter import Reporter
from prefect_hpcfarm.reports import Report
from prefect_hpcfarm.storage import Markers

if TYPE_CHECKING:
    from prefect_hpcfarm.submission import Submission

_LEVELS = {"scheduler": logging.INFO, "worker_lost": logging.WARNING, "warning": logging.WARNING}
_REMINDER_S = 300


class Session:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.farm = Farm(**{"progress": False} | settings)
        self.submissions: dict[str, Submission] = {}
        self.markers = Markers()
        self.helper = ThreadPoolExecutor(1, "hpcfarm-prefect")
        self.loggers: list[Any] = []
        """Of the flow runs that are using the farm."""
        self._connected = False
        self._lock = threading.Lock()
        self._n_users = 1
        self._queue_news: tuple[object, float] = (None, 0.0)

    def acquire(self) -> bool:
        with self._lock:
            self._n_users += bool(self._n_users)
            return bool(self._n_users)

    def leave(self, summarise: Callable[[], None] | None) -> None:
        """The last user to leave ends the jobs, and then waits for the server to catch up."""
        with self._lock:
            self._n_users -= 1
            last = not self._n_users
        with ExitStack() as stack:
            if last:
                stack.callback(self._close)
                self.farm.shutdown()
            if summarise:
                summarise()

    def connect(self) -> Any:
        """At a flow run's first submit, since its runner is entered before its context. Returns its logger."""
        flow = FlowRunContext.get()
        logger = get_run_logger(flow) if flow else get_logger("task_runner.hpc")
        with self._lock:
            self.loggers.append(logger)
            self._queue_news = (None, 0.0)
            if not self._connected:
                self.api = Api()
                self.reporter = Reporter(self.api, logger)
                self._context = copy_context()
                self.farm.subscribe(lambda event: self._context.copy().run(self._on_event, event))
                self._connected = True
                if not internals.AVAILABLE:
                    logger.warning("hpcfarm: this Prefect is newer than hpcfarm, so tasks take a slower way.")
        return logger

    def options(self, **options: Any) -> Options:
        return self.farm.options(
            slot_setup=partial(slot.start, internals.AVAILABLE),
            on_message=self._on_message,
            on_request=self._on_request,
            **options,
        )

    def end_flow_run(self, flow_run: Any, cause: State[Any]) -> None:
        """End a subflow run whose process is gone."""
        state: State[Any] = (Cancelled if cause.is_cancelled() else Crashed)(message=cause.message)
        self.helper.submit(self.api.client.set_flow_run_state, flow_run, state, force=True)

    def _close(self) -> None:
        self.markers.remove()
        self.helper.shutdown()
        if self._connected:
            self.reporter.close()
            self.api.close()

    def _on_message(self, message: tuple[Sender, list[Report]]) -> None:
        sender, reports = message
        if submission := self.submissions.get(sender.run):
            submission.on_reports(sender.attempt, reports)

    def _on_request(self, message: tuple[Sender, Request | Listen]) -> object:
        sender, request = message
        response = self.api.answer(request)
        submission = self.submissions.get(sender.run)
        if submission and isinstance(request, Request) and isinstance(response, Response):
            submission.ledger.note_response(request, response)
        return response

    def _on_event(self, event: Event) -> None:
        if event.kind in _LEVELS:
            self._log(_LEVELS[event.kind], event.text)
        elif event.kind == "progress" and event.status:
            self._tell_of_queue(event.status)

    def _tell_of_queue(self, status: Status) -> None:
        """A task run exists only once it starts, so without this a queued flow would look stuck."""
        reasons = status.reasons.keys() - {"starting"}
        news = (reasons, bool(status.workers)) if reasons else None
        last, told_at = self._queue_news
        if news == last and not (news and time.monotonic() - told_at > _REMINDER_S):
            return
        self._queue_news = (news, time.monotonic())
        self._log(logging.INFO, f"{'Jobs are queued' if news else 'No job is queued'}. {status}.")

    def _log(self, level: int, text: str) -> None:
        for logger in self.loggers.copy():
            logger.log(level, "hpcfarm: %s", text)
