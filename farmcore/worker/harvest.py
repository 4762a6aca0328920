"""The results of a tight loop, which leave the slot together.

A later call may change what an earlier one returned, as with a reused buffer. So only what cannot change is kept
as it is; a flat container, record or array is copied, and anything else is pickled at once. What is kept or copied
is sure to load on the front end, so it can share one pickle.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from farmcore.wire.frames import LARGE
from farmcore.wire.messages import Buffer
from farmcore.wire.outcomes import ERROR, VALUES, Entry, entry
from farmcore.wire.pickling import ATOMS, Packer, is_bare_dataclass, is_from_home


@functools.cache
def _fixed_types(has_numpy: bool) -> frozenset[object]:
    scalars = (sys.modules["numpy"].dtype(code).type for code in "?bhilqBHILQefdFD") if has_numpy else ()
    return ATOMS.union(scalars)


def _is_record(kind: type) -> bool:
    """Whether this is a dataclass of the user's that is no more than its attributes."""
    return is_bare_dataclass(kind, nor=("__setstate__", "__del__")) and is_from_home(kind)


class Harvest:
    def __init__(
        self,
        first: int,
        pack_value: Callable[[int, object], Entry],
        pack_error: Callable[[BaseException], bytes],
    ) -> None:
        self._first, self._pack_value, self._pack_error = first, pack_value, pack_error
        self._fixed = _fixed_types("numpy" in sys.modules)
        self.values: list[Any] = []
        self.n_failed = 0
        self._packed: list[bytes] = []
        self._array = getattr(sys.modules.get("numpy"), "ndarray", None)
        self._is_record: Callable[[type], bool] = functools.cache(_is_record)

    @property
    def position(self) -> int:
        """That of the call that is running."""
        return self._first + len(self.values)

    def gather(
        self,
        call: Callable[[Any], Any],
        strides: Iterable[Iterable[Any]],
        usual: type,
        *,
        stop_on_error: bool,
    ) -> None:
        """The tight loop. `usual` is the type of result to expect."""
        values, quick = self.values, usual if usual in self._fixed else None
        for stride in strides:
            for item in stride:
                try:
                    value = call(item)
                    if type(value) is quick:
                        values.append(value)
                        continue
                    self._add(value)
                except BaseException as error:
                    self._add_packed(entry(ERROR, self.position, [self._pack_error(error)]))
                if stop_on_error and self.n_failed:
                    return

    def _add(self, value: Any) -> None:
        if type(value) in self._fixed:
            self.values.append(value)
        elif (copy := self._copy(value)) is not None:
            self.values.append(copy)
        else:
            self._add_packed(self._pack_value(self.position, value))

    def _copy(self, value: Any) -> object:
        kind, are_fixed = type(value), self._fixed.issuperset
        if kind is tuple or kind is list:
            return value[:] if are_fixed(map(type, value)) else None
        if kind is dict:
            return value.copy() if are_fixed(map(type, [*value, *value.values()])) else None
        if kind is self._array:
            is_plain = value.dtype.type in self._fixed and value.nbytes < LARGE and value.flags.writeable
            return value.copy("A") if is_plain else None
        if self._is_record(kind) and are_fixed(map(type, vars(value).values())):
            vars(copy := object.__new__(kind)).update(vars(value))
            return copy
        return None

    def _add_packed(self, packed: Entry) -> None:
        self.n_failed += packed[0] == ERROR
        self._packed.append(b"".join(packed[1]))
        self.values.append(None)

    def parts(self, packer: Packer) -> list[Buffer]:
        return [*entry(VALUES, self._first, packer.pack(self.values))[1], b"".join(self._packed)]
