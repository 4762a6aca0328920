"""Classes that travel by value.

cloudpickle makes an empty class, the skeleton, and then sets its attributes. That loses whatever Python settles as
a class is made: its slots, an enum's aliases and its members' attributes, and the fields of a msgspec struct.
"""

import functools
from collections.abc import Callable
from enum import Enum
from typing import Any

import msgspec

from farmcore.wire.hints import annotations_of

_LEFTOVERS = "__slotnames__", "__msgspec_cache__", "__classdictcell__"
"""Two caches, which would make a pickle vary with use, and the whole class body that a `NamedTuple` holds."""
_OF_EVERY_MEMBER = {"_value_", "_name_", "__objclass__", "_sort_order_", "_inverted_"}


def mend(cls: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """From cloudpickle's reduction: what makes the skeleton, its arguments, the state, and what sets that."""
    make, arguments, state, _, _, set_state = reduced
    attributes = state[0]
    for name in _LEFTOVERS:
        attributes.pop(name, None)
    if vars(cls).get("__annotate_func__"):  # which cloudpickle leaves out
        attributes.pop("__annotations_cache__", None)
        attributes["__annotations__"] = annotations_of(cls)
    if issubclass(cls, Enum):
        own = {}
        for name, member in cls.__members__.items():  # aliases too
            arguments[3][name], own[name] = member.value, attributes_of(member)
            attributes.pop(name, None)
        return make, arguments, (set_state, state, own), _set_enum_state
    if issubclass(cls, msgspec.Struct):
        return _make_struct, (make, arguments, *_layout_of(cls)), state, set_state
    if "__slots__" in vars(cls) and not issubclass(cls, tuple):  # `NamedTuple` refuses them
        arguments[3]["__slots__"] = vars(cls)["__slots__"]
    return make, arguments, state, set_state


def attributes_of(member: Enum) -> dict[str, Any]:
    """Those that the user's code has given it."""
    return {name: value for name, value in vars(member).items() if name not in _OF_EVERY_MEMBER}


def _set_enum_state(cls: type, whole: tuple[Callable[[type, Any], object], Any, dict[str, Any]]) -> None:
    set_state, state, members = whole
    set_state(cls, state)
    for name, attributes in members.items():
        if attributes:
            vars(getattr(cls, name)).update(attributes)


def _layout_of(cls: type[msgspec.Struct]) -> tuple[dict[str, Any], dict[str, Any], bool]:
    """The options of the class, its own fields, and whether it has a `__post_init__` of its own."""
    config, names = cls.__struct_config__, cls.__struct_fields__
    options = {name: getattr(config, name) for name in dir(config) if not name.startswith("_")}
    defaults = dict(zip(reversed(names), reversed(cls.__struct_defaults__), strict=False))
    own, fields = annotations_of(cls), {}
    for name, encoded in zip(names, cls.__struct_encode_fields__, strict=True):
        if name in own:
            default = defaults.get(name, msgspec.NODEFAULT)
            is_factory = type(default).__module__ == "msgspec._core" and hasattr(default, "factory")
            how = {"default_factory": default.factory} if is_factory else {"default": default}
            fields[name] = {"name": encoded, **how}
    options["kw_only"] = not fields.keys() <= set(cls.__match_args__)
    return options, fields, "__post_init__" in vars(cls)


def _make_struct(
    make: Callable[..., type],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    fields: dict[str, Any],
    has_post_init: bool,
) -> type:
    """The types of the fields may name the class, so they come with its attributes, before msgspec looks."""
    metaclass, name, bases, namespace, *rest = arguments
    namespace |= {field: msgspec.field(**how) for field, how in fields.items()}
    namespace["__annotations__"] = dict.fromkeys(fields, Any)
    if has_post_init:  # msgspec keeps the one that it finds now
        namespace["__post_init__"] = lambda self: type(self).__post_init__(self)
    return make(functools.partial(metaclass, **options), name, bases, namespace, *rest)
