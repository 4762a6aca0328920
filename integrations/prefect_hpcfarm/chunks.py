"""A map with one task run for each chunk of items. It still returns a future for each item."""

import inspect
import re
from collections.abc import Iterator
from copy import copy
from typing import Any

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import MappingLengthMismatch, MappingMissingIterable
from prefect.utilities.annotations import allow_failure, opaque, quote, unmapped
from prefect.utilities.callables import (
    collapse_variadic_parameters,
    explode_variadic_parameter,
    get_parameter_defaults,
    parameters_to_args_kwargs,
)
from prefect.utilities.collections import isiterable
from prefect.utilities.engine import collect_task_run_inputs_sync, resolve_inputs_sync

from farmcore import loads
from prefect_hpcfarm.dispatcher import Dispatcher
from prefect_hpcfarm.items import ItemFuture, ItemFutures, Values, gather
from prefect_hpcfarm.packing import pack

_OF_PREFECT = re.compile(rb"prefect(_hpcfarm|\.client\.schemas|\.utilities\.annotations)\b")
"""Is in the pickle of anything that holds a future, a state or an annotation."""


class _Column:
    """Items that hold nothing for Prefect to resolve, hidden from its slow search."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __iter__(self) -> Iterator[Any]:
        yield from loads(self._pickled)


def map_in_chunks(
    dispatcher: Dispatcher, task: Task[..., Any], parameters: dict[str, Any], wait_for: Any, size: int
) -> ItemFutures:
    chunk_task = _chunk_task(task)
    parameters = explode_variadic_parameter(task.fn, parameters)
    edges = {
        edge for value in parameters.values() for edge in collect_task_run_inputs_sync(value, max_depth=0)
    }
    columns, shared, length = _split(resolve_inputs_sync(parameters, max_depth=0))
    given = collapse_variadic_parameters(task.fn, columns | shared)
    shared |= get_parameter_defaults(task.fn, provided=given)
    for name, value in shared.items():
        shared[name], chunks = gather(value.value if isinstance(value, unmapped) else value)
        edges |= collect_task_run_inputs_sync(chunks)
    rows: list[dict[str, Any]] = []
    for start in range(0, length, size):
        part = slice(start, min(start + size, length))
        cuts = {name: _cut(column, part, task.name) for name, column in columns.items()}
        cut = {name: argument for name, (argument, _) in cuts.items()}
        after = [allow_failure(chunks) for _, chunks in cuts.values()]  # only for the edges
        rows.append({"start": start, "stop": part.stop, "columns": cut, "shared": shared, "after": after})
    if wait_for:
        rows = [row | {"wait_for": wait_for} for row in rows]
    runs = zip(dispatcher.submit(chunk_task, rows, {"columns": edges}), rows, strict=True)
    items = (ItemFuture(chunk, i) for chunk, row in runs for i in range(row["stop"] - row["start"]))
    return ItemFutures(items)  # type: ignore[abstract]


def _split(parameters: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], int]:
    """The mapped parameters, the others, and the number of items, by the rules of `Task.map`."""
    columns, shared, lengths = {}, {}, {}
    for name, given in parameters.items():
        annotated = isinstance(given, allow_failure | opaque | quote)
        value = given.unwrap() if annotated else given
        if isinstance(value, unmapped) or not isiterable(value):
            shared[name] = given
        else:
            value = value if isinstance(value, range | list | tuple) else list(value)
            columns[name], lengths[name] = given.rewrap(value) if annotated else value, len(value)
    if not columns:
        raise MappingMissingIterable("A map needs at least one iterable parameter.")
    if len(set(lengths.values())) > 1:
        raise MappingLengthMismatch(f"The iterable parameters of a map must be equally long: {lengths}")
    return columns, shared, next(iter(lengths.values()))


def _cut(column: Any, part: slice, task: str) -> tuple[Any, list[Any]]:
    """A chunk's part of a column, and the chunks of other maps that it comes from."""
    is_annotated = isinstance(column, allow_failure | opaque | quote)
    items = (column.unwrap() if is_annotated else column)[part]
    argument, chunks = gather(column.rewrap(items) if is_annotated else items)
    if chunks:
        return argument, chunks
    if not _OF_PREFECT.search(pickled := pack(items, f"An argument of task {task!r}").data):
        return _Column(pickled), []
    return list(map(opaque, items)) if isinstance(column, opaque) else argument, []


def _chunk_task(task: Task[..., Any]) -> Task[..., Any]:
    if task.persist_result:
        raise ValueError(
            f"Task {task.name!r} caches or persists each result, which a chunked map cannot do. "
            "Map it outside `chunked`, or use with_options(persist_result=False)."
        )
    fn = task.fn

    def run(start: int, stop: int, columns: dict[str, Any], shared: dict[str, Any], after: object) -> Values:
        values = Values()
        for args, kwargs in _calls(fn, columns, shared):
            try:
                values.items.append(fn(*args, **kwargs))
            except Exception as error:
                values.fail(error)
        return values.conclude()

    async def run_async(
        start: int, stop: int, columns: dict[str, Any], shared: dict[str, Any], after: object
    ) -> Values:
        values = Values()
        for args, kwargs in _calls(fn, columns, shared):
            try:
                values.items.append(await fn(*args, **kwargs))
            except Exception as error:
                values.fail(error)
        return values.conclude()

    chunk_task = copy(task)
    chunk_task.fn = run_async if task.isasync else run
    chunk_task.cache_policy, chunk_task.persist_result = NO_CACHE, False
    chunk_task.task_run_name = task.name.replace("{", "{{").replace("}", "}}") + "[{start}:{stop}]"
    return chunk_task


def _calls(fn: Any, columns: dict[str, Any], shared: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    kinds = {parameter.kind for parameter in inspect.signature(fn).parameters.values()}
    by_name = not hasattr(fn, "__wrapped__") and kinds.isdisjoint(
        {inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL}
    )
    for row in zip(*columns.values(), strict=True):
        named = dict(zip(columns, row, strict=True), **shared)
        yield (
            ((), named) if by_name else parameters_to_args_kwargs(fn, collapse_variadic_parameters(fn, named))
        )
