"""The core beside its peers: `python -m tests.benchmarks.core [NAME...]`.

Each figure is a median, measured in a fresh process, in a network namespace that has only loopback, since some
peers listen on every interface. Every result is checked.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks import work
from tests.benchmarks.contenders import CONTENDERS, HOST

ROOT = Path(__file__).parents[2]


def seconds(run, is_right, repeats=5):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
        assert is_right(result), "a wrong result"
        del result
    return statistics.median(times)


def warm(tool, n_slots=2):
    """The process ids of the slots, once all are up."""
    pids = set()
    while len(pids) < n_slots:
        pids.update(tool.submit_all(work.own_pid, range(4 * n_slots)))
    return pids


def bulk(tool):
    items = list(range(n := 10_000_000))
    return n / seconds(
        lambda: tool.bulk(work.double, items), lambda r: sum(r) == n * (n - 1) and r[-2] == 2 * n - 4
    )


def submits(tool):
    n = 20_000
    return n / seconds(lambda: tool.submit_all(work.double, range(n)), list(range(0, 2 * n, 2)).__eq__, 3)


def trip(tool):
    return 1000 * seconds(lambda: tool.submit(work.double, 4).result(), lambda r: r == 8, 2000)


def common(tool):
    """MB/s, counting 200 MB for each slot; the MB that the workers grow by; and that with the caller's."""
    import numpy
    import psutil

    def memory():
        me = psutil.Process()
        own, *workers = (each.memory_full_info().pss / 1e6 for each in (me, *me.children(recursive=True)))
        return numpy.array([sum(workers), own + sum(workers)])

    tool.broadcast(numpy.ones(100_000))
    data, times, grown = numpy.ones(25_000_000), [], []
    before = memory()
    for _ in range(5):
        numpy.add(data, 1, out=data)

        def is_right(results):
            return len({pid for pid, _ in results}) == 8 and {total for _, total in results} == {
                data[::512].sum()
            }

        times.append(seconds(lambda: tool.broadcast(data), is_right, 1))
        grown.append(memory() - before)
    return 1600 / statistics.median(times), *grown[0]


def results(tool):
    def is_right(arrays):
        return [(len(array), array[-1]) for array in arrays] == [(1_000_000, i) for i in range(100)]

    tool.map(work.array_of, range(4))
    return 800 / seconds(lambda: tool.map(work.array_of, range(100)), is_right)


def shell(tool):
    n = 8000  # HyperQueue's client waits in steps of a second
    return n / seconds(lambda: tool.shell(n), ([0] * n).__eq__, 3)


def skew(tool):
    """The worst of three places for the slow calls."""
    short_s = seconds(lambda: [work.nap(0.001) for _ in range(500)], bool, 3) / 500
    ratios = []
    for place in (0, 1003, 1980):
        naps = [0.2 if place <= i < place + 20 else 0.001 for i in range(2000)]
        ratios.append(
            seconds(lambda naps=naps: list(tool.map(work.nap, naps)), naps.__eq__, 1) / (990 * short_s + 2)
        )
    return max(ratios)


def idle(tool):
    import psutil

    return max(psutil.Process(pid).memory_info().rss for pid in warm(tool)) / 1e6


def first(tool):
    assert tool.submit(work.double, 1).result() == 2
    return time.time()


def measure_here(name, contender):
    n_slots = 8 if name == "common" else 2
    tool = CONTENDERS[contender](8) if name == "common" else CONTENDERS[contender]()
    if name != "first" and contender != "HyperQueue":
        warm(tool, n_slots)
    figure = globals()[name](tool)
    tool.close()
    print(json.dumps(figure))


def isolated(*command):
    """The last line that the command prints, and when it was started."""
    inside = f'ip link set lo up; hostname {HOST}; date +%s.%N; exec "$@"'
    env = os.environ | {
        "PYTHONPATH": str(ROOT),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/sbin",
    }
    with tempfile.TemporaryDirectory() as folder:
        wrapped = ["unshare", "-rnu", "sh", "-c", inside, "sh", *command]
        lines = subprocess.check_output(
            wrapped, cwd=folder, env=env | {"XDG_STATE_HOME": folder}, text=True
        ).splitlines()
    return json.loads([line for line in lines if line[:1] in tuple("[0123456789")][-1]), float(lines[0])


def measure(name, contender):
    if contender == "clustermq":
        return isolated(os.environ.get("RSCRIPT", "Rscript"), Path(__file__).with_name("clustermq.R"))[0]
    command = sys.executable, "-m", __spec__.name, "--here", name, contender
    if name == "first":
        return statistics.median(done - started for done, started in (isolated(*command) for _ in range(7)))
    return isolated(*command)[0]


ROWS = {
    "bulk": [
        (
            "10 million trivial calls (clustermq: 400,000)",
            "calls/s",
            "higher",
            {"ipyparallel": 2, "clustermq": 100},
        )
    ],
    "submits": [("20,000 single submits", "calls/s", "higher", {"executorlib": 4, "Parsl": 15})],
    "trip": [("One call's round trip", "ms", "lower", {"Parsl": 2, "executorlib": 1 / 1.5})],
    "common": [
        ("200 MB of common data to 8 slots", "MB/s", "higher", {"Dask": 1}),
        ("The memory that this takes on the workers", "MB", "lower", {"Dask": 3}),
        ("The same, with that of the calling process", "MB", "lower", {"Dask": 3}),
    ],
    "results": [("100 results of 8 MB", "MB/s", "higher", {"Dask": 1})],
    "shell": [("8,000 shell commands", "commands/s", "higher", {"Parsl": 2, "HyperQueue": 2})],
    "skew": [
        ("1 ms calls with a run of 200 ms ones (target: 1.05)", "x ideal makespan", "lower", {"Dask": None})
    ],
    "first": [("Launch to first result", "s", "lower", {"Dask": 2})],
    "idle": [("Idle memory of a slot", "MB", "lower", {"Dask": 2})],
}


def main(names):
    for name in names or ROWS:
        figures = {contender: measure(name, contender) for contender in ("hpcfarm", *ROWS[name][0][-1])}
        for place, (text, unit, better, targets) in enumerate(ROWS[name]):
            found = {
                key: value[place] if isinstance(value, list) else value for key, value in figures.items()
            }
            row = {
                "work": text,
                "unit": unit,
                "better": better,
                "hpcfarm": found.pop("hpcfarm"),
                "peers": found,
            }
            print(
                json.dumps(row | {"targets": {peer: ratio for peer, ratio in targets.items() if ratio}}),
                flush=True,
            )


if __name__ == "__main__":
    measure_here(*sys.argv[2:]) if sys.argv[1:2] == ["--here"] else main(sys.argv[1:])
