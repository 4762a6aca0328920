"""What an object is made of, as far as that is the same in every process."""

import abc
import annotationlib
import copyreg
import enum
import functools
import gc
import operator
import os
import pathlib
import struct
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable, Iterable, MappingView, Sequence
from typing import Any

from farmcore.runs import bytecode
from farmcore.runs.sources import is_own
from farmcore.wire.pickling import is_bare, is_bare_namedtuple

_OF_THE_PROCESS = (
    *(weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet),
    *map(type, (os.environ, threading.Lock(), threading.RLock(), vars(abc.ABC)["_abc_impl"])),
)
_HINTS = (typing.TypeAliasType, typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple)
_PARTS_OF_HINTS = ("value", "bound", "constraints", "default", "type_params")


def find_named(module: str, qualname: str) -> Any:
    """What a loaded module holds under this name, or None."""
    found: Any = sys.modules.get(module)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found


def ingredients(value: Any) -> Iterable[Any] | None:
    """What an object is made of, apart from its type. None if it hides that, as an open file does."""
    if isinstance(value, _OF_THE_PROCESS) or _is_shared_generator(value):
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
    if isinstance(value, pathlib.PurePath) and type(value).__reduce__ is pathlib.PurePath.__reduce__:
        return [str(value)]  # its pickle tells from which pieces it was joined
    if isinstance(value, annotationlib.ForwardRef):
        return [value.__forward_arg__]
    if isinstance(value, _HINTS):
        return [getattr(value, "__name__", None), *(_deferred(value, part) for part in _PARTS_OF_HINTS)]
    if type(value) is find_named("numpy", "vectorize"):
        return value.pyfunc, value.otypes, value.signature, value.excluded
    if is_library_wrapper(value):
        return value.__wrapped__, None if hasattr(value, "cache_info") else hints_of(value.__wrapped__)
    return _reduced(value)


def hints_of(owner: object) -> object:
    """Its annotations, as the code that makes them if there is such: they may name what does not exist."""
    return getattr(owner, "__annotate__", None) or getattr(owner, "__annotations__", None) or None


def _deferred(hint: object, part: str) -> object:
    """Likewise for a part of a type alias or type parameter, whose pickle is only a name."""
    evaluate = getattr(hint, f"evaluate_{part}", None)
    return evaluate if isinstance(evaluate, types.FunctionType) else getattr(hint, f"__{part}__", None)


def record_columns(items: Sequence[Any]) -> list[Sequence[Any]] | None:
    """The field names and then the columns of many like dicts, dataclasses or named tuples; else None."""
    kind = type(items[0])
    if len(items) < 16 or len(set(map(type, items))) > 1:
        return None
    if is_bare_namedtuple(kind):
        return [kind._fields, *zip(*items, strict=True)]
    if hasattr(kind, "__dataclass_fields__") and is_bare(kind):
        items = list(map(vars, items))
    elif kind is not dict:
        return None
    names = list(items[0])
    if set(map(type, names)) != {str} or not all(map(names.__eq__, map(list, items))):
        return None
    return [names, *(list(map(operator.itemgetter(name), items)) for name in names)]


def _is_shared_generator(value: Any) -> bool:
    """Each process seeds these anew. `from random import gauss` reaches one, as do SciPy's distributions."""
    return value is find_named("random", "random.__self__") or value is find_named(
        "numpy.random", "random.__self__"
    )


def is_library_wrapper(value: Any) -> bool:
    """A cache, compiler or task around a function: its own state is counters and ids."""
    if not callable(value) or isinstance(value, functools.partial):
        return False
    return "__wrapped__" in getattr(value, "__dict__", ()) and not is_own(type(value).__module__)


def _reduced(value: Any) -> Iterable[Any] | None:
    reducer: Callable[[Any], Any] | None = copyreg.dispatch_table.get(type(value))
    try:
        recipe = reducer(value) if reducer else value.__reduce_ex__(4)
    except RecursionError:
        raise
    except Exception:
        return [getattr(value, "__dict__", None)] if is_own(type(value).__module__) else None
    if isinstance(recipe, str):  # only a name, though a ufunc from `frompyfunc` holds the user's function
        held = [part for part in gc.get_referents(value) if isinstance(part, types.FunctionType)]
        return getattr(value, "__module__", None), recipe, held
    maker, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
    return maker, arguments, state, list(items or ()), list(pairs or ())
