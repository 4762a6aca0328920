"""Prefect task runners against a real server, with two one-slot workers.

    python -m tests.benchmarks.prefect_tasks [NAME...]

`map`, `submit` and `chunks` run by default. `long`, 50,000 tasks, takes minutes and runs only by name.
BENCH_SCALE=0.1 tries everything at a tenth of the size.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from tests.prefect_runner.server import Server, running_server

SCALE = float(os.environ.get("BENCH_SCALE", 1))
N, N_PEER, N_LONG, N_ITEMS = (int(n * SCALE) for n in (500, 150, 50_000, 1_000_000))
PEERS = {"DaskTaskRunner": 20, "ProcessPoolTaskRunner": 15}
BATCHED = {
    f"PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_{name}": value
    for name, value in {"BATCH_SIZE": "200", "READ_BATCH_SIZE": "200", "FLUSH_INTERVAL": "1"}.items()
}


def increment(x):
    return x + 1


def process_id(_):
    time.sleep(0.3)
    return os.getpid()


def size_for(runner):
    return N_PEER if runner in PEERS else N


def make_runner(name):
    if name == "ProcessPoolTaskRunner":
        from prefect.task_runners import ProcessPoolTaskRunner

        return ProcessPoolTaskRunner(max_workers=2)
    if name == "DaskTaskRunner":
        from prefect_dask import DaskTaskRunner

        quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
        local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
        return DaskTaskRunner(
            cluster_kwargs=dict(n_workers=2, threads_per_worker=1, scheduler_kwargs=quiet, **local)
        )
    from prefect_hpcfarm import HPCTaskRunner

    return HPCTaskRunner(scheduler="local", max_jobs=2, cores=1)


def measure(modes, size):
    """The body of the flow: the seconds until the results are back, and until the server has them all."""
    from prefect import runtime, task

    server = Server(os.environ["PREFECT_API_URL"], {}, None)
    query = {
        "flow_runs": {"id": {"any_": [runtime.flow_run.id]}},
        "task_runs": {"state": {"type": {"any_": ["COMPLETED"]}}},
    }

    def wait_for_server():
        while server.post("/task_runs/count", **query) < n_runs:
            time.sleep(0.25)

    warm, pids, n_runs, times = task(process_id), set(), 0, {}
    while len(pids) < 2:
        pids |= set(warm.map(range(4)).result())
        n_runs += 4
    wait_for_server()
    for mode in modes:
        start = time.perf_counter()
        n, details = WORK[mode](task(increment), size)
        back = time.perf_counter() - start
        n_runs += n
        wait_for_server()
        times[mode] = {"back": back, "recorded": time.perf_counter() - start, "details": details}
    return times


def check(results, n):
    if results != list(range(1, n + 1)):
        raise SystemExit("wrong results")


def by_map(task, n):
    check(task.map(range(n)).result(), n)
    return n, None


def by_submit(task, n):
    futures = [task.submit(x) for x in range(n)]
    check([future.result() for future in futures], n)
    return n, None


def in_chunks(task, _):
    from prefect_hpcfarm import chunked

    with chunked(10_000):
        check(task.map(range(N_ITEMS)).result(), N_ITEMS)
    return -(-N_ITEMS // 10_000), None


def long_map(task, _):
    """Also gives the rate of each fifth, from the times at which the runs ended."""
    began, fifth = time.time(), N_LONG // 5
    futures = task.map(range(N_LONG))
    check(futures.result(), N_LONG)
    ends = sorted(future.state.timestamp.timestamp() for future in futures)
    marks = [began, *ends[fifth - 1 :: fifth]]
    return N_LONG, [round(fifth / (end - start)) for start, end in pairwise(marks)]


WORK = {"map": by_map, "submit": by_submit, "chunks": in_chunks, "long": long_map}


def run_flow(server, runner, modes):
    command = [sys.executable, "-m", __spec__.name, "--flow", runner, *modes]
    with tempfile.TemporaryFile("w+") as log:
        done = subprocess.run(command, env=server.env, stdout=subprocess.PIPE, stderr=log, text=True)
        if done.returncode:
            log.seek(0)
            raise SystemExit(f"{runner} failed:\n{log.read()[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def row(work, unit, ours, peers=None, targets=None):
    peers = {name: round(rate, 1) for name, rate in (peers or {}).items()}
    fields = {"work": work, "unit": unit, "better": "higher", "hpcfarm": round(ours, 1)}
    print(json.dumps(fields | {"peers": peers, "targets": targets or {}}), flush=True)


def compare(server, modes):
    times = {runner: run_flow(server, runner, modes) for runner in ("hpcfarm", *PEERS)}
    for mode in modes:
        for key, what, targets in (
            ("back", "results back in the flow", PEERS),
            ("recorded", "all Completed on a default server", dict.fromkeys(PEERS, 2)),
        ):
            rates = {runner: size_for(runner) / times[runner][mode][key] for runner in times}
            row(
                f"Prefect, {N} trivial tasks (peers: {N_PEER}) by {mode}: {what}",
                "tasks/s",
                rates.pop("hpcfarm"),
                rates,
                targets,
            )


def main(names, home):
    if {"map", "submit", "chunks"} & set(names):
        with running_server(home / "default") as server:
            if modes := [name for name in names if name in ("map", "submit")]:
                compare(server, modes)
            if "chunks" in names:
                seconds = run_flow(server, "hpcfarm", ["chunks"])["chunks"]["back"]
                row(f"Prefect, a map of {N_ITEMS:,} items in chunks of 10,000", "items/s", N_ITEMS / seconds)
    if "long" in names:
        with running_server(home / "batched", **BATCHED) as server:
            times = run_flow(server, "hpcfarm", ["long"])["long"]
        work = f"Prefect, {N_LONG:,} trivial tasks, recorder batched"
        row(f"{work}: results back (by fifths: {times['details']})", "tasks/s", N_LONG / times["back"])
        row(f"{work}: all Completed", "tasks/s", N_LONG / times["recorded"])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--flow"]:
        from prefect import flow

        print(
            json.dumps(
                flow(measure, task_runner=make_runner(sys.argv[2]))(sys.argv[3:], size_for(sys.argv[2]))
            )
        )
    elif unknown := set(sys.argv[1:]) - set(WORK):
        sys.exit(f"No such benchmark: {', '.join(unknown)}. There are: {', '.join(WORK)}")
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(sys.argv[1:] or ["map", "submit", "chunks"], Path(folder))
