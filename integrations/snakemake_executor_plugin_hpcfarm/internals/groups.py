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
    run, finish, store = JobScheduler.run, DAG.finish, DAG.store_storage_outputs
    stored: set[Any] = set()

    def noting_run(scheduler: Any, jobs: list[Any], **options: Any) -> None:
        journal.note_start(path, [member for job in jobs for member in members(job)])
        run(scheduler, jobs, **options)

    async def noting_finish(dag: Any, job: Any, **options: Any) -> Any:
        # Snakemake stores outputs only at the very end, which a job that is killed never reaches.
        for file in (file for member in members(job) for file in member.output if file.is_storage):
            if file not in dag.workflow.storage_settings.unneeded_temp_files and await file.exists_local():
                await file.store_in_storage()
                stored.add(file)
        journal.note_finish(path, members(job))
        return await finish(dag, job, **options)

    async def store_the_rest(dag: Any) -> None:
        # After a failure, that includes the temporary files which unfinished members will need.
        settings = dag.workflow.storage_settings
        unneeded = () if dag.workflow.scheduler.failed else settings.unneeded_temp_files
        settings.unneeded_temp_files = {*stored, *unneeded}
        await store(dag)

    JobScheduler.run, DAG.finish, DAG.store_storage_outputs = noting_run, noting_finish, store_the_rest


def split(scheduler: Any, group: Any, finished: list[Any]) -> tuple[Any, Any]:
    """Replace a running group by its finished members and the rest, which alone may be retried."""
    dag = group.dag
    with scheduler._lock:
        parts = _part(_Finished, group, finished), _part(_Rest, group, group.jobs - set(finished))
        for running in (scheduler.running, dag._running):
            running.discard(group)
            running.update(parts)
        dag._running.update(parts[1])  # or they would start again when a checkpoint has them grouped anew
        dag._group.update({member: part for part in parts for member in part})
        scheduler._free_resources(group)
        scheduler.update_available_resources(parts)
    return parts


def _part(kind: Any, group: Any, jobs: Collection[Any]) -> Any:
    part = kind(group.groupid, frozenset(jobs), group.global_resources)
    part._attempt, part._jobid = group.attempt, group.jobid
    part.finalize()
    return part


class _Finished(GroupJob):  # type: ignore[misc]
    restart_times = 0
    """A second attempt could rewrite files while the rest reads them."""


class _Rest(GroupJob):  # type: ignore[misc]
    async def postprocess(self, **options: Any) -> None:
        await super().postprocess(**options)
        if not options.get("error"):
            self.dag._running.difference_update(self)


if __name__ == "__main__":
    keep_journal(sys.argv.pop(1))
    snakemake.cli.main()
