"""Stopping a run from another process."""

import time
from pathlib import Path

from farmcore.errors import FarmError
from farmcore.runs.stored import CANCEL_FILE, CLEARED_FILE, Run
from farmcore.schedulers import Unavailable, create_scheduler


def cancel_run(folder: Path, patience_s: float = 15) -> str:
    """Stop the run in this folder, remove its jobs, and say what was done.

    A live master is asked first, since it would replace jobs that were cancelled behind its back. The request
    stays for one that does not answer, in case it wakes.
    """
    run = Run.read(folder)
    if run.state in ("running", "silent"):
        request = run.folder.write(CANCEL_FILE, b"")
        deadline = time.monotonic() + (patience_s if run.state == "running" else 0)
        while time.monotonic() < deadline and run.state == "running" and request.exists():
            time.sleep(0.1)
            run = Run.read(folder)
        if run.state == "ended" or not request.exists():
            _cancel_jobs(run)  # the master may be killed before it has got to them
            return f"Run {run.folder.name} is cancelled."
    count = _cancel_jobs(run)
    run.folder.write(CLEARED_FILE, b"")
    jobs = f"Cancelled {count:,} job{'s' * (count != 1)}." if count else "It has no jobs left."
    master = {"ended": "has ended", "killed": "was killed"}.get(run.state, "does not answer")
    return f"The master of run {run.folder.name} {master}. {jobs}"


def _cancel_jobs(run: Run) -> int:
    if run.head.scheduler == "serial":
        return 0
    scheduler = create_scheduler(run.settings, run.folder)
    if scheduler.is_local and run.state != "ended" and run.head.master.is_alive() is None:
        raise FarmError(
            f"The workers of run {run.folder.name} are on {run.head.master.host}: cancel it there."
        )
    try:
        if ids := scheduler.find_jobs():
            scheduler.cancel(ids)
    except Unavailable as error:
        raise FarmError(f"The jobs of run {run.folder.name} could not be cancelled: {error}") from error
    return len(ids)
