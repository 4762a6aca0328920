"""Starting a master as a process or as a job, telling whether it lives, and ending it by force."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from farmcore.detached.store import Attempt, Report, read, write
from farmcore.errors import FarmError, SubmitError
from farmcore.resources import Shape
from farmcore.runs.folder import RunFolder
from farmcore.runs.stored import Master, birth_of
from farmcore.settings import Settings

if TYPE_CHECKING:
    from farmcore.schedulers import Scheduler

_MASTER = ("-P", "-m", "farmcore.detached.master")
_FRESH_S = 10
"""A master that has reported this recently is alive, and no scheduler need be asked."""


class _Launch(msgspec.Struct, kw_only=True):
    """One of the two is set."""

    job_id: str = ""
    process: Master | None = None

    def is_alive(self) -> bool | None:
        """None unless it is a process that can be seen from here."""
        return self.process.is_alive() if self.process else None


def start(attempt: Attempt, job: Shape | None, settings: Settings, environ: Mapping[str, str] | None) -> None:
    try:
        launch = _start_process(attempt, environ) if job is None else _start_job(attempt, job, settings)
    except (FarmError, ValueError) as error:
        attempt.cancel.touch()  # a submit that timed out may have made a job all the same
        attempt.write_report(Report(state="failed", message=str(error)))
        raise
    write(attempt.launch, msgspec.json.encode(launch))


def _start_process(attempt: Attempt, environ: Mapping[str, str] | None) -> _Launch:
    write(attempt.log, b"")
    # The shell leaves at once, so the master is nobody's child: no kill of a process tree finds it.
    script = '"$@" >>"$0" 2>&1 & echo $!'
    command = ["/bin/sh", "-c", script, str(attempt.log), sys.executable, *_MASTER, str(attempt.path)]
    pid = int(subprocess.check_output(command, stdin=subprocess.DEVNULL, env=environ, start_new_session=True))
    return _Launch(process=replace(Master.this_process(), pid=pid, born=birth_of(pid)))


def _start_job(attempt: Attempt, wanted: Shape, settings: Settings) -> _Launch:
    from farmcore.schedulers import JobRequest, Unavailable

    scheduler, ordinary = _scheduler(attempt), settings.shape()
    if not scheduler.is_queued:
        raise ValueError(f"master_job needs a batch scheduler, and {scheduler.name} is none: leave it out")
    shape = wanted._replace(
        cores=wanted.cores or 1,
        queue=wanted.queue or ordinary.queue,
        account=wanted.account or ordinary.account,
        directives=wanted.directives or ordinary.directives,
    )
    settings = settings.for_profile(wanted.profile)
    command = (settings.python or sys.executable, *_MASTER, str(attempt.path))
    try:
        ids = scheduler.submit(JobRequest(0, 1, shape, shape, settings, command=command))
    except Unavailable as error:
        raise SubmitError(f"The scheduler did not take the master's job: {error}") from error
    if not ids:
        raise SubmitError("The master's job is over a limit on queued jobs: start the run again later")
    return _Launch(job_id=ids[0])


def _scheduler(attempt: Attempt) -> Scheduler:
    from farmcore.schedulers import create_scheduler

    return create_scheduler(attempt.read_plan().settings, RunFolder(attempt.path))


def has_died_here(attempt: Attempt) -> bool:
    launch = read(attempt.launch, _Launch)
    return launch is not None and launch.is_alive() is False


def check(attempt: Attempt) -> str | None:
    """None if the master is gone; else why it is silent, or "". The lease must just have been touched."""
    launch = read(attempt.launch, _Launch)
    if launch is None:
        return None
    if (is_alive := launch.is_alive()) is not None:
        return "" if is_alive else None
    silence_s = attempt.silence_s()
    if silence_s < _FRESH_S and attempt.report.exists():
        return ""
    is_overdue = silence_s > attempt.read_plan().settings.lost_after
    if not launch.process:
        return _check_job(attempt, launch.job_id, is_overdue)
    return None if is_overdue else f"No word from its master on {launch.process.host} for {silence_s:.0f} s."


def _check_job(attempt: Attempt, job_id: str, is_overdue: bool) -> str | None:
    from farmcore.schedulers import Unavailable

    try:
        job = _scheduler(attempt).status([job_id]).get(job_id)
    except Unavailable as error:
        return f"The scheduler does not answer: {error}"
    if job and job.state != "ended":
        return f"Its master's job {job_id} is {job.state}{f' ({job.reason})' if job.reason else ''}."
    # After a clean end, the last report may take a while to show on a network file system.
    if is_overdue or (job and (job.exit_code or job.cause)):
        return None
    return f"Waiting for the last report of its master's job {job_id}."


def stop(attempt: Attempt) -> str:
    """End the master where we can reach it, and say what is known of its end."""
    launch = read(attempt.launch, _Launch)
    if launch is None:
        return "Whoever started it was killed at that moment."
    if not (process := launch.process):
        return _stop_job(attempt, launch.job_id)
    if process.is_alive():
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)
        deadline = time.monotonic() + 10
        while process.is_alive() and time.monotonic() < deadline:
            time.sleep(0.02)
    return f"It was process {process.pid} on {process.host}; if that host kills daemons, use master_job."


def _stop_job(attempt: Attempt, job_id: str) -> str:
    from farmcore.schedulers import Unavailable

    scheduler = _scheduler(attempt)
    try:
        job = scheduler.status([job_id]).get(job_id)
        scheduler.cancel([job_id])
    except Unavailable as error:
        return str(error)
    return (
        f"Its job {job_id} ended: {job.reason if job else 'no reason given'}.\n{scheduler.log_tail(job_id)}"
    )


def cancel_jobs(report: Report) -> str:
    """Cancel the jobs that a dead master has left. Returns nothing, or why that failed."""
    from farmcore.cancelling import cancel_run

    try:
        if report.farm_folder:
            cancel_run(Path(report.farm_folder))
    except FarmError as error:
        return str(error)
    return ""
