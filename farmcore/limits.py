"""The `[limits]` table of `hpcfarm.toml`: caps that no argument, variable or other file can lift."""

import warnings
from collections.abc import Mapping
from typing import Any

from farmcore import parsers
from farmcore.errors import FarmWarning
from farmcore.resources import check_count
from farmcore.units import parse_seconds

type Table = dict[str, Any]

_PARSERS: Table = {
    "max_jobs": check_count,
    "submit_interval": parse_seconds,
    "idle_timeout": parse_seconds,
    "ports": parsers.ports,
}


def check_limits(table: Mapping[str, Any]) -> Table:
    for name in table:
        if name not in _PARSERS:
            raise ValueError(parsers.unknown("limit", name, _PARSERS))
    return {name: _PARSERS[name](value, name) for name, value in table.items()}


def apply_limits(given: Table, defaults: Table, limits: Mapping[str, Table]) -> tuple[Table, int | None]:
    """The settings within every file's limits, and the limit on jobs, whose default is the scheduler's."""
    values = dict(given)
    for path, table in limits.items():
        for name, limit in table.items():
            value = values.get(name, defaults[name])
            if (allowed := _within(name, value, limit, path)) != value:
                values[name] = allowed
                if name in given:
                    text = f"{name}={value} is changed to {allowed} by [limits] in {path}"
                    warnings.warn(text, FarmWarning, stacklevel=5)
    return values, min((table["max_jobs"] for table in limits.values() if "max_jobs" in table), default=None)


def _within(name: str, value: Any, limit: Any, path: str) -> Any:
    if name == "ports":
        return _shared_ports(value or limit, limit, path)
    if name == "submit_interval":
        return max(value, limit)
    return value and min(value, limit)


def _shared_ports(wanted: str, allowed: str, path: str) -> str:
    one, other = parsers.port_range(wanted), parsers.port_range(allowed)
    shared = range(max(one.start, other.start), min(one.stop, other.stop))
    if not shared:
        raise ValueError(f"ports={wanted} is outside {allowed}, which [limits] in {path} allows: use those")
    return parsers.ports(shared, "ports")
