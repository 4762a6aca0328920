"""Choose the fastest way to run a job that is known to give Snakemake's result."""

import functools
import os
import shlex
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from snakemake_interface_executor_plugins.settings import ExecMode, SharedFSUsage
from snakemake_interface_executor_plugins.utils import format_cli_arg

from snakemake_executor_plugin_hpcfarm import internals
from snakemake_executor_plugin_hpcfarm.tasks import Fork, Plain, Shell, Task
from snakemake_executor_plugin_hpcfarm.variables import Changes

if TYPE_CHECKING:
    from snakemake_executor_plugin_hpcfarm.executor import Executor

_FOR_A_FORK = SharedFSUsage.SOURCES, SharedFSUsage.SOURCE_CACHE, SharedFSUsage.PERSISTENCE


def members(job: Any) -> list[Any]:
    return list(job) if job.is_group() else [job]


class Planner:
    def __init__(self, executor: Executor, path: str, why: str, say: Callable[[str], None]) -> None:
        """`path` is the fastest that may be used, and `why` the reason if that is not the shell."""
        self._executor, self._workflow = executor, executor.workflow
        self._shares_files = executor.shares(SharedFSUsage.INPUT_OUTPUT)
        self._here, self._start_folder = os.getcwd(), _start_folder(executor)
        self._say = say
        if self._workflow.remote_execution_settings.precommand:
            path, why = "plain", "--precommand is set"
        elif not executor.shares(*_FOR_A_FORK):
            path, why = "plain", "the nodes do not share the workflow's sources and state"
        elif path == "shell" and not executor.shares(*SharedFSUsage.all()):
            path, why = "fork", "the file system is not fully shared"
        self._path, self._why = path, why
        if path != "plain":
            from snakemake_executor_plugin_hpcfarm.internals.commands import Commands

            self._commands = Commands(self._workflow)

    def plan(self, job: Any, cores: int, changes: Changes) -> Task:
        """For a job that is about to be submitted with this many cores."""
        journal = self._journal(job)
        way, how = self._choose(job, self._executor.cores or _cores_to_claim(job, cores), bool(journal))
        self._say(f"{job.name} runs {how}")
        inputs = self._paths(job.get_wait_for_files()) if self._shares_files else []
        products = self._paths([file for member in members(job) for file in member.products()])
        latency_s = self._workflow.execution_settings.latency_wait
        return Task(way, self._start_folder, changes, inputs, products, latency_s, journal)

    def required(self, job: Any) -> list[str]:
        """The files for which Snakemake would stop everything and wait, once told that the job succeeded."""
        excused = ("touch", "pipe", "service", *(("temp",) if job.is_group() else ()))
        files = [file for member in members(job) for file in member.products(include_logfiles=False)]
        return self._paths([file for file in files if not any(map(file.flags.get, excused))])

    def _paths(self, files: list[Any]) -> list[str]:
        """Plain absolute paths of those that both sides see. Snakemake knows where copies of storage are."""
        files = [file for file in files if self._shares_files and not _is_elsewhere(file)]
        return [os.path.join(self._here, str.__str__(file)) for file in files]

    def _journal(self, job: Any) -> str:
        """A new file's name for a group: where we can read it if the node dies, or else on the node."""
        if not job.is_group() or internals.problem():
            return ""
        name, is_shared = f"{uuid.uuid4().hex}.group", self._executor.shares(SharedFSUsage.PERSISTENCE)
        return os.path.abspath(f"{self._workflow.persistence.path}/{name}") if is_shared else name

    def _choose(self, job: Any, cores: int, has_journal: bool) -> tuple[Fork | Plain, str]:
        """The way, and its description."""
        if self._path == "plain":
            return self._plain(job, cores, has_journal), f"by Snakemake's own command, because {self._why}"
        if self._path == "fork":
            why = self._why
        elif job.is_group():
            why = "it is a group"
        elif job.threads > cores:
            why = f"its threads are cut to {cores}"
        elif doubt := self._commands.doubt(job):
            why = f"it {doubt}"
        elif shell := self._commands.render(job):
            return self._fork(job, cores, shell), "directly in a shell"
        else:
            why = "its command is very long"
        return self._fork(job, cores, None), f"in a fork of a warm Snakemake, because {why}"

    def _plain(self, job: Any, cores: int, has_journal: bool) -> Plain:
        options = shlex.join(
            [*self._options(), "--cores", str(cores), "--quiet", "progress", "rules", "host"]
        )
        command = self._requote(self._executor.format_job_exec(job))
        if has_journal:
            command = command.replace('"$0" -m snakemake ', f'"$0" -m {internals.__name__}.groups "$1" ', 1)
        return Plain(f"{command} {options}")

    def _fork(self, job: Any, cores: int, shell: Shell | None) -> Fork:
        return Fork(
            argv=self._argv,
            cores=cores,
            targets=[(spec.rulename, dict(spec.wildcards_dict)) for spec in job.get_target_spec()],
            attempt=job.attempt,
            group_id=job.jobid if job.is_group() else None,
            unneeded_temp_files=[
                str.__str__(file) for file in self._workflow.dag.get_unneeded_temp_files(job)
            ],
            conda=sorted({conda for member in members(job) if (conda := self._commands.conda(member))}),
            shell=shell,
        )

    def _options(self) -> list[str]:
        options = ["--scheduler", "greedy"]
        # Only these outrank a rule's `retries:`, which the node would otherwise use up as well.
        options += ["--preemptible-rules", "--preemptible-retries", "0"]
        # Snakemake leaves this out, and its job would then follow a `workdir:` that the user has overridden.
        if self._workflow.overwrite_workdir and self._workflow.storage_settings.assume_common_workdir:
            options += ["--directory", self._workflow.workdir_init]
        if (cached := self._workflow.workflow_settings.cache) is not None and not cached:
            options.append("--cache")  # likewise left out when it names no rules
        if self._workflow.execution_settings.keep_going:
            options.append("--keep-going")  # for the other members of a group
        return options

    @functools.cached_property
    def _argv(self) -> tuple[str, ...]:
        """What all jobs' commands have in common."""
        general = self._workflow.spawned_job_args_factory.general_args(self._executor.common_settings)
        mode = "--mode", ExecMode.REMOTE.item_to_choice()
        snakefile = "--snakefile", self._executor.get_snakefile()
        return *snakefile, *shlex.split(self._requote(general)), *mode, *self._options()

    def _requote(self, command: str) -> str:
        """Snakemake quotes `--config` for Python, so a shell would choke on or expand some values."""
        entries = self._workflow.config_settings.config_args
        quoted = format_cli_arg("--config", entries)
        return command.replace(quoted, shlex.join(["--config", *entries]), 1) if entries else command


def _is_elsewhere(file: Any) -> bool:
    return bool(getattr(file, "is_storage", False) or getattr(file, "flags", {}).get("nodelocal"))


def _cores_to_claim(job: Any, cores: int) -> int:
    """The ends of a pipe or service must run together, even on fewer cores than they have threads."""
    is_joined = job.is_group() and any(member.is_pipe or member.is_service for member in job)
    return max(cores, job.threads) if is_joined else cores


def _start_folder(executor: Executor) -> str | None:
    """Where Snakemake starts on a node; None for a job that brings its sources and needs no shared folder."""
    workflow = executor.workflow
    is_shared = workflow.storage_settings.assume_common_workdir or executor.shares(SharedFSUsage.SOURCES)
    return (
        workflow.workdir_init
        if is_shared or not workflow.remote_execution_settings.job_deploy_sources
        else None
    )
