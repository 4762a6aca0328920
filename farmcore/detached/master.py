"""The master of a detached run: an ordinary `Farm.run` with a checkpoint, and a thread that reports on it."""

import contextlib
import logging
import math
import os
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from farmcore import CallsFailed, Event, Farm, FarmError, FarmWarning, Results, dumps, loads, portable
from farmcore.detached.store import Attempt, Report, State, read, write
from farmcore.units import format_time

log = logging.getLogger("hpcfarm")

_TICK_S = 0.2
_REPORT_S = 2.0
_MOST_FAILED = 100
_MOST_LINES_OF_A_KIND = 20
_LOGGED = ("job_submitted", "job_state", "worker_joined", "worker_lost")


class Master:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.settings, self.lease_s = attempt.read_plan()
        self._report = Report(state="running")
        self._lock = threading.RLock()
        self._farm: Farm | None = None
        self._why_cancelled = ""
        self._n_logged = dict.fromkeys(_LOGGED, 0)

    def run(self) -> None:
        self._update()
        self._cancel_if_due()
        threading.Thread(target=self._keep_watch, daemon=True).start()
        try:
            self._work()
        except BaseException as error:
            state, message = ("cancelled", self._why_cancelled) if self._why_cancelled else _explain(error)
            self._update(state=state, message=message)
        else:
            self._update(state="done", n_bytes=self.attempt.outcome.stat().st_size)

    def _work(self) -> None:
        fn, iterables, reduce, options = loads(self.attempt.work.read_bytes())
        if self.attempt.items.exists():
            iterables = [_earlier_outcome(self.attempt)]
        with self._lock:  # no job may start once `_cancel` has found that there is none
            farm = self._farm = Farm(self.settings)
        farm.subscribe(self._on_event)
        log.addFilter(lambda record: record.getMessage() not in farm.status().usage.splitlines())
        try:
            with farm:
                # The service has matched this work to the checkpoint, where the user's files were at hand.
                results = farm.run(
                    fn, *iterables, checkpoint=self.attempt.checkpoint, if_changed="keep", **options
                )
        except BaseException as error:
            with contextlib.suppress(Exception):  # the first error matters more, and the checkpoint stands
                self._keep(error.results)  # type: ignore[attr-defined]
            raise
        finally:
            self._update(farm=farm.status())
            self._farm = None
        self._keep(results)
        if reduce:
            self._update(message="All calls have run; `reduce` is running.")
            write(self.attempt.reduced, dumps(reduce(results)))
            self._update(message="")

    def _keep(self, results: Results) -> None:
        failed = sorted(results.errors)[:_MOST_FAILED]
        self._update(summary=str(results.summary), n_errors=len(results.errors), failed=failed)
        errors: dict[int, Any] = {index: portable(error) for index, error in results.errors.items()}
        values = results.values
        if errors and isinstance(values, list):
            values = [errors.get(index, value) for index, value in enumerate(values)]
        write(self.attempt.results, dumps(Results(values, errors, results.summary, results.names)))

    def _update(self, **changes: Any) -> None:
        with self._lock:
            if self._report.is_live:
                self._report = replace(self._report, **changes)
                self.attempt.write_report(self._report)

    def _on_event(self, event: Event) -> None:
        if event.kind == "scheduler":
            self._update(farm_folder=event.data["folder"])
        if event.kind in _LOGGED and self._n_logged[event.kind] < _MOST_LINES_OF_A_KIND:
            self._n_logged[event.kind] += 1
            log.info("%s", event.text)

    def _keep_watch(self) -> None:
        due = time.monotonic() + _REPORT_S / 2
        while True:
            time.sleep(_TICK_S)
            with contextlib.suppress(OSError):  # a file system that stumbles must not end the run
                if time.monotonic() >= due:
                    due = time.monotonic() + _REPORT_S
                    self._update(**({"farm": farm.status()} if (farm := self._farm) else {}))
            with contextlib.suppress(OSError):
                self._cancel_if_due()

    def _cancel_if_due(self) -> None:
        if self.attempt.cancel.exists():
            self._cancel("It was cancelled on request.")
        elif not self.attempt.plan.exists():
            self._cancel("Its folder was removed.")
        elif time.time() > (read(self.attempt.deadline, float) or math.inf):
            self._cancel("It reached its time limit.")
        elif -self.attempt.silence_s() > self.lease_s:
            self._cancel(f"Nobody asked after it within its lease of {format_time(self.lease_s)}.")

    def _cancel(self, why: str) -> None:
        with self._lock:
            farm = self._farm
            if not (farm or self._why_cancelled):  # no job is up, and nothing else could stop a long `reduce`
                with contextlib.suppress(OSError):
                    self._update(state="cancelled", message=why)
                os._exit(0)
        if farm:
            self._why_cancelled = self._why_cancelled or why
            farm.cancel()


def _earlier_outcome(attempt: Attempt) -> Any:
    outcome = loads(attempt.items.read_bytes())
    if isinstance(outcome, Results):
        return outcome.values if isinstance(outcome.values, list) else outcome.values.data
    if not isinstance(outcome, list | tuple) and not hasattr(outcome, "__array_interface__"):
        raise FarmError(
            f"The earlier run was reduced to a {type(outcome).__name__}, which is no list of inputs"
        )
    return outcome


def _explain(error: BaseException) -> tuple[State, str]:
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return "lost", "Its master was stopped by a signal. If that was its job's time limit, raise it."
    if isinstance(error, CallsFailed):  # the whole summary is in the report already
        summary = error.results.summary
        return (
            "failed",
            f"{summary.n_errors:,} of {summary.n_calls:,} calls failed, such as {summary.errors[0]}",
        )
    if isinstance(error, FarmError):
        return "failed", str(error)
    return "failed", "".join(traceback.format_exception(error)).rstrip()


def main() -> None:
    attempt = Attempt(Path(sys.argv[1]))
    descriptor = os.open(attempt.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout = sys.stderr
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    # The summary goes into the report, for the caller to show last.
    warnings.filterwarnings("ignore", r".*: [\d,]+ calls?: ", FarmWarning)
    Master(attempt).run()


if __name__ == "__main__":
    main()
