"""The thread that talks to the scheduler, so that a slow or hung command holds up no result."""

import math
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from farmcore.errors import FarmError, SubmitError
from farmcore.master.books import CancelJob, InspectJob, PollJobs, SubmitJobs, ToFront
from farmcore.master.fleet import Fleet
from farmcore.schedulers import JobRequest, JobStatus, Postponed, Scheduler, Unavailable
from farmcore.wire.messages import Check, Checked
from farmcore.wire.ticket import Ticket

type Errand = SubmitJobs | CancelJob | InspectJob | PollJobs | Check
_FINAL_TRIES = 3


class Clerk:
    """`post` has a function run on the master's thread, which alone touches the fleet."""

    def __init__(
        self, scheduler: Scheduler, ticket: Ticket, fleet: Fleet, post: Callable[[Callable[[], None]], None]
    ) -> None:
        self._scheduler, self._ticket, self._fleet, self._post = scheduler, ticket, fleet, post
        scheduler.warn = self._warn
        self._errands: queue.SimpleQueue[Errand | None] = queue.SimpleQueue()
        self._ids: dict[int, str] = {}
        self._to_cancel: list[str] = []
        self._last: dict[int, str] = {}
        self._pause_s = scheduler.poll_s[0]
        self._poll_due = self._cancel_due = math.inf
        self._polled_at = -math.inf
        self._n_silent = 0
        self._is_finishing = False
        self._thread = threading.Thread(target=self._work, name="hpcfarm-scheduler", daemon=True)
        self._thread.start()

    def put(self, errand: Errand) -> None:
        self._errands.put(errand)

    def finish(self) -> None:
        """Cancel every job."""
        self._is_finishing = True
        self._errands.put(None)

    def join(self) -> None:
        self._thread.join()

    def _warn(self, text: str) -> None:
        self._post(partial(self._fleet.books.note, "warning", text))

    def _work(self) -> None:
        while not self._is_finishing or not self._errands.empty():
            wait_s = min(self._poll_due, self._cancel_due) - time.monotonic()
            try:
                errand = self._errands.get(timeout=None if wait_s == math.inf else max(0, wait_s))
            except queue.Empty:
                self._cancel() if self._cancel_due <= self._poll_due else self._poll()
            else:
                if errand is not None:
                    self._do(errand)
        self._cancel_all()

    def _do(self, errand: Errand) -> None:
        if isinstance(errand, SubmitJobs) and not self._is_finishing:
            self._submit(errand)
        elif isinstance(errand, CancelJob) and errand.job in self._ids:
            self._last.pop(errand.job, None)
            self._to_cancel.append(self._ids.pop(errand.job))
            self._cancel_due = min(self._cancel_due, time.monotonic() + 0.05)  # others may follow
        elif isinstance(errand, InspectJob) and errand.job in self._ids:
            self._report({errand.job: JobStatus("ended", errand.reason)})
        elif isinstance(errand, PollJobs):
            self._poll_soon()
        elif isinstance(errand, Check):
            answer = ToFront(Checked(errand.number, self._objection(errand)))
            self._post(lambda: self._fleet.books.out.append(answer))

    def _objection(self, check: Check) -> str:
        try:
            settings = self._scheduler.settings.for_profile(check.shape.profile)
            self._scheduler.check(JobRequest(1, 1, check.shape, check.least, settings))
        except Exception as error:  # any other leaves the question to the submit
            return str(error) if isinstance(error, SubmitError | ValueError) else ""
        return ""

    def _poll_soon(self) -> None:
        self._pause_s = self._scheduler.poll_s[0]
        self._poll_due = min(self._poll_due, self._polled_at + self._pause_s)

    def _submit(self, errand: SubmitJobs) -> None:
        numbers = range(errand.first_job, errand.first_job + errand.n_jobs)
        try:
            if not self._cancel():  # or there would be more jobs than the cap allows
                raise Unavailable("earlier jobs are still to be cancelled")
            settings = self._scheduler.settings.for_profile(errand.shape.profile)
            ticket = replace(self._ticket, env=dict(settings.env or {}))
            request = JobRequest(
                errand.first_job, errand.n_jobs, errand.shape, errand.least, settings, ticket
            )
            ids = self._scheduler.submit(request)
        except Postponed as pause:
            self._queued(numbers[: len(pause.ids)], pause.ids)
            self._post(partial(self._fleet.postponed, numbers[len(pause.ids) :], pause.wait_s, str(pause)))
        except Unavailable as problem:
            self._post(partial(self._fleet.not_submitted, numbers, str(problem), ""))
        except Exception as error:
            text = (
                str(error) if isinstance(error, FarmError | ValueError) else f"Submitting failed: {error!r}"
            )
            self._post(partial(self._fleet.not_submitted, numbers, text, "SubmitError"))
        else:
            self._queued(numbers, ids)

    def _queued(self, numbers: range, ids: list[str]) -> None:
        self._ids.update(zip(numbers, ids, strict=False))
        trimmed = {job_id: self._scheduler.trimmed(job_id) for job_id in ids}
        self._post(partial(self._fleet.submitted, numbers, ids, trimmed))
        self._pause_s = self._scheduler.poll_s[0]
        self._poll_due = min(self._poll_due, time.monotonic() + self._pause_s)

    def _poll(self) -> None:
        least_s, most_s = self._scheduler.poll_s
        self._pause_s = min(most_s, 1.5 * self._pause_s)
        try:
            found = self._scheduler.status(list(self._ids.values())) if self._ids else {}
        except Exception as problem:
            self._n_silent += 1
            if self._n_silent % 20 == 3:
                self._warn(
                    f"The scheduler does not say how the jobs are doing; they are left as they are: {problem}"
                )
        else:
            self._n_silent = 0
            statuses = {number: found[job_id] for number, job_id in self._ids.items() if job_id in found}
            seen = {number: status.state + status.reason for number, status in statuses.items()}
            if seen != self._last:
                self._last, self._pause_s = seen, least_s
            self._report(statuses)
        self._polled_at = time.monotonic()
        self._poll_due = self._polled_at + self._pause_s if self._ids else math.inf

    def _report(self, statuses: dict[int, JobStatus]) -> None:
        ended = [number for number, status in statuses.items() if status.state == "ended"]
        logs = {number: self._log_tail(self._ids[number]) for number in ended[:10]}
        self._post(partial(self._fleet.polled, statuses, logs))

    def _log_tail(self, job_id: str) -> str:
        try:
            return self._scheduler.log_tail(job_id)
        except Exception as error:
            return f"Its log cannot be read: {error!r}"

    def _cancel(self, *, is_last: bool = False) -> bool:
        """Returns whether nothing is left to cancel."""
        try:
            if self._to_cancel:
                self._scheduler.cancel(self._to_cancel)
        except Exception as problem:
            self._cancel_due = time.monotonic() + 10
            if is_last:
                self._warn(f"Some jobs could not be cancelled. {problem}")
            return False
        self._to_cancel, self._cancel_due = [], math.inf
        return True

    def _cancel_all(self) -> None:
        self._to_cancel += self._ids.values()
        self._ids.clear()
        for n_left in reversed(range(_FINAL_TRIES)):
            if self._cancel(is_last=not n_left):
                break
            time.sleep(n_left and 1)
        try:
            self._scheduler.close()
        except Exception as problem:
            self._warn(f"Some jobs may be left. {problem}")
