"""Where configuration and templates are found, and what `hpcfarm.toml` files say."""

import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs

from farmcore.parsers import unknown

FILE_NAME = "hpcfarm.toml"
PATH_VARIABLE = "HPCFARM_CONFIG_PATH"
VERSION = 1

type Table = dict[str, Any]
type Check = Callable[[Mapping[str, Any]], Table]


def user_folder() -> Path:
    return platformdirs.user_config_path("hpcfarm")


def search_path(variable: str) -> list[Path]:
    """Folders to look in, best first: the variable's, the working folder, the user's and the site's."""
    site = platformdirs.site_config_dir("hpcfarm", multipath=True).split(os.pathsep)
    # Environment modules often replace XDG_CONFIG_DIRS, so the site also has a folder that never moves.
    folders = [*_named_folders(variable), Path.cwd(), user_folder(), *map(Path, site), Path("/etc/hpcfarm")]
    return list(dict.fromkeys(folders))


def _named_folders(variable: str) -> list[Path]:
    names = os.environ.get(variable, "").split(os.pathsep)
    return [Path(name).expanduser().absolute() for name in names if name]


def check_owner(path: Path) -> None:
    """Refuse another user's file or link: found in a shared folder, it would run their commands as us."""
    for owner in (path.lstat().st_uid, path.stat().st_uid):
        if owner not in (os.geteuid(), 0):
            raise ValueError(
                f"{path} belongs to another user (uid {owner}) and could run commands as you: "
                "read it and make a copy of your own, or work in another folder"
            )


@dataclass
class Config:
    """All files together. Where two give the same key, the one found first wins; all limits hold."""

    settings: Table = field(default_factory=dict)
    profiles: dict[str, Table] = field(default_factory=dict)
    limits: dict[str, Table] = field(default_factory=dict)
    """By the path of their file."""


def config_files() -> list[Path]:
    """The files that exist, best first."""
    named = _named_folders(PATH_VARIABLE)
    for folder in named:
        if os.path.isfile(folder):
            raise ValueError(f"{PATH_VARIABLE} names the file {folder}: give the folder of an {FILE_NAME}")
    paths = [folder / FILE_NAME for folder in search_path(PATH_VARIABLE)]
    paths = [path for path in paths if os.path.exists(path)]
    for path in paths:
        if path.parent == Path.cwd() and path.parent not in named:
            check_owner(path)
    return paths


def read_config(check_settings: Check, check_limits: Check) -> Config:
    """Read every file. The two checks parse a table's values, or raise."""
    config = Config()
    for path in reversed(config_files()):
        document = read_document(path)
        profiles, limits = document.pop("profiles", {}), document.pop("limits", {})
        for name, table in _checked(profiles, dict, f"{path}, [profiles]").items():
            table = _checked(table, check_settings, f"{path}, [profiles.{name}]")
            if "profile" in table:
                raise ValueError(f"{path}, [profiles.{name}]: `profile` goes at the top, before any table")
            config.profiles[name] = config.profiles.get(name, {}) | table
        config.limits[str(path)] = _checked(limits, check_limits, f"{path}, [limits]")
        _refuse_stray_tables(document, path)
        config.settings |= _checked(document, check_settings, str(path))
    return config


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8 ({error})") from None
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None


def read_document(path: Path) -> Table:
    text = read_text(path)
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"at line (\d+)", str(error))
        line = " in " + ascii(text.split("\n")[int(at[1]) - 1]) if at else ""
        raise ValueError(
            f"{path} is not valid TOML: {error}{line}. "
            'Write key = "value", with plain spaces and straight quotes'
        ) from None
    if str(version := document.pop("version", VERSION)) != str(VERSION):
        raise ValueError(f"{path} has version = {version!r}, but this hpcfarm reads version {VERSION}")
    return document


def _refuse_stray_tables(document: Table, path: Path) -> None:
    for name, value in document.items():
        if isinstance(value, dict) and name not in ("env", "hosts"):
            problem = unknown("table", name, ["profiles", "limits", "env"])
            raise ValueError(f"{path}: {problem} A profile starts with [profiles.NAME].")


def _checked(table: object, check: Check, place: str) -> Table:
    if not isinstance(table, dict):
        raise ValueError(f"{place} must be a table of settings, not {table!r}")
    try:
        return check(table)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{place}: {error}") from None
