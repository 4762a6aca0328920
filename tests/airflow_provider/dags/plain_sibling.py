"""A module beside the DAG files that knows nothing of Airflow."""

import functools
import threading

LOCK = threading.Lock()


@functools.cache
def square(x):
    with LOCK:
        return x * x
