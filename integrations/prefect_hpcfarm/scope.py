"""The context that tasks are submitted in: saved once in the flow's process, and rebuilt once in each slot.

It leaves out the credentials in Prefect's settings, and the flow's function, whose globals need not pickle.
"""

import functools
import logging
from contextlib import suppress
from copy import copy
from typing import Any, NamedTuple, NoReturn, cast
from uuid import uuid4

from prefect import Flow, Task
from prefect.context import (
    FlowRunContext,
    SettingsContext,
    SyncClientContext,
    TaskRunContext,
    get_settings_context,
    hydrated_context,
)
from prefect.logging.configuration import setup_logging
from prefect.logging.handlers import APILogHandler, PrefectConsoleHandler
from prefect.results import ResultStore, default_cache
from prefect.settings import Profile, Settings, get_current_settings
from prefect.task_runners import ThreadPoolTaskRunner
from pydantic import BaseModel, Secret, SecretStr

from farmcore import TransferError, loads
from prefect_hpcfarm import internals
from prefect_hpcfarm.packing import Sealed, pack

_RUN_FIELDS = ("start_time", "log_prints", "persist_result")
_FLOW_OPTIONS = ("name", "version", "description", "retries", "retry_delay_seconds", "timeout_seconds")


class Scope(NamedTuple):
    id: str
    data: bytes


def save() -> Scope:
    settings = get_settings_context()
    loggers = ("prefect", "prefect.flow_runs", "prefect.task_runs", *_extra_loggers())
    saved = {
        "profile": settings.profile.name,
        "settings": _without_secrets(settings.settings),
        "levels": {name: logging.getLogger(name).level for name in loggers},
        "hidden": internals.save_hidden_context(),
    }
    if (flow := FlowRunContext.get()) and flow.flow:
        saved["flow"] = {name: getattr(flow.flow, name) for name in _FLOW_OPTIONS}
        saved["flow_run"] = _fields(flow, "flow_run")
        saved["parameters"] = {
            name: _save_parameter(value) for name, value in (flow.parameters or {}).items()
        }
    if task := TaskRunContext.get():
        saved["task"] = task.task.name
        saved["task_run"] = _fields(task, "task_run")
    return Scope(uuid4().hex, pack(saved, "The flow's result storage", code=True).data)


def enter(scope: Scope, url: str, password: str) -> None:
    """Make `scope` the current context for good, with the API at `url`."""
    saved = loads(scope.data)
    settings = _through_relay(saved["settings"], url, password)
    SettingsContext(profile=Profile(name=saved["profile"], settings={}), settings=settings).__enter__()
    _set_up_logging()
    for name, level in saved["levels"].items():
        logging.getLogger(name).setLevel(level)
    client = SyncClientContext().__enter__().client
    with hydrated_context():  # completes the models of the run contexts
        pass
    if "flow" in saved:
        FlowRunContext(
            flow=Flow(_elsewhere, validate_parameters=False, **saved["flow"]),
            parameters={name: _load_parameter(name, data) for name, data in saved["parameters"].items()},
            client=client,
            task_runner=ThreadPoolTaskRunner(),
            detached=True,
            **saved["flow_run"],
        ).__enter__()
        internals.restore_hidden_context(saved["hidden"], saved["flow_run"]["flow_run"].id)
    if "task" in saved:
        task = Task(_elsewhere, name=saved["task"])
        TaskRunContext(task=task, parameters={}, client=client, **saved["task_run"]).__enter__()


def without_cache(store: ResultStore) -> ResultStore:
    return store.model_copy(update={"cache": default_cache()})


def _fields(context: FlowRunContext | TaskRunContext, run: str) -> dict[str, Any]:
    fields = {name: getattr(context, name) for name in (run, *_RUN_FIELDS)}
    return fields | {"result_store": without_cache(context.result_store)}


def _elsewhere() -> NoReturn:
    raise RuntimeError("This function runs in the flow's process, and was not sent to the workers.")


def _without_secrets[M: BaseModel](model: M) -> M:
    update: dict[str, object] = {}
    for name, value in model:
        if isinstance(value, SecretStr | Secret):
            update[name] = None
        elif isinstance(value, BaseModel):
            update[name] = _without_secrets(value)
        elif name == "custom_headers":
            update[name] = {}
    return model.model_copy(update=update)


def _through_relay(settings: Settings, url: str, password: str) -> Settings:
    api = {"url": url, "auth_string": SecretStr(password), "ssl_cert_file": None, "enable_http2": False}
    # The flow's process has checked the version, and does CSRF and most retrying for every request.
    client = {"server_version_check_enabled": False, "csrf_support_enabled": False, "max_retries": 2}
    update = {"api": settings.api.model_copy(update=api), "client": settings.client.model_copy(update=client)}
    return settings.model_copy(update=update)


def _extra_loggers() -> list[str]:
    return cast(list[str], get_current_settings().logging.extra_loggers)


@functools.cache
def _set_up_logging() -> None:
    """Once, with the flow's settings. Importing Prefect may have done it with those of the node."""
    for logger in map(logging.getLogger, _extra_loggers()):
        logger.handlers = [handler for handler in logger.handlers if not isinstance(handler, APILogHandler)]
    setup_logging(incremental=False)
    root = logging.getLogger()
    for handler in copy(root.handlers):
        # Rich takes a fifth of a short task's time, to colour text that goes to no terminal.
        if isinstance(handler, PrefectConsoleHandler) and not get_current_settings().logging.markup:
            plain = logging.StreamHandler(handler.stream)
            plain.setFormatter(handler.formatter)
            plain.setLevel(handler.level)
            root.removeHandler(handler)
            root.addHandler(plain)


def _save_parameter(value: object) -> Sealed | None:
    with suppress(TypeError):
        parcel = pack(value, "A flow's parameter", code=True)
        if not parcel.futures:
            return parcel.seal()
    return None


def _load_parameter(name: str, sealed: Sealed | None) -> object:
    with suppress(Exception):
        if sealed is not None:
            return sealed.open()
    return _Absent(name)


class _Absent:
    """In place of a flow's parameter that cannot travel, which matters only to a task that reaches for it."""

    def __init__(self, name: str) -> None:
        self._problem = f"The flow's parameter {name!r} could not be sent to the worker."

    def __repr__(self) -> str:
        return f"<{self._problem}>"

    def __reduce__(self) -> NoReturn:
        raise TransferError(self._problem)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(self._problem)
