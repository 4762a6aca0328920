"""Keep through a failure every file that the local executor would keep.

Told that a job failed, Snakemake deletes all its outputs: also those of a group's finished members, and the
old ones of jobs that never started. Finished members are therefore reported as a job that succeeded, and the
others are spared that clean-up. Unless it is certain that nothing of the job ran, their outputs stay marked as
incomplete, so that no later run takes them for up to date.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any

from snakemake_executor_plugin_hpcfarm import internals, journal
from snakemake_executor_plugin_hpcfarm.journal import Progress
from snakemake_executor_plugin_hpcfarm.plans import members
from snakemake_executor_plugin_hpcfarm.tasks import Outcome
from snakemake_executor_plugin_hpcfarm.updates import Updates


class Salvage:
    """For one attempt at a job, made before it is submitted."""

    def __init__(self, job: Any, workflow: Any) -> None:
        self._job, self._workflow = job, workflow
        self._updates = Updates(members(job), workflow.persistence)
        self._old = _stamps(job)

    def succeeded(self) -> None:
        self._updates.discard()

    def interrupted(self, notes: str) -> None:
        """Snakemake is on its way out, and cleans up nothing. `notes` is the journal's file."""
        self._updates.release(self._progress(notes, None).finished)
        self._updates.restore()

    def failed(self, notes: str, outcome: Outcome | None, may_have_started: bool) -> tuple[Any, Any]:
        """What to report as a success, if anything, and what as the failure."""
        is_untouched = not may_have_started and self._old == _stamps(self._job)
        finished, spared = ([], members(self._job)) if is_untouched else self._progress(notes, outcome)
        if finished and self._job.restart_times >= self._job.attempt and self._is_stranded(finished):
            finished, spared = [], finished + spared
        self._updates.release(finished)
        self._updates.restore_for_snakemake(spared)
        for member in spared:
            internals.spare(member, unmark=is_untouched)
            _unprotect(member)
        if not finished:
            return None, self._job
        from snakemake_executor_plugin_hpcfarm.internals.groups import split

        return split(self._workflow.scheduler, self._job, finished)

    def _progress(self, notes: str, outcome: Outcome | None) -> Progress:
        job = self._job
        if not job.is_group():  # a job begins by removing its old outputs
            return Progress([], [job] if self._old and self._old == _stamps(job) else [])
        text = outcome.journal if outcome else journal.take(notes) if os.path.isabs(notes) else ""
        return journal.progress(text, list(job), is_whole=bool(outcome and outcome.returncode == 1))

    def _is_stranded(self, finished: list[Any]) -> bool:
        """Whether the rest needs a file that stayed on the node, where its next attempt may not run."""
        on_node = {file for member in finished for file in member.output if file.flags.get("nodelocal")}
        return any(file in on_node for member in set(self._job) - set(finished) for file in member.input)


def _stamps(job: Any) -> dict[str, tuple[int, int]]:
    stamps = {}
    for file in (file for member in members(job) for file in member.output):
        if not file.flags.get("update"):
            with suppress(OSError):
                info = os.lstat(file)
                stamps[file] = info.st_ino, info.st_ctime_ns
    return stamps


def _unprotect(job: Any) -> None:
    """Snakemake refuses to make a protected output again, even one that is marked as incomplete."""
    for top in (Path(file) for file in job.output if file.flags.get("protected")):
        for path in (top, *top.rglob("*")):
            if path.exists() and not path.is_symlink():
                path.chmod(path.stat().st_mode | stat.S_IWUSR)
