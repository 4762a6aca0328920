"""Packing an object together with the state of the code behind it.

Code from `__main__` travels by value. The user's other modules travel as source and are imported in the slot, so
that their classes, locks and caches work as at home; the globals that the code reaches go along as an *overlay*,
and replace the imported ones wherever they differ.
"""

import functools
import hashlib
import io
import os
import pickle
import sys
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from farmcore.wire.frames import LARGE, allocate, size_of
from farmcore.wire.importer import IMPORTER
from farmcore.wire.messages import Buffer
from farmcore.wire.modules import OWN_MODULES
from farmcore.wire.overlay import AS_IMPORTED, CodeState, Overlay, digest, pickled_global
from farmcore.wire.pickling import Packer, assemble, has_token, split, unpack
from farmcore.wire.reach import IMPORTED, Reach

_GMAC_KEY, _GMAC_BYTES = os.urandom(16), 1 << 26


def _packer(out_of_band_from: int, sent: Container[type] = ()) -> Packer:
    return Packer(out_of_band_from=out_of_band_from, sent=sent, by_value=OWN_MODULES.goes_by_value)


def _pack(obj: object, reach: Reach, out_of_band_from: int, *, digests: bool = False) -> list[Buffer]:
    """With `digests`, a large global goes as its hash, and a slot whose own differs asks for it."""
    packer = _packer(out_of_band_from)
    main, buffers = packer.sections(obj)
    reach.visit(packer.met)
    overlay: Overlay = []
    if reach.overlay:
        packer = _packer(sys.maxsize)
    for module, name, value in reach.overlay:  # grows as the values are visited
        if value is IMPORTED:
            overlay.append((module, name, AS_IMPORTED))
            continue
        with suppress(Exception):  # a lock or a connection: the slot's import makes its own
            data, _ = packer.sections(value)
            overlay.append((module, name, digest(data) if digests and len(data) > LARGE else data))
        reach.visit(packer.met)
    return assemble(main, buffers, pickle.dumps(overlay) if overlay else b"")


class ChunkPacker:
    """Packs the arguments of one chunk. The parts still belong to those arguments."""

    def __init__(self) -> None:
        self._reach = Reach(refuse_generators=False)
        self._classes: set[type] = set()
        self._packer: Packer | None = None

    def apart(self, obj: object) -> pickle.PickleBuffer:
        """A pickle to put inside the chunk's, which shares no object with the rest but classes."""
        self._packer = packer = self._packer or _packer(LARGE, self._classes)
        parts = packer.pack(obj)
        self._reach.visit(packer.met)
        self._classes.update(filter(has_token, packer.met))
        return pickle.PickleBuffer(parts[0] if len(parts) == 1 else bytearray().join(parts))

    def pack(self, calls: object) -> list[Buffer]:
        return _pack((list(self._classes), calls), self._reach, LARGE, digests=True)


def copy(parts: list[Buffer]) -> list[Buffer]:
    """Parts that no longer belong to the object that was packed."""
    copies: list[Buffer] = []
    for part in parts:
        if isinstance(part, bytes) or len(part) < LARGE:
            copies.append(bytes(part))
        else:
            copies.append(room := allocate(len(part)))
            room[:] = part
    return copies


def large_global(request: tuple[str, str]) -> bytes:
    return pickled_global(*request, OWN_MODULES.goes_by_value)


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

    def contents(self) -> object:
        """A copy of the object, paired with the globals that were frozen with it if there are any."""
        packed = b"".join(self.parts)
        overlay: Overlay = pickle.loads(section) if (section := split(packed)[1]) else []
        values = [(module, name, pickle.loads(data)) for module, name, data in overlay if data != AS_IMPORTED]
        return (unpack(packed), values) if values else unpack(packed)


def freeze(
    obj: object, known: Mapping[str, Frozen], reach: Reach | None = None, out_of_band_from: int = 1
) -> Frozen:
    """Buffers that go out of band are read-only in a slot. What is `known` is not copied again."""
    reach = reach or Reach(refuse_generators=True)
    OWN_MODULES.refresh()
    parts = _pack(obj, reach, out_of_band_from)
    OWN_MODULES.refresh(reach.imports)
    name = _name_of(parts)
    return known.get(name) or Frozen(name, copy(parts), size_of(parts), reach.classes())


def _name_of(parts: list[Buffer]) -> str:
    """Equal for equal bytes within this process. GMAC, under a random key, is several times quicker than SHA-256."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(len(part).to_bytes(8))
        if len(part) < LARGE:
            hasher.update(part)
            continue
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        for start in range(0, len(part), _GMAC_BYTES):
            piece = memoryview(part)[start : start + _GMAC_BYTES]
            hasher.update(AESGCM(_GMAC_KEY).encrypt(bytes(12), b"", piece))
    return hasher.hexdigest()[:32]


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
        frozen = freeze(fn, self._known, reach, LARGE)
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
            self._code = bundle, Frozen(_name_of([data]), [data], len(data), [])
        return self._code[1]


class _Identifier(pickle.Pickler):
    """Tells a function or class from a later one of the same name. The `Reach` keeps it, and so its id."""

    def reducer_override(self, obj: Any) -> Any:
        is_code = isinstance(obj, FunctionType | type) and obj is not int
        return (int, (id(obj),)) if is_code else NotImplemented


def _state_of(reach: Reach) -> bytes | None:
    try:
        _Identifier(file := io.BytesIO(), 5).dump(reach.mutables)
    except Exception:
        return None
    return file.getvalue()


def dumps(obj: object, *, code: bool = True) -> bytes:
    """Pickle as a farm does. With `code`, the user's own modules go along, for `loads` in any process."""
    reach = Reach(refuse_generators=False)
    OWN_MODULES.refresh()
    packed = b"".join(_pack(obj, reach, sys.maxsize))
    OWN_MODULES.refresh(reach.imports)
    return pickle.dumps((OWN_MODULES.bundle if code else None, packed))


def loads(data: bytes) -> Any:
    bundle, packed = pickle.loads(data)
    if bundle:
        missing = {name: source for name, source in bundle.sources.items() if name not in sys.modules}
        if missing:
            IMPORTER.install(bundle._replace(sources=missing))
    return CodeState().thaw(packed)
