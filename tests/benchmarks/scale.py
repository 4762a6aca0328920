"""How far the farm goes: `python -m tests.benchmarks.scale [NAME...]`. `mix` needs the testbed's Slurm."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from farmcore import Farm, Resources
from farmcore.master.books import Policy, SubmitJobs, ToFront, ToWorker
from farmcore.master.state import MasterState
from farmcore.resources import Shape
from farmcore.wire import messages as m
from tests.benchmarks.work import double, nap
from tests.support import of_kind, record_events, wait_until


def say(work, figure, unit, better, note=""):
    print(
        json.dumps({"work": work, "unit": unit, "better": better, "hpcfarm": figure, "note": note}),
        flush=True,
    )


def billion(folder):
    with Farm(scheduler="local", max_jobs=2, cores=1, run_dir=folder, progress=False) as farm:
        for n in (10**8, 10**9):
            start = time.perf_counter()
            assert sum(farm.map(double, range(n), buffersize=500_000)) == n * (n - 1)
            peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            note = f"the master's process peaks at {peak_mb:.0f} MB (target: 300)"
            say(
                f"{n:,} calls through `map(buffersize=500_000)`",
                n / (time.perf_counter() - start),
                "calls/s",
                "higher",
                note,
            )


def crowd(folder):
    for n_workers in (100, 1000):
        with Farm(scheduler="manual", address="127.0.0.1", run_dir=folder, progress=False) as farm:
            results = farm.map(nap, [0.01] * n_workers)
            ticket = wait_until(lambda: next(Path(farm.status().folder or folder).glob("ticket"), None))
            command = [sys.executable, "-m", "tests.benchmarks.crowd", ticket, str(n_workers // 10)]
            crowds = [subprocess.Popen(command) for _ in range(10)]
            wait_until(lambda n=n_workers: len(farm.status().workers) == n)
            list(results)
            start, cpu_s = time.monotonic(), time.process_time()
            spans = farm.run(nap, [1.0] * (20 * n_workers), label="one second")
            wall_s, cpu_s = time.monotonic() - start, time.process_time() - cpu_s
        for process in crowds:
            process.kill()
            process.wait()
        busy = sum(end - began for began, end in spans) / (wall_s * n_workers)
        note = f"target: 95; the master uses {cpu_s / wall_s:.2f} of a core"
        say(f"{n_workers:,} workers on 1 s calls", 100 * busy, "% of slot time busy", "higher", note)


def decisions(_):
    """Every worker finishes one 1 s call a second, so the master's periodic work counts too."""
    for n_workers in (1000, 10_000):
        state, shape = (
            MasterState(Policy(ordinary=Shape(cores=1), max_jobs=n_workers, is_queued=False)),
            Shape(cores=1),
        )
        state.from_front(m.Open(1, m.Spec(label="f", needs=shape, job=shape)))
        state.from_front(m.Offer(1, 10**9))
        running, n_events, start = [], 200_000, time.perf_counter()
        for n in range(n_events):
            state.at(n / n_workers)
            if n:
                worker, chunk = running[n - 1]
                state.from_worker(worker, m.Done(chunk, 0, 1, 0, 1.0, True))
            while actions := state.actions():
                for action in actions:
                    match action:
                        case ToFront(m.Cut() as cut):
                            state.from_front(m.Filled(cut.chunk, 1), [b"."])
                        case ToWorker(worker, m.Run() as order):
                            running.append((worker, order.chunk))
                        case SubmitJobs(first, count):
                            for job in range(first, first + count):
                                state.fleet.join(
                                    m.Join(protocol=1, python=(3, 0), executable="", worker=job, job=job)
                                )
        assert state.books.n_done == n_events - 1 and len(state.books.workers) == n_workers
        say(
            f"The master's decisions alone, {n_workers:,} workers",
            1e6 * (time.perf_counter() - start) / n_events,
            "us/chunk",
            "lower",
        )


def mix(folder):
    """Core time held runs from each job's start to its end, as the farm sees them."""
    with Farm(
        scheduler="slurm", address="127.0.0.1", max_jobs=2, cores=4, run_dir=folder, progress=False
    ) as farm:
        events = record_events(farm)
        large = [
            farm.options(needs=Resources(cores=cores)).map(nap, [2.0] * 12, label="large") for cores in (3, 4)
        ]
        tiny = farm.map(nap, [0.02] * 8000)
        used_s = 3 * sum(large[0]) + 4 * sum(large[1]) + sum(tiny)
    began = {event.job: event.time - event.data["age_s"] for event in of_kind(events, "worker_joined")}
    held_s = sum(
        4 * (event.time - began[event.job]) for event in of_kind(events, "job_ended") if event.job in began
    )
    say(
        "3- and 4-core calls among 20 ms ones, on two 4-core Slurm jobs",
        100 * used_s / held_s,
        "% of core time used",
        "higher",
        "target: 85",
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("billion", "crowd", "decisions", "mix"):
        with tempfile.TemporaryDirectory() as scratch:
            globals()[name](scratch)
