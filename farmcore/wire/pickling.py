"""Pickles as they travel: cloudpickle at protocol 5, with large buffers kept out of band.

A packed object is a bare pickle, or a table of sizes followed by aligned sections: the pickle, the module globals
that go with it (see `shipping`), and the buffers.

A class that travels by value has a token. The process that made the class never lets a returning copy overwrite
it, and a slot names a class that came from the front end by its token alone.
"""

import copyreg
import functools
import os
import pickle
import struct
import threading
from collections.abc import Callable, Container
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAliasType, TypeGuard, TypeVar
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import cloudpickle

from farmcore.wire import hints, lazy, skeletons
from farmcore.wire.frames import LARGE
from farmcore.wire.importer import IMPORTER
from farmcore.wire.messages import Buffer
from farmcore.wire.names import add_nested_needs
from farmcore.wire.standins import REDUCERS, empty_cache, is_sent_by_value, make_code, reduce_code

ATOMS = frozenset({int, float, complex, str, bytes, bool, type(None)})
_ALIGNMENT = 16
_SMALL = 512
_CACHED = type(functools.cache(len))
_PICKLING = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs_ex__"}

_tokens: WeakKeyDictionary[type, bytes] = WeakKeyDictionary()
_classes: WeakValueDictionary[bytes, type] = WeakValueDictionary()
_made_here: WeakSet[type] = WeakSet()
_received: WeakSet[type] = WeakSet()
_states: WeakKeyDictionary[type, object] = WeakKeyDictionary()


class ClassState(NamedTuple):
    """The attributes that one pickle gave to a class."""

    cls: type
    set_state: Callable[[type, Any], object]
    attributes: Any
    mark: object

    def apply(self) -> None:
        if _states.get(self.cls) is not self.mark:
            self.set_state(self.cls, self.attributes)
            _states[self.cls] = self.mark


_recording = threading.local()


def _set_class_state(cls: type, state: tuple[bytes, Callable[[type, Any], object], Any]) -> None:
    token, set_state, attributes = state
    _tokens[cls], _classes[token] = token, cls
    _received.add(cls)
    if cls not in _made_here:
        (given := ClassState(cls, set_state, attributes, object())).apply()
        if (found := getattr(_recording, "found", None)) is not None:
            found.append(given)


def _class_of(token: bytes) -> type:
    return _classes[token]


def _is_importable(obj: Any) -> bool:
    return not is_sent_by_value(obj.__module__) and "<locals>" not in obj.__qualname__


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Reusable, by one thread at a time. Classes in `sent` travel ahead, so their tokens suffice."""

    def __init__(
        self,
        *,
        homeward: bool = False,
        sent: Container[type] = (),
        out_of_band_from: int = LARGE,
        by_value: Callable[[Any], bool] = lambda obj: False,
    ) -> None:
        self.dispatch_table = self._dispatch_table | copyreg.dispatch_table  # a ChainMap is slow
        buffers: list[memoryview] = []
        self._file, self._buffers = File(), buffers

        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            if len(raw := buffer.raw()) < out_of_band_from:
                return True
            buffers.append(raw)
            return False

        super().__init__(self._file, 5, keep_in_band)
        self._by_value = by_value
        self._by_token = _received if homeward else sent
        self._ordinary: set[type] = set()
        self.met: list[Any] = []
        """The functions, classes and modules in the last pickle."""

    def pack(self, obj: object) -> list[Buffer]:
        return assemble(*self.sections(obj))

    def sections(self, obj: object) -> tuple[bytes, list[memoryview]]:
        """The pickle and its buffers, which still belong to `obj`."""
        self.met, data = [], b""
        try:
            pickle.Pickler.dump(self, obj)
            return (data := b"".join(self._file)), self._buffers[:]
        finally:
            if 0 < len(data) < _SMALL:
                self.clear_memo()
            else:
                self.memo: dict[int, object] = {}  # slower, but it shrinks the table
            self._file.clear()
            self._buffers.clear()
            self._ordinary.clear()
            self.globals_ref.clear()

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in self._ordinary:
            return NotImplemented
        if issubclass(kind, type):
            self.met.append(obj)
            return self._reduce_class(obj)
        if kind is FunctionType:
            self.met.append(obj)
            if obj is _class_of or obj is make_code:  # frequent, and slow to look up
                return NotImplemented
            return self._dynamic_function_reduce(obj) if self._by_value(obj) else self._function_reduce(obj)
        if kind is CodeType:
            return reduce_code(obj)
        if kind is _CACHED:
            self.met.append(obj)
            if self._by_value(obj) or not _is_importable(obj):
                return empty_cache, (obj.__wrapped__, obj.cache_parameters())
        elif kind is ModuleType:
            self.met.append(obj)
        elif reduce := REDUCERS.get((kind.__module__, kind.__name__)):
            return reduce(obj) or NotImplemented
        elif kind.__module__ in ("typing", "annotationlib"):
            is_again = any(each is obj for each in self.met)
            self.met += [obj] * (kind is TypeAliasType or kind is TypeVar)
            return hints.reduce_hint(obj, is_within_itself=is_again) or NotImplemented
        else:
            self._ordinary.add(kind)
        return NotImplemented

    def _dynamic_function_reduce(self, fn: FunctionType) -> Any:
        lazy.wake_own(fn)
        reduced = super()._dynamic_function_reduce(hints.evaluable(fn))
        add_nested_needs(fn, state=reduced[2][1])
        lazy.keep_lazy(fn, state=reduced[2][1])
        return reduced

    def _reduce_class(self, cls: type) -> Any:
        if cls in self._by_token:
            return _class_of, (_tokens[cls],)
        if self._by_value(cls):
            reduced = cloudpickle.cloudpickle._dynamic_class_reduce(cls)
        else:
            reduced = super().reducer_override(cls)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        if cls not in _tokens:
            token = _tokens[cls] = os.urandom(12)
            _classes[token] = cls
            _made_here.add(cls)
        make, arguments, attributes, set_state = skeletons.mend(cls, reduced)
        return make, arguments, (_tokens[cls], set_state, attributes), None, None, _set_class_state


class File(list[bytes]):
    """For a pickler to write to."""

    write = list.append


class _Bare:
    pass


def is_bare(kind: type) -> bool:
    """Whether an instance is nothing but its `__dict__`, and is pickled as that."""
    is_plain = kind.__basicsize__ == _Bare.__basicsize__ and kind.__dictoffset__ == _Bare.__dictoffset__
    special = _PICKLING | {"__slots__", "__new__", "__getnewargs__", "__getattribute__"}
    return is_plain and all(map(special.isdisjoint, map(vars, kind.__mro__[:-1]))) and not _has_reducer(kind)


def is_bare_namedtuple(kind: type) -> bool:
    """Whether an instance is nothing but its items. One of a subclass may be more."""
    is_named = kind.__bases__ == (tuple,) and hasattr(kind, "_field_defaults") and not kind.__dictoffset__
    return is_named and (_PICKLING | {"__iter__"}).isdisjoint(vars(kind)) and not _has_reducer(kind)


def _has_reducer(kind: type) -> bool:
    return kind in copyreg.dispatch_table or kind in Packer._dispatch_table


def is_from_home(cls: type) -> bool:
    """In a slot: whether the front end is sure to have this class."""
    return cls in _received or (cls.__module__ in IMPORTER.sources and "<locals>" not in cls.__qualname__)


def has_token(obj: object) -> TypeGuard[type]:
    """Whether this is a class that has been pickled by value."""
    return isinstance(obj, type) and obj in _tokens


def assemble(main: bytes, buffers: list[memoryview], overlay: bytes = b"") -> list[Buffer]:
    if not buffers and not overlay:
        return [main]
    sections: list[Buffer] = [main, overlay, *buffers]
    table = struct.pack(f"<4xI{len(sections)}Q", len(sections), *map(len, sections))
    parts: list[Buffer] = []
    for section in (table, *sections):
        parts += section, bytes(-len(section) % _ALIGNMENT)
    return parts


def split(packed: Buffer) -> list[Buffer]:
    """The pickle, the overlay, then the buffers."""
    if packed[0]:
        return [packed, b""]
    view = memoryview(packed)
    (count,) = struct.unpack_from("<4xI", view)
    sections: list[Buffer] = []
    stop = 8 + 8 * count
    for size in struct.unpack_from(f"<{count}Q", view, 8):
        start = stop + -stop % _ALIGNMENT
        stop = start + size
        sections.append(view[start:stop])
    return sections


def unpack(packed: Buffer) -> Any:
    """Large arrays stay in `packed`, and can be written only if it can."""
    if packed[0]:
        return pickle.loads(packed)
    main, _, *buffers = split(packed)
    return pickle.loads(main, buffers=buffers)


def unpack_recording(packed: Buffer, found: list[ClassState]) -> Any:
    """Also note what it gives to the classes that came by value."""
    outer, _recording.found = getattr(_recording, "found", None), found
    try:
        return unpack(packed)
    finally:
        _recording.found = outer
