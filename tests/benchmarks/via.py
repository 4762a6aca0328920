"""What `via` costs: the same work with the master behind the testbed's sshd, and in this process."""

import json
import os
import sys
import tempfile
import time

from farmcore import Farm


def double(x):
    return 2 * x


def trivial_calls(farm):
    results = farm.run(double, range(2_000_000))
    assert len(results) == 2_000_000 and results[-1] == 3_999_998
    return len(results)


def single_submits(farm):
    futures = [farm.submit(double, x) for x in range(20_000)]
    assert [future.result() for future in futures] == list(range(0, 40_000, 2))
    return len(futures)


def round_trips(farm):
    assert all(farm.submit(double, x).result() == 2 * x for x in range(500))
    return 500


def large_results(farm):
    assert [len(result) for result in farm.map(bytes, [8_000_000] * 25)] == [8_000_000] * 25
    return 200


WORK = {
    "run": ("via, 2 million trivial calls", "calls/s", trivial_calls),
    "submit": ("via, 20,000 single submits", "calls/s", single_submits),
    "round_trip": ("via, one call at a time", "calls/s", round_trips),
    "results": ("via, 8 MB results", "MB/s", large_results),
}


def rate(work, **settings):
    with (
        tempfile.TemporaryDirectory() as runs,
        Farm(scheduler="local", max_jobs=2, cores=1, progress=False, run_dir=runs, **settings) as farm,
    ):
        farm.run(time.sleep, [0.3] * 4)
        start = time.perf_counter()
        return round(work(farm) / (time.perf_counter() - start), 1)


def main(names):
    """Needs `eval "$(tests/testbed env ssh)"`."""
    via = {"via": "testbed", "ssh_options": ["-F", os.environ["HPCFARM_TEST_SSH_CONFIG"]]}
    for name in names or WORK:
        title, unit, work = WORK[name]
        row = {
            "work": title,
            "unit": unit,
            "better": "higher",
            "hpcfarm": rate(work, python=sys.executable, **via),
        }
        print(json.dumps(row | {"peers": {"hpcfarm without via": rate(work)}, "targets": {}}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
