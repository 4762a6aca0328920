"""Each interface, option and kind of data, few calls and many: `python -m tests.benchmarks.wide [WORD...]`.

No peers here. The point is that no option falls off a cliff.
"""

import itertools
import json
import sys
import tempfile
import warnings
from dataclasses import dataclass
from functools import partial

import numpy
import pandas

from farmcore import Farm, Resources
from tests.benchmarks.core import seconds, warm
from tests.benchmarks.work import add, double


@dataclass
class Point:
    x: int
    y: float


def same(x):
    return x


def half_fail(x):
    if x % 2:
        raise ValueError(f"bad input {x}")
    return 2 * x


def half_warn(x):
    if x % 2:
        warnings.warn("an odd input", stacklevel=1)
    return 2 * x


def cases(farm, folder):
    """Name -> the most calls, and a function from n to what is timed and its check."""
    paths = (f"{folder}/{n}" for n in itertools.count())

    def doubling(run):
        return lambda n: (lambda items=list(range(n)): run(items), lambda r: sum(r) == n * (n - 1))

    def echoing(make, equal=lambda a, b: a == b):
        def case(n):
            items = [make(i) for i in range(n)]
            return lambda: farm.run(same, items), lambda r: all(map(equal, r, items, strict=True))

        return case

    def submits(options, fn=double):
        return doubling(lambda xs: [future.result() for future in [options.submit(fn, x) for x in xs]])

    def rows(make):
        return lambda n: (partial(farm.run, add, rows=make(n)), lambda r: sum(r) == n * (n - 1))

    def shells(options):
        return lambda n: (lambda: [f.result().ok for f in [options.shell("exit 0") for _ in range(n)]], all)

    found = {"run": (2_000_000, doubling(lambda xs: farm.run(double, xs)))}
    options = {"seed": 1, "call_timeout": 60, "needs": Resources(cores=1, memory="100MB"), "retries": 0}
    for name, value in options.items():
        n, chosen = 100_000 if name in ("seed", "retries") else 2_000_000, farm.options(**{name: value})
        found[f"run, {name}"] = n, doubling(lambda xs, chosen=chosen: chosen.run(double, xs))
        found[f"map, {name}"] = n, doubling(lambda xs, chosen=chosen: list(chosen.map(double, xs)))
        found[f"submit, {name}"] = 20_000, submits(chosen)
    table = {"k": 2}
    return found | {
        "run, dtype": (2_000_000, doubling(lambda xs: farm.run(double, xs, dtype="i8").values.data)),
        "run, checkpoint": (2_000_000, doubling(lambda xs: farm.run(double, xs, checkpoint=next(paths)))),
        "run, until (one round)": (500_000, doubling(lambda xs: farm.run(double, xs, until=lambda _: True))),
        "run, until (two rounds)": (
            200_000,
            doubling(
                lambda xs: [
                    2 * x for (x, _), _ in farm.run(lambda x: (x, 0), xs, until=lambda r: type(r[0]) is tuple)
                ]
            ),
        ),
        "run, two iterables": (1_000_000, doubling(lambda xs: farm.run(add, xs, xs))),
        "run, common": (2_000_000, doubling(lambda xs: farm.run(lambda x, k: k * x, xs, common={"k": 2}))),
        "run, rows of dicts": (500_000, rows(lambda n: [{"a": i, "b": i} for i in range(n)])),
        "run, rows of a DataFrame": (
            500_000,
            rows(lambda n: pandas.DataFrame({"a": range(n), "b": range(n)})),
        ),
        "run, strings": (1_000_000, echoing("sample-{}.fastq".format)),
        "run, dicts": (500_000, echoing(lambda i: {"id": i, "score": i / 2})),
        "run, dataclasses": (200_000, echoing(lambda i: Point(i, i / 2))),
        "run, arrays of 100": (100_000, echoing(lambda i: numpy.full(100, i), numpy.array_equal)),
        "run, DataFrames of 100": (
            3000,
            echoing(lambda i: pandas.DataFrame({"a": [i] * 100}), pandas.DataFrame.equals),
        ),
        "run, half failing": (
            200_000,
            lambda n: (
                lambda: farm.run(half_fail, range(n), on_error="collect"),
                lambda r: len(r.errors) == n // 2,
            ),
        ),
        "run, half warning": (500_000, doubling(lambda xs: farm.run(half_warn, xs))),
        "map": (2_000_000, doubling(lambda xs: list(farm.map(double, xs)))),
        "map, buffersize": (2_000_000, doubling(lambda xs: list(farm.map(double, xs, buffersize=100_000)))),
        "submit": (20_000, submits(farm)),
        "submit, a function with a dict in its closure": (20_000, submits(farm, lambda x: table["k"] * x)),
        "submit, a new closure each": (
            10_000,
            doubling(lambda xs: [f.result() for f in [farm.submit(lambda x=x: 2 * x) for x in xs]]),
        ),
        "shell": (2000, shells(farm)),
        "shell, call_timeout": (2000, shells(farm.options(call_timeout=60))),
    }


def main(words):
    warnings.simplefilter("ignore")
    with (
        tempfile.TemporaryDirectory() as folder,
        Farm(scheduler="local", max_jobs=2, cores=1, run_dir=folder, progress=False) as farm,
    ):
        farm.submit_all = lambda fn, items: farm.run(fn, items)
        warm(farm)
        for name, (n, case) in sorted(cases(farm, folder).items()):
            if all(word in name for word in words):
                few_ms, rate = 1000 * seconds(*case(10), 9), n / seconds(*case(n), 3)
                text = f"`{name.replace(',', '`,', 1)}{'' if ',' in name else '`'} ({n:,} calls)"
                row = {"work": text, "unit": "calls/s", "better": "higher", "hpcfarm": rate}
                print(json.dumps(row | {"note": f"ten calls: {few_ms:.2g} ms"}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
