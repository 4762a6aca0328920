"""Parsers of settings' values. Each takes a Python value or its text, and would accept its own result."""

import math
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import timedelta

from farmcore.resources import check_word
from farmcore.units import parse_seconds, parse_size, parse_time

_SWITCHES = {"true": True, "yes": True, "on": True, "1": True}
_SWITCHES |= {"false": False, "no": False, "off": False, "0": False}


def nearest(name: str, known: Collection[str], cutoff: float = 0.6) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(name.lower(), known, 1, cutoff)), None)


def unknown(kind: str, name: str, known: Collection[str], meant: str | None = None) -> str:
    """The sentences that refuse a name and offer the nearest right one, or else all of them."""
    meant = meant or nearest(name, known)
    advice = f"Did you mean {meant!r}?" if meant else f"The {kind}s are: {', '.join(known) or 'none'}."
    return f"There is no {kind} {name!r}. {advice}"


def size(value: object, name: str) -> str:
    parse_size(value, name)
    return str(value).strip()


def duration(value: object, name: str) -> str:
    seconds = parse_time(value, name)
    return f"{seconds:f}s" if isinstance(value, timedelta) else str(value).strip()


def patience(value: object, name: str) -> float:
    seconds = parse_seconds(value, name)
    if not 0 < seconds < math.inf:
        raise ValueError(f'{name}={value!r} must be a limited time above zero, such as "5m"')
    return seconds


def word(value: object, name: str) -> str:
    """Accounts and queues are often all digits, which TOML and YAML read as a number."""
    return check_word(str(value) if type(value) is int else value, name)


def line(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name}={value!r} must be text")
    if not value.strip() or re.search(r"[\x00-\x1f\x7f\x85\u2028\u2029]", value):
        raise ValueError(f"{name}={value!r} must be one line of text, with no control characters")
    return value


def path(value: object, name: str) -> str:
    return line(os.fspath(value) if isinstance(value, os.PathLike) else value, name)


def switch(value: object, name: str) -> bool:
    try:
        return _SWITCHES[str(value).strip().lower()]
    except KeyError:
        raise ValueError(f"{name}={value!r} must be true or false") from None


def one_of(*choices: str) -> Callable[[object, str], str]:
    def parse(value: object, name: str) -> str:
        if value not in choices:
            raise ValueError(f"{name}={value!r} must be {' or '.join(map(repr, choices))}")
        return str(value)

    return parse


def destination(value: object, name: str) -> str:
    """What `ssh` takes as its host, and could not take as an option."""
    if not re.fullmatch(r"\w[\w.@:/%\[\]+-]*", line(value, name)):
        raise ValueError(f'{name}={value!r} must be a host as ssh takes it, such as "me@login.example.org"')
    if re.fullmatch(r"[^:]+:\d+", str(value)):
        raise ValueError(f'{name}={value!r}: ssh takes a port as "ssh://{value}", or with -p in ssh_options')
    return str(value)


def _items(value: object, name: str) -> list[object]:
    if not isinstance(value, Iterable) or isinstance(value, Mapping | bytes):
        raise TypeError(f"{name}={value!r} must be text or a list")
    return list(value)


def addresses(value: object, name: str) -> tuple[str, ...]:
    items = value.replace(",", " ").split() if isinstance(value, str) else _items(value, name)
    for item in items:
        if not re.fullmatch(r"\w[\w.-]*|[\da-fA-F]*(:[\da-fA-F.]*){2,}(%\w+)?", line(item, name)):
            raise ValueError(f"{name}: {item!r} must be a host name or an IP address, without a port")
    return tuple(map(str, items))


def hosts(value: object, name: str) -> tuple[str, ...]:
    """The ssh scheduler checks each entry. A table {name = {cores = 8}} becomes "name:cores=8"."""
    if isinstance(value, Mapping) and all(isinstance(limits, Mapping) for limits in value.values()):
        value = [host + "".join(f":{k}={v}" for k, v in limits.items()) for host, limits in value.items()]
    items = value.replace(",", " ").split() if isinstance(value, str) else _items(value, name)
    return tuple(line(item, name) for item in items)


def arguments(value: object, name: str) -> tuple[str, ...]:
    """A command's arguments: a list, or text that is split as a shell would, and never given to one."""
    try:
        items = shlex.split(value) if isinstance(value, str) else _items(value, name)
    except ValueError as error:
        raise ValueError(f"{name}={value!r} cannot be split into words: {error}") from None
    return tuple(path(str(item) if type(item) is int else item, name) for item in items)


def variables(value: object, name: str) -> dict[str, str]:
    """A mapping, or NAME=value words."""
    if not isinstance(value, Mapping):
        words = arguments(value, name)
        if not all("=" in item for item in words) or (
            isinstance(value, str) and re.search(r"(^|\s)\w+=[^\s'\"]*,\s*\w+=", value)
        ):
            raise ValueError(f"{name} must be a table, or NAME=value words between spaces: A=1 B='x y'")
        value = dict(item.split("=", 1) for item in words)
    for key, item in value.items():
        if not (isinstance(key, str) and key.isascii() and key.isidentifier()):
            raise ValueError(f"{name}: {key!r} is not a variable's name: use letters, digits and _")
        if isinstance(item, bool) or not isinstance(item, str | int | float | os.PathLike):
            raise TypeError(f"{name}: the value of {key} must be text, not {type(item).__name__}")
        if "\0" in str(item):
            raise ValueError(f"{name}: the value of {key} holds a NUL character, which no variable can")
    return {key: str(item) for key, item in value.items()}


def port_range(value: object, name: str = "ports") -> range:
    if isinstance(value, range) and value and value.step == 1:
        value = f"{value[0]}-{value[-1]}"
    match = re.fullmatch(r"\s*(\d{1,5})\s*(?:[-:]\s*(\d{1,5})\s*)?", str(value))
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]) < 65536:
        raise ValueError(f'{name}={value!r} must be a port from 1 to 65535, or a range such as "50000-50100"')
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def ports(value: object, name: str) -> str:
    numbers = port_range(value, name)
    return f"{numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else str(numbers[0])
