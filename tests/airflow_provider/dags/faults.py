"""DAGs of one task on the cluster, which the tests disturb. Each DAG run has a folder of its own."""

import os
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG
from work import step

from airflow_provider_hpcfarm import HPCMapOperator

ROOT = os.environ["SCENARIO_ROOT"]
SIGNS = dict.fromkeys({"plus", "more", "most"}, 1)  # a set, so that no two processes pickle it alike


def note_pid(context):
    Path(ROOT, context["run_id"], "pid").write_text(str(os.getpid()))


def repair(context):
    if context["ti"].try_number == 2:
        Path(ROOT, context["run_id"], "broken").unlink(missing_ok=True)


def define(dag_id, **arguments):
    with DAG(dag_id):
        HPCMapOperator(
            task_id="steps",
            python_callable=lambda item, folder: step(item, folder) * SIGNS["plus"],
            items=range(6),
            op_kwargs={"folder": ROOT + "/{{ run_id }}"},
            farm={"max_jobs": 1, "cores": 1, "run_dir": ROOT + "/{{ run_id }}/runs"},
            poll_interval=8,
            retry_delay=timedelta(seconds=1),
            on_execute_callback=note_pid,
            **{"hpc_conn_id": "cluster", **arguments},
        )


define("retried", retries=2, on_retry_callback=repair)
for mode, deferrable in (("blocking", False), ("deferred", True)):
    define(mode, deferrable=deferrable)
    define(f"{mode}_timeout", deferrable=deferrable, execution_timeout=timedelta(seconds=40))
    define(f"{mode}_relayed", deferrable=deferrable, hpc_conn_id=f"{mode}_relayed")
