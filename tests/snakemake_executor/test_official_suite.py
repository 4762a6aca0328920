from snakemake.common import tests as suite

from snakemake_executor_plugin_hpcfarm import ExecutorSettings


class TestWorkflows(suite.TestWorkflowsLocalStorageBase):
    __test__ = True

    def get_executor(self):
        return "hpcfarm"

    def get_executor_settings(self):
        return ExecutorSettings(scheduler="local", max_jobs=2)
