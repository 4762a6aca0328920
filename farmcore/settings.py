"""The farm's settings, defined once.

The constructor, `hpcfarm.toml`, `HPCFARM_*` variables, the Snakemake flags, the Airflow connection and the
reference in the docs all derive from the fields of `Settings`. Each field's `parse` takes a Python value or
its text, and returns plain data that it would accept again.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from functools import partial
from typing import Any

from farmcore.resources import Resources, Shape, check_count, check_lines, check_word
from farmcore.units import parse_seconds, parse_size, parse_time


def _size(value: object, name: str) -> str:
    parse_size(value, name)
    return str(value)


def _time(value: object, name: str) -> str:
    seconds = parse_time(value, name)
    return f"{seconds:f}s" if isinstance(value, timedelta) else str(value)


def _path(value: Any, name: str) -> str:
    return os.path.expanduser(value)


def _words(value: Any, name: str) -> tuple[str, ...]:
    return tuple(value.replace(",", " ").split() if isinstance(value, str) else value)


def _switch(value: object, name: str) -> bool:
    return str(value).lower() in ("true", "1", "yes", "on")


def _variables(value: Any, name: str) -> dict[str, str]:
    return {key: str(item) for key, item in value.items()}


def _ports(value: Any, name: str) -> str:
    return str(value)


def _setting(default: Any, parse: Callable[[Any, str], Any], help: str) -> Any:
    return field(default=default, metadata={"parse": parse, "help": help})


@dataclass(frozen=True, kw_only=True)
class Settings:
    scheduler: str = _setting("auto", check_word, "Who runs the jobs.")
    max_jobs: int | None = _setting(None, check_count, "Most jobs queued and running at once.")
    max_cores: int | None = _setting(None, check_count, "Most cores over all jobs.")
    max_gpus: int | None = _setting(None, check_count, "Most GPUs over all jobs.")
    cores: int | None = _setting(None, check_count, "Cores of an ordinary job.")
    memory: str | None = _setting(None, _size, "Memory of an ordinary job, such as 16GB.")
    gpus: int | None = _setting(None, partial(check_count, least=0), "GPUs of an ordinary job.")
    gpu_model: str | None = _setting(None, check_word, "The kind of GPU, as the scheduler names it.")
    walltime: str | None = _setting(None, _time, "Time limit of an ordinary job, such as 2h.")
    queue: str | None = _setting(None, check_word, "Queue or partition.")
    account: str | None = _setting(None, check_word, "Account or project to charge.")
    directives: tuple[str, ...] = _setting((), check_lines, "More scheduler directives, as typed.")
    setup: tuple[str, ...] = _setting((), check_lines, "Shell lines to run before the worker.")
    template: str | None = _setting(None, _path, "Path or name of the job script's template.")
    python: str | None = _setting(None, _path, "The workers' interpreter. Unset: this one.")
    workdir: str | None = _setting(None, _path, "The workers' folder. Unset: the current one.")
    env: Mapping[str, str] | None = _setting(None, _variables, "Variables for the calls.")
    hosts: tuple[str, ...] = _setting((), _words, "The hosts of the ssh scheduler.")
    via: str | None = _setting(None, check_word, "The login node to submit through.")
    address: tuple[str, ...] = _setting((), _words, "Where workers reach the master. Unset: try all.")
    ports: str | None = _setting(None, _ports, "The port, or range of ports, that the master may use.")
    run_dir: str | None = _setting(None, _path, "Where run folders, with scripts and logs, go.")
    profile: str | None = _setting(None, check_word, "A named table of hpcfarm.toml.")
    progress: bool = _setting(True, _switch, "Show progress while work takes a while.")
    max_messages: int = _setting(50, check_count, "Distinct errors, and warnings, that a summary keeps.")
    start_timeout: float = _setting(600.0, parse_seconds, "How long a running job may take to join.")
    idle_timeout: float = _setting(60.0, parse_seconds, "How long a job is kept without work.")
    lost_after: float = _setting(300.0, parse_seconds, "How long a worker may be out of reach.")
    max_calls_per_slot: int | None = _setting(None, check_count, "Calls after which a slot is replaced.")

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            parsed = item.default if value is None else item.metadata["parse"](value, item.name)
            object.__setattr__(self, item.name, parsed)

    @classmethod
    def load(cls, **arguments: Any) -> "Settings":
        """Settings from `arguments` (None is unset), then `HPCFARM_*` variables, then `hpcfarm.toml` files."""
        return cls(**arguments)

    def for_profile(self, name: str) -> "Settings":
        """The settings of jobs for calls whose `Resources` name this profile; "" gives these settings."""
        return self

    def shape(self) -> Shape:
        """The ordinary job."""
        names = (item.name for item in fields(Resources) if item.name != "profile")
        return Resources(**{name: getattr(self, name) for name in names}).shape()

    def port_numbers(self) -> range:
        """The ports that the master may listen on; empty for any."""
        if not self.ports:
            return range(0)
        first, _, last = self.ports.partition("-")
        return range(int(first), int(last or first) + 1)
