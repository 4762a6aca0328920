"""Pickles that outlive their process.

cloudpickle stores a class of `__main__` by value, and a later process would get a look-alike that fails
`isinstance` and `==`. Here such classes and functions are stored by name, and their definitions once, apart,
for a reader that has nothing by that name.

These pickles name the functions of `farmcore.wire` that rebuild objects, so those are part of the stored format.
"""

import contextlib
import io
import pickle
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from farmcore.runs.ingredients import find_named
from farmcore.wire.pickling import Packer

type Name = tuple[str, str]


def _named(module: str, qualname: str) -> Any:
    """Stands in a pickle for a look-up; `Codec.loads` puts its own in its place."""
    return find_named(module, qualname)


class Codec:
    def __init__(self, classes: Mapping[Name, type]) -> None:
        """`classes` are those that cannot be found by name, because a function defines them."""
        self._objects: dict[Name, Any] = dict(classes)
        self._definitions: dict[Name, bytes] = {}
        self._defined: set[Name] = set()

    def _here(self, name: Name) -> Any:
        return self._objects.get(name) or find_named(*name)

    def dumps(self, value: object, define: Callable[[bytes], None]) -> bytes:
        """Pickle `value`. `define` must store what it is given, for a reader to pass to `learn`."""

        def name_of(obj: Any) -> Name | None:
            name = (obj.__module__, obj.__qualname__)
            if self._here(name) is not obj:
                return None
            if name not in self._defined:
                definition = b""
                with contextlib.suppress(Exception):  # the script that resumes has no need of it
                    definition = _Pickler(lambda _: None).dumps(obj)
                define(pickle.dumps((name, definition)))
                self._defined.add(name)
            return name

        return _Pickler(name_of).dumps(value)

    def learn(self, stored: bytes) -> None:
        name, definition = pickle.loads(stored)
        self._definitions[name] = definition

    def loads(self, data: bytes) -> Any:
        return _Unpickler(data, self._look_up).load()

    def _look_up(self, module: str, qualname: str) -> Any:
        name = (module, qualname)
        if self._here(name) is None:
            if not self._definitions.get(name):
                raise pickle.UnpicklingError(f"{module}.{qualname} is not defined here")
            self._objects[name] = pickle.loads(self._definitions[name])
        return self._here(name)


class _Pickler(Packer):
    def __init__(self, name_of: Callable[[Any], Name | None]) -> None:
        super().__init__(out_of_band_from=sys.maxsize)
        self._name_of = name_of

    def dumps(self, value: object) -> bytes:
        return self.sections(value)[0]

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        is_code_by_value = reduced is not NotImplemented and isinstance(obj, type | types.FunctionType)
        return (_named, name) if is_code_by_value and (name := self._name_of(obj)) else reduced


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, look_up: Callable[[str, str], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._look_up = look_up

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._look_up if found is _named else found
