"""Turn Snakemake's jobs into calls on a farm."""

import functools
import shlex
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from snakemake.exceptions import InputFunctionException, WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

from farmcore import CallFuture, Farm, FarmError, Options, Resources, Settings, scheduler_name
from snakemake_executor_plugin_hpcfarm import internals, node
from snakemake_executor_plugin_hpcfarm.flags import PATHS, farm_arguments
from snakemake_executor_plugin_hpcfarm.needs import needs, resources_of, slurm_names
from snakemake_executor_plugin_hpcfarm.news import News
from snakemake_executor_plugin_hpcfarm.plans import Planner, members
from snakemake_executor_plugin_hpcfarm.reporter import Flight, Reporter
from snakemake_executor_plugin_hpcfarm.tasks import Task
from snakemake_executor_plugin_hpcfarm.updates import Updates
from snakemake_executor_plugin_hpcfarm.variables import Changes

if TYPE_CHECKING:
    from snakemake_executor_plugin_hpcfarm.executor import Executor

_AT_ONCE = 25
"""Jobs that are prepared and submitted together, which saves event loops and thread switches."""

_ON_THIS_MACHINE = ("local", "serial")
_WITHOUT_QUEUE = (*_ON_THIS_MACHINE, "ssh", "mpi")

# The Slurm plug-in's flags that shape or place a job, with the sbatch option for each.
_SLURM_FLAGS = {
    "slurm_qos": "--qos",
    "slurm_reservation": "--reservation",
    "slurm_exclude_failed_nodes": "--exclude",
}


class Dispatcher:
    """The farm starts with the first job, so that it sees what `onstart` has done."""

    def __init__(self, executor: "Executor") -> None:
        self._executor, self._workflow, self._logger = executor, executor.workflow, executor.logger
        self._arguments = farm_arguments(executor.executor_settings)
        self._typed: dict[str, Any] = {}
        self._farm: Farm | None = None
        self._ignored: set[str] = set()
        self._options = functools.lru_cache(maxsize=1024)(self._new_options)
        path, why = self._lift_ceilings()
        try:
            self._settings = Settings.load(**self._arguments)
            self._scheduler = "" if self._settings.via else scheduler_name(self._settings)
        except (ValueError, TypeError) as error:
            raise WorkflowError(f"hpcfarm: {error}") from None
        if self._scheduler == "serial":
            path, why = "plain", "the scheduler is serial"
        self._planner = Planner(executor, path, why)

    def run(self, jobs: list[Any]) -> None:
        if not self._farm:
            self._start()
        changes = Changes.since_start(self._executor.envvars())
        jobs = sorted(jobs, key=lambda job: -job.priority)
        for start in range(0, len(jobs), _AT_ONCE):
            self._submit(jobs[start : start + _AT_ONCE], changes)

    def close(self) -> None:
        """End the farm. Jobs that are still out, after Ctrl-C or an error of Snakemake's, are killed."""
        farm, self._farm = self._farm, None
        if not farm:
            return
        try:
            self._reporter.stop()
        finally:
            if self._reporter.flights:
                farm.cancel()
            farm.shutdown(cancel_futures=True)
        for flight in self._reporter.flights:
            flight.updates.restore()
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

    def _start(self) -> None:
        given = self._settings.given()
        defaults: dict[str, Any] = {"progress": False}
        if self._scheduler not in _WITHOUT_QUEUE:
            defaults["max_jobs"] = self._settings.allowed_jobs(self._workflow.resource_settings.nodes)
        self._reporter = Reporter(self._executor)
        try:
            self._farm = Farm(**{name: defaults[name] for name in defaults.keys() - given}, **self._arguments)
            self._farm.subscribe(News(self._logger))
            self._most_cores = self._farm.largest().cores
        except (FarmError, ValueError) as error:
            raise WorkflowError(f"hpcfarm: {error}") from None
        self._scheduler = self._scheduler or self._farm.status().scheduler
        self._directives = self._slurm_flags() if self._scheduler == "slurm" else ()
        self._check_rules()

    def _slurm_flags(self) -> tuple[str, ...]:
        """A profile for the Slurm plug-in may hold these, and Snakemake takes them if that is installed."""
        if isinstance(self._typed.get("slurm_partition_config"), str):
            raise WorkflowError(
                "hpcfarm cannot honour --slurm-partition-config: give rules a slurm_partition."
            )
        values = {option: self._typed.get(name) for name, option in _SLURM_FLAGS.items()}
        return tuple(f"{option}={shlex.quote(v)}" for option, v in values.items() if isinstance(v, str))

    def _check_rules(self) -> None:
        """Refuse now what would be refused hours into the run, judging each rule by one of its jobs."""
        jobs = {job.rule.name: job for job in self._workflow.dag.needrun_jobs() if not job.is_local}
        for name, job in jobs.items():
            try:
                with suppress(InputFunctionException, WorkflowError):  # they may need files yet to be made
                    self._needs(job)
            except ValueError as error:
                raise WorkflowError(f"hpcfarm: in rule {name}, {error}.") from None

    def _needs(self, job: Any) -> Resources:
        resources = resources_of(job)
        if self._scheduler != "slurm" and (names := slurm_names(resources)):
            if self._scheduler not in _ON_THIS_MACHINE:
                raise ValueError(
                    f"the resource {names[0]} is for Slurm, but the scheduler is {self._scheduler}: put its "
                    "equivalent in a profile of hpcfarm.toml, and name that in the resource hpcfarm_profile"
                )
            for name in sorted(set(names) - self._ignored):
                self._logger.warning(f"hpcfarm: the resource {name} has no effect on local workers.")
            self._ignored.update(names)
            resources = {name: value for name, value in resources.items() if name not in names}
        return _needs(tuple(resources.items()), self._most_cores, self._settings.cores or 1, self._directives)

    def _submit(self, jobs: list[Any], changes: Changes) -> None:
        """What stops the local executor before a job starts, such as a protected output, stops the run here too."""
        wanted, tasks = {}, {}
        for job in jobs:
            try:
                wanted[job] = self._needs(job)
            except ValueError as error:
                self._refuse(job, error)
            else:
                tasks[job] = self._planner.plan(job, wanted[job].cores or 1, changes)
                self._executor.run_job_pre(job)
        self._planner.prepare(tasks)
        flights = [self._register(job, task) for job, task in tasks.items()]
        for job, flight in zip(tasks, flights, strict=True):
            try:
                future = self._options(job.name, wanted[job], job.priority).submit(node.run, flight.task)
            except (ValueError, FarmError) as error:
                (future := CallFuture()).set_exception(error)
            self._reporter.follow(flight, future)

    def _register(self, job: Any, task: Task) -> Flight:
        info = SubmittedJobInfo(job)
        self._executor.report_job_submission(info)
        return Flight(
            info, task, self._planner.required(job), Updates(members(job), self._workflow.persistence)
        )

    def _refuse(self, job: Any, error: ValueError) -> None:
        Updates(members(job), self._workflow.persistence).restore_for_snakemake()
        self._reporter.fail(SubmittedJobInfo(job), f"The job was not started: {error}.")

    def _new_options(self, label: str, wanted: Resources, priority: float) -> Options:
        assert self._farm
        # Snakemake owns retries: it cleans up after the failed attempt, and recomputes the resources.
        return self._farm.options(label=label, needs=wanted, priority=priority, retries=0)


@functools.lru_cache(maxsize=1024)
def _needs(
    resources: tuple[tuple[str, Any], ...], most_cores: int, ordinary_cores: int, directives: tuple[str, ...]
) -> Resources:
    wanted = needs(dict(resources), most_cores, ordinary_cores)
    return replace(wanted, directives=(*wanted.directives, *directives))
