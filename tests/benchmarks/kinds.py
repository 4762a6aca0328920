"""The kinds of work that `engines_wide` gives to the adapters. Workers import this, so it imports little."""

import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Sample:
    id: int
    score: float


def array(i):
    import numpy

    return numpy.full(100, i)


def frame(i):
    import pandas

    return pandas.DataFrame({"a": array(i)})


def echo(item):
    return item


def fail_if_odd(i):
    if i % 2:
        raise ValueError(f"bad input {i}")
    return i


def warn_if_odd(i):
    if i % 2:
        warnings.warn("an odd input", stacklevel=1)
    return i


def is_value_or_error(result, i):
    return (type(result), str(result)) == (ValueError, f"bad input {i}") if i % 2 else result == i


@dataclass
class Kind:
    many: int
    make: Callable
    fn: Callable = echo
    is_right: Callable = operator.eq

    def items(self, n):
        return list(map(self.make, range(n)))

    def check(self, results, n):
        assert all(map(self.is_right, results, self.items(n), strict=True)), "a wrong result"


KINDS = {
    "strings": Kind(2_000_000, "sample-{}.fastq".format),
    "dicts": Kind(1_000_000, lambda i: {"id": i, "score": i / 2}),
    "dataclasses": Kind(250_000, lambda i: Sample(i, i / 2)),
    "arrays of 100": Kind(100_000, array, is_right=lambda a, b: a.shape == b.shape and (a == b).all()),
    "DataFrames of 100": Kind(3000, frame, is_right=lambda a, b: a.equals(b)),
    "half failing": Kind(100_000, int, fail_if_odd, is_value_or_error),
    "half warning": Kind(1_000_000, int, warn_if_odd),
}
