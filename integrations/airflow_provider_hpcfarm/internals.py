"""The one place that touches Airflow's private API."""

from typing import Any

try:
    from airflow.sdk.execution_time.lazy_sequence import LazyXComSequence

    _LAZY: tuple[type[Any], ...] = (LazyXComSequence,)
except ImportError:
    _LAZY = ()


def pull_all(value: Any) -> Any:
    """A mapped task's output as a list, in one request. Without this, iterating makes a request per item.

    Only this type may be sliced: a slice of `XComArg.map()` hands the whole list to the mapped function.
    """
    return list(value[:]) if isinstance(value, _LAZY) else value
