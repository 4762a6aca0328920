from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from snakemake.common import tests as suite

from snakemake_executor_plugin_hpcfarm import ExecutorSettings


class TestWorkflows(suite.TestWorkflowsLocalStorageBase):
    __test__ = True

    def get_executor(self):
        return "hpcfarm"

    def get_executor_settings(self):
        return ExecutorSettings(scheduler="local", max_jobs=2)

    def run_workflow(self, test_name, tmp_path):
        """In a process of its own: Snakemake leaves its signal handler and its logging to later tests."""
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(suite.TestWorkflowsBase.run_workflow, self, test_name, tmp_path).result()
