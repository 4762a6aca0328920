"""The class that Snakemake drives."""

import os
import sys
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.real import RealExecutor
from snakemake_interface_executor_plugins.settings import ExecMode, SharedFSUsage


class Executor(RealExecutor):  # type: ignore[misc]
    """Not a `RemoteExecutor`, which polls: here each job is reported as it ends."""

    def __post_init__(self) -> None:
        from snakemake_executor_plugin_hpcfarm.dispatch import Dispatcher

        remote = self.workflow.remote_execution_settings
        if remote.immediate_submit:
            raise WorkflowError(
                "--immediate-submit cannot work with hpcfarm, whose workers get their jobs from the running "
                "Snakemake. Drop the flag, and keep Snakemake alive in tmux or in a batch job."
            )
        if remote.jobscript:
            raise WorkflowError(
                "--jobscript has no effect on hpcfarm's jobs. Put its shell lines in --hpcfarm-setup, or "
                "give a whole script as --hpcfarm-template."
            )
        self._dispatcher = Dispatcher(self)

    def run_jobs(self, jobs: list[Any]) -> None:
        self._dispatcher.run(jobs)

    def run_job(self, job: Any) -> None:
        self.run_jobs([job])

    def shutdown(self) -> None:
        self._dispatcher.close()

    def cancel(self) -> None:
        self._dispatcher.close()

    def shares(self, *usages: SharedFSUsage) -> bool:
        """Whether the user lets Snakemake assume that the nodes see all of these."""
        return all(usage in self.workflow.storage_settings.shared_fs_usage for usage in usages)

    @property
    def cores(self) -> int | None:
        """The user's `--cores`, which caps `threads` in place of what a job was given."""
        cores: int | None = self.workflow.resource_settings.cores
        return None if cores == sys.maxsize else cores

    def get_exec_mode(self) -> ExecMode:
        return ExecMode.REMOTE

    def get_python_executable(self) -> str:
        return '"$0"'  # the node passes its own interpreter

    def get_snakefile(self) -> str:
        return str(self.snakefile if self.shares(SharedFSUsage.SOURCES) else os.path.relpath(self.snakefile))
