"""The Airflow and Prefect adapters on each kind of data, few items and many, against their real servers.

    python -m tests.benchmarks.engines_wide [WORD...]

No peers here. The point is that no kind falls off a cliff. The words choose rows, as in `Prefect chunked dicts`.
BENCH_SCALE=0.1 tries everything at a tenth of the size.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from farmcore import DetachedRun
from tests.airflow_provider.server import running_airflow
from tests.benchmarks.airflow_items import FARM, timed
from tests.benchmarks.kinds import KINDS
from tests.benchmarks.prefect_tasks import BATCHED, SCALE, make_runner, process_id
from tests.prefect_runner.server import running_server

FEW, N_TASKS, N_CHUNKS = 10, 150, 20

# Only the process that runs a DAG makes its items, which counts in its time.
DAGS = """
from airflow.sdk import DAG, get_parsing_context
from airflow_provider_hpcfarm import HPCMapOperator
from tests.benchmarks.kinds import KINDS

for dag_id, (name, n) in {dags}.items():
    with DAG(dag_id):
        kind = KINDS[name]
        items = kind.items(n if get_parsing_context().dag_id == dag_id else 0)
        HPCMapOperator(task_id="map", python_callable=kind.fn, items=items, on_error="collect", farm={farm})
"""


def scaled(n):
    return max(int(n * SCALE), FEW)


def row(way, name, n, many_s, few_s):
    fields = {"work": f"{way}, {name} ({n:,} items)", "unit": "items/s", "better": "higher"}
    print(json.dumps(fields | {"hpcfarm": n / many_s, "note": f"ten items: {few_s:.2g} s"}), flush=True)


def chosen(way, words):
    return [name for name in KINDS if all(word in f"{way}, {name}" for word in words)]


def dag_run_s(airflow, dag_id, name, n):
    seconds, run = timed(airflow, dag_id, repeats=1)
    output = run.xcom("map")
    KINDS[name].check(DetachedRun(output["name"]).fetch() if isinstance(output, dict) else output, n)
    return seconds


def time_airflow(home, words):
    if not (names := chosen(way := "Airflow, a whole DAG run", words)):
        return
    cases = [(name, n) for name in names for n in (FEW, scaled(KINDS[name].many))]
    ids = {case: f"dag_{number}" for number, case in enumerate(cases)}
    (home / "dags").mkdir(parents=True)
    (home / "dags" / "wide.py").write_text(
        DAGS.format(dags={id: case for case, id in ids.items()}, farm=FARM)
    )
    variables = {
        "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.05",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    with running_airflow(home, home / "dags", variables, 1, daemons=["scheduler"]) as airflow:
        timed(airflow, "dag_0", repeats=1)  # Airflow's first run is slow
        for name in names:
            n = scaled(KINDS[name].many)
            few_s, many_s = (dag_run_s(airflow, ids[name, size], name, size) for size in (FEW, n))
            row(way, name, n, many_s, few_s)


def map_s(kind, n, is_chunked):
    from contextlib import nullcontext

    from prefect import task

    from prefect_hpcfarm import chunked

    items, start = kind.items(n), time.perf_counter()
    with chunked(max(n // N_CHUNKS, FEW)) if is_chunked else nullcontext():
        results = task(kind.fn).map(items).result(raise_on_failure=False)
    seconds = time.perf_counter() - start
    kind.check(results, n)
    return seconds


def prefect_cases(words):
    ways = {"Prefect, map": False, "Prefect, chunked map": True}
    return [(way, name, is_chunked) for way, is_chunked in ways.items() for name in chosen(way, words)]


def in_flow(words):
    from prefect import task

    pids = set()
    while len(pids) < 2:
        pids |= set(task(process_id).map(range(4)).result())
    for way, name, is_chunked in prefect_cases(words):
        kind = KINDS[name]
        n = scaled(kind.many if is_chunked else N_TASKS)
        few_s = min(map_s(kind, FEW, is_chunked) for _ in range(2))
        row(way, name, n, map_s(kind, n, is_chunked), few_s)


def time_prefect(home, words):
    if not prefect_cases(words):
        return
    with running_server(home, **BATCHED) as server, open(home / "flow.log", "w") as log:
        command = [sys.executable, "-m", __spec__.name, "--flow", *words]
        if subprocess.run(command, env=server.env, stderr=log).returncode:
            sys.exit(f"The flow failed:\n{(home / 'flow.log').read_text()[-4000:]}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--flow"]:
        from prefect import flow

        flow(in_flow, task_runner=make_runner("hpcfarm"))(sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["HPCFARM_RUN_DIR"] = f"{folder}/runs"
            time_airflow(Path(folder, "airflow"), sys.argv[1:])
            time_prefect(Path(folder, "prefect"), sys.argv[1:])
