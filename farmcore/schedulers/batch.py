"""What all queueing schedulers share: the script, splitting submits, late listings and cancelling.

A subclass supplies commands, patterns and parsers. Three rules keep jobs from being lost or left:

- A failed or hung query says nothing about any job.
- A job that was never listed is unknown, not gone, until its history shows it or `late_s` has passed.
- A submit that gave no clear answer may have queued jobs. They carry this run's name, and are cancelled
  by it before the next submit and at the end.
"""

import math
import os
import re
import shlex
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from tenacity import (
    Retrying,
    retry_if_exception_type,
    stop_after_attempt,
    stop_before_delay,
    wait_exponential,
)

from farmcore.errors import SubmitError
from farmcore.resources import Shape
from farmcore.runs.folder import RunFolder
from farmcore.schedulers.base import JobRequest, JobStatus, Postponed, Unavailable
from farmcore.schedulers.commands import Outcome
from farmcore.schedulers.directives import NEVER, DirectiveScheduler
from farmcore.schedulers.files import (
    describe_log,
    last_lines,
    log_path,
    logged_exit_code,
    remove_tickets,
    write_ticket,
)
from farmcore.settings import Settings

_CANCEL_BATCH = 200
_GONE = "no longer in the queue"


@dataclass
class _Job:
    number: int
    shape: Shape
    least_s: float
    output: Path
    submitted_at: float
    seen: JobStatus | None = None
    expires_at: float = math.inf

    @property
    def has_ended(self) -> bool:
        return self.seen is not None and self.seen.state == "ended"


class _LimitReached(Exception):
    """Fewer jobs may be accepted."""


class BatchScheduler(DirectiveScheduler):
    cancel_command: ClassVar[tuple[str, ...]]

    job_id: ClassVar[str]
    """Finds the new job's id, as group 1, in what the submit command prints. The last match counts."""

    job_limit: ClassVar[str] = NEVER
    """Matches a submit that was refused because the user has too many jobs."""

    array_limit: ClassVar[str] = NEVER
    """Matches a submit that was refused because the array is too long."""

    already_gone: ClassVar[str] = NEVER
    """Matches a cancel that failed only because some of its jobs had ended."""

    index_separator: ClassVar[str] = ""
    """Between an array's id and a job's index."""

    late_s: float = 30
    """How long a new job may be missing from listings."""

    max_array: int = 1000
    """Halved whenever the site refuses an array as too long."""

    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        super().__init__(settings, folder)
        self._jobs: dict[str, _Job] = {}
        self._strays_possible = False
        self._history_after = 0.0
        self._stuck: set[str] = set()
        # What refusals have taught must outlast a `Postponed`, or the same would be tried for ever.
        self._resume_size = 0
        self._too_long: set[Shape] = set()

    @abstractmethod
    def run_submit(self, request: JobRequest, name: str, script: Path) -> Outcome:
        """Submit the script under this job name: as an array, if the request is for several jobs."""

    @abstractmethod
    def listing(self, wholes: Sequence[str]) -> dict[str, JobStatus]:
        """The jobs of these arrays that the controller knows, from one query. Raises `Unavailable`."""

    @abstractmethod
    def named(self, name: str) -> list[str]:
        """The user's live jobs of this name. Raises `Unavailable`."""

    def element(self, array_id: str, index: int) -> str:
        """The id of one job of an array."""
        return f"{array_id}{self.index_separator}{index}"

    def whole(self, job_id: str) -> str:
        """The id of the array that a job belongs to, or the job's own."""
        return job_id.partition(self.index_separator)[0] if self.index_separator else job_id

    def single(self, new_id: str) -> str:
        """The id of a job that is in no array, from what `job_id` found."""
        return new_id

    def history(self, wholes: Sequence[str]) -> dict[str, JobStatus]:
        """How the jobs of these arrays ended, as far as the accounting knows."""
        return {}

    def submit(self, request: JobRequest) -> list[str]:
        request = self.fitted(request)
        write_ticket(self.folder, request)
        with suppress(Unavailable):
            self._cancel_strays()
        ids: list[str] = []
        size, self._resume_size = self._resume_size or request.count, 0
        while len(ids) < request.count:
            size = min(size, self.max_array, request.count - len(ids))
            try:
                ids += self._submit_array(request.part(len(ids), size))
            except _LimitReached:
                if size == 1:
                    break
                size //= 2
            except Postponed as pause:
                pause.ids, self._resume_size = ids, size * (size < request.count - len(ids))
                raise
            except Unavailable, SubmitError:
                if not ids:
                    raise
                break  # the caller must learn of the jobs so far; its next submit meets the error again
        return ids

    def trimmed(self, job_id: str) -> Shape:
        return self._jobs[job_id].shape

    def _submit_array(self, request: JobRequest) -> list[str]:
        is_rounded = 0 < request.least.walltime_s < request.shape.walltime_s
        if is_rounded and request.shape in self._too_long:
            return self._submit_unrounded(request)
        try:
            script = self.script(request)
        except ValueError as error:
            raise SubmitError(str(error)) from None
        path = self.folder.write(f"job-{request.first_job}.sh", os.fsencode(script))
        path.chmod(0o700)
        name = self.job_name + "-command" * bool(request.command)
        self.pace()
        with self.handed_over(request, script, path) as file:
            was_possible, self._strays_possible = self._strays_possible, True
            outcome = self.run_submit(request, name, file)
        found = re.findall(self.job_id, outcome.out, re.MULTILINE)
        if outcome.code == 0 and found:
            self._strays_possible = was_possible
            return self._record(request, found[-1])
        if self.is_temporary(outcome):
            raise Unavailable(str(outcome))
        if outcome.code:
            self._strays_possible = was_possible
            self._check_limits(outcome, request)
            if is_rounded and "limit" in outcome.text.lower():
                self._too_long.add(request.shape)
                return self._submit_unrounded(request)
        problem = "refused the job" if outcome.code else "gave no job id that can be read"
        raise SubmitError(
            f"{self.name} {problem}. {outcome}{self.advice(outcome)}\n\nThe script, {path}:\n{script}"
        )

    def _submit_unrounded(self, request: JobRequest) -> list[str]:
        """Not every queue tells its time limit, which may lie between what the calls need and what was asked."""
        shape = request.shape._replace(walltime_s=request.least.walltime_s)
        ids = self._submit_array(replace(request, shape=shape))
        self._note_too_long(request.shape, shape)
        return ids

    def _note_too_long(self, refused: Shape, shape: Shape) -> None:
        self._too_long.add(refused)
        self.note_once(f"{self.name} refuses a job of {refused}, so jobs ask for {shape}")

    def is_job_limit(self, outcome: Outcome, count: int) -> bool:
        return bool(re.search(self.job_limit, outcome.text))

    def advice(self, outcome: Outcome) -> str:
        """What to try after this refusal, as text that starts a new line."""
        return ""

    def has_live_jobs(self) -> bool:
        return not all(job.has_ended for job in self._jobs.values())

    def _check_limits(self, outcome: Outcome, request: JobRequest) -> None:
        if request.count > 1 and re.search(self.array_limit, outcome.text):
            self.max_array = request.count // 2
            raise _LimitReached
        if self.is_job_limit(outcome, request.count):
            raise _LimitReached

    def _record(self, request: JobRequest, new_id: str) -> list[str]:
        ids = []
        for offset in range(request.count):
            index = self.first_index + offset
            ids.append(self.element(new_id, index) if request.count > 1 else self.single(new_id))
            output = self.folder.logs / (self.output_name(request) + f"-{index}" * (request.count > 1))
            self._jobs[ids[-1]] = _Job(
                request.first_job + offset, request.shape, request.least.walltime_s, output, time.monotonic()
            )
        return ids

    def status(self, ids: Sequence[str]) -> dict[str, JobStatus]:
        jobs = {job_id: self._jobs.get(job_id) for job_id in ids}
        result = {job_id: job.seen for job_id, job in jobs.items() if job and job.seen and job.has_ended}
        asked = [job_id for job_id in ids if job_id not in result]
        listed = self.listing(self._wholes(asked)) if asked else {}
        past = self._recall([job_id for job_id in asked if job_id not in listed])
        for job_id in asked:
            if status := self._judge(job_id, listed.get(job_id) or past.get(job_id)):
                result[job_id] = status
        return result

    def _recall(self, ids: Sequence[str]) -> dict[str, JobStatus]:
        """Accounting only adds detail, so one that is off or slow is left alone for a while."""
        if ids and time.monotonic() >= self._history_after:
            try:
                return self.history(self._wholes(ids))
            except Unavailable:
                self._history_after = time.monotonic() + 600
        return {}

    def _judge(self, job_id: str, status: JobStatus | None) -> JobStatus | None:
        job = self._jobs.get(job_id)
        if job is None:
            return status or JobStatus("ended", _GONE)
        if status is None:
            code, now = logged_exit_code(log_path(self.folder, job.number)), time.monotonic()
            if code is None and not job.seen and now - job.submitted_at < self.late_s:
                return None
            status = JobStatus("ended", _GONE, "walltime" if now >= job.expires_at else "", code)
        elif job.seen and job.seen.state != "pending" and status.state == "pending":
            status = JobStatus("ended", "put back in the queue", "preempted")
            self.mark_stuck(job_id)
        job.seen = status
        job.expires_at = math.inf if status.seconds_left is None else time.monotonic() + status.seconds_left
        return status

    def mark_stuck(self, job_id: str) -> None:
        """Note a job that is reported as ended but stays in the queue until it is cancelled."""
        self._stuck.add(job_id)

    def _wholes(self, ids: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(map(self.whole, ids)))

    def find_jobs(self) -> list[str]:
        return self.named(self.job_name) + self.named(f"{self.job_name}-command")

    def cancel(self, ids: Sequence[str]) -> None:
        targets = self._targets(ids)
        retrying = Retrying(
            retry=retry_if_exception_type(Unavailable),
            stop=stop_after_attempt(3) | stop_before_delay(30),
            wait=wait_exponential(0.5),
            reraise=True,
        )
        for start in range(0, len(targets), _CANCEL_BATCH):
            try:
                retrying(self._cancel_batch, targets[start : start + _CANCEL_BATCH])
            except Unavailable as error:
                by_hand = "\n".join(map(shlex.join, self.cancel_argvs(targets[start:])))
                raise Unavailable(
                    f"Jobs could not be cancelled: {error}\nCancel them by hand:\n{by_hand}"
                ) from None
        self._stuck.difference_update(ids)

    def cancel_argvs(self, ids: Sequence[str]) -> list[list[str]]:
        return [[*self.cancel_command, *ids]]

    def _targets(self, ids: Sequence[str]) -> list[str]:
        """The ids, with one for a whole array in place of its jobs where no other of them is wanted."""
        doomed, members = set(ids), defaultdict(list)
        for job_id, job in self._jobs.items():
            members[self.whole(job_id)].append(job_id in doomed or job.has_ended)
        finished = {whole for whole, flags in members.items() if all(flags)}
        return list(dict.fromkeys(whole if (whole := self.whole(i)) in finished else i for i in ids))

    def _cancel_batch(self, ids: Sequence[str]) -> None:
        for argv in self.cancel_argvs(ids):
            if self.cancel_failed(outcome := self.run(argv), ids):
                raise Unavailable(str(outcome))

    def cancel_failed(self, outcome: Outcome, ids: Sequence[str]) -> bool:
        harmless = re.search(self.already_gone, outcome.text) and not self.is_temporary(outcome)
        return bool(outcome.code) and not harmless

    def _cancel_strays(self) -> None:
        strays = list(self._stuck)
        if self._strays_possible:
            ours = set(map(self.whole, self._jobs))
            strays += [job_id for job_id in self.named(self.job_name) if self.whole(job_id) not in ours]
        if strays:
            self.cancel(strays)

    def log_tail(self, job_id: str) -> str:
        if not (job := self._jobs.get(job_id)):
            return f"The log of job {job_id} is in {self.folder.logs}."
        text = describe_log(log_path(self.folder, job.number), self.why_no_log())
        with suppress(OSError):
            if lines := last_lines(job.output):
                text += f"\nThe scheduler's own output, {job.output}, ends:\n{lines}"
        return text

    def close(self) -> None:
        remove_tickets(self.folder)
        try:
            self._cancel_strays()
        except Unavailable as error:
            self.warn(f"Jobs named {self.job_name} may be left; end them with `hpcfarm cancel`. {error}")
