"""DAGs that run undisturbed. Their last tasks check what the maps returned."""

import importlib.util
import math
import os
from dataclasses import dataclass

from airflow.sdk import DAG, task, task_group
from airflow_sibling import look_up, shift
from plain_sibling import square

from airflow_provider_hpcfarm import HPCMapOperator, is_manifest, read_results
from farmcore import current_call

FARM = {"max_jobs": 1, "cores": 1, "run_dir": os.environ["SCENARIO_ROOT"] + "/{{ run_id }}/runs"}
LOCAL = {**FARM, "scheduler": "local"}
TRICKY = ["{{ 1 + 1 }}", "{% broken", "run.sh"]


@dataclass
class Point:
    x: int
    y: int


def measure(x, scale):
    from late_sibling import negate

    assert importlib.util.find_spec("airflow") is None
    assert "SLURM_JOB_ID" in os.environ
    return Point(shift(x) * scale, negate(square(x)))


def echo(item):
    return item


def secrets_seen(_):
    assert "SLURM_JOB_ID" in os.environ
    return [name for name, value in os.environ.items() if "AIRFLOW" in name or "hunter2" in value]


with DAG("over_ssh"):

    @task
    def numbers():
        return list(range(2000))

    points = HPCMapOperator(
        task_id="points",
        hpc_conn_id="cluster",
        python_callable=measure,
        items=numbers(),
        op_kwargs={"scale": 2},
        farm=FARM,
    )

    @task.hpc_map(hpc_conn_id="cluster", farm=FARM, reduce=sum, deferrable=True, master_job=True)
    def total(point, bonus):
        return point.x + point.y + bonus

    @task
    def check_points(manifest, total):
        assert is_manifest(manifest) and manifest["n_items"] == 2000
        found = [(point.x, point.y) for point in read_results(manifest)]
        assert found == [((x + 100) * 2, -x * x) for x in range(2000)]
        assert total == sum(x + y + 1 for x, y in found)

    check_points(points.output, total(points.output, 1))

with DAG("on_cluster"):
    for master_job in (False, True):
        HPCMapOperator(
            task_id=f"master_job_{master_job}",
            python_callable=secrets_seen,
            items=[0],
            farm={**FARM, "scheduler": "slurm"},
            master_job=master_job,
        )

with DAG("sources"):

    @task
    def double(x):
        return 2 * x

    @task.hpc_map(farm=LOCAL)
    def wrap(item, tag) -> dict:
        return {tag: item}

    @task
    def check_sources(literal, mapped, expanded, decorated):
        assert literal == [*TRICKY, 14]
        assert mapped == [{"sources": 2}, {"sources": 4}]
        assert list(expanded) == [TRICKY, []]
        assert list(decorated) == [[{"k": item} for item in TRICKY]]

    mixed = [*TRICKY, double.override(task_id="seven")(7)]
    check_sources(
        HPCMapOperator(task_id="literal", python_callable=echo, items=mixed, farm=LOCAL).output,
        wrap(double.expand(x=[1, 2]), tag="{{ dag.dag_id }}"),
        HPCMapOperator.partial(task_id="expanded", python_callable=echo, farm=LOCAL)
        .expand(items=[TRICKY, []])
        .output,
        wrap.override(task_id="decorated").partial(tag="k").expand(item=[TRICKY]),
    )

with DAG("results"):

    @task.hpc_map(farm=LOCAL)
    def awkward(kind):
        return {"nan": math.nan, "keys": {1: "one"}, "pair": (1, "a")}[kind]

    @task.hpc_map(farm=LOCAL, on_error="collect", seed=1, call_timeout="1m", needs={"cores": 1})
    def invert(x):
        return 1 / x, current_call().index

    @task
    def check_results(nan, keys, pair, collected):
        assert is_manifest(nan) and math.isnan(read_results(nan)[0])
        assert is_manifest(keys) and read_results(keys) == [{1: "one"}]
        assert pair == read_results(pair) == [(1, "a")]
        assert (collected["n_failed"], collected["failed"]) == (1, [1])
        first, error, last = read_results(collected)
        assert (first, type(error), last) == ((1.0, 0), ZeroDivisionError, (0.5, 2))

    outputs = [awkward.override(task_id=kind)([kind]) for kind in ("nan", "keys", "pair")]
    check_results(*outputs, invert([1, 0, 2]))

with DAG("refused"):
    HPCMapOperator(task_id="variable", python_callable=look_up, items=["a"], farm=LOCAL, retries=3)

with DAG("changed"):

    @task.hpc_map(farm=LOCAL, retries=1, retry_delay=0)
    def stamp(x, attempt):
        assert (x, attempt) != (1, "1")
        return attempt

    stamp([0, 1], attempt="{{ ti.try_number }}")

with DAG("shapes") as shapes:

    @task_group
    def rounds():
        HPCMapOperator(task_id="map", python_callable=abs, items=shapes.param("items", [-1]), farm=LOCAL)

    rounds.loop(max_iterations=2)
    for name, as_manifest in (("list", False), ("manifest", True)):
        mapped = HPCMapOperator(
            task_id=name, python_callable=abs, items=[-3], farm=LOCAL, return_manifest=as_manifest
        )
        task(echo, task_id=f"over_{name}").expand(item=mapped.output)
