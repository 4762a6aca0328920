"""Pickles of tasks' arguments and results.

Futures are found by pickling, so they may be anywhere in an argument. Each leaves only its id in the pickle,
and comes out on the worker as a future that has its final state.
"""

import copyreg
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple
from uuid import UUID

from prefect.client.schemas import State
from prefect.futures import PrefectConcurrentFuture, PrefectFuture, PrefectTaskRunFuture
from prefect.utilities.annotations import BaseAnnotation

from farmcore import dumps, loads
from prefect_hpcfarm.options import holding

_found: ContextVar[dict[UUID, PrefectFuture[Any]] | None] = ContextVar("hpcfarm_found", default=None)
_states: ContextVar[dict[UUID, State[Any]]] = ContextVar("hpcfarm_states")


class Sealed(NamedTuple):
    """A pickle with the states of its futures."""

    data: bytes
    states: dict[UUID, State[Any]]

    def open(self) -> Any:
        with holding(_states, self.states):
            return loads(self.data)


class Parcel(NamedTuple):
    """A pickle with the futures that it waits for."""

    data: bytes
    futures: dict[UUID, PrefectFuture[Any]]

    def seal(self, *, results: bool = True) -> Sealed:
        states = {id: _final_state(future) for id, future in self.futures.items()}
        return Sealed(self.data, states if results else {id: _bare(state) for id, state in states.items()})


class KnownFuture(PrefectTaskRunFuture[Any]):
    """A future that takes its state from others, and is pickled like any object."""

    def result(self, timeout: float | None = None, raise_on_failure: bool = True) -> Any:
        self.wait(timeout)
        return self.state.result(raise_on_failure=raise_on_failure, _sync=True)  # type: ignore[call-overload]

    def add_done_callback(self, fn: Callable[[PrefectFuture[Any]], None]) -> None:
        self.wait()
        fn(self)


class _SettledFuture(KnownFuture):
    def __init__(self, task_run_id: UUID, state: State[Any]) -> None:
        super().__init__(task_run_id)
        self._final_state = state

    def wait(self, timeout: float | None = None) -> None:
        pass


def pack(value: object, what: str, *, code: bool = False) -> Parcel:
    futures: dict[UUID, PrefectFuture[Any]] = {}
    try:
        with holding(_found, futures):
            return Parcel(dumps(value, code=code), futures)
    except Exception as error:
        raise TypeError(
            f"{what} cannot be sent to another process: {error}. Make connections, locks and open files "
            "inside the task that uses them, or call the task instead of submitting it."
        ) from error


def register_reducers() -> None:
    """Cover the kinds of futures and annotations that exist by now."""
    for kind in _subclasses(BaseAnnotation):
        # Left to itself, pickle turns quote([1]) into quote(([1],)).
        copyreg.pickle(kind, lambda annotation: (type(annotation), (annotation.unwrap(),)))
    for kind in _subclasses(PrefectFuture):
        if not issubclass(kind, KnownFuture):
            copyreg.pickle(kind, _reduce_future)


def _subclasses(base: type[Any]) -> Iterator[type[Any]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _subclasses(kind)


def _reduce_future(future: PrefectFuture[Any]) -> Any:
    if (found := _found.get()) is not None:
        found[future.task_run_id] = future
        return _settled, (future.task_run_id,)
    if not isinstance(future, PrefectConcurrentFuture):
        return future.__reduce_ex__(4)
    if future.wrapped_future.done():
        return _SettledFuture, (future.task_run_id, future.state)
    raise TypeError("cannot pickle an unfinished Prefect future; pass it to the task as an argument")


def _settled(task_run_id: UUID) -> _SettledFuture:
    return _SettledFuture(task_run_id, _states.get()[task_run_id])


def _final_state(future: PrefectFuture[Any]) -> State[Any]:
    future.wait()
    return future.state


def _bare(state: State[Any]) -> State[Any]:
    """Without its result. A failed chunk keeps that, since it says which of the items failed."""
    # None would mean that the result is missing.
    return state.model_copy(update={"data": ()}) if state.is_completed() else state
