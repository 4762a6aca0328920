"""Snakemake's own command on a node, cut in three: import, parse the Snakefile, and run one job."""

import functools
import gc
import importlib
import logging
import os
import platform
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from snakemake_executor_plugin_hpcfarm.internals import problem
from snakemake_executor_plugin_hpcfarm.tasks import CondaEnv, Fork, Shell

BASH = shutil.which("bash") or "sh"

# What Snakemake would otherwise import anew in every job.
_LATE_IMPORTS = ("graphlib", "snakemake.executors.local", "snakemake.executors.touch", "snakemake.spawn_jobs")

SAME, DIFFERENT = 100, 101
"""The exit statuses of a comparison. Its output ends with a zero byte, and a line on what differs."""


class Job(NamedTuple):
    fork: Fork
    """If it has a `shell`, that is compared with this parse's, and nothing is run."""
    activations: dict[str, str]
    """The shell code that activates each conda environment."""
    journal: str


type Execute = Callable[[Job], bool]


def load(environments: list[CondaEnv]) -> None:
    """In the slot: do once what does not depend on the Snakefile."""
    _argument_parser()
    if environments:
        from snakemake.deployment.conda import Conda
        from snakemake.exceptions import WorkflowError

        # It runs `conda info` and keeps the answer. If conda is not on this PATH, each job asks for itself.
        with suppress(WorkflowError):
            Conda(prefix_path=environments[0].base)


@functools.cache
def _argument_parser() -> Any:
    gc.disable()  # imports make much that lives and little that dies
    try:
        if why := problem():
            raise RuntimeError(f"On {os.uname().nodename}, {why}. Use --hpcfarm-path plain.")
        for name in _LATE_IMPORTS:
            importlib.import_module(name)
        platform.platform()  # Snakemake asks in every job, and the first answer takes a subprocess
        return importlib.import_module("snakemake.cli").get_argument_parser()
    finally:
        gc.freeze()
        gc.enable()


def parse_arguments(argv: tuple[str, ...]) -> Any:
    sys.argv = ["snakemake", *argv]
    return _argument_parser().parse_args(argv)


def parse_then[T](arguments: Any, parsed: Callable[[], T], serve: Callable[[T, Execute], bool]) -> bool:
    """Parse the Snakefile, and call `parsed` and `serve` where Snakemake would execute it. Once in a process."""
    from snakemake.cli import args_to_api
    from snakemake.workflow import Workflow

    execute, results, before = Workflow.execute, [], _variables()

    def pause(workflow: Any, **plugins: Any) -> None:
        Workflow.execute, found = execute, parsed()
        workflow._snakemake_tmp_dir.cleanup()  # unused on a shared file system, and nobody would remove it
        changed = {name for name, _ in before ^ _variables()}
        results.append(serve(found, functools.partial(_execute, workflow, plugins, changed)))

    Workflow.execute, Workflow._rundir = pause, os.getcwd()
    return bool(args_to_api(arguments, _argument_parser())) and all(results)


def _variables() -> set[tuple[str, tuple[str, ...]]]:
    """Without the repeats in a PATH that both the main process and this parse have added to."""
    return {(name, tuple(dict.fromkeys(value.split(":")))) for name, value in os.environ.items()}


def _execute(workflow: Any, plugins: dict[str, Any], changed_variables: set[str], job: Job) -> bool:
    """Set what `get_job_args` puts on the command line, and go on where `parse_then` paused."""
    from snakemake.exceptions import print_exception
    from snakemake_interface_executor_plugins.utils import TargetSpec

    fork = job.fork
    workflow.dag_settings.target_jobs = [TargetSpec(*target) for target in fork.targets]
    workflow.dag_settings.allowed_rules = {rule for rule, _ in fork.targets}
    workflow.execution_settings.attempt = fork.attempt
    workflow.execution_settings.use_threads = fork.group_id is None
    workflow.group_settings.local_groupid = fork.group_id or workflow.group_settings.local_groupid
    workflow.storage_settings.unneeded_temp_files = set(fork.unneeded_temp_files)
    workflow.scheduling_settings.max_jobs_per_timespan = None  # its timer holds up the exit for a second
    if not workflow.output_settings.verbose:
        _quieten()
    if fork.shell:
        _compare_instead(workflow, fork.shell, changed_variables)
    if job.journal:
        from snakemake_executor_plugin_hpcfarm.internals.groups import keep_journal

        keep_journal(job.journal)
    if job.activations:
        _use_activations(job.activations)
    try:
        return workflow.execute(**plugins) is not False
    except Exception as error:
        print_exception(error, workflow.linemaps)
        return False


def _compare_instead(workflow: Any, expected: Shell, changed_variables: set[str]) -> None:
    """Have `execute` exit as soon as it knows the job, before it touches any of its files."""
    from snakemake_executor_plugin_hpcfarm.internals.commands import Commands

    build_dag = workflow._build_dag

    def compare() -> None:
        build_dag()
        (job,), commands, reason = workflow.dag.targetjobs, Commands(workflow), ""
        if changed_variables:
            reason = f"the Snakefile gives ${min(changed_variables)} another value on the node"
        elif commands.doubt(job) or commands.render(job) != expected:
            reason = "the Snakefile gives it another command on the node"
        print(f"\0{reason}", file=sys.__stderr__, flush=True)
        sys.exit(DIFFERENT if reason else SAME)

    workflow._build_dag = compare


def _quieten() -> None:
    """Keep what the rule logs and why it failed. The main process tells the rest."""
    from snakemake.logging import logger

    package = os.path.dirname(sys.modules["snakemake"].__file__ or "") + os.sep
    echoes = ("Error in rule", "Exiting because a job", "WorkflowError:\nAt least one job")

    def is_news(record: logging.LogRecord) -> bool:
        if not record.pathname.startswith(package):
            return True
        return record.levelno >= logging.WARNING and not str(record.msg).startswith(echoes)

    logger.addFilter(is_news)


def _use_activations(activations: dict[str, str]) -> None:
    from snakemake.deployment.conda import Conda
    from snakemake.shell import shell

    original = Conda.shellcmd
    # In a variable, so that a failed command is still readable in its error.
    variables = {address: f"_CONDA_ACTIVATION_{i}" for i, address in enumerate(activations)}
    os.environ.update({name: f"unset {name}; {activations[address]}" for address, name in variables.items()})

    def shellcmd(conda: Any, env_address: str, cmd: str) -> str:
        name = variables.get(str(env_address))
        if not name or name not in os.environ or conda.container_img or shell.get_executable() != BASH:
            return str(original(conda, env_address, cmd))
        return f'eval "${name}"; {cmd}'

    Conda.shellcmd = shellcmd
