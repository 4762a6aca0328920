"""`snakemake --executor hpcfarm`: run a workflow's jobs on a few warm batch jobs.

Every start of Snakemake imports this package, and so does every slot, so the farm and Snakemake's own
modules are imported only once there is a job to run.
"""

try:
    from snakemake_interface_executor_plugins.settings import CommonSettings
except ModuleNotFoundError as error:
    raise ImportError("The hpcfarm executor needs Snakemake: pip install 'hpcfarm[snakemake]'") from error

from snakemake_executor_plugin_hpcfarm import variables  # noqa: F401 (it notes the environment of this moment)
from snakemake_executor_plugin_hpcfarm.executor import Executor
from snakemake_executor_plugin_hpcfarm.flags import ExecutorSettings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=False,  # they travel sealed, where no `ps` shows them
    auto_deploy_default_storage_provider=False,
)
