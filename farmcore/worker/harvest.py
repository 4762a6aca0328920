"""The results of a tight loop, which leave the slot together.

A later call may change what an earlier one returned, as with a reused buffer. So only what cannot change is kept
as it is; a flat list or dict is copied, and anything else is pickled at once.
"""

import functools
import pickle
import sys
from collections.abc import Callable
from typing import Any

from farmcore.wire.messages import Buffer
from farmcore.wire.outcomes import ERROR, VALUES, Entry, entry
from farmcore.wire.pickling import ATOMS


@functools.cache
def _fixed_types(has_numpy: bool) -> frozenset[type]:
    if not has_numpy:
        return ATOMS
    import numpy

    return ATOMS | {numpy.dtype(code).type for code in "?bhilqBHILQefdFD"}


class Harvest:
    def __init__(self, first: int, pack_value: Callable[[int, object], Entry]) -> None:
        self._first, self._pack_value = first, pack_value
        self.fixed = _fixed_types("numpy" in sys.modules)
        """The types whose values may be appended to `values` directly."""
        self.values: list[Any] = []
        self.n_failed = 0
        self._packed: list[bytes] = []

    @property
    def position(self) -> int:
        """That of the call that is running."""
        return self._first + len(self.values)

    def add(self, value: Any) -> None:
        kind, are_fixed = type(value), self.fixed.issuperset
        if kind in self.fixed or (kind is tuple and are_fixed(map(type, value))):
            self.values.append(value)
        elif (
            (kind is list or kind is dict)
            and are_fixed(map(type, value))
            and (kind is list or are_fixed(map(type, value.values())))
        ):
            self.values.append(value.copy())
        else:
            self._add_packed(self._pack_value(self.position, value))

    def add_error(self, packed: bytes) -> None:
        self._add_packed(entry(ERROR, self.position, [packed]))

    def _add_packed(self, packed: Entry) -> None:
        self.n_failed += packed[0] == ERROR
        self._packed.append(b"".join(packed[1]))
        self.values.append(None)

    def parts(self) -> list[Buffer]:
        return [*entry(VALUES, self._first, [pickle.dumps(self.values, 5)])[1], b"".join(self._packed)]
