"""A task's result on its way: pickled on the worker, and loaded only where somebody reads it."""

import socket
from copy import copy
from typing import Any

from prefect.client.schemas import State
from prefect.results import ResultRecord  # type: ignore[attr-defined]
from prefect.utilities.engine import link_state_to_task_run_result
from pydantic import PrivateAttr

from farmcore import TransferError, portable
from prefect_hpcfarm.packing import Sealed, pack

CARRIED = "hpcfarm_values"
"""The attribute in which the exception that fails a chunk holds the results of all its items."""


class LazyRecord(ResultRecord[Any]):
    """A record that has no `result` until that is first read."""

    _sealed: Sealed | None = PrivateAttr(None)
    _origin: State[Any] | None = PrivateAttr(None)

    def __getattr__(self, name: str) -> Any:
        if name != "result":
            return super().__getattr__(name)  # type: ignore[misc]
        if (sealed := self._sealed) is not None:
            result = self.__dict__.setdefault("result", _load(sealed))
            if not isinstance(result, BaseException):  # which may not survive a second pickling
                self._sealed = None
            if self._origin is not None:
                link_state_to_task_run_result(self._origin, result)
        return self.__dict__["result"]

    def __reduce__(self) -> tuple[Any, ...]:
        return _record, (self.metadata, self.is_persisted, self._sealed or _seal(self.result))


def make_portable(state: State[Any]) -> None:
    """On the worker: pickle the state's result. Raises TypeError if that cannot be done."""
    if isinstance(state.data, ResultRecord):
        state.data = _record(state.data.metadata, state.data.is_persisted, _seal(state.data.result))
    elif isinstance(state.data, BaseException):
        state.data = portable(state.data)


def track(state: State[Any]) -> None:
    """In the flow's process: have the result, once loaded, draw an edge to each task that it is given to."""
    if isinstance(state.data, LazyRecord):
        origin = state.data._origin = copy(state)
        origin.data = None


def _record(metadata: Any, persisted: bool, sealed: Sealed) -> LazyRecord:
    record = LazyRecord.model_construct(metadata=metadata)
    record._sealed = sealed
    if persisted:
        record.mark_persisted()
    return record


def _seal(result: object) -> Sealed:
    return pack(_Failure(result) if isinstance(result, BaseException) else result, "The result").seal()


class _Failure:
    """Loads as the exception with what it carries, which the pickles of many exceptions would leave out."""

    def __init__(self, error: BaseException) -> None:
        self._values = vars(error).pop(CARRIED, None)
        self._error = portable(error)

    def __reduce__(self) -> tuple[Any, ...]:
        return _carrying, (self._error, self._values)


def _carrying(error: BaseException, values: object) -> BaseException:
    if values:
        vars(error)[CARRIED] = values
    return error


def _load(sealed: Sealed) -> Any:
    try:
        return sealed.open()
    except Exception as error:
        raise TransferError(
            f"A task's result cannot be loaded on {socket.gethostname()}: {error!r}. "
            "Install what is missing here, or pass the future itself to the next task."
        ) from error
