"""`hpcfarm init`: a commented profile, from what the host that submits has."""

import json
import os
import shlex
import sys
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

from farmcore.cli.flags import setting_flags
from farmcore.cli.on_login import ask
from farmcore.config import FILE_NAME, VERSION, read_document, user_folder
from farmcore.runs.folder import RunFolder
from farmcore.schedulers import Unavailable, create_scheduler, resolve_name
from farmcore.schedulers.directives import DirectiveScheduler
from farmcore.settings import Settings, check_settings, from_variables

_EXAMPLES: dict[str, Any] = {
    "max_jobs": 10,
    "cores": 4,
    "memory": "8GB",
    "walltime": "2h",
    "queue": "NAME",
    "account": "NAME",
    "setup": ["module load NAME"],
}


@dataclass
class Found:
    scheduler: str
    python: str
    modules: list[str]
    queues: list[str]
    accounts: list[str]
    unsupported: tuple[str, ...] = ()


@click.command()
@click.option("--user", is_flag=True, help="Write to your own config folder, for every project.")
@click.option("--print", "print_only", is_flag=True, help="Print the profile, and write nothing.")
@setting_flags()
def command(user: bool, print_only: bool, settings: dict[str, Any]) -> None:
    """Write a commented profile to ./hpcfarm.toml.

    It holds what is detected, and the settings given as flags. --profile names it.
    """
    given = check_settings(settings)
    name = given.pop("profile", None)
    variables = from_variables(skip=given | {"profile": name})
    found = ask(detect, Settings(**variables, **given))
    name = name or found.scheduler
    if print_only:
        click.echo(profile_text(name, given, found), nl=False)
        return
    path = (user_folder() if user else Path.cwd()) / FILE_NAME
    _add_profile(path, name, profile_text(name, given, found))
    click.echo(f"Wrote profile {name!r} to {path}. Edit it, then run: hpcfarm doctor --profile {name}")


def detect(settings: Settings) -> Found:
    name = resolve_name(settings)
    modules = [module for module in os.environ.get("LOADEDMODULES", "").split(":") if module]
    found = Found(name, sys.executable, modules, [], [])
    with suppress(Unavailable, ValueError):  # these only feed comments, and the profile may be incomplete
        if isinstance(scheduler := create_scheduler(settings, RunFolder(Path("RUN"))), DirectiveScheduler):
            found.queues, found.accounts = scheduler.queues(), scheduler.accounts()
            found.unsupported = scheduler.unsupported
    return found


def profile_text(name: str, given: Mapping[str, Any], found: Found) -> str:
    values: dict[str, Any] = {"python": found.python} if "via" in given else {}
    if found.modules:
        values["setup"] = [shlex.join(["module", "load", *found.modules])]
    values |= {**given, "scheduler": found.scheduler}
    examples = _EXAMPLES | {"python": found.python}
    if found.scheduler in ("local", "serial"):
        examples = {"cores": 4}
    seen = {"queue": found.queues, "account": found.accounts}
    blocks = []
    for item in fields(Settings):
        if item.name in values or item.name in examples.keys() - found.unsupported:
            here = f" Found: {'; '.join(dict.fromkeys(seen[item.name]))}." if seen.get(item.name) else ""
            comment = textwrap.fill(
                item.metadata["help"] + here, 100, initial_indent="# ", subsequent_indent="# "
            )
            line = f"{item.name} = {_toml({**examples, **values}[item.name])}"
            blocks.append(f"{comment}\n{'' if item.name in values else '# '}{line}\n")
    key = name if name.isascii() and name.replace("-", "_").isidentifier() else _toml(name)
    return f"[profiles.{key}]\n" + "\n".join(blocks)


def _toml(value: object) -> str:
    """JSON's strings and lists are TOML's too."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    return str(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def _add_profile(path: Path, name: str, profile: str) -> None:
    """Append, so that the user's own text and comments stay."""
    if not path.exists():
        head = f"version = {VERSION}\n\n# The profile to use when none is named.\nprofile = {_toml(name)}\n"
    elif name in read_document(path).get("profiles", {}):
        raise ValueError(f"{path} already has a profile {name!r}: edit it, or name another with --profile")
    else:
        head = "\n"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(f"{head}\n{profile}")
    except OSError as error:
        raise ValueError(f"{path} cannot be written ({error.strerror}): try --user or --print") from None
