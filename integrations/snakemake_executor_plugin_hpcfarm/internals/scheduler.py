"""Lift the ceilings of Snakemake's scheduler, except where the user chose them.

By default it starts at most 100 jobs a second, runs an ILP solver in each round, looks at every ready and
remaining job in each round, and owes a round for every job that ends.
"""

import functools
import itertools
import sys
import threading
from typing import Any

from snakemake.jobs import Job
from snakemake.scheduling.job_scheduler import JobScheduler

from snakemake_executor_plugin_hpcfarm.internals.command_line import CommandLine, locals_of
from snakemake_executor_plugin_hpcfarm.ready import ReadyJobs


def lift(workflow: Any, command_line: CommandLine) -> None:
    """Called as the scheduler builds its executor, the one moment before its first and dearest round."""
    scheduler: Any = locals_of(JobScheduler.__init__).get("self")
    if type(scheduler) is not JobScheduler:
        return
    Job.is_pipe_or_service_input = lambda job, path: path in _pipe_or_service_inputs(job)
    chosen = workflow.scheduling_settings
    if command_line.left_alone("--max-jobs-per-timespan") and not chosen.max_jobs_per_second:
        scheduler.job_rate_limiter = None
    # The API does not tell a chosen "ilp" from its default, so there it counts as chosen.
    is_greedy = command_line.left_alone("--scheduler") or chosen.scheduler == "greedy"
    if is_greedy and not chosen.subsample and not command_line.tunes_the_scheduler():
        workflow.dag._ready_jobs = ReadyJobs(workflow.dag._ready_jobs)
        scheduler.__class__ = _Incremental
    else:
        scheduler.__class__ = _Batching


@functools.lru_cache(maxsize=1)
def _pipe_or_service_inputs(job: Any) -> set[Any]:
    """Snakemake searches all of a job's dependencies for each of its inputs, which a large merge feels."""
    dependencies = job.dag.dependencies[job].items()
    return {file for other, files in dependencies for file in other.pipe_or_service_output if file in files}


class _Batching(JobScheduler):  # type: ignore[misc]
    """One round answers all the jobs that have ended since the last."""

    def _finish_jobs(self) -> None:
        # The lock is held, so whatever asked for these rounds is seen in this one.
        while self._open_jobs.acquire(blocking=False):
            pass
        super()._finish_jobs()

    def exit_gracefully(self, *args: Any) -> None:
        # This handles SIGTERM, and takes the lock that the interrupted thread of a busy run often holds.
        threading.Thread(target=super().exit_gracefully).start()


class _Incremental(_Batching):
    """Greedy selection, at a cost that follows the jobs which became ready or start."""

    @property
    def open_jobs(self) -> list[Any]:
        """The scheduler's loop only needs to know whether there are any."""
        return list(itertools.islice(self.workflow.dag.ready_jobs, 1))

    def job_selector(self, _: object) -> list[Any]:
        ready, limiter = self.workflow.dag.ready_jobs, self.job_rate_limiter
        if newcomers := ready.newcomers():
            self._rank(newcomers)
        with self._lock:
            jobs: list[Any] = ready.take(self.resources, limiter.get_free_jobs() if limiter else sys.maxsize)
            self.update_available_resources(jobs)
        if limiter:
            limiter.register_jobs(len(jobs))
        return jobs

    def _rank(self, jobs: list[Any]) -> None:
        for job in jobs:
            job.reset_params_and_resources()
            self.validate_job(job)
        self.workflow.async_run(self.update_input_sizes(jobs))
        greedy = self._scheduler if hasattr(self._scheduler, "job_reward") else self._greedy_scheduler
        limited = [name for name, total in self.global_resources.items() if total != sys.maxsize]
        for job in jobs:
            reward = greedy.job_reward(job, self._input_sizes)
            weights = tuple(
                (name, amount) for name in limited if (amount := job.scheduler_resources.get(name))
            )
            self.workflow.dag.ready_jobs.rank(
                job, reward if isinstance(reward, tuple) else (reward,), weights
            )
