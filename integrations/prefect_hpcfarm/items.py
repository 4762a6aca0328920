"""The futures of a chunked map's items, which take their states from their chunks' task runs."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any
from uuid import UUID

from prefect.client.schemas import State, StateType
from prefect.futures import PrefectFuture, PrefectFutureList
from prefect.results import ResultRecord  # type: ignore[attr-defined]
from prefect.states import Completed
from prefect.utilities.annotations import allow_failure, opaque

from farmcore import portable
from prefect_hpcfarm.packing import KnownFuture
from prefect_hpcfarm.results import CARRIED

_COMPLETED = {"type": StateType.COMPLETED, "name": "Completed", "message": None}


class Values:
    """A chunk's results, with the exceptions of the `failed` items in their places.

    Prefect would search a plain list for states, item by item.
    """

    def __init__(self) -> None:
        self.items: list[Any] = []
        self.failed: set[int] = set()
        self._first_error: Exception | None = None

    def fail(self, error: Exception) -> None:
        vars(error).pop(CARRIED, None)  # the same object may have failed an earlier chunk
        self.failed.add(len(self.items))
        self.items.append(portable(error))
        if self._first_error is None:
            self._first_error = error

    def conclude(self) -> Values:
        """The first exception fails the chunk's run, for its retries and hooks, and carries all results."""
        error, self._first_error = self._first_error, None
        if error is not None:
            vars(error)[CARRIED] = self
            raise error
        return self

    @staticmethod
    def of(chunk: State[Any]) -> Values | None:
        """None if the items share their chunk's state: it has not run to its end, or is only waited for."""
        result = chunk.data.result if isinstance(chunk.data, ResultRecord) else None
        return result if isinstance(result, Values) else getattr(result, CARRIED, None)


class ItemFuture(KnownFuture):
    _final_state = None

    def __init__(self, chunk: PrefectFuture[Values], index: int) -> None:
        self.chunk, self.index = chunk, index

    @property
    def task_run_id(self) -> UUID:
        return self.chunk.task_run_id

    @property
    def state(self) -> State[Any]:
        if not (values := Values.of(state := self.chunk.state)):
            return state
        value = values.items[self.index]
        chunk_record: Any = state.data
        record: Any = ResultRecord.model_construct(metadata=chunk_record.metadata, result=value)
        own = {"message": f"{type(value).__name__}: {value}"} if self.index in values.failed else _COMPLETED
        return state.model_copy(update={"data": record, **own})

    def wait(self, timeout: float | None = None) -> None:
        self.chunk.wait(timeout)

    def result(self, timeout: float | None = None, raise_on_failure: bool = True) -> Any:
        self.wait(timeout)
        if not (values := Values.of(self.chunk.state)):
            return self.chunk.result(0, raise_on_failure)
        if raise_on_failure and self.index in values.failed:
            raise values.items[self.index]
        return values.items[self.index]

    def add_done_callback(self, fn: Callable[[PrefectFuture[Any]], None]) -> None:
        self.chunk.add_done_callback(lambda _: fn(self))


class ItemFutures(PrefectFutureList[Any]):
    """Waits, and reads results, a chunk at a time."""

    def wait(self, timeout: float | None = None) -> None:
        Gathered(self).chunks.wait(timeout)

    def result(self, timeout: float | None = None, raise_on_failure: bool = True) -> list[Any]:
        (gathered := Gathered(self)).chunks.result(timeout, raise_on_failure)
        return list(gathered.results())


class Gathered(KnownFuture):
    """One future for a list of items. Prefect takes most of a millisecond to resolve each future."""

    def __init__(self, items: Sequence[Any], may_fail: bool = False) -> None:
        runs = groupby(items, attrgetter("chunk"))
        self._runs = [(chunk, list(map(attrgetter("index"), run))) for chunk, run in runs]
        self._may_fail = may_fail

    @property
    def chunks(self) -> PrefectFutureList[Any]:
        return PrefectFutureList(dict(self._runs))  # type: ignore[abstract]

    @property
    def task_run_id(self) -> UUID:
        return self._runs[0][0].task_run_id  # type: ignore[no-any-return]

    @property
    def state(self) -> State[Any]:
        for chunk, indices in self._runs:
            state: State[Any] = chunk.state
            is_allowed = self._may_fail and (state.is_failed() or state.name == "NotReady")
            if not (state.is_completed() or is_allowed):
                values = Values.of(state)
                if not (values and values.failed.isdisjoint(indices)):
                    return state
        return Completed(data=list(self.results()))

    def results(self) -> Iterator[Any]:
        for chunk, indices in self._runs:
            if values := Values.of(state := chunk.state):
                yield from map(values.items.__getitem__, indices)
            else:
                yield from [chunk.result(raise_on_failure=False) if state.is_final() else None] * len(indices)

    def wait(self, timeout: float | None = None) -> None:
        self.chunks.wait(timeout)


def gather(argument: Any) -> tuple[Any, list[Any]]:
    """If this argument is a list of items: what stands for it, and their chunks. Else itself, and none."""
    may_fail = isinstance(argument, allow_failure)
    items = argument.unwrap() if may_fail else argument
    is_list = isinstance(items, list) and items and type(items[0]) is ItemFuture
    if not (is_list and set(map(type, items)) == {ItemFuture}):
        return argument, []
    return opaque(gathered := Gathered(items, may_fail)), list(gathered.chunks)
