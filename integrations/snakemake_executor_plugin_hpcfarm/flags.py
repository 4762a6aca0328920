"""The `--hpcfarm-*` flags: one for each farm setting, and `--hpcfarm-path`."""

from dataclasses import Field, field, fields, make_dataclass
from typing import Any

from snakemake_interface_executor_plugins.settings import ExecutorSettingsBase

from farmcore import Settings

PATHS = ("shell", "fork", "plain")
"""The ways to run a job, fastest first."""

_HELP = {
    "max_jobs": "Most scheduler jobs queued and running. Unset: on a cluster, the value of --jobs.",
    "progress": "Show the farm's own progress beside Snakemake's. Unset: false.",
}
_PATH_HELP = (
    "The fastest way in which a job may run: its shell command directly, in a fork of a process that has "
    "parsed the Snakefile, or by Snakemake's plain command. Unset: shell."
)


def _flag(name: str, **metadata: Any) -> tuple[str, Any, Any]:
    # Values stay as typed, because the farm's own parsers give the better errors.
    unchanged = {"parse_func": lambda value: value, "unparse_func": str}
    return name, str, field(default=None, metadata=metadata | unchanged)


def _flag_for(setting: Field[Any]) -> tuple[str, Any, Any]:
    text = _HELP.get(setting.name, setting.metadata["help"]).replace("%", "%%")
    takes_many = setting.default == () or setting.name == "env"
    return _flag(setting.name, help=text, nargs="+" if takes_many else None, type=str)


ExecutorSettings: Any = make_dataclass(
    "ExecutorSettings",
    [
        *map(_flag_for, fields(Settings)),
        _flag("path", help=_PATH_HELP, choices=PATHS, metavar="|".join(PATHS)),
    ],
    bases=(ExecutorSettingsBase,),
    namespace={"__module__": __name__},
    repr=False,
    eq=False,
)


def farm_arguments(flags: Any) -> dict[str, Any]:
    """The flags that were given, as arguments of `Farm`. A lone word is text for the setting to split."""
    values = {setting.name: getattr(flags, setting.name, None) for setting in fields(Settings)}
    return {
        name: value[0] if isinstance(value, list) and len(value) == 1 else value
        for name, value in values.items()
        if value is not None
    }
