"""Brings reports to the server, on a thread of its own, and sees that the server records them.

The server acknowledges an event long before it records it, and drops events when 10,000 are waiting. So only
`WINDOW` states are unconfirmed at a time. The rest wait here, compressed, and never hold up a worker.
"""

import logging
import pickle
import threading
import time
import zlib
from collections import deque
from collections.abc import Iterable
from contextvars import copy_context
from itertools import islice

from prefect_hpcfarm.api import Api, Refused
from prefect_hpcfarm.reports import Report, edited

WINDOW = 2000
BATCH_COUNT, BATCH_BYTES = 400, 1_000_000
PAGE = 200  # the most rows that a server returns by default
INTERVAL_S = 0.25
SHORT_S = 2.0
"""Under `report="final"`, a run that ends this soon reports nothing else."""
CHECK_S, RESEND_S, PATIENCE_S = 5.0, 40.0, 120.0


class Reporter:
    def __init__(self, api: Api, logger: logging.Logger | logging.LoggerAdapter[logging.Logger]) -> None:
        self._api, self._logger = api, logger
        self._lock = threading.Lock()
        self._young: dict[str, tuple[float, list[Report]]] = {}
        self._grown: set[str] = set()
        """Unfinished runs that have outlasted `SHORT_S`."""
        self._open: list[Report] = []
        self._open_bytes = 0
        self._batches: deque[bytes] = deque()
        self._unconfirmed: dict[str, list[Report]] = {}
        self._confirming, self._resent = True, False
        self._progress_at = self._checked_at = self._answered_at = time.monotonic()
        self._closing = False
        self._thread = threading.Thread(
            target=copy_context().run, args=(self._work,), name="hpcfarm-reporter", daemon=True
        )
        self._thread.start()

    def send(self, reports: Iterable[Report], *, final_only: bool = False) -> None:
        with self._lock:
            for report in reports:
                if not (final_only and report.run):
                    self._add(report)
                elif report.ends_run:
                    self._end(report)
                elif report.run in self._grown:
                    self._add(report)
                else:
                    self._young.setdefault(report.run, (time.monotonic() + SHORT_S, []))[1].append(report)

    def close(self) -> None:
        """Return when the server has recorded everything, or has made no progress for `PATIENCE_S`."""
        self._closing = True
        self._thread.join(CHECK_S)
        while self._thread.is_alive():
            self._logger.info("hpcfarm: waiting for the Prefect server to record the last task runs.")
            self._thread.join(30)

    def _end(self, final: Report) -> None:
        """By the run's own clock, since reports that were held up arrive together."""
        self._grown.discard(final.run)
        _, early = self._young.pop(final.run, (0, []))
        is_short = early and final.time - early[0].time < SHORT_S
        for report in [edited(final, follows=None)] if is_short else [*early, final]:
            self._add(report)

    def _add(self, report: Report) -> None:
        self._open.append(report)
        self._open_bytes += len(report.body)
        if len(self._open) >= BATCH_COUNT or self._open_bytes >= BATCH_BYTES:
            self._seal()

    def _seal(self) -> None:
        self._batches.append(zlib.compress(pickle.dumps(self._open), 1))
        self._open, self._open_bytes = [], 0

    def _work(self) -> None:
        while not self._closing or self._young or self._open or self._batches or self._unconfirmed:
            try:
                self._step()
                self._answered_at = time.monotonic()
            except Exception as error:
                self._progress_at = time.monotonic()
                if self._closing and time.monotonic() - self._answered_at > PATIENCE_S:
                    self._logger.error("hpcfarm: states and logs of task runs are lost: %r", error)
                    return
                self._logger.warning("hpcfarm: cannot report to the Prefect server; trying again: %r", error)
                time.sleep(CHECK_S)

    def _step(self) -> None:
        self._gather()
        backlog = sum(map(len, self._unconfirmed.values()))
        if self._batches and backlog < WINDOW:
            self._post(pickle.loads(zlib.decompress(self._batches[0])))
            self._batches.popleft()
            return
        due = self._closing or self._batches or time.monotonic() - self._checked_at > CHECK_S
        if not (backlog and due and self._confirm() == PAGE):
            time.sleep(INTERVAL_S)

    def _gather(self) -> None:
        with self._lock:
            for run in [run for run, (due, _) in self._young.items() if due < time.monotonic()]:
                self._grown.add(run)
                for report in self._young.pop(run)[1]:
                    self._add(report)
            if self._open and not self._batches:
                self._seal()

    def _post(self, reports: list[Report]) -> None:
        if not self._unconfirmed:
            self._progress_at = time.monotonic()
        try:
            self._api.post_events([report.body for report in reports if report.kind == "event"])
            for report in reports:
                if report.run and self._confirming:
                    self._unconfirmed.setdefault(report.run, []).append(report)
            self._api.post_logs([report.body for report in reports if report.kind == "log"])
        except Refused as error:
            self._logger.error("hpcfarm: the Prefect server refused events or logs of task runs: %s", error)

    def _confirm(self) -> int:
        """Forget those of the oldest runs whose last state the server has, and return how many they are."""
        recorded = self._api.state_times(list(islice(self._unconfirmed, PAGE)))
        done = [run for run, at in recorded.items() if at >= self._unconfirmed[run][-1].time - 1e-6]
        for run in done:
            del self._unconfirmed[run]
        self._checked_at = time.monotonic()
        if done:
            self._progress_at, self._resent = self._checked_at, False
        else:
            self._on_stall(self._checked_at - self._progress_at)
        return len(done)

    def _on_stall(self, seconds: float) -> None:
        if seconds > PATIENCE_S:
            self._logger.error(
                f"hpcfarm: the Prefect server takes events but has not recorded {len(self._unconfirmed):,} "
                "task runs. Was the flow run deleted, or is the server's task run recorder off?"
            )
            self._unconfirmed.clear()
            self._confirming = False
        elif seconds > RESEND_S and not self._resent:  # a server that restarts loses its queue
            for reports in self._unconfirmed.values():
                self._api.post_events([report.body for report in reports])
            self._resent = True
