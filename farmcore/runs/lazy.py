"""Modules and globals, read so that it does not show which lazy imports this process has used so far.

One that has been used cannot be told from an ordinary import, so the others are carried out as they are met.
"""

import sys
from collections.abc import Container
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from farmcore.wire.lazy import LAZY, is_own_name, lazily_imported, target_of


class Unloaded(NamedTuple):
    """Stands for a lazy import that need not be carried out here, or cannot be."""

    name: str


def resolved(value: Any) -> Any:
    """What a global stands for. An installed package counts by its name, so it may stay unloaded."""
    if type(value) is not LAZY:
        return value
    name = target_of(value)
    if "." in name or name in sys.modules or is_own_name(name):
        with suppress(Exception):  # it may need what only the nodes have
            return value.resolve()
    return Unloaded(name)


def _pending(prefix: str) -> set[str]:
    """The next word of each lazily imported name that starts so."""
    return {name.removeprefix(prefix).partition(".")[0] for name in lazily_imported(prefix)}


def loaded(name: str) -> ModuleType | None:
    """The module, if the script has imported it, lazily or not."""
    parent, dot, last = name.rpartition(".")
    if name not in sys.modules and last in _pending(parent + dot) and is_own_name(name):
        with suppress(Exception):
            import_module(name)
    return sys.modules.get(name)


def members(module: ModuleType, wanted: Container[str] | None = None) -> dict[str, Any]:
    """These of an own module's globals, or all. After `lazy import a.b`, `b` is not yet among those of `a`."""

    def is_wanted(name: str) -> bool:
        return not name.startswith("__") if wanted is None else name in wanted

    prefix = f"{module.__name__}."
    late = sorted(filter(is_wanted, _pending(prefix) - vars(module).keys()))
    found = {name: loaded(prefix + name) or Unloaded(prefix + name) for name in late}
    found |= {name: resolved(value) for name, value in list(vars(module).items()) if is_wanted(name)}
    return dict(sorted(found.items(), key=_modules_by_name))


def _modules_by_name(member: tuple[str, object]) -> str:
    """A package gains its submodules in the order of their first use."""
    return member[0] if isinstance(member[1], ModuleType | Unloaded) else ""
