"""A map with one task run for each chunk of items. It still returns a future for each item."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from itertools import groupby
from operator import attrgetter
from typing import Any
from uuid import UUID

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State
from prefect.exceptions import MappingLengthMismatch, MappingMissingIterable
from prefect.futures import PrefectFuture, PrefectFutureList
from prefect.utilities.annotations import allow_failure, opaque, quote, unmapped
from prefect.utilities.callables import (
    collapse_variadic_parameters,
    explode_variadic_parameter,
    get_parameter_defaults,
    parameters_to_args_kwargs,
)
from prefect.utilities.collections import isiterable
from prefect.utilities.engine import collect_task_run_inputs_sync, resolve_inputs_sync

from prefect_hpcfarm.dispatcher import Dispatcher
from prefect_hpcfarm.packing import KnownFuture

_ATOMS = {int, float, complex, str, bytes, bool, type(None)}


class Values:
    """A chunk's results. Prefect would search a plain list for states, item by item."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items


class ItemFuture(KnownFuture):
    _final_state = None

    def __init__(self, chunk: PrefectFuture[Values], index: int) -> None:
        self.chunk, self.index = chunk, index

    @property
    def task_run_id(self) -> UUID:
        return self.chunk.task_run_id

    @property
    def state(self) -> State[Any]:
        if (state := self.chunk.state).is_completed():
            record = state.data.model_copy(update={"result": self.result()})
            state = copy(state)
            state.data = record
        return state

    def wait(self, timeout: float | None = None) -> None:
        self.chunk.wait(timeout)

    def result(self, timeout: float | None = None, raise_on_failure: bool = True) -> Any:
        values = self.chunk.result(timeout, raise_on_failure)
        return values.items[self.index] if isinstance(values, Values) else values

    def add_done_callback(self, fn: Callable[[PrefectFuture[Any]], None]) -> None:
        self.chunk.add_done_callback(lambda _: fn(self))


class ItemFutures(PrefectFutureList[Any]):
    """Waits, and reads results, a chunk at a time."""

    def wait(self, timeout: float | None = None) -> None:
        _chunks(self).wait(timeout)

    def result(self, timeout: float | None = None, raise_on_failure: bool = True) -> list[Any]:
        _chunks(self).result(timeout, raise_on_failure)
        return list(_results(self))


class _Upstream:
    """A column of items from another chunked map, hidden from Prefect's search for futures."""

    def __init__(self, items: Sequence[ItemFuture]) -> None:
        self._items, self.chunks = items, [opaque(chunk) for chunk in _chunks(items)]

    def __iter__(self) -> Iterator[Any]:
        return _results(self._items)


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
    rows: list[dict[str, Any]] = []
    for start in range(0, length, size):
        part = slice(start, min(start + size, length))
        cut = {name: _cut(column, part) for name, column in columns.items()}
        after = [column.chunks for column in cut.values() if isinstance(column, _Upstream)]
        rows.append({"start": start, "stop": part.stop, "columns": cut, "shared": shared, "after": after})
    if wait_for:
        rows = [row | {"wait_for": wait_for} for row in rows]
    chunks = zip(dispatcher.submit(chunk_task, rows, {"columns": edges}), rows, strict=True)
    items = (ItemFuture(chunk, i) for chunk, row in chunks for i in range(row["stop"] - row["start"]))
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


def _cut(column: Any, part: slice) -> Any:
    if isinstance(column, allow_failure | opaque | quote):
        whole: Any = column.unwrap()
        return list(map(opaque, whole[part])) if isinstance(column, opaque) else column.rewrap(whole[part])
    items = column[part]
    kinds = set(map(type, items))
    return quote(items) if kinds <= _ATOMS else _Upstream(items) if kinds == {ItemFuture} else items


def _chunks(items: Sequence[Any]) -> PrefectFutureList[Any]:
    return PrefectFutureList(chunk for chunk, _ in groupby(items, attrgetter("chunk")))  # type: ignore[abstract]


def _results(items: Sequence[Any]) -> Iterator[Any]:
    for chunk, group in groupby(items, attrgetter("chunk")):
        values = chunk.result(raise_on_failure=False)
        yield from (values.items[item.index] if isinstance(values, Values) else values for item in group)


def _chunk_task(task: Task[..., Any]) -> Task[..., Any]:
    if task.persist_result:
        raise ValueError(
            f"Task {task.name!r} caches or persists each result, which a chunked map cannot do. "
            "Map it outside `chunked`, or use with_options(persist_result=False)."
        )
    fn = task.fn

    def run(start: int, stop: int, columns: dict[str, Any], shared: dict[str, Any], after: object) -> Values:
        return Values([fn(*args, **kwargs) for args, kwargs in _calls(fn, columns, shared)])

    async def run_async(
        start: int, stop: int, columns: dict[str, Any], shared: dict[str, Any], after: object
    ) -> Values:
        return Values([await fn(*args, **kwargs) for args, kwargs in _calls(fn, columns, shared)])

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
