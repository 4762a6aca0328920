"""Annotations and type objects of code that travels by value.

Python evaluates them only on demand, so they may name what does not exist, as under `if TYPE_CHECKING`. Such a
hint travels as its text. And pickle would send a type alias or parameter by a name that no slot has.
"""

import functools
import sys
import typing
from contextlib import suppress
from types import FunctionType
from typing import Any

from farmcore.wire.standins import Reduced, is_sent_by_value


def annotations_of(owner: type | FunctionType) -> dict[str, Any]:
    try:
        return owner.__annotations__
    except Exception:
        from annotationlib import Format, get_annotations

        return get_annotations(owner, format=Format.STRING)


def evaluable(fn: FunctionType) -> FunctionType:
    """This function, or a twin whose `__annotations__` can be read."""
    try:
        fn.__annotations__  # noqa: B018
    except Exception:
        twin = FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
        for name in ("__module__", "__qualname__", "__doc__", "__kwdefaults__", "__dict__"):
            setattr(twin, name, getattr(fn, name))
        twin.__annotations__ = annotations_of(fn)
        return twin
    return fn


def reduce_hint(hint: Any, *, is_within_itself: bool) -> Reduced | None:
    """For an object of `typing` or `annotationlib`. None leaves it to cloudpickle."""
    kind: Any = type(hint)
    if kind.__name__ == "ForwardRef":  # it holds on to its module's globals
        return kind, (hint.__forward_arg__,)
    if kind is typing.ParamSpecArgs or kind is typing.ParamSpecKwargs:
        return getattr, (hint.__origin__, "args" if kind is typing.ParamSpecArgs else "kwargs")
    kinds = typing.TypeAliasType, typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple, typing.NewType
    if kind not in kinds or _is_importable(hint):
        return None
    if kind is typing.NewType:
        return kind, (hint.__name__, hint.__supertype__), vars(hint)
    if kind is typing.TypeAliasType:
        value = Any if is_within_itself else _read(hint, "__value__", Any)
        if hint.__type_params__ or not hint.__name__.isidentifier():
            return _alias_of_value, (hint.__name__, value, hint.__type_params__)
        box: list[object] = []  # filled afterwards, since the value may hold the alias
        return _alias_of_box, (hint.__name__, box), (box, value), None, None, _fill
    if is_within_itself:  # as in `class Node[T: Node]`
        return kind, (hint.__name__,)
    if kind is typing.TypeVar and not hint.has_default():
        with suppress(Exception):
            hint.__bound__, hint.__constraints__  # noqa: B018
            return None
    options = {"default": _read(hint, "__default__", Any)} if hint.has_default() else {}
    if kind is typing.TypeVar:
        options["bound"] = _read(hint, "__bound__", None)
    return functools.partial(kind, **options), (hint.__name__, *_read(hint, "__constraints__", ()))


def _read(hint: object, name: str, otherwise: Any) -> Any:
    try:
        return getattr(hint, name)
    except Exception:
        return otherwise


def _is_importable(hint: Any) -> bool:
    module = hint.__module__
    return not is_sent_by_value(module) and getattr(sys.modules.get(module), hint.__name__, None) is hint


def _alias_of_value(name: str, value: object, parameters: tuple[Any, ...]) -> object:
    return typing.TypeAliasType(name, value, type_params=parameters)


def _alias_of_box(name: str, box: list[object]) -> object:
    """Only the statement makes an alias whose value can come later."""
    namespace: dict[str, Any] = {"__name__": "__main__", "__box__": box}
    exec(f"type {name} = __box__[0]", namespace)
    return namespace[name]


def _fill(alias: object, state: tuple[list[object], object]) -> None:
    box, value = state
    box.append(value)
