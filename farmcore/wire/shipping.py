"""Packing an object together with the state of the code behind it.

Code from `__main__` travels by value. The user's other modules travel as source and are imported in the slot, so
that their classes, locks and caches work as at home; the globals that the code reaches go along as an *overlay*,
and replace the imported ones wherever they differ.
"""

import functools
import hashlib
import pickle
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from farmcore.wire.frames import LARGE, size_of
from farmcore.wire.importer import IMPORTER
from farmcore.wire.messages import Buffer
from farmcore.wire.modules import OWN_MODULES
from farmcore.wire.overlay import apply_overlay, overlay_of
from farmcore.wire.pickling import Packer, assemble, unpack
from farmcore.wire.reach import Reach


def _pack(obj: object, reach: Reach, out_of_band_from: int, most_bytes: float) -> list[Buffer]:
    packer = Packer(out_of_band_from=out_of_band_from, by_value=OWN_MODULES.goes_by_value)
    main, buffers = packer.sections(obj)
    reach.visit(packer.met)
    overlay = []
    if reach.overlay:
        packer = Packer(out_of_band_from=sys.maxsize, by_value=OWN_MODULES.goes_by_value)
    for module, name, value in reach.overlay:  # grows as the values are visited
        with suppress(Exception):  # a lock or a connection: the slot's import makes its own
            data, _ = packer.sections(value)
            if len(data) <= most_bytes:
                overlay.append((module, name, data))
        reach.visit(packer.met)
    return assemble(main, buffers, pickle.dumps(overlay) if overlay else b"")


def pack_arguments(obj: object) -> list[Buffer]:
    """For a chunk. The parts are a copy: `obj` may change while they travel."""
    return _copy(_pack(obj, Reach(refuse_generators=False), LARGE, LARGE))


def _copy(parts: list[Buffer]) -> list[Buffer]:
    return [bytes(part) for part in parts]


@dataclass(frozen=True, eq=False)
class Frozen:
    """An object as it was at one moment."""

    name: str
    parts: list[Buffer]
    size: int
    classes: list[type]
    """Kept alive, since results name them by token."""

    @functools.cached_property
    def whole(self) -> bytes:
        return b"".join(self.parts)


def freeze(obj: object, reach: Reach | None = None, known: Mapping[str, Frozen] | None = None) -> Frozen:
    """All buffers go out of band, so that a slot can map them read-only. What is `known` is not copied again."""
    reach = reach or Reach(refuse_generators=True)
    OWN_MODULES.refresh()
    parts = _pack(obj, reach, 1, float("inf"))
    OWN_MODULES.refresh(reach.imports)
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    name = digest.hexdigest()[:32]
    return (known.get(name) if known else None) or Frozen(name, _copy(parts), size_of(parts), reach.classes())


class Freezer:
    """Freezes functions, and skips the work when it can show that nothing they reach has changed."""

    def __init__(self, known: Mapping[str, Frozen]) -> None:
        self._known = known
        self._recent: dict[int, tuple[object, Reach, bytes, Frozen]] = {}
        self._code: tuple[object, Frozen] | None = None

    def function(self, fn: object) -> Frozen:
        if found := self._recent.get(id(fn)):
            _, reach, state, frozen = found
            if reach.holds() and (not reach.mutables or _state_of(reach) == state):
                OWN_MODULES.refresh()
                return frozen
        reach = Reach(refuse_generators=True)
        OWN_MODULES.refresh()
        reach.value(fn)
        frozen = freeze(fn, reach, self._known)
        if frozen.size < LARGE and (known_state := _state_of(reach)):
            if len(self._recent) >= 256:
                self._recent = {}
            self._recent[id(fn)] = fn, reach, known_state, frozen
        return frozen

    def code(self) -> Frozen:
        """The source of the own modules, as of the last freeze."""
        bundle = OWN_MODULES.bundle
        if self._code is None or self._code[0] is not bundle:
            data = pickle.dumps(bundle)
            self._code = bundle, Frozen(hashlib.sha256(data).hexdigest()[:32], [data], len(data), [])
        return self._code[1]


def _state_of(reach: Reach) -> bytes | None:
    try:
        return pickle.dumps(reach.mutables, 5)
    except Exception:
        return None


def dumps(obj: object, *, code: bool = True) -> bytes:
    """Pickle as a farm does. With `code`, the user's own modules go along, for `loads` in any process."""
    reach = Reach(refuse_generators=False)
    OWN_MODULES.refresh()
    packed = b"".join(_pack(obj, reach, sys.maxsize, float("inf") if code else LARGE))
    OWN_MODULES.refresh(reach.imports)
    return pickle.dumps((OWN_MODULES.bundle if code else None, packed))


def loads(data: bytes) -> Any:
    bundle, packed = pickle.loads(data)
    if bundle:
        missing = {name: source for name, source in bundle.sources.items() if name not in sys.modules}
        if missing:
            IMPORTER.install(bundle._replace(sources=missing))
    apply_overlay(overlay_of(packed))
    return unpack(packed)
