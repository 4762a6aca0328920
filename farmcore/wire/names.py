"""The names that a piece of code uses."""

import dis
import functools
import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from farmcore.wire.modules import nested_code

GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


class Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[str]


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    found: tuple[set[str], set[str], set[str]] = set(), set(), set()
    module = ""
    for nested in nested_code(code):
        for op in dis.get_instructions(nested):
            if op.opname in GLOBAL_LOADS:
                found[0].add(op.argval)
            elif op.opname in ("LOAD_ATTR", "LOAD_SUPER_ATTR"):
                found[1].add(op.argval)
            elif op.opname == "IMPORT_NAME":
                found[2].add(module := op.argval)
            elif op.opname == "IMPORT_FROM":
                found[1].add(op.argval)
                found[2].add(f"{module}.{op.argval}".lstrip("."))
    return Names(*map(frozenset, found))


def add_nested_needs(fn: FunctionType, state: dict[str, Any]) -> None:
    """cloudpickle's `state` of `fn` lacks the globals of a class within it, and the submodules of a lambda."""
    names, found = names_in(fn.__code__), state["__globals__"]
    found |= {name: fn.__globals__[name] for name in sorted(names.globals) if name in fn.__globals__}
    modules = [value for value in found.values() if type(value) is ModuleType]
    for module in modules:  # grows
        for attribute in sorted(names.attributes) if "__path__" in vars(module) else ():
            inner = sys.modules.get(f"{module.__name__}.{attribute}")
            if type(inner) is ModuleType and inner not in modules:
                modules.append(inner)
                state["_cloudpickle_submodules"].append(inner)
