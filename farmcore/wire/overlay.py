"""Laying the sender's globals over modules that were imported from shipped source."""

import pickle
import sys
from contextlib import suppress
from functools import reduce
from importlib import import_module

from farmcore.wire.importer import IMPORTER
from farmcore.wire.messages import Buffer
from farmcore.wire.pickling import Packer, split

Overlay = list[tuple[str, str, bytes]]
"""Module, dotted name and pickled value."""

_applied: dict[tuple[str, str], bytes] = {}


def overlay_of(packed: Buffer) -> Overlay:
    section = split(packed)[1]
    return pickle.loads(section) if section else []


def apply_overlay(overlay: Overlay) -> None:
    """A global is set only when the sender's value changes, so a cache that calls fill stays warm."""
    for module_name, name, data in overlay:
        if module_name not in IMPORTER.sources or _applied.get((module_name, name)) == data:
            continue
        module = import_module(module_name)
        if module.__loader__ is IMPORTER:  # type: ignore[comparison-overlap]
            *path, attribute = name.split(".")
            owner = reduce(getattr, path, module)
            if not _pickles_as(owner, attribute, data):
                setattr(owner, attribute, pickle.loads(data))
        _applied[module_name, name] = data


def _pickles_as(owner: object, attribute: str, data: bytes) -> bool:
    """An equal value is left alone, since it may be a sentinel or have other names."""
    with suppress(Exception):
        return bool(Packer(out_of_band_from=sys.maxsize).sections(getattr(owner, attribute))[0] == data)
    return False
