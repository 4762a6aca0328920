"""What an object is made of, as far as that is the same in every process."""

import copyreg
import enum
import functools
import gc
import os
import struct
import sys
import types
import weakref
from collections.abc import Callable, Iterable, MappingView
from typing import Any

from farmcore.runs import bytecode

_OPAQUE = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet, type(os.environ))


def find_named(module: str, qualname: str) -> Any:
    """What a loaded module holds under this name, or None."""
    found: Any = sys.modules.get(module)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found


def ingredients(value: Any) -> Iterable[Any]:
    """What an object is made of, apart from its type."""
    if isinstance(value, _OPAQUE) or _is_shared_generator(value):
        return []
    if isinstance(value, enum.Enum):
        return value.name, value.value
    if isinstance(value, types.CellType):
        return [] if value == types.CellType() else [value.cell_contents]
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, property):
        return value.fget, value.fset, value.fdel
    if isinstance(value, classmethod | staticmethod):
        return [value.__func__]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, memoryview):
        return value.format, value.shape, value.tobytes()
    if isinstance(value, MappingView):
        return [list(value)]  # type: ignore[call-overload]
    if isinstance(value, types.CodeType):
        return bytecode.outline(value)
    if isinstance(value, struct.Struct):
        return [value.format]
    if is_library_wrapper(value):
        return [value.__wrapped__]
    return _reduced(value)


def _is_shared_generator(value: Any) -> bool:
    """Each process seeds these anew. `from random import gauss` reaches one, as do SciPy's distributions."""
    return value is find_named("random", "random.__self__") or value is find_named(
        "numpy.random", "random.__self__"
    )


def is_library_wrapper(value: Any) -> bool:
    """A cache, compiler or task around a function: its own state is counters and ids."""
    if not callable(value) or isinstance(value, functools.partial):
        return False
    return "__wrapped__" in getattr(value, "__dict__", ()) and not bytecode.is_own(type(value).__module__)


def _reduced(value: Any) -> Iterable[Any]:
    reducer: Callable[[Any], Any] | None = copyreg.dispatch_table.get(type(value))
    try:
        recipe = reducer(value) if reducer else value.__reduce_ex__(4)
    except RecursionError:
        raise
    except Exception:
        return [getattr(value, "__dict__", None)] if bytecode.is_own(type(value).__module__) else []
    if isinstance(recipe, str):  # only a name, though a ufunc from `frompyfunc` holds the user's function
        held = [part for part in gc.get_referents(value) if isinstance(part, types.FunctionType)]
        return getattr(value, "__module__", None), recipe, held
    maker, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
    in_order = list if hasattr(value, "move_to_end") else dict
    return maker, arguments, state, list(items or ()), in_order(pairs or ())
