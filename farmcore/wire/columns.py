"""The arguments or the results of a chunk, in the form that pickles fastest.

Pickle spends microseconds on each object that is not built in. So a column that is all of one such kind travels as
one array, or as built-in containers, and loads as the list that it was. Any other column is left to pickle.
"""

import functools
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, repeat
from operator import attrgetter, countOf
from typing import Any

import msgspec

from farmcore.wire.frames import LARGE
from farmcore.wire.pickling import ATOMS, is_bare, is_bare_namedtuple
from farmcore.wire.standins import Loads

_SHORT = 8
_LAYOUT = attrgetter("shape", "dtype", "dtype.metadata", "flags.carray")


class Columns(Sequence[Any]):
    """Stands for `list(zip(*columns))`, whose tuples would cost more than what is in them."""

    def __init__(self, columns: Sequence[Sequence[Any]]) -> None:
        self._columns = columns

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, where: Any) -> Any:
        picked = [column[where] for column in self._columns]
        return Columns(picked) if isinstance(where, slice) else tuple(picked)

    def __iter__(self) -> Iterator[Any]:
        return zip(*self._columns, strict=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Columns, ([compact(column) for column in self._columns],)


def side_by_side(columns: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """The items of a chunk: a tuple for each call, unless there is just one column."""
    return columns[0] if len(columns) == 1 else Columns(columns)


def fixed_types() -> frozenset[object]:
    """The types of single values that nothing can change."""
    return _fixed_types(hasattr(sys.modules.get("numpy"), "dtype"))


@functools.cache
def _fixed_types(has_numpy: bool) -> frozenset[object]:
    scalars = (sys.modules["numpy"].dtype(code).type for code in "?bhilqBHILQefdFD") if has_numpy else ()
    return ATOMS.union(scalars)


def is_record(kind: type) -> bool:
    """Whether an instance is no more than its fields, so that it can be taken apart and made again."""
    return (is_bare(kind) or is_bare_namedtuple(kind)) and not hasattr(kind, "__del__")


def compact(column: Sequence[Any]) -> object:
    """What to pickle in the place of this column."""
    if type(column) not in (list, tuple) or len(column) < _SHORT or (kind := type(column[0])) in ATOMS:
        return column
    form: Callable[[Sequence[Any]], Loads | None]
    if kind in fixed_types():
        form = _as_array
    elif kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        form = _as_block
    elif is_record(kind):
        form = _as_tuples if issubclass(kind, tuple) else _as_dicts
    else:
        return column
    return (countOf(map(type, column), kind) == len(column) and form(column)) or column


def compact_numbers(column: list[int] | list[float]) -> object:
    """The same for what is known to be all of `int` or `float` exactly, which would not be worth finding out."""
    try:
        return Loads(_numbers, msgspec.msgpack.encode(column))
    except OverflowError:
        return column


def _numbers(data: bytes) -> object:
    return msgspec.msgpack.decode(data)


def load_at(column: list[Any], places: list[int]) -> list[Any]:
    """Replace the pickles at these places by their objects."""
    for place in places:
        column[place] = pickle.loads(column[place])
    return column


def _are_distinct(column: Sequence[Any]) -> bool:
    """Pickle sends a repeated object once, and keeps it one object."""
    return len(set(map(id, column))) == len(column)


def _are_flat(rows: Iterable[Iterable[Any]]) -> bool:
    """If so, none refers to another, nor to itself."""
    return fixed_types().issuperset(map(type, chain.from_iterable(rows)))


def _as_array(scalars: Sequence[Any]) -> Loads:
    return Loads(list, sys.modules["numpy"].array(scalars, type(scalars[0])))


def _as_block(arrays: Sequence[Any]) -> Loads | None:
    first = arrays[0]
    if not (first.ndim and first.nbytes < LARGE and first.dtype.type in fixed_types()):
        return None
    n_alike = countOf(map(_LAYOUT, arrays), (first.shape, first.dtype, None, True))
    if n_alike < len(arrays) or not _are_distinct(arrays):
        return None
    return Loads(_arrays, sys.modules["numpy"].array(arrays, first.dtype))


def _arrays(block: Any) -> list[Any]:
    return list(map(type(block).copy, block))


def _as_tuples(records: Sequence[Any]) -> Loads | None:
    return Loads(_namedtuples, type(records[0]), list(map(tuple, records))) if _are_flat(records) else None


def _namedtuples(kind: type[tuple[Any, ...]], rows: list[tuple[Any, ...]]) -> list[Any]:
    return list(map(tuple.__new__, repeat(kind), rows))


def _as_dicts(records: Sequence[Any]) -> Loads | None:
    fields = [record.__dict__ for record in records]
    is_safe = _are_flat(map(dict.values, fields)) and _are_distinct(records)
    return Loads(_objects, type(records[0]), fields) if is_safe else None


def _objects(kind: type, fields: list[dict[str, Any]]) -> list[Any]:
    records: list[Any] = list(map(object.__new__, repeat(kind, len(fields))))
    for record, own in zip(records, fields, strict=True):
        record.__dict__.update(own)
    return records
