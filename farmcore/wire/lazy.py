"""The `lazy import` of Python 3.15, in code that travels.

One of an own module is carried out before the code is sent, since that module's source and state must go along.
Any other stays lazy, so the front end need not load a package that only calls use, nor even have it.
"""

import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from farmcore.wire.modules import OWN_MODULES, lineage, own_module_file
from farmcore.wire.names import names_in
from farmcore.wire.standins import Loads

LAZY: Any = getattr(types, "LazyImportType", None)


def target_of(lazy: object) -> str:
    """The dotted name of what it imports. Only its repr tells."""
    return repr(lazy).split("'")[1]


def is_own_name(dotted: str) -> bool:
    return any(map(own_module_file, lineage(dotted)))


def lazily_imported(prefix: str) -> list[str]:
    """The dotted names that a `lazy import` has asked for, of those that start so."""
    return [name for name in list(getattr(sys, "lazy_modules", ())) if name.startswith(prefix)]


def wake_if_own(namespace: dict[str, Any], name: str) -> None:
    lazy: Any = namespace.get(name)
    if type(lazy) is LAZY and is_own_name(target_of(lazy)):
        with suppress(Exception):  # only a call that uses the name should fail
            namespace[name] = lazy.resolve()
        OWN_MODULES.refresh()


def wake_own(fn: types.FunctionType) -> None:
    """Import the own modules that this function would import by using its globals."""
    if LAZY:
        for name in names_in(fn.__code__).globals:
            wake_if_own(fn.__globals__, name)
        for name in filter(own_module_file, pending_submodules(fn)):
            with suppress(Exception):
                import_module(name)
            OWN_MODULES.refresh()


def pending_submodules(fn: types.FunctionType) -> Iterator[str]:
    """After `lazy import a.b`, nothing in `a` tells that it can have a `b`. These may be wanted by the function."""
    names = names_in(fn.__code__)
    value: Any
    for value in map(fn.__globals__.get, names.globals) if names.attributes else ():
        if type(value) is LAZY or type(value) is types.ModuleType:
            package = target_of(value).partition(".")[0] if type(value) is LAZY else value.__name__
            for name in sorted(lazily_imported(f"{package}.")):
                if name not in sys.modules and name.rpartition(".")[2] in names.attributes:
                    yield name


def keep_lazy(fn: types.FunctionType, state: dict[str, Any]) -> None:
    """Have the imports that are still to happen made again, lazily, where cloudpickle's `state` of `fn` loads."""
    if LAZY:
        for name, value in state["__globals__"].items():
            if type(value) is LAZY:
                state["__globals__"][name] = Loads(_run_lazily, _statement_of(value, name), name)
        state["_cloudpickle_submodules"] += [
            Loads(_run_lazily, f"import {each}") for each in pending_submodules(fn)
        ]


def _statement_of(lazy: object, name: str) -> str:
    """What binds this global."""
    target = target_of(lazy)
    parent, _, last = target.rpartition(".")
    if name != last and name == target.partition(".")[0]:
        return f"import {target}"
    return f"from {parent} import {last} as {name}" if parent else f"import {last} as {name}"


def _run_lazily(statement: str, name: str = "") -> object:
    exec(f"lazy {statement}", namespace := {})  # type: ignore[var-annotated]
    return namespace.get(name)
