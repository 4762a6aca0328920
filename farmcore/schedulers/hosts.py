"""The `hosts` setting: the machines of an SSH pool, and their limits."""

import math
import re
from dataclasses import dataclass

from farmcore.settings import Settings

_ENTRY = re.compile(r"(?P<name>\w[\w.@%:-]*?)(?P<limits>(?::\w+=[^:]*)*)")


@dataclass(frozen=True)
class Host:
    name: str
    """As ssh takes it, and as calls and workers know it."""
    jobs: int
    """Most jobs at once."""
    cores: int
    """Of each job; 0 for an equal share of whatever the host has."""
    most_cores: int
    """Of all its jobs together; 0 for no limit."""
    load: float
    """No job starts while the load average is above this; 0 for no limit."""


def parse_hosts(settings: Settings) -> dict[str, Host]:
    if not settings.hosts:
        raise ValueError("scheduler='ssh' needs hosts, such as hosts=['node1', 'node2:cores=8']")
    hosts: dict[str, Host] = {}
    for entry in settings.hosts:
        host = _parse_host(entry, settings)
        if hosts.setdefault(host.name, host) is not host:
            raise ValueError(f"hosts names {host.name} twice. For two jobs there, write {host.name}:jobs=2")
    return hosts


def _parse_host(entry: str, settings: Settings) -> Host:
    match = _ENTRY.fullmatch(entry)
    # One colon is a port or a count, as other tools write them; an IPv6 address has more.
    if not match or match["name"].count(":") == 1:
        raise ValueError(
            f"hosts has {entry!r}: write [user@]name[:cores=8][:jobs=2][:load=4.5]. "
            "A port goes in ~/.ssh/config or ssh_options"
        )
    limits = dict(re.findall(r":(\w+)=([^:]*)", match["limits"]))
    for key, value in limits.items():
        form = {"cores": r"\d+", "jobs": r"\d+", "load": r"\d+(\.\d+)?"}.get(key)
        if not form or not re.fullmatch(form, value) or not float(value):
            raise ValueError(
                f"hosts has {entry!r}: the limits are cores, jobs and load, each a number above zero"
            )
    most_cores = int(limits.get("cores", 0))
    cores = settings.cores or 0
    if cores > (most_cores or cores):
        raise ValueError(
            f"hosts has {entry!r}, too few cores for a job of cores={cores}. Unset cores to use each host's"
        )
    room = most_cores // (cores or 1) if most_cores else math.inf
    spread = math.ceil((settings.max_jobs or 1) / len(settings.hosts))
    jobs = int(min(room, int(limits.get("jobs", 0)) or (room if cores and most_cores else spread)))
    return Host(match["name"], jobs, cores or most_cores // jobs, most_cores, float(limits.get("load", 0)))
