"""Bringing the code in this process to the state that it had when an object was packed.

There is one copy here of each shipped module and of each class that came by value, while streams that were made
at different moments take turns. So each keeps the state that came with it, and applies it before it runs.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from importlib import import_module
from typing import Any

from farmcore.wire.importer import IMPORTER
from farmcore.wire.messages import Buffer
from farmcore.wire.pickling import ClassState, Packer, split, unpack_recording

type Overlay = list[tuple[str, str, bytes]]
"""Module, dotted name, and the value: a pickle, `AS_IMPORTED`, or the `digest` of a large pickle."""
AS_IMPORTED = b""
GLOBALS = -1
"""Stands for a stream in the request for a large global."""

_applied: dict[tuple[str, str], bytes] = {}
_originals: dict[tuple[str, str], object] = {}


def digest(data: bytes) -> bytes:
    return b"#" + hashlib.sha256(data).digest()


def _owner_of(module: str, name: str) -> tuple[object, str]:
    *path, attribute = name.split(".")
    return reduce(getattr, path, import_module(module)), attribute


def pickled_global(module: str, name: str, by_value: Callable[[Any], bool] = lambda obj: False) -> bytes:
    packer = Packer(out_of_band_from=sys.maxsize, by_value=by_value)
    return packer.sections(getattr(*_owner_of(module, name)))[0]


class CodeState:
    def __init__(self, fetch: Callable[[str, str], Buffer] | None = None) -> None:
        self._fetch = fetch
        self._overlay: Overlay = []
        self._classes: list[ClassState] = []

    def thaw(self, packed: Buffer) -> Any:
        if section := split(packed)[1]:
            self._overlay += pickle.loads(section)
            self.apply()
        return unpack_recording(packed, self._classes)

    def apply(self) -> None:
        """A global is set only when the sender's value changes, so a cache that calls fill stays warm."""
        for module, name, data in self._overlay:
            if _applied.get((module, name), AS_IMPORTED) != data and module in IMPORTER.sources:
                if import_module(module).__loader__ is IMPORTER:  # type: ignore[comparison-overlap]
                    self._set(module, name, data)
                _applied[module, name] = data
        for state in self._classes:
            state.apply()

    def _set(self, module: str, name: str, data: bytes) -> None:
        owner, attribute = _owner_of(module, name)
        if data == AS_IMPORTED:
            if (module, name) in _originals:
                setattr(owner, attribute, _originals[module, name])
            return
        # An equal value is left alone, since it may be a sentinel or have other names.
        with suppress(Exception):
            here = pickled_global(module, name)
            if data in (here, digest(here)):
                return
        if callable(original := getattr(owner, attribute, None)):
            _originals.setdefault((module, name), original)
        whole = self._fetch(module, name) if self._fetch and data[:1] == b"#" else data
        setattr(owner, attribute, pickle.loads(whole))
