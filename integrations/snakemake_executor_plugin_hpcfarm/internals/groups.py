"""Let the members of a group succeed and fail one by one, as they do under the local executor.

Snakemake takes the failure of one for that of all, and deletes all their outputs. Run as a program, this
module is Snakemake's command with a journal as its first argument.
"""

import sys
from collections.abc import Collection
from typing import Any

import snakemake.cli  # first, since Snakemake's other modules import each other in a circle
from snakemake.dag import DAG
from snakemake.jobs import GroupJob
from snakemake.scheduling.job_scheduler import JobScheduler

from snakemake_executor_plugin_hpcfarm import journal
from snakemake_executor_plugin_hpcfarm.plans import members


def keep_journal(path: str) -> None:
    """On the node. A job reaches `DAG.finish` only once its outputs have passed every check."""
    run, finish = JobScheduler.run, DAG.finish

    def noting_run(scheduler: Any, jobs: list[Any], **options: Any) -> None:
        journal.note_start(path, [member for job in jobs for member in members(job)])
        run(scheduler, jobs, **options)

    async def noting_finish(dag: Any, job: Any, **options: Any) -> Any:
        journal.note_finish(path, members(job))
        return await finish(dag, job, **options)

    JobScheduler.run, DAG.finish = noting_run, noting_finish


def split(scheduler: Any, group: Any, progress: journal.Progress) -> tuple[Any, Any]:
    """Replace a running group by its finished members, if any, and the rest, which alone may be retried."""
    dag = group.dag
    with scheduler._lock:
        done = _part(_Finished, group, progress.finished) if progress.finished else None
        rest = _part(_Rest, group, group.jobs - set(progress.finished))
        rest.untouched = progress.untouched
        parts = [done, rest] if done else [rest]
        for running in (scheduler.running, dag._running):
            running.discard(group)
            running.update(parts)
        dag._running.update(rest)  # or they would start again when a checkpoint has them grouped anew
        dag._group.update({member: part for part in parts for member in part})
        scheduler._free_resources(group)
        scheduler.update_available_resources(parts)
    return done, rest


def _part(kind: Any, group: Any, jobs: Collection[Any]) -> Any:
    part = kind(group.groupid, frozenset(jobs), group.global_resources)
    part._attempt, part._jobid = group.attempt, group.jobid
    part.finalize()
    return part


class _Finished(GroupJob):  # type: ignore[misc]
    restart_times = 0
    """A second attempt could rewrite files while the rest reads them."""


class _Rest(GroupJob):  # type: ignore[misc]
    untouched: Collection[Any] = ()

    async def postprocess(self, **options: Any) -> None:
        """The first call cleans up after the failure, and spares the members that never started.

        Their old outputs stay marked as incomplete, or the next run could take them for up to date.
        """
        jobs, self.untouched = self.jobs - set(self.untouched), ()
        if jobs:
            await _part(GroupJob, self, jobs).postprocess(**options)
        if not options.get("error"):
            self.dag._running.difference_update(self)


if __name__ == "__main__":
    keep_journal(sys.argv.pop(1))
    snakemake.cli.main()
