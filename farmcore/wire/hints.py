"""Annotations and type objects of code that travels by value.

Python evaluates them only on demand, so they may name what does not exist, as under `if TYPE_CHECKING`. Such a
hint travels as its text. And pickle would send a type alias or parameter by a name that no slot has.
"""

import sys
import typing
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
    kind = type(hint)
    if kind.__name__ == "ForwardRef":  # it holds on to its module's globals
        return kind, (hint.__forward_arg__,)
    if kind is typing.ParamSpecArgs or kind is typing.ParamSpecKwargs:
        return getattr, (hint.__origin__, "args" if kind is typing.ParamSpecArgs else "kwargs")
    kinds = typing.TypeAliasType, typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple
    if kind not in kinds or _is_importable(hint):
        return None
    try:
        if kind is typing.TypeVar:
            hint.__bound__, hint.__constraints__  # noqa: B018
            return None
        if kind is typing.TypeAliasType and not is_within_itself:
            return _alias, (hint.__name__, hint.__value__, hint.__type_params__)
    except Exception:
        pass
    return (
        (_alias, (hint.__name__, Any, hint.__type_params__))
        if kind is typing.TypeAliasType
        else (kind, (hint.__name__,))
    )


def _is_importable(hint: Any) -> bool:
    module = hint.__module__
    return not is_sent_by_value(module) and getattr(sys.modules.get(module), hint.__name__, None) is hint


def _alias(name: str, value: object, parameters: tuple[Any, ...]) -> object:
    return typing.TypeAliasType(name, value, type_params=parameters)
