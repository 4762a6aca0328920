"""The small XCom value that stands for results which stayed in the run's folder."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from airflow_provider_hpcfarm.hook import HPCFarmHook
from farmcore import DetachedRun, Results, RunStatus

_MARK = "hpcfarm_manifest"
_VERSION = 1
_TO_REACH = ("profile", "run_dir")
_TO_LOG_IN = ("via", "ssh_options", "python", "setup")


def way_to(farm: Mapping[str, Any], run: DetachedRun) -> dict[str, Any]:
    """The few of a task's settings by which another process finds its run, as plain data."""
    names = (*_TO_REACH, *_TO_LOG_IN) if run.settings.via else _TO_REACH
    return {name: _plain(farm[name]) for name in names if farm.get(name) is not None}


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
        "farm": way_to(hook.farm, run),
    }


def _plain(setting: Any) -> str | list[str]:
    return list(map(str, setting)) if isinstance(setting, list | tuple) else str(setting)


def is_manifest(value: object) -> bool:
    """Whether a task's output is a manifest, as opposed to the results themselves."""
    return isinstance(value, dict) and _MARK in value


@contextlib.contextmanager
def open_manifest(manifest: dict[str, Any]) -> Iterator[DetachedRun]:
    if manifest[_MARK] != _VERSION:
        raise ValueError(f"This manifest has format {manifest[_MARK]}: read it with the hpcfarm that made it")
    with HPCFarmHook(manifest["conn_id"], manifest["farm"]).open_run(manifest["name"], manifest["id"]) as run:
        yield run


def fetch(run: DetachedRun) -> Any:
    """A list with each item's result or exception, or what `reduce` made of them."""
    outcome = run.fetch()
    return list(outcome) if isinstance(outcome, Results) else outcome


def read_results(output: Any) -> Any:
    """The results behind the output of an `HPCMapOperator`, whether or not that is a manifest."""
    if not is_manifest(output):
        return output
    with open_manifest(output) as run:
        return fetch(run)
