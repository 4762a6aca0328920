"""Calls for the schedulers' tests. Nodes import this module, so it needs nothing that a worker lacks."""

import os
import time

from farmcore import current_call


def surroundings(_=None):
    return {"cwd": os.getcwd(), "env": dict(os.environ), "cores": current_call().cores, "pid": os.getpid()}


def meet(name, folder, n_calls):
    """Returns only once this many calls run at the same time."""
    open(os.path.join(folder, str(name)), "w").close()
    while len(os.listdir(folder)) < n_calls:
        time.sleep(0.02)
    return surroundings()


def square(x):
    return x * x
