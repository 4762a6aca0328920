"""Trivial calls on other things than integers, beside ipyparallel: `python -m tests.benchmarks.bulk`."""

import json
import operator
import sys

from tests.benchmarks import work
from tests.benchmarks.contenders import CONTENDERS
from tests.benchmarks.core import isolated, seconds, warm
from tests.benchmarks.kinds import Sample, array, echo


def floats(n):
    return [i / 3 for i in range(n)]


def numbers(n):
    import numpy

    return numpy.arange(n) / 3


def each(make):
    return lambda n: list(map(make, range(n)))


CASES = {
    "floats": (4_000_000, work.double, floats),
    "two lists of floats": (2_000_000, work.add, floats, floats),
    "strings": (1_000_000, work.double, each("sample-{}".format)),
    "floats to pairs": (1_000_000, work.pair, floats),
    "dicts": (500_000, echo, each(lambda i: {"id": i, "score": i / 2})),
    "dicts that hold a list": (200_000, echo, each(lambda i: {"id": i, "scores": [i, i / 2]})),
    "dataclasses": (200_000, echo, each(lambda i: Sample(i, i / 2))),
    "the numbers of an array": (1_000_000, work.double, numbers),
    "the rows of a matrix, summed": (200_000, work.total, lambda n: numbers(10 * n).reshape(n, 10)),
    "arrays of 100": (50_000, work.double, each(array)),
}


def measure_here(name, contender):
    n, fn, *makers = CASES[name]
    columns = [make(n) for make in makers]
    warm(tool := CONTENDERS[contender]())

    def is_right(results):
        equal = map(operator.eq, results, map(fn, *columns, strict=True), strict=True)
        return len(results) == n and all(same is True or same.all() for same in equal)

    rate = n / seconds(lambda: tool.bulk(fn, *columns), is_right)
    tool.close()
    print(rate)


def main():
    for name, (n, *_) in CASES.items():
        ours, theirs = (
            isolated(sys.executable, "-m", __spec__.name, name, tool)[0]
            for tool in ("hpcfarm", "ipyparallel")
        )
        row = {"work": f"{name.capitalize()} ({n:,} calls)", "unit": "calls/s", "better": "higher"}
        print(json.dumps(row | {"hpcfarm": ours, "peers": {"ipyparallel": theirs}}), flush=True)


if __name__ == "__main__":
    measure_here(*sys.argv[1:]) if sys.argv[1:] else main()
