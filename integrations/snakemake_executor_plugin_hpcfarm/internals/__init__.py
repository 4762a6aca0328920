"""All that relies on Snakemake's private parts.

`command_line`, `foresight` and `scheduler` serve the main process, `spawned` the nodes, and the others both.
If `problem` finds one, none is used: jobs then run by Snakemake's plain command, under its own scheduler.
Only `spare` is used with any Snakemake, since one that has changed can do no worse than ignore it.
"""

import functools
from pkgutil import resolve_name
from typing import Any

_MAJOR_VERSION = "9"
_SCHEDULER = "snakemake.scheduling.job_scheduler:JobScheduler"

# Functions, each with the names in it that show that it still works as we rely on.
_EXPECTED = {
    "snakemake.cli:args_to_api": "args parser execute_workflow",
    "snakemake.cli:parse_args": "get_argument_parser",
    "snakemake.dag:DAG.register_running": "_ready_jobs",
    "snakemake.dag:DAG.store_storage_outputs": "remote_exec toposorted",
    "snakemake.dag:DAG.update_ready": "_running _group",
    "snakemake.jobs:GroupJob.__init__": "global_resources _attempt _jobid",
    "snakemake.deployment.conda:Conda.shellcmd": "env_address cmd bin_path",
    "snakemake.jobs:Job.is_pipe_or_service_input": "path dependencies pipe_or_service_output",
    "snakemake.jobs:Job.prepare": "remove_existing_output tmpdir backup_output is_shadow",
    "snakemake.persistence:PersistenceBase.cleanup_metadata": "_unmark_incomplete _get_key",
    "snakemake.iocontainers:Wildcards.__init__": "fromdict",
    "snakemake.resources:Resource.evaluate": "raw _evaluator",
    "snakemake.rules:Rule.expand_resources": "wildcards input attempt skip_evaluation",
    "snakemake.shell:shell.__new__": "_get_process_prefix _process_suffix conda_block_conflicting_envvars",
    "snakemake.workflow:Workflow.__post_init__": "_snakemake_tmp_dir",
    "snakemake.workflow:Workflow.execute": "executor_plugin dag_settings _build_dag store_storage_outputs",
    f"{_SCHEDULER}.__init__": "job_rate_limiter _greedy_scheduler _scheduler _input_sizes exit_gracefully",
    f"{_SCHEDULER}._handle_error": "postprocess running _free_resources restart_times",
    f"{_SCHEDULER}.job_selector": "validate_job update_input_sizes",
    f"{_SCHEDULER}.schedule": "_open_jobs _lock open_jobs job_selector reset_params_and_resources",
    f"{_SCHEDULER}.update_available_resources": "global_resources resources",
}


@functools.cache
def problem() -> str:
    """Why the fast paths cannot be trusted with the installed Snakemake; empty if they can."""
    from snakemake import __version__

    if __version__.partition(".")[0] != _MAJOR_VERSION:
        return f"hpcfarm has not been tested with Snakemake {__version__}"
    for home, names in _EXPECTED.items():
        try:
            code = resolve_name(home).__code__
        except ImportError, AttributeError:
            return f"Snakemake {__version__} has no {home}"
        if not {*code.co_names, *code.co_varnames, *code.co_cellvars}.issuperset(names.split()):
            return f"Snakemake {__version__} has changed {home}"
    return ""


def spare(job: Any, unmark: bool) -> None:
    """Skip the clean-up after this job's failure, so that its outputs stay.

    `unmark` takes back the marks of incompleteness that submitting it set, unless they may be older than that.
    """
    job.is_doubtful = not unmark or getattr(job, "is_doubtful", False)  # also after an earlier attempt

    async def skip(*_: Any, **__: Any) -> None:
        del job.postprocess
        workflow = job.dag.workflow
        if not (job.is_doubtful or problem() or _may_have_old_marks(workflow)):
            for file in job.output:
                workflow.persistence._unmark_incomplete(workflow.persistence._get_key(file))

    job.postprocess = skip


def _may_have_old_marks(workflow: Any) -> bool:
    return bool(workflow.dag_settings.force_incomplete or workflow.execution_settings.ignore_incomplete)
