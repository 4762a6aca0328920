"""The farm's settings, defined once.

The constructor, `hpcfarm.toml`, `HPCFARM_*` variables, the Snakemake flags, the Airflow connection and the
reference in the docs all derive from the fields of `Settings`. Each field's `parse` takes a Python value or
its text, and returns plain data that it would accept again. Every Snakemake start imports this module, so
whatever reads files is imported on use.
"""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, ClassVar

from farmcore import parsers
from farmcore.errors import FarmWarning
from farmcore.keywords import RUN_OPTIONS, CallOptionsDict
from farmcore.resources import Resources, Shape, check_count, check_lines
from farmcore.units import parse_seconds

type Table = dict[str, Any]


def _setting(default: Any, parse: Callable[[Any, str], Any], help: str, unset: str = "") -> Any:
    text = f"{help} Unset: {unset}." if unset else help
    return field(default=default, metadata={"parse": parse, "help": text})


def _command(help: str) -> Any:
    return _setting((), parsers.arguments, help)


@dataclass(frozen=True, kw_only=True, repr=False)
class Settings:
    """Checked settings. `Settings.load` also reads variables and files; the constructor reads nothing."""

    scheduler: str = _setting(
        "auto",
        parsers.word,
        "Who runs the jobs: auto, local, serial, slurm, sge, lsf, pbs, torque, htcondor, ssh, mpi, script, "
        "manual or a plug-in.",
    )
    max_jobs: int | None = _setting(None, check_count, "Most jobs queued and running.", "10 on a cluster")
    max_cores: int | None = _setting(None, check_count, "Most cores over all jobs.")
    max_gpus: int | None = _setting(None, check_count, "Most GPUs over all jobs.")
    submit_interval: float = _setting(0.0, parse_seconds, "Least time between two submit commands.")
    cores: int | None = _setting(None, check_count, "Cores of an ordinary job.")
    memory: str | None = _setting(None, parsers.size, "Memory of a whole ordinary job, such as 16GB.")
    gpus: int | None = _setting(None, partial(check_count, least=0), "GPUs of an ordinary job.")
    gpu_model: str | None = _setting(None, parsers.word, "The kind of GPU, as the scheduler names it.")
    walltime: str | None = _setting(None, parsers.duration, "Time limit of an ordinary job, such as 2h.")
    queue: str | None = _setting(None, parsers.word, "Queue or partition.")
    account: str | None = _setting(None, parsers.word, "Account or project to charge.")
    directives: tuple[str, ...] = _setting((), check_lines, "More scheduler directives, as typed.")
    setup: tuple[str, ...] = _setting((), check_lines, "Shell lines to run before the worker.")
    template: str | None = _setting(None, parsers.path, "Path or name of the job script's template.")
    python: str | None = _setting(None, parsers.path, "The workers' interpreter.", "the master's")
    workdir: str | None = _setting(None, parsers.path, "The workers' folder.", "the master's")
    env: Mapping[str, str] | None = _setting(None, parsers.variables, "Variables for the calls.")
    memory_scope: str | None = _setting(
        None,
        parsers.one_of("job", "core"),
        "Whether the site wants memory asked for per job or per core; `memory` itself is always per job.",
        "the scheduler's custom",
    )
    memory_resource: str | None = _setting(
        None, parsers.word, "Grid Engine's resource for memory, such as h_vmem.", "found with qconf"
    )
    parallel_environment: str | None = _setting(
        None, parsers.word, "Grid Engine's environment for jobs of several cores.", "found with qconf"
    )
    check_nodes: bool = _setting(
        True, parsers.switch, "Refuse a job that none of the scheduler's present nodes can give."
    )
    hosts: tuple[str, ...] = _setting(
        (), parsers.hosts, "The ssh scheduler's hosts, each as `[user@]name[:cores=8][:jobs=2][:load=4.5]`."
    )
    launcher: tuple[str, ...] = _setting(
        (), parsers.arguments, "The mpi scheduler's command.", "srun inside a Slurm job, else mpirun"
    )
    submit_command: tuple[str, ...] = _command("The script scheduler's command that prints a new job's id.")
    status_command: tuple[str, ...] = _command("The script scheduler's command that lists live jobs' ids.")
    cancel_command: tuple[str, ...] = _command("The script scheduler's command that ends jobs, given ids.")
    before_submit: tuple[str, ...] = _command("A command to run before each submit.")
    after_submit: tuple[str, ...] = _command("A command to run after each submit.")
    before_cancel: tuple[str, ...] = _command("A command to run before each cancel.")
    after_cancel: tuple[str, ...] = _command("A command to run after each cancel.")
    via: str | None = _setting(None, parsers.destination, "The login node to submit through.")
    ssh_options: tuple[str, ...] = _setting(
        (), parsers.arguments, "More arguments for ssh, such as -F FILE, -p PORT or -i KEY."
    )
    reattach_within: float = _setting(
        43200.0, parsers.patience, "How long the master on the login node waits after the SSH link drops."
    )
    address: tuple[str, ...] = _setting(
        (), parsers.addresses, "Names or addresses at which workers reach the master.", "all are tried"
    )
    ports: str | None = _setting(None, parsers.ports, "The port, or range of ports, for the master.", "any")
    run_dir: str | None = _setting(
        None, parsers.path, "Where run folders, with scripts and logs, go.", "~/.local/state/hpcfarm/runs"
    )
    shared_run_dir: bool = _setting(
        True, parsers.switch, "Whether nodes see `run_dir`. If not, the scheduler carries the farm's secret."
    )
    profile: str | None = _setting(None, parsers.word, "A named table of hpcfarm.toml.")
    progress: bool = _setting(True, parsers.switch, "Show progress while work takes a while.")
    max_messages: int = _setting(50, check_count, "Distinct errors, and warnings, that a summary keeps.")
    start_timeout: float = _setting(
        600.0, parsers.patience, "How long a running job may take to join, and a login to start hpcfarm."
    )
    idle_timeout: float = _setting(60.0, parse_seconds, "How long a job is kept without work.")
    lost_after: float = _setting(300.0, parsers.patience, "How long a worker may be out of reach.")
    max_calls_per_slot: int | None = _setting(None, check_count, "Calls after which a slot is replaced.")

    # What `load` found beside the values. They are set on the instance, but are no settings.
    _given: ClassVar[frozenset[str]] = frozenset()
    _profiles: ClassVar[Mapping[str, Table]] = {}
    _job_limit: ClassVar[int | None] = None

    def __post_init__(self) -> None:
        values = _DEFAULTS | check_settings({name: getattr(self, name) for name in _DEFAULTS})
        for name in _PATHS:
            if values[name] and not values["via"]:
                values[name] = os.path.expanduser(values[name])
        vars(self).update(values)
        self.shape()

    def __repr__(self) -> str:
        shown = {name: "..." if name == "env" else repr(value) for name, value in self.given().items()}
        return f"Settings({', '.join(f'{name}={value}' for name, value in shown.items())})"

    @classmethod
    def load(cls, **arguments: Any) -> Settings:
        """Settings from `arguments` (None is unset), then `HPCFARM_*` variables, then `hpcfarm.toml`."""
        return cls._load(check_settings(arguments), {})

    @classmethod
    def _load(cls, arguments: Table, carried: Mapping[str, Table]) -> Settings:
        from farmcore.config import read_config
        from farmcore.limits import apply_limits, check_limits

        config = read_config(check_settings, check_limits)
        profiles = config.profiles | {name: config.profiles.get(name, {}) | carried[name] for name in carried}
        direct = from_variables(skip=arguments) | arguments
        name = (config.settings | direct).get("profile")
        values = config.settings | profiles.get(name or "", {}) | direct
        if name and name not in profiles and not values.get("via"):
            raise ValueError(_no_profile(name, profiles))
        limited, job_limit = apply_limits(values, _DEFAULTS, config.limits)
        settings = cls(**limited)
        vars(settings).update(_given=frozenset(limited), _profiles=profiles, _job_limit=job_limit)
        return settings

    def given(self) -> Table:
        """The settings that somebody chose, as opposed to defaults."""
        values = {name: getattr(self, name) for name in _DEFAULTS}
        return {name: v for name, v in values.items() if name in self._given or v != _DEFAULTS[name]}

    def to_remote(self) -> Table:
        """Plain data for `from_remote` on the `via` host. It holds `env`, so keep it out of command lines."""
        profiles = {name: _for_remote(table) for name, table in self._profiles.items()}
        return {"settings": _for_remote(self.given()), "profiles": profiles}

    @classmethod
    def from_remote(cls, data: Mapping[str, Any]) -> Settings:
        """What was chosen off the cluster, laid over this host's files and held to its limits."""
        # A file that both sides share gives this side the same `via`, which must not be followed again.
        return cls._load(check_settings(data["settings"]) | {"via": None}, data["profiles"])

    @classmethod
    def restore(cls, data: Mapping[str, Any]) -> Settings:
        """The settings that gave this `to_remote`, with their profiles. No variable or file is read."""
        settings = cls(**data["settings"])
        vars(settings).update(_profiles=data["profiles"])
        return settings

    def for_profile(self, name: str) -> Settings:
        """The settings of jobs for calls whose `Resources` name this profile; "" gives these settings.

        The profile decides what a job is made of. What concerns the whole farm stays as it is.
        """
        if not name or name == self.profile:
            return self
        profiles = self._profiles or Settings.load()._profiles
        if name not in profiles and not self.via:
            raise ValueError(_no_profile(name, profiles))
        table = profiles.get(name, {})
        if self.scheduler not in ("auto", "local", "serial", table.get("scheduler", self.scheduler)):
            raise ValueError(
                f"Profile {name!r} is for {table['scheduler']}, but this farm uses {self.scheduler}: "
                "give those calls a farm of their own"
            )
        changes: Table = {key: table[key] for key in table.keys() & _OF_A_JOB} | {"profile": name}
        settings = Settings(**self.given() | changes)
        vars(settings).update(_given=self._given, _profiles=self._profiles, _job_limit=self._job_limit)
        return settings

    def profile_names(self) -> list[str]:
        return list(self._profiles)

    def allowed_jobs(self, wanted: int) -> int:
        """`wanted`, within the site's limit, which also binds a scheduler's default number of jobs."""
        return min(wanted, self._job_limit or wanted)

    def shape(self) -> Shape:
        """The ordinary job."""
        names = (item.name for item in fields(Resources) if item.name != "profile")
        return Resources(**{name: getattr(self, name) for name in names}).shape()

    def port_numbers(self) -> range:
        """The ports that the master may listen on; empty for any."""
        return parsers.port_range(self.ports) if self.ports else range(0)


_DEFAULTS: Table = {item.name: item.default for item in fields(Settings)}
_PARSERS = {item.name: item.metadata["parse"] for item in fields(Settings)}
_PATHS = ("template", "python", "workdir", "run_dir")
_OF_A_JOB = {item.name for item in fields(Resources)} | {
    *("setup", "template", "python", "workdir", "env"),
    *("memory_scope", "memory_resource", "parallel_environment", "check_nodes"),
}
_OTHER_TOOLS_WORDS = {
    "partition": "queue",
    "project": "account",
    "time": "walltime",
    "runtime": "walltime",
    "mem": "memory",
    "cpus": "cores",
    "ncpus": "cores",
    "cpus_per_task": "cores",
    "threads": "cores",
    "n_jobs": "max_jobs",
    "max_workers": "max_jobs",
    "qos": "directives",
    "constraint": "directives",
    "modules": "setup",
}


def check_settings(table: Mapping[str, Any]) -> Table:
    """The parsed values of those that are set. A name that is no setting is refused."""
    for name in table:
        if name in RUN_OPTIONS:
            raise TypeError(f"{name!r} is no setting of a farm: give it to its run")
        if name in CallOptionsDict.__optional_keys__:
            raise TypeError(f"{name!r} is no setting of a farm: give it to its run, map or options")
        if name not in _PARSERS:
            raise TypeError(parsers.unknown("setting", name, _PARSERS, _OTHER_TOOLS_WORDS.get(name)))
    return {name: _PARSERS[name](value, name) for name, value in table.items() if value is not None}


def from_variables(skip: Table) -> Table:
    """The parsed values of the `HPCFARM_*` variables."""
    values = {}
    for variable, text in os.environ.items():
        if not variable.startswith("HPCFARM_") or not text:
            continue
        name = variable.removeprefix("HPCFARM_").lower()
        if name not in _PARSERS:
            if meant := parsers.nearest(name, _PARSERS, cutoff=0.85):
                warnings.warn(
                    f"{variable} is no setting. Did you mean HPCFARM_{meant.upper()}?", FarmWarning, 4
                )
        elif name not in skip:
            values[name] = _PARSERS[name](text, variable)
    return values


def _for_remote(table: Table) -> Table:
    return {name: value for name, value in table.items() if name not in ("via", "ssh_options")}


def _no_profile(name: str, profiles: Mapping[str, Table]) -> str:
    from farmcore.config import config_files

    files = ", ".join(map(str, config_files())) or "none; `hpcfarm init` writes one"
    return f"{parsers.unknown('profile', name, profiles)} Files read: {files}."
