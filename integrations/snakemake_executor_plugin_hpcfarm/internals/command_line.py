"""What the user typed or put in a profile, which Snakemake's settings do not tell from its defaults."""

import sys
from collections.abc import Callable
from typing import Any

import yte  # type: ignore[import-untyped]

_DEFAULTS = {"--scheduler": "ilp", "--max-jobs-per-timespan": "100/1s"}


def locals_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The variables of a function that has called us; none if it has not."""
    frame: Any = sys._getframe()
    while frame and frame.f_code is not function.__code__:
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}


class CommandLine:
    """Empty when Snakemake is run through its API."""

    def __init__(self) -> None:
        cli = sys.modules.get("snakemake.cli")
        found = locals_of(cli.args_to_api) if cli else {}
        self._parser: Any = found.get("parser")
        self.values: dict[str, Any] = vars(found["args"]) if found else {}

    def left_alone(self, flag: str) -> bool:
        """Whether the flag has its value only because nobody gave it one."""
        if not self._parser:
            return False
        defaults = self._parser.get_source_to_settings_dict().get("defaults", {})
        return flag in defaults and defaults[flag][1] == _DEFAULTS[flag]

    def tunes_the_scheduler(self) -> bool:
        """Whether one of the `--scheduler-*` options has been changed."""
        names = [name for name in self.values if name.startswith("scheduler_")]
        return any(self.values[name] != self._parser.get_default(name) for name in names)

    def tables(self) -> dict[str, Any]:
        """Our settings that profiles give as mappings, which Snakemake drops without a word."""
        tables = {}
        for path in self._parser._default_config_files if self._parser else ():
            with open(path) as file:
                for key, value in yte.process_yaml(file, require_use_yte=True).items():
                    if key.startswith("hpcfarm-") and isinstance(value, dict):
                        tables[key.removeprefix("hpcfarm-").replace("-", "_")] = value
        return tables
