"""The items of a map. They are data, so they are kept from Airflow's templating."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from airflow.sdk import XComArg, literal

from airflow_provider_hpcfarm.internals import pull_all
from airflow_provider_hpcfarm.manifest import is_manifest


class Items:
    """A holder that Airflow neither renders nor walks, with a short text that is the same at every parse."""

    def __init__(self, values: Any) -> None:
        self.values = values

    def __repr__(self) -> str:
        if is_manifest(self.values):
            return f"<the results of run {self.values['name']}>"
        return f"<{len(self.values):,} items>" if isinstance(self.values, Sized) else "<items>"

    def resolved(self) -> Any:
        """A manifest, or the values as a sequence."""
        if is_manifest(self.values):
            return self.values
        check(self.values)
        values = pull_all(self.values)
        # Airflow's own sequences are lazy, and could not be loaded on the cluster.
        if type(values).__module__.partition(".")[0] == "airflow" or not hasattr(values, "__getitem__"):
            values = list(values)
        if isinstance(values, list) and dict in set(map(type, values)) and any(map(is_manifest, values)):
            raise ValueError(
                "items holds the manifests of other runs, which are not their results. Map over one of them, "
                "or join them in a task with read_results."
            )
        return values


def hold(items: Any) -> Any:
    """What to keep in a template field. What Airflow must resolve stays bare, or it would make no edge."""
    if isinstance(items, Items) or is_reference(items):
        return items
    if isinstance(items, list | tuple) and any(issubclass(kind, XComArg) for kind in set(map(type, items))):
        return [item if is_reference(item) else literal(item) for item in items]
    return Items(items)


def is_reference(value: object) -> bool:
    """Whether this is a task's output or a DAG's parameter."""
    return hasattr(type(value), "iter_references")


def check(items: Any) -> None:
    """Refuse what Python would iterate, but not in the way that was meant."""
    remedy = ""
    if items is None:
        remedy = "the task that should make them returned nothing"
    elif isinstance(items, str | bytes):
        remedy = "items are never rendered as Jinja, so pass a list, a task's output or dag.param(...)"
    elif isinstance(items, Mapping):
        remedy = "pass list(d), list(d.values()) or list(d.items())"
    elif isinstance(items, set | frozenset):
        remedy = "results come in the order of the items, so pass sorted(items)"
    elif hasattr(items, "columns"):
        remedy = 'pass one column, or its rows as table.to_dict("records")'
    elif isinstance(items, Iterator):
        remedy = "Airflow copies a task's arguments, so pass list(items)"
    elif not isinstance(items, Iterable):
        remedy = "pass a list or a task's output"
    if remedy:
        raise TypeError(
            f"items cannot be {'None' if items is None else f'a {type(items).__name__}'}: {remedy}"
        )
