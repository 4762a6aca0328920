import collections
import copyreg
import enum
import pickle
import types
import typing
from dataclasses import dataclass

import numpy
import pytest

from farmcore.wire.columns import Columns, compact, compact_numbers
from farmcore.wire.pickling import Packer, unpack


@dataclass(frozen=True)
class Frozen:
    x: object


class Plain:
    def __init__(self, x):
        self.x = x


class Restored(Plain):
    def __setstate__(self, state):
        vars(self).update(state, restored=True)


class Registered(Plain):
    pass


copyreg.pickle(Registered, lambda each: (Registered, (-each.x,)))


class Slotted(Plain):
    __slots__ = ("y",)

    def __init__(self, x):
        self.x = self.y = x


class Listed(list):
    pass


class Pair(typing.NamedTuple):
    a: object
    b: object = 0


class Triple(Pair):
    def __init__(self, a, b=0):
        self.c = a


def changed(array, **attributes):
    for name, value in attributes.items():
        setattr(array.flags, name, value)
    return array


def portrait(value):
    """All that a user could tell two values apart by."""
    if isinstance(value, numpy.ndarray | numpy.generic):
        flags = value.flags.writeable, value.flags.c_contiguous, value.flags.aligned
        return type(value), value.dtype.str, value.dtype.metadata, value.shape, flags, repr(value.tolist())
    items = [portrait(each) for each in value] if isinstance(value, tuple | list) else None
    fields = {name: portrait(each) for name, each in getattr(value, "__dict__", {}).items()}
    return type(value), items, fields, getattr(value, "y", None), items is None and not fields and repr(value)


def carried(column):
    return unpack(bytearray().join(Packer().pack(column)))


COMPACT = {
    "float64": lambda i: numpy.float64([i / 3, -0.0, numpy.nan][i % 3]),
    "uint64": lambda i: numpy.uint64(2**64 - 1 - i),
    "bool": lambda i: numpy.bool_(i % 2),
    "complex64": lambda i: numpy.complex64(i * 1j / 3),
    "arrays": lambda i: numpy.full((2, 3), i, "f4"),
    "empty arrays": lambda i: numpy.zeros(0, "i1"),
    "frozen": lambda i: Frozen(str(i)),
    "plain": lambda i: Plain(numpy.float32(i / 3)),
    "named": lambda i: Pair(i, None),
}
OTHERS = {
    "two scalars": lambda i: numpy.int32(-i) if i % 2 else numpy.int64(2**63 - 1 - i),
    "scalar and float": lambda i: float(i) if i > 10 else numpy.float64(i),
    "dates": lambda i: numpy.datetime64(i, "Ds"[i % 2]),
    "two shapes": lambda i: numpy.full(1 + i // 10, i),
    "two dtypes": lambda i: numpy.full(2, i, "f8" if i > 10 else "i8"),
    "metadata": lambda i: numpy.zeros(2, numpy.dtype("f8", metadata={"i": i}) if i else "f8"),
    "no dimension": lambda i: numpy.array(i),
    "fortran": lambda i: numpy.full((2, 3), i, order="F"),
    "read-only": lambda i: changed(numpy.full(2, i), writeable=i < 10),
    "objects": lambda i: numpy.array([None, i]),
    "nested": lambda i: Plain([i]),
    "nested named": lambda i: Pair([i]),
    "setstate": Restored,
    "copyreg": Registered,
    "slots": Slotted,
    "list": lambda i: Listed([i]),
    "subclass of named": Triple,
    "namespace": lambda i: types.SimpleNamespace(x=i),
    "counter": lambda i: collections.Counter(x=i),
}


@pytest.mark.parametrize("kind", COMPACT | OTHERS)
def test_a_column_arrives_as_pickle_would_bring_it(kind):
    column = [(COMPACT | OTHERS)[kind](i) for i in range(20)]
    assert (compact(column) is not column) == (kind in COMPACT)
    assert portrait(carried(compact(column))) == portrait(pickle.loads(pickle.dumps(column, 5)))


@pytest.mark.parametrize("one", [numpy.zeros(3), Plain(1), enum.Flag("Colour", "RED").RED, int, len])
def test_a_repeated_object_stays_one(one):
    assert len(set(map(id, carried(compact([one] * 20))))) == 1


def test_objects_keep_their_references_to_each_other():
    ring = [Plain(None) for _ in range(20)]
    for place, each in enumerate(ring):
        each.x = ring[place - 1]
    ring = carried(compact(ring))
    assert ring[5].x is ring[4]


def test_arrays_of_a_column_share_no_memory():
    assert all(array.flags.owndata for array in carried(compact([numpy.zeros(3) for _ in range(20)])))


@pytest.mark.parametrize(
    "column", [[], [-(2**63), 2**64 - 1], [1, 2**64], [0.1, -0.0, 1.0, float("inf"), float("nan")]]
)
def test_numbers_keep_their_type_and_every_digit(column):
    assert repr(carried(compact_numbers(column))) == repr(column)


def test_columns_are_their_rows():
    columns, rows = Columns([range(5), list("abcde")]), list(enumerate("abcde"))
    assert (len(columns), columns[3], list(columns[1::2])) == (5, rows[3], rows[1::2])
    assert list(carried(columns)) == rows
