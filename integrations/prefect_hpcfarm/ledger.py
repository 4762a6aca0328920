"""The last known state of each run that one submitted task has begun, so that none is left Running.

Besides the task's own run, these are the runs of the tasks and subflows that it calls.
"""

import json
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

from prefect.client.schemas import State
from prefect.states import Completed, Crashed

from prefect_hpcfarm.api import Request, Response
from prefect_hpcfarm.reports import TICK_S, Report, edited, following

_SET_FLOW_STATE = re.compile(r"/flow_runs/([\w-]+)/set_state")


class Ledger:
    def __init__(self, run: str, send: Callable[[list[Report]], None]) -> None:
        self._run, self._send = run, send
        self._lock = threading.RLock()
        self._last: dict[str, Report] = {}
        self._running_flows: set[str] = set()

    @property
    def own(self) -> Report | None:
        return self._last.get(self._run)

    def record(self, reports: Sequence[Report]) -> None:
        with self._lock:
            self._send([self._in_order(report) if report.run else report for report in reports])

    def note_response(self, request: Request, response: Response) -> None:
        """Subflows change state through the API, not by events."""
        if response.status < 300 and (match := _SET_FLOW_STATE.fullmatch(request.path)):
            running = (json.loads(response.body).get("state") or {}).get("type") == "RUNNING"
            (self._running_flows.add if running else self._running_flows.discard)(match[1])

    def end_own(self, state: State[Any]) -> None:
        if (last := self.own) and not last.ends_run:
            self.record([following(last, state)])

    def end_nested(self, state: State[Any]) -> list[str]:
        """End the nested task runs that are open, and return the ids of the subflow runs that are."""
        with self._lock:
            left = [last for run, last in self._last.items() if run != self._run and not last.ends_run]
            if left and state.is_completed():
                state = Crashed(message="The task that started this one ended first.")
            self.record([following(last, state) for last in left])
            flows, self._running_flows = list(self._running_flows), set()
        return flows

    def roll_back(self, run: str) -> None:
        state: State[Any] = Completed(name="RolledBack", message="Task rolled back as part of transaction")
        self.record([following(self._last[run], state)])

    def _in_order(self, report: Report) -> Report:
        """A second attempt may run on a node whose clock is behind that of the first."""
        if (last := self._last.get(report.run)) and report.time <= last.time:
            report = edited(report, time=last.time + TICK_S)
        self._last[report.run] = report
        return report
