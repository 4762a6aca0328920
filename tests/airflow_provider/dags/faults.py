"""DAGs of one task on the cluster, which the tests disturb. Each DAG run has a folder of its own."""

import os
import time
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG
from work import step

from airflow_provider_hpcfarm import HPCMapOperator

ROOT = os.environ["SCENARIO_ROOT"]
SIGNS = dict.fromkeys({"plus", "more", "most"}, 1)  # a set, so that no two processes pickle it alike


def prepare(context):
    folder = Path(ROOT, context["run_id"])
    (folder / "pid").write_text(str(os.getpid()))
    if context["ti"].try_number == 3:
        (folder / "broken").unlink(missing_ok=True)


class Hurried(HPCMapOperator):
    """Defers once the test has seen its job, and its time then passes a thousand times faster."""

    def defer(self, *, timeout, **arguments):
        while not Path(self.op_kwargs["folder"], "hurry").exists():
            time.sleep(0.1)
        super().defer(timeout=timeout / 1000, **arguments)


def define(dag_id, operator=HPCMapOperator, **arguments):
    with DAG(dag_id):
        operator(
            task_id="steps",
            python_callable=lambda item, folder: step(item, folder) * SIGNS["plus"],
            items=range(6),
            op_kwargs={"folder": ROOT + "/{{ run_id }}"},
            farm={"max_jobs": 1, "cores": 1, "run_dir": ROOT + "/{{ run_id }}/runs"},
            chunk_size=1,  # so that no item overtakes another
            poll_interval=8,
            retry_delay=timedelta(seconds=1),
            on_execute_callback=prepare,
            **{"hpc_conn_id": "cluster", **arguments},
        )


define("retried", retries=2)
for mode, deferrable in (("blocking", False), ("deferred", True)):
    define(mode, deferrable=deferrable)
    define(f"{mode}_timeout", Hurried, deferrable=deferrable, execution_timeout=timedelta(hours=1))
    define(f"{mode}_relayed", deferrable=deferrable, hpc_conn_id=f"{mode}_relayed")
