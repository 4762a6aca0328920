"""Whole DAG runs under a real Airflow with a tuned scheduler, with two slots on either side.

    python -m tests.benchmarks.airflow_items [NAME...]

The names are `thousand` and `million`. AIRFLOW_BENCH_SCALE=0.1 tries both at a tenth of the size.
"""

import json
import os
import sys
import tempfile
import time
import uuid
from datetime import datetime
from pathlib import Path

from farmcore import DetachedRun, Farm
from tests.airflow_provider.server import running_airflow

SCALE = float(os.environ.get("AIRFLOW_BENCH_SCALE", 1))
N_EXPAND, N_THOUSAND, N_MILLION = (int(n * SCALE) for n in (60, 1000, 1_000_000))
FARM = {"scheduler": "local", "max_jobs": 2, "cores": 1}

DAGS = f"""
from airflow.sdk import DAG, task
from airflow_provider_hpcfarm import HPCMapOperator

def increment(x):
    return x + 1

with DAG("one_task"):
    task(increment)(0)
with DAG("expand"):
    task(increment).expand(x=list(range({N_EXPAND})))
with DAG("thousand"):
    HPCMapOperator(task_id="map", python_callable=increment, items=list(range({N_THOUSAND})), farm={FARM})
"""
MILLION = f"""
from airflow.sdk import DAG
from airflow_provider_hpcfarm import HPCMapOperator

with DAG("million"):
    items = list(range({N_MILLION}))
    HPCMapOperator(task_id="map", python_callable=lambda x: x + 1, items=items, farm={FARM})
"""


def timed(airflow, dag_id, repeats=3):
    """The best time from queued to finished, by Airflow's own clock, and the last DAG run."""
    seconds = []
    for _ in range(repeats):
        run = airflow.trigger(dag_id, uuid.uuid4().hex)
        run.succeeds()
        found = run.call("GET")
        queued, ended = (datetime.fromisoformat(found[name]) for name in ("queued_at", "end_date"))
        seconds.append((ended - queued).total_seconds())
    return min(seconds), run


def check(output, n):
    if isinstance(output, dict):
        output = DetachedRun(output["name"]).fetch()
    assert list(output) == list(range(1, n + 1))


def thousand(airflow):
    ours, run = timed(airflow, "thousand")
    check(run.xcom("map"), N_THOUSAND)
    theirs, run = timed(airflow, "expand", repeats=1)
    path = "/taskInstances/increment/xcomEntries/return_value?stringify=false&map_index="
    check([run.call("GET", f"{path}{index}")["value"] for index in range(N_EXPAND)], N_EXPAND)
    return {
        "work": f"Airflow: a whole DAG run of {N_THOUSAND:,} items (.expand(): {N_EXPAND})",
        "unit": "items/s",
        "better": "higher",
        "hpcfarm": N_THOUSAND / ours,
        "peers": {".expand()": N_EXPAND / theirs},
        "targets": {".expand()": 100},
    }


def plain_farm_s():
    items = list(range(N_MILLION))
    began = time.perf_counter()
    with Farm(**FARM) as farm:
        results = farm.run(lambda x: x + 1, items)
    seconds = time.perf_counter() - began
    check(results, N_MILLION)
    return seconds


def million(airflow):
    ours, run = timed(airflow, "million")
    check(run.xcom("map"), N_MILLION)
    fixed, run = timed(airflow, "one_task")
    assert run.xcom("increment") == 1
    plain = min(plain_farm_s() for _ in range(3))
    peer = "Farm.run plus one empty task"
    return {
        "work": f"Airflow: a whole DAG run of {N_MILLION:,} items",
        "unit": "s",
        "better": "lower",
        "hpcfarm": ours,
        "peers": {peer: plain + fixed},
        "targets": {peer: 1 / 3},
        "parts": {"Farm.run": plain, "one empty task": fixed},
    }


def main(names):
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        (home / "dags").mkdir()
        (home / "dags" / "small.py").write_text(DAGS)
        (home / "dags" / "million.py").write_text(MILLION)
        os.environ["HPCFARM_RUN_DIR"] = str(home / "runs")
        tuned = {"AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.05"}
        with running_airflow(home, home / "dags", tuned, 2, daemons=["scheduler"]) as airflow:
            for name in names:
                print(json.dumps({"thousand": thousand, "million": million}[name](airflow)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["thousand", "million"])
