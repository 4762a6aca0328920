"""Turn Snakemake's jobs into calls on a farm."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from snakemake.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

from farmcore import (
    Farm,
    FarmError,
    Options,
    Resources,
    Settings,
    scheduler_name,
    scheduler_traits,
)
from snakemake_executor_plugin_hpcfarm import internals, node
from snakemake_executor_plugin_hpcfarm.flags import PATHS, farm_arguments
from snakemake_executor_plugin_hpcfarm.needs import resources_of
from snakemake_executor_plugin_hpcfarm.news import News
from snakemake_executor_plugin_hpcfarm.node import warm
from snakemake_executor_plugin_hpcfarm.plans import Planner
from snakemake_executor_plugin_hpcfarm.preflight import check_rules
from snakemake_executor_plugin_hpcfarm.reporter import Flight, Reporter
from snakemake_executor_plugin_hpcfarm.salvage import Salvage
from snakemake_executor_plugin_hpcfarm.sizing import Sizing
from snakemake_executor_plugin_hpcfarm.tasks import Fork
from snakemake_executor_plugin_hpcfarm.variables import Changes

if TYPE_CHECKING:
    from snakemake_executor_plugin_hpcfarm.executor import Executor

_AT_ONCE = 25
"""Jobs that are submitted together, which saves thread switches."""

_UNLIMITED = 5000
"""The batch jobs that `--jobs unlimited` allows."""


class Dispatcher:
    """The farm starts with the first job, so that it sees what `onstart` has done."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._workflow, self._logger = executor, executor.workflow, executor.logger
        self._arguments = farm_arguments(executor.executor_settings)
        self._typed: dict[str, Any] = {}
        self._farm: Farm | None = None
        self._slot_setup: Callable[[], None] | None = None
        self._options = functools.lru_cache(maxsize=1024)(self._new_options)
        self._say_once = functools.cache(lambda text: self._logger.info(f"hpcfarm: {text}."))
        path, why = self._lift_ceilings()
        try:
            self._settings = Settings.load(**self._arguments)
            self._scheduler = "" if self._settings.via else scheduler_name(self._settings)
        except (ValueError, TypeError) as error:
            raise WorkflowError(f"hpcfarm: {error}") from None
        if self._scheduler == "serial":
            path, why = "plain", "the scheduler is serial"
        self._planner = Planner(executor, path, why, self._say_once)

    def run(self, jobs: list[Any]) -> None:
        if not self._farm:
            self._start(jobs)
        changes = Changes.since_start(self._executor.envvars())
        jobs = sorted(jobs, key=lambda job: -job.priority)
        for start in range(0, len(jobs), _AT_ONCE):
            registered = [self._register(job, changes) for job in jobs[start : start + _AT_ONCE]]
            for flight, wanted in filter(None, registered):
                self._submit(flight, wanted)

    def close(self) -> None:
        """End the farm. Jobs that are still out, after Ctrl-C or an error of Snakemake's, are killed."""
        farm, self._farm = self._farm, None
        if not farm:
            return
        try:
            self._reporter.stop()
        finally:
            self._news.is_ending = True
            if self._reporter.flights:
                farm.cancel()
            farm.shutdown(cancel_futures=True)
            self._news.close()
        for flight in self._reporter.flights:
            flight.salvage.interrupted(flight.task.journal)
        if usage := farm.status().usage:
            self._logger.info(f"hpcfarm: {usage}")

    def _lift_ceilings(self) -> tuple[str, str]:
        """Returns the fastest path that may be used, and why it is no faster."""
        path = getattr(self._executor.executor_settings, "path", None) or PATHS[0]
        if path not in PATHS:
            raise WorkflowError(f"hpcfarm: path={path!r} must be one of {', '.join(PATHS)}")
        if problem := internals.problem():
            self._logger.warning(f"hpcfarm: {problem}, so jobs start slowly. Look for a newer hpcfarm.")
            return "plain", "this Snakemake is unknown"
        from snakemake_executor_plugin_hpcfarm.internals import command_line, scheduler

        typed = command_line.CommandLine()
        self._typed, self._arguments = typed.values, typed.tables() | self._arguments
        scheduler.lift(self._workflow, typed)
        return path, "" if path == PATHS[0] else f"--hpcfarm-path is {path}"

    def _start(self, jobs: list[Any]) -> None:
        given = self._settings.given()
        defaults: dict[str, Any] = {"progress": False}
        if scheduler_traits(self._scheduler or self._settings.scheduler).is_queued:
            n_jobs = self._workflow.resource_settings.nodes
            defaults["max_jobs"] = self._settings.allowed_jobs(
                _UNLIMITED if n_jobs == sys.maxsize else n_jobs
            )
        self._reporter, self._news = Reporter(self._executor, self._say_once), News(self._logger)
        try:
            self._farm = Farm(**{name: defaults[name] for name in defaults.keys() - given}, **self._arguments)
            self._farm.subscribe(self._news)
            largest = self._farm.largest()
        except (FarmError, ValueError) as error:
            raise WorkflowError(f"hpcfarm: {error}") from None
        scheduler = self._scheduler or self._farm.status().scheduler
        self._sizing = Sizing(scheduler, largest, self._settings.cores or 1, self._typed, self._say_once)
        check_rules(self._workflow.dag, jobs, self._sizing, self._farm)

    def _register(self, job: Any, changes: Changes) -> tuple[Flight, Resources] | None:
        """Log the job and mark its outputs as incomplete. A job that cannot be asked for fails instead."""
        salvage = Salvage(job, self._workflow)
        try:
            wanted = self._sizing.translate(resources_of(job))
        except ValueError as error:
            salvage.failed("", None, may_have_started=False)
            self._reporter.fail(job, f"The job was not started: {error}.")
            return None
        task = self._planner.plan(job, wanted.cores or 1, changes)
        self._executor.run_job_pre(job)
        self._executor.report_job_submission(SubmittedJobInfo(job))
        return Flight(job, task, self._planner.required(job), salvage), wanted

    def _submit(self, flight: Flight, wanted: Resources) -> None:
        job, task = flight.job, flight.task
        if not self._slot_setup and isinstance(task.way, Fork):
            self._slot_setup = functools.partial(warm.prepare, task, task.way, self._executor.cores)
        self._reporter.follow(
            flight, lambda: self._options(job.name, wanted, job.priority).submit(node.run, task)
        )

    def _new_options(self, label: str, wanted: Resources, priority: float) -> Options:
        assert self._farm
        # Snakemake owns retries: it cleans up after the failed attempt, and recomputes the resources.
        return self._farm.options(
            label=label, needs=wanted, priority=priority, retries=0, slot_setup=self._slot_setup
        )
