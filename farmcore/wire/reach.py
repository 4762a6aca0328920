"""What a function reaches: the globals, closures and class attributes that it depends on.

One walk serves three ends. It finds the globals of own modules that must be laid over a slot's fresh import. It
leaves guards that tell in a microsecond whether a pickle made earlier still holds. And it finds random
generators, which would repeat their draws in every slot.
"""

import logging
import random
import sys
from collections.abc import Iterable, Mapping
from enum import Enum
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from farmcore.wire.lazy import LAZY, wake_if_own, wake_own
from farmcore.wire.modules import OWN_MODULES
from farmcore.wire.names import names_in
from farmcore.wire.pickling import ATOMS, has_token
from farmcore.wire.skeletons import attributes_of
from farmcore.wire.standins import is_sent_by_value

_MISSING = object()
IMPORTED = object()
"""In an overlay: whatever importing the module makes."""


class GeneratorRefused(ValueError):
    pass


def refuse_generator(value: object, where: str) -> None:
    numpy_random = sys.modules.get("numpy.random")
    kinds = (numpy_random.Generator, numpy_random.RandomState) if numpy_random else ()
    if issubclass(type(value), (random.Random, *kinds)) and not isinstance(value, random.SystemRandom):
        raise GeneratorRefused(
            f"{where} is a random generator: every slot would get a copy and repeat the same draws. "
            "Use current_call().rng or current_call().random in the function, and seed= to make runs repeatable"
        )


def _is_constant(value: Any) -> bool:
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return len(value) < 100 and all(type(item) in ATOMS for item in value)
    if kind is BuiltinFunctionType:
        return value.__self__ is None or isinstance(value.__self__, ModuleType)
    return kind in ATOMS or kind is FunctionType or issubclass(kind, (type, ModuleType, logging.Logger))


def _is_defined_at(value: object, module: str, name: str) -> bool:
    """Whether importing the module is sure to give this global its value."""
    return callable(value) and (getattr(value, "__module__", 0), getattr(value, "__qualname__", 0)) == (
        module,
        name,
    )


def _is_data(name: str, value: object) -> bool:
    """As opposed to the bookkeeping that metaclasses leave in a class."""
    return not name.startswith("_") or (
        not name.startswith("__") and type(value).__module__ in ("builtins", "numpy")
    )


def _cell_value(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


class Reach:
    def __init__(self, *, refuse_generators: bool) -> None:
        self._refuse_generators = refuse_generators
        self._visited: dict[int, object] = {}
        self._entries: dict[tuple[int, str], tuple[Mapping[str, Any], str, object]] = {}
        self._functions: list[tuple[FunctionType, CodeType, object, object]] = []
        self._cells: list[tuple[object, object]] = []
        self.mutables: list[object] = []
        """Values that may change while staying the same object."""
        self.overlay: list[tuple[str, str, object]] = []
        """Module, dotted name and value."""
        self.imports: set[str] = set()

    def holds(self) -> bool:
        """Whether every name still means the same object."""
        for namespace, name, value in self._entries.values():
            if namespace.get(name, _MISSING) is not value:
                return False
        for fn, code, defaults, kwdefaults in self._functions:
            if (
                fn.__code__ is not code
                or fn.__defaults__ is not defaults
                or fn.__kwdefaults__ is not kwdefaults
            ):
                return False
        return not self._cells or all(_cell_value(cell) is value for cell, value in self._cells)

    def classes(self) -> list[type]:
        return list(filter(has_token, self._visited.values()))

    def visit(self, objects: Iterable[Any]) -> None:
        for obj in objects:
            if id(obj) not in self._visited:
                self._visited[id(obj)] = obj
                if type(obj) is FunctionType:
                    self._visit_function(obj)
                elif issubclass(type(obj), type):
                    self._visit_class(obj)
                elif hasattr(type(obj), "cache_info"):
                    self.visit([obj.__wrapped__])

    def value(self, value: object) -> None:
        if not _is_constant(value):
            self.mutables.append(value)
        self.visit([value])

    @staticmethod
    def _is_installed(module: str | None) -> bool:
        """Nodes have their own copy of such a module, with its own state."""
        if module not in sys.modules or OWN_MODULES.namespace(module):
            return False
        return not is_sent_by_value(str(module))

    @staticmethod
    def _is_imported_there(obj: Any, module: str | None) -> bool:
        if not OWN_MODULES.namespace(module) or OWN_MODULES.goes_by_value(obj):
            return False
        return not is_sent_by_value(str(module))

    def _visit_function(self, fn: FunctionType) -> None:
        module = fn.__globals__.get("__name__")
        is_installed = self._is_installed(module) and vars(sys.modules[str(module)]) is fn.__globals__
        cells = list(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
        for name, cell in cells:  # even an installed decorator's wrapper holds the user's function
            self._cells.append((cell, value := _cell_value(cell)))
            self._check(value, f"{name!r}, which {fn.__qualname__} takes from its enclosing function,")
            self.value(value)
        if is_installed:
            return
        self._functions.append((fn, fn.__code__, fn.__defaults__, fn.__kwdefaults__))
        for value in (*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values(), vars(fn) or None):
            self._check(value, f"A default argument of {fn.__qualname__}")
            self.value(value)
        wake_own(fn)
        names = names_in(fn.__code__)
        self.imports |= names.imports
        home = module if self._is_imported_there(fn, module) else None
        reached = [self._entry(fn.__globals__, name, home, fn) for name in sorted(names.globals)]
        reached += [value for _, value in self._cells[len(self._cells) - len(cells) :]]
        reached += [sys.modules.get(name) for name in sorted(names.imports)]
        done = set()
        for value in reached:  # grows, for `package.module.NAME`
            name = value.__name__ if type(value) is ModuleType else ""
            if name not in done and (namespace := OWN_MODULES.namespace(name)):
                done.add(name)
                used = sorted(names.attributes & namespace.keys())
                reached += [self._entry(namespace, attribute, name, fn) for attribute in used]

    def _entry(self, namespace: dict[str, Any], name: str, home: str | None, user: FunctionType) -> object:
        """Note a global. `home` is its module, if a slot imports that for itself."""
        wake_if_own(namespace, name)
        value = namespace.get(name, _MISSING)
        if (id(namespace), name) in self._entries:
            return value
        self._entries[id(namespace), name] = namespace, name, value
        if value is not _MISSING and type(value) is not LAZY:
            self._check(value, f"The global {name!r}, which {user.__qualname__} uses,")
            if home and not name.startswith("__"):
                self.overlay.append((home, name, IMPORTED if _is_defined_at(value, home, name) else value))
            self.value(value)
        return value

    def _visit_class(self, cls: type) -> None:
        if self._is_installed(cls.__module__):
            return
        has_home = self._is_imported_there(cls, cls.__module__) and "<" not in cls.__qualname__
        members = vars(cls)
        for name, value in list(members.items()):
            if name in ("__annotate_func__", "__annotations_cache__"):
                continue
            self._entries[id(cls), name] = members, name, value
            if hasattr(type(value), "__get__"):
                self.visit([value, *(getattr(value, inner, None) for inner in ("__func__", "fget", "func"))])
            elif _is_data(name, value) and not issubclass(cls, Enum):
                self.value(value)
                if has_home and not callable(value):
                    self.overlay.append((cls.__module__, f"{cls.__qualname__}.{name}", value))
        if issubclass(cls, Enum):
            self.mutables += map(vars, filter(attributes_of, cls.__members__.values()))
        self.visit(cls.__bases__)

    def _check(self, value: object, where: str) -> None:
        if self._refuse_generators:
            refuse_generator(value, where)
