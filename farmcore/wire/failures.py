"""Exceptions on their way to another process. `outcomes.read_error` reads them."""

import os
import pickle
import sys
import threading
import traceback
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any

from farmcore.errors import RemoteTraceback, TransferError
from farmcore.wire.outcomes import read_error
from farmcore.wire.pickling import Packer
from farmcore.wire.standins import Loads

_WORKER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "worker")
BINDING = "<hpcfarm>"
"""The file name of the code that passes a call its arguments."""
_CALLERS = os.path.join(_WORKER, "runner.py"), os.path.join(_WORKER, "harvest.py"), BINDING


def _rebuild(
    kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any], slots: dict[str, Any]
) -> BaseException:
    """For an exception whose constructor does not take its own `args`, as many users' do not."""
    error = (
        BaseExceptionGroup.__new__(kind, *args)
        if issubclass(kind, BaseExceptionGroup)
        else kind.__new__(kind)
    )
    vars(error).update(attributes)
    for name, value in {"args": args, **slots}.items():
        object.__setattr__(error, name, value)  # it may be frozen
    return error


def describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__


class ErrorPacker:
    """Keeps the text of recent tracebacks, since failing calls tend to fail alike."""

    def __init__(self, *, homeward: bool = False) -> None:
        self._packer = Packer(homeward=homeward, out_of_band_from=sys.maxsize)
        self._stacks: dict[Hashable, str] = {}

    def pack(self, error: BaseException) -> bytes:
        description = describe(error)
        return pickle.dumps((self.pickled(error, description), description[:1000], self._traceback(error)))

    def pickled(self, error: BaseException, description: str) -> bytes:
        """The most faithful pickle that loads again."""
        for candidate in self._candidates(error):
            with suppress(Exception):
                data, _ = self._packer.sections(candidate)
                is_builtin = type(error).__module__ == "builtins" and len(self._packer.met) == 1
                if is_builtin or describe(pickle.loads(data)) == description:
                    return data
        return pickle.dumps(TransferError(f"The call raised {description}, which cannot be pickled"))

    def _candidates(self, error: BaseException) -> Iterator[object]:
        state = object.__getstate__(error) if hasattr(error, "__slots__") else None
        slots = state[1] if isinstance(state, tuple) else {}
        if not slots or type(error).__reduce__ is not BaseException.__reduce__:  # which forgets slots
            yield error
        args = error.args
        if isinstance(error, BaseExceptionGroup):  # so that one awkward member does not spoil it
            members = [Loads(pickle.loads, self.pickled(each, describe(each))) for each in error.exceptions]
            args = error.message, members
        yield Loads(_rebuild, type(error), args, vars(error), slots)
        yield Loads(_rebuild, type(error), args, {}, {})

    def _traceback(self, error: BaseException) -> str:
        first = error.__traceback__
        if first is None and isinstance(error.__cause__, RemoteTraceback):
            return str(error.__cause__)  # it only passes through this process
        while first and first.tb_frame.f_code.co_filename in _CALLERS:
            first = first.tb_next
        if error.__context__ or error.__cause__ or isinstance(error, (BaseExceptionGroup, SyntaxError)):
            return "".join(traceback.format_exception(type(error), error, first)).rstrip()
        steps, step = [], first
        while step:
            steps.append((step.tb_frame.f_code, step.tb_lasti))
            step = step.tb_next
        if (stack := self._stacks.get(key := tuple(steps))) is None:
            if len(self._stacks) > 1000:
                self._stacks.clear()
            stack = self._stacks[key] = "".join(traceback.format_tb(first))
        return f"Traceback (most recent call last):\n{stack}{describe(error)}"


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.packer = ErrorPacker()


_per_thread = _PerThread()


def portable(error: BaseException) -> object:
    """A stand-in that always pickles, and that loads as this exception with its traceback attached."""
    return Loads(read_error, _per_thread.packer.pack(error))
