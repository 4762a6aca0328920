"""The small XCom value that stands for results which stayed in the run's folder."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from airflow.sdk import get_current_context

from airflow_provider_hpcfarm.hook import HPCFarmHook
from farmcore import DetachedRun, Results, RunStatus

_MARK = "hpcfarm_manifest"
_VERSION = 1
_TO_REACH = ("profile", "run_dir")
_TO_LOG_IN = ("via", "ssh_options", "python", "setup")


def way_to(farm: Mapping[str, Any], run: DetachedRun) -> dict[str, Any]:
    """The few of a task's settings by which another process finds its run, as plain data."""
    return _pick(farm, _TO_REACH) | (_pick(farm, _TO_LOG_IN) if run.settings.via else {})


def _pick(farm: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: _plain(farm[name]) for name in names if farm.get(name) is not None}


def _login_hash(farm: Mapping[str, Any]) -> str:
    """A manifest is data, and may come from a DAG's parameter. So it holds no setting that runs commands."""
    login = _pick(farm, _TO_LOG_IN)
    return hashlib.sha256(repr(login).encode()).hexdigest() if login else ""


def _find_login(manifest: dict[str, Any], farm: Mapping[str, Any]) -> dict[str, Any]:
    """The settings behind a manifest's hash: those given, or those of a task in the running DAG."""
    farms: list[Any] = [{}, farm]
    with contextlib.suppress(RuntimeError):  # outside a task
        tasks = get_current_context()["dag"].tasks
        farms += [getattr(task, "partial_kwargs", vars(task)).get("farm") for task in tasks]
    for known in farms:
        if isinstance(known, Mapping) and _login_hash(known) == manifest.get("login", ""):
            return _pick(known, _TO_LOG_IN)
    raise ValueError(
        f"Run {manifest['name']} was started with {', '.join(_TO_LOG_IN[:-1])} or setup in its task's `farm`. "
        "Give the same as `farm=` to read_results or to this map, or move them into the connection."
    )


def make_manifest(hook: HPCFarmHook, run: DetachedRun, status: RunStatus) -> dict[str, Any]:
    return {
        _MARK: _VERSION,
        "name": status.name,
        "id": status.id,
        "folder": status.folder,
        "n_items": status.n_calls,
        "n_failed": status.n_errors,
        "failed": status.failed,
        "conn_id": hook.hpc_conn_id,
        "farm": _pick(hook.farm, _TO_REACH),
        "login": _login_hash(way_to(hook.farm, run)),
    }


def _plain(setting: Any) -> str | list[str]:
    return list(map(str, setting)) if isinstance(setting, list | tuple) else str(setting)


def is_manifest(value: object) -> bool:
    """Whether a task's output is a manifest, as opposed to the results themselves."""
    return isinstance(value, dict) and _MARK in value


@contextlib.contextmanager
def open_manifest(manifest: dict[str, Any], farm: Mapping[str, Any]) -> Iterator[DetachedRun]:
    if manifest[_MARK] != _VERSION:
        raise ValueError(f"This manifest has format {manifest[_MARK]}: read it with the hpcfarm that made it")
    settings = _pick(manifest["farm"], _TO_REACH) | _find_login(manifest, farm)
    with HPCFarmHook(manifest["conn_id"], settings).open_run(manifest["name"], manifest["id"]) as run:
        yield run


def fetch(run: DetachedRun) -> Any:
    """A list with each item's result or exception, or what `reduce` made of them."""
    outcome = run.fetch()
    return list(outcome) if isinstance(outcome, Results) else outcome


def read_results(output: Any, farm: Mapping[str, Any] | None = None) -> Any:
    """The results behind the output of an `HPCMapOperator`, whether or not that is a manifest.

    `farm` is that task's, and is needed only if it says how to log in and is templated or in another DAG.
    """
    if not is_manifest(output):
        return output
    with open_manifest(output, farm or {}) as run:
        return fetch(run)
