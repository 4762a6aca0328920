"""Tell Snakemake how jobs ended, once this machine sees their files.

It has a thread of its own, because Snakemake's callbacks take a lock that is held through all its
post-processing, and because Snakemake would wait for a late file with every other job at a standstill.
"""

import queue
import re
import signal
import textwrap
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

from farmcore import FarmError, StartupError, SubmitError, describe_exit
from snakemake_executor_plugin_hpcfarm.files import POLL_S, unseen
from snakemake_executor_plugin_hpcfarm.salvage import Salvage
from snakemake_executor_plugin_hpcfarm.tasks import Outcome, Task

_BEFORE_START = ValueError, FileNotFoundError, SubmitError, StartupError
_TAIL_LINES = 25


@dataclass(eq=False)
class Flight:
    """One attempt at a job, from its submission to its report."""

    job: Any
    task: Task
    required: list[str]
    salvage: Salvage
    outcome: Outcome | None = None
    failure: str = ""
    may_have_started: bool = True
    awaited: list[str] = field(default_factory=list)
    deadline: float = 0


class Reporter:
    def __init__(self, executor: Any, say: Callable[[str], None]) -> None:
        self._executor, self._say = executor, say
        self._ended: queue.SimpleQueue[tuple[Flight, Future[Outcome]] | None] = queue.SimpleQueue()
        self._late: list[Flight] = []
        self._last_error = ""
        self.flights: set[Flight] = set()
        self._thread = threading.Thread(target=self._run, name="hpcfarm-reporter", daemon=True)
        self._thread.start()

    def follow(self, flight: Flight, submit: Callable[[], Future[Outcome]]) -> None:
        self.flights.add(flight)  # first, so that Ctrl-C finds every job that may be running
        try:
            future = submit()
        except (ValueError, FarmError) as error:
            (future := Future()).set_exception(error)
        future.add_done_callback(lambda _: self._ended.put((flight, future)))

    def stop(self) -> None:
        """What has not been reported by now stays in `flights`."""
        self._ended.put(None)
        self._thread.join()

    def fail(self, job: Any, message: str) -> None:
        if job.is_group():  # Snakemake prints no message for these
            self._executor.logger.error(f"Group job {job.name}: {message}")
        self._executor.report_job_error(SubmittedJobInfo(job), msg=message)

    def _run(self) -> None:
        next_look = 0.0
        try:
            while True:
                with suppress(queue.Empty):
                    if (ended := self._ended.get(timeout=POLL_S if self._late else None)) is None:
                        return
                    self._take_in(*ended)
                if self._late and time.monotonic() >= next_look:
                    self._late = [flight for flight in self._late if not self._try_to_report(flight)]
                    next_look = time.monotonic() + POLL_S
        except Exception as error:
            self._executor.workflow.scheduler.executor_error_callback(error)

    def _take_in(self, flight: Flight, future: Future[Outcome]) -> None:
        if future.cancelled():
            flight.failure = "The farm cancelled the job."
        elif error := future.exception():
            text = f"{type(error).__name__}: {error}"
            # A refused script or a dead job's log fails every job that waited, and is worth reading once.
            flight.failure = text.partition("\n")[0] if text == self._last_error else text
            self._last_error = text
            flight.may_have_started = not isinstance(error, _BEFORE_START)
            if re.search(r"memory|walltime|time limit|time is up", flight.failure):
                flight.failure += "\n        A rule asks for memory with mem_mb, and for time with runtime."
        else:
            # Logs too: Snakemake would replace one that it cannot see with an empty file.
            flight.outcome = outcome = future.result()
            flight.awaited = outcome.made
            if outcome.remark:
                self._say(outcome.remark)
            if outcome.returncode:
                flight.failure = _describe(outcome)
            else:
                flight.awaited = list({*outcome.made, *flight.required})
        flight.deadline = time.monotonic() + flight.task.latency_s
        if not self._try_to_report(flight):
            self._late.append(flight)

    def _try_to_report(self, flight: Flight) -> bool:
        flight.awaited = unseen(flight.awaited)
        if flight.awaited and time.monotonic() < flight.deadline:
            return False
        missing = set(flight.awaited).intersection(flight.required)
        if missing and flight.outcome and not flight.failure:
            flight.failure = (
                f"The job succeeded on {flight.outcome.host}, but these outputs are missing after "
                f"{flight.task.latency_s:g} s: {', '.join(sorted(missing))}. If the job writes them and the "
                "file system is slow, raise --latency-wait."
            )
        self.flights.discard(flight)
        if flight.failure:
            done, rest = flight.salvage.failed(flight.task.journal, flight.outcome, flight.may_have_started)
            if done:
                self._executor.report_job_success(SubmittedJobInfo(done))
            self.fail(rest, flight.failure)
        else:
            flight.salvage.succeeded()
            self._executor.report_job_success(SubmittedJobInfo(flight.job))
        return True


def _describe(outcome: Outcome) -> str:
    code = outcome.returncode
    subject = "The command" if outcome.is_direct else "The job's Snakemake"
    text = f"{subject} {describe_exit(code)} on {outcome.host}."
    if code in (-signal.SIGKILL, 128 + signal.SIGKILL) or "SIGKILL" in outcome.output:
        text += " That signal most often means that memory ran out: raise the rule's mem_mb."
    if lines := outcome.output.strip().splitlines()[-_TAIL_LINES:]:
        text += " The end of its output:\n" + textwrap.indent("\n".join(lines), " " * 8)
    return text
