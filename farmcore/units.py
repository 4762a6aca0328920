"""Sizes and times as cluster users type them."""

import re
from datetime import timedelta

_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}
_SECONDS = {
    **dict.fromkeys(["ms"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
_NUMBER = r"(\d+(?:\.\d+)?)"


def parse_size(value: object, name: str = "memory") -> int:
    """Bytes in a size such as "4G". As for the schedulers, G, GB and GiB all mean 2**30."""
    match = re.fullmatch(_NUMBER + r"\s*([kmgt])(?:i?b|i)?", str(value).strip().lower())
    if not match or not float(match[1]):
        raise ValueError(
            f'{name}={value!r} is not a size: give a number with its unit, such as "500MB" or "4G"'
        )
    return round(float(match[1]) * 1024.0 ** _POWERS[match[2]])


def parse_time(value: object, name: str = "walltime") -> float:
    """Seconds in a time such as "90m", "1h30m", "02:00:00" or "1-12:00:00".

    "90" and "1:30" are refused: each scheduler reads them differently.
    """
    text = str(value).strip().lower()
    seconds = 0.0
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text):
        seconds = sum(
            int(n or 0) * unit for n, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True)
        )
    elif re.fullmatch(rf"(?:{_NUMBER}\s*[a-z]+\s*)+", text):
        parts = re.findall(_NUMBER + r"\s*([a-z]+)", text)
        if all(unit in _SECONDS for _, unit in parts):
            seconds = sum(float(n) * _SECONDS[unit] for n, unit in parts)
    if seconds <= 0:
        raise ValueError(
            f'{name}={value!r} is not a clear length of time: write it as "90m", "2h", "02:00:00" or "1-12:00:00"'
        )
    return seconds


def parse_seconds(value: object, name: str) -> float:
    """Seconds in a timeout, where a bare number means seconds, as it does all over Python."""
    try:
        seconds = float(str(value))
    except ValueError:
        return parse_time(value, name)
    if not seconds >= 0:
        raise ValueError(f"{name}={value!r} must be zero or more seconds")
    return seconds


def format_size(n_bytes: float) -> str:
    for unit, power in (("TB", 4), ("GB", 3), ("MB", 2)):
        if n_bytes >= 1024**power:
            return f"{round(n_bytes / 1024**power, 1):g} {unit}"
    return f"{round(n_bytes / 1024, 1):g} kB"


def format_time(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s" if rest else f"{minutes} min"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if minutes else f"{hours} h"
