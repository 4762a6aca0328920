"""What storing costs: `python -m tests.benchmarks.stored [checkpoint] [record]`."""

import contextlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from farmcore import Farm
from farmcore.runs.record import Recorder

ROUNDS = 5


def spin(n):
    end = time.perf_counter() + 0.001
    while time.perf_counter() < end:
        pass
    return 2 * n


def rate(count, work):
    start = time.perf_counter()
    results = work(count)
    seconds = time.perf_counter() - start
    assert list(results) == list(range(0, 2 * count, 2))
    return count / seconds


def compare(work, peer, target, ours, theirs):
    """The two take turns, so that a change in the machine's load hits both."""
    pairs = [(ours(), theirs()) for _ in range(ROUNDS)]
    mine, other = (round(statistics.median(rates), 1) for rates in zip(*pairs, strict=True))
    row = {"work": work, "unit": "calls/s", "better": "higher", "hpcfarm": mine}
    print(json.dumps(row | {"peers": {peer: other}, "targets": {peer: target}}), flush=True)


def checkpoint(farm, folder):
    def run(path):
        return rate(4000, lambda count: farm.run(spin, range(count), checkpoint=path))

    paths = (folder / f"{n}.ckpt" for n in range(ROUNDS))
    compare(
        "4,000 calls of 1 ms with a checkpoint",
        "no checkpoint",
        0.9,
        lambda: run(next(paths)),
        lambda: run(None),
    )


def record(farm, folder):
    """Chunks of one call are the most that the record can be asked to take in."""

    def run(patch):
        with patch:
            return rate(5000, lambda count: farm.run(int.__add__, range(count), range(count), chunk_size=1))

    unrecorded = mock.patch.object(Recorder, "calls", lambda *_: None)
    work = "5,000 trivial calls in chunks of one, recorded"
    compare(work, "no record", 0.9, lambda: run(contextlib.nullcontext()), lambda: run(unrecorded))


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        Farm(scheduler="local", max_jobs=2, cores=1, progress=False, run_dir=folder) as farm,
    ):
        farm.run(spin, range(2000))
        for benchmark in (checkpoint, record):
            if benchmark.__name__ in sys.argv or len(sys.argv) == 1:
                benchmark(farm, Path(folder))
