"""A task's result on its way: pickled on the worker, and loaded only where somebody reads it."""

import socket
import traceback
from copy import copy
from typing import Any

from prefect.results import ResultRecord
from prefect.states import State
from prefect.utilities.engine import link_state_to_task_run_result
from pydantic import PrivateAttr

from farmcore import RemoteTraceback, TransferError, dumps, loads
from prefect_hpcfarm.packing import Sealed, pack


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
        state.data = _PortableError(state.data)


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
    return pack(_PortableError(result) if isinstance(result, BaseException) else result, "The result").seal()


def _load(sealed: Sealed) -> Any:
    try:
        return sealed.open()
    except Exception as error:
        raise TransferError(
            f"A task's result cannot be loaded on {socket.gethostname()}: {error!r}. "
            "Install what is missing here, or pass the future itself to the next task."
        ) from error


class _PortableError:
    """Unpickles as the exception, with the worker's traceback, even if its class would not allow that."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        text = f"on {socket.gethostname()}\n" + "".join(traceback.format_exception(error)).rstrip()
        return _restore_error, (_dump_error(error), f"{type(error).__name__}: {error}", text)


def _dump_error(error: BaseException) -> bytes:
    for form in (error, (type(error), error.args, vars(error)), (type(error), (str(error),), {})):
        try:
            data = dumps(form, code=False)
            if str(_load_error(data)) == str(error):
                return data
        except Exception:
            continue
    return b""


def _load_error(data: bytes) -> BaseException:
    if isinstance(form := loads(data), BaseException):
        return form
    kind, args, attributes = form
    error: BaseException = kind.__new__(kind, *args)
    vars(error).update(attributes)
    return error


def _restore_error(data: bytes, summary: str, text: str) -> BaseException:
    try:
        error = _load_error(data)
    except Exception:
        error = TransferError(f"A task raised an exception that cannot be loaded here. {summary}")
    error.__cause__ = RemoteTraceback(text)
    return error
