"""The payload of `Done`: a run of entries, each a value, a list of values, an error or some warnings.

Values that might fail to load on the front end are pickled one by one, so that each fails alone.
"""

import pickle
import struct
from typing import Any, NamedTuple

from farmcore.errors import RemoteTraceback, TransferError
from farmcore.wire.frames import size_of
from farmcore.wire.messages import Buffer, Parts
from farmcore.wire.pickling import unpack

ENTRY = struct.Struct("<IIQ")
"""Kind, position and size. Its own size keeps the buffers of a first entry aligned."""
VALUE, VALUES, ERROR, WARNINGS = range(4)


type Entry = tuple[int, list[Buffer], int]
"""Its kind, its bytes and their number."""


def entry(kind: int, position: int, parts: Parts) -> Entry:
    size = size_of(parts)
    return kind, [ENTRY.pack(kind, position, size), *parts], ENTRY.size + size


class Warned(NamedTuple):
    """Equal warnings, and the position of the first. Past a limit, the rest come with an empty message."""

    category: str
    message: str
    position: int
    times: int


class Outcomes(NamedTuple):
    values: list[Any]
    """None in the place of an error."""
    errors: dict[int, BaseException]
    """By place in `values`, as is a warning's position."""
    warnings: list[Warned]


def starts_with_buffers(payload: Buffer) -> bool:
    return len(payload) > ENTRY.size and payload[ENTRY.size] == 0


def read_error(data: Buffer) -> BaseException:
    packed, description, traceback = pickle.loads(data)
    try:
        error: BaseException = unpack(packed)
    except Exception as problem:
        error = TransferError(f"The call raised {description}, which cannot be loaded here: {problem!r}")
    if traceback:
        object.__setattr__(error, "__cause__", RemoteTraceback(traceback))
    return error


def read_outcomes(payload: Buffer, first: int, count: int) -> Outcomes:
    """The outcomes of `count` calls from position `first`."""
    view, at = memoryview(payload), 0
    values: list[Any] = []
    errors: dict[int, BaseException] = {}
    warnings = []
    while at < len(view):
        kind, position, size = ENTRY.unpack_from(view, at)
        at += ENTRY.size + size
        data, place = view[at - size : at], position - first
        if kind == WARNINGS:
            warnings += [Warned(c, m, p - first, n) for c, m, p, n in pickle.loads(data)]
        elif kind == VALUES:
            rest = unpack(data)
            rest[:0] = values
            values = rest
        elif place < count:
            if place == len(values):
                values.append(None)
            try:
                if kind == VALUE:
                    values[place] = unpack(data)
                else:
                    errors[place] = read_error(data)
            except Exception as problem:
                errors[place] = TransferError(f"The call's result cannot be loaded here: {problem!r}")
                errors[place].__cause__ = problem
    del values[count:]
    return Outcomes(values, errors, warnings)
