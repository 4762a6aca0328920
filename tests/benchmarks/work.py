"""The functions that the benchmarks run. They use no globals, since Parsl ships none."""


def double(x):
    return 2 * x


def add(a, b):
    return a + b


def pair(x):
    return x, 2 * x


def total(row):
    return row.sum()


def nap(seconds):
    import time

    time.sleep(seconds)
    return seconds


def own_pid(_):
    import os
    import time

    time.sleep(0.1)
    return os.getpid()


def array_of(value):
    import numpy

    return numpy.full(1_000_000, float(value))


def probe(_, data):
    """Touch every page, and stay long enough that each slot gets a call."""
    import os
    import time

    time.sleep(0.05)
    return os.getpid(), float(data[::512].sum())


def run_true(_):
    import subprocess

    return subprocess.call(["true"])
