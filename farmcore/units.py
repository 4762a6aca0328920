"""Sizes and times as cluster users type them."""

import re
from datetime import timedelta

_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}
_SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
_NUMBER = r"(\d{1,15}(?:\.\d+)?|\.\d+)"
_CLOCK = r"(?:(\d{1,5})-)?(\d{1,6}):(\d\d?):(\d\d?)"
_DAYS_AND_HOURS = r"(\d{1,5})-(\d\d?)(?::(\d\d))?()"


def parse_size(value: object, name: str = "memory") -> int:
    """Bytes in a size such as "4G". As for the schedulers, G, GB and GiB all mean 2**30."""
    match = re.fullmatch(_NUMBER + r"\s*([kmgt])(?:i?b|i)?", str(value).strip().lower())
    n_bytes = round(float(match[1]) * 1024.0 ** _POWERS[match[2]]) if match else 0
    if not 0 < n_bytes < 2**63:
        raise ValueError(
            f'{name}={value!r} is not a size: give a number with its unit, such as "500MB" or "1.5G"'
        )
    return n_bytes


def parse_time(value: object, name: str = "walltime") -> float:
    """Seconds in a time such as "90m", "1h30m", "02:00:00" or "1-12:00:00".

    "90" and "1:30" are refused: each scheduler reads them differently.
    """
    text = str(value).strip().lower()
    seconds = 0.0
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif clock := re.fullmatch(_CLOCK, text) or re.fullmatch(_DAYS_AND_HOURS, text):
        seconds = sum(
            int(n or 0) * unit for n, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True)
        )
    elif re.fullmatch(rf"(?:{_NUMBER}\s*[a-z]+\s*)+", text):
        parts = re.findall(_NUMBER + r"\s*([a-z]+)", text)
        if all(unit in _SECONDS for _, unit in parts):
            seconds = sum(float(n) * _SECONDS[unit] for n, unit in parts)
    if seconds <= 0:
        raise ValueError(
            f"{name}={value!r} is not a clear length of time: "
            'write it as "90m", "2h", "02:00:00" or "1-12:00:00"'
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
