"""All use of Prefect's private API.

`AVAILABLE` says whether the installed Prefect has what we expect. Without it, events and logs reach the
relay through Prefect's own background workers, which is slower, and what has no public path is refused.
"""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any
from uuid import UUID, uuid4

from cachetools import LRUCache
from prefect import get_client
from prefect.client.schemas import State
from prefect.context import FlowRunContext, TaskRunContext
from prefect.events import Event, RelatedResource
from prefect.events.clients import PrefectEventsClient
from prefect.settings import get_current_settings
from prefect.transactions import BaseTransaction
from prefect.utilities.asyncutils import run_coro_as_sync
from pydantic_core import to_json

try:
    from prefect._internal.concurrency.cancellation import shield
    from prefect._internal.uuid7 import uuid7
    from prefect.context import _deployment_id, _deployment_parameters
    from prefect.events.related import (
        object_as_related_resource,
        related_resources_from_run_context,
        tags_as_related_resources,
    )
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import set_api_log_sink

    AVAILABLE = (
        "instance" in vars(EventsWorker)
        and "flow_run_suspension_request" in FlowRunContext.model_fields
        and {"_stored_values", "_staged_value"} <= BaseTransaction.__private_attributes__.keys()
    )
except ImportError:
    AVAILABLE = False

_related: LRUCache[object, list[RelatedResource]] = LRUCache(64)
_related_lock = threading.Lock()


class _InlineEvents:
    """Stands in for Prefect's `EventsWorker`, without its queue, its thread and its copies of the context."""

    client_type = PrefectEventsClient  # `emit_event` drops the events of any type that it does not know

    def __init__(self, on_event: Callable[[Event], None]) -> None:
        self._on_event = on_event

    def send(self, event: Event) -> None:
        if "prefect.resource.lineage-group" not in event.resource:
            known = {resource.id for resource in event.involved_resources}
            more = {resource.id: resource for resource in _related_now() if resource.id not in known}
            room = get_current_settings().server.events.maximum_related_resources - len(event.related)
            event.related += list(more.values())[: max(room, 0)]
        self._on_event(event)


def _related_now() -> list[RelatedResource]:
    if (context := TaskRunContext.get()) is None:
        return _related_to_flow_run()
    run = context.task_run
    own = object_as_related_resource("task-run", "task-run", run)
    return [*_related_to_flow_run(), own, *tags_as_related_resources(run.tags)]


def _related_to_flow_run() -> list[RelatedResource]:
    async def read() -> list[RelatedResource]:
        task_context: ContextVar[Any] = TaskRunContext.__var__
        task_context.set(None)
        async with get_client() as client:
            return await related_resources_from_run_context(client)

    context = FlowRunContext.get()
    if context is None or context.flow_run is None:
        return []
    with _related_lock:
        related = _related.get(context.flow_run.id)
    if related is None:
        related = copy_context().run(run_coro_as_sync, read()) or []
        with _related_lock:
            _related[context.flow_run.id] = related
    return related


def capture(on_event: Callable[[Event], None], on_log: Callable[[bytes], None]) -> None:
    """Hand this process's events and logs over as they are made. A forked child goes Prefect's usual way."""

    def release(original: object = vars(EventsWorker)["instance"]) -> None:
        EventsWorker.instance = original  # type: ignore[method-assign,assignment]
        set_api_log_sink(None)

    events = _InlineEvents(on_event)
    EventsWorker.instance = lambda *_: events  # type: ignore[method-assign,assignment]
    set_api_log_sink(lambda log: on_log(to_json(log, exclude={"__payload_size__"})))
    os.register_at_fork(after_in_child=release)


def new_run_id() -> UUID:
    """Ids that grow with time keep the server's indexes compact."""
    return uuid7() if AVAILABLE else uuid4()


def uninterrupted() -> AbstractContextManager[object]:
    """Put off a task's timeout, which is raised from a signal handler, until the end of the block."""
    return shield() if AVAILABLE else nullcontext()


def save_hidden_context() -> tuple[Any, ...]:
    """The deployment, and the related resources of events, which spares each slot their API calls."""
    return (_deployment_id.get(), _deployment_parameters.get(), _related_to_flow_run()) if AVAILABLE else ()


def restore_hidden_context(saved: tuple[Any, ...], flow_run_id: object) -> None:
    if AVAILABLE and saved:
        _deployment_id.set(saved[0])
        _deployment_parameters.set(saved[1])
        with _related_lock:
            _related[flow_run_id] = saved[2]


def suspension(context: FlowRunContext | None) -> State[Any] | None:
    """The flow run's Suspended state, once somebody has asked for it."""
    return context.flow_run_suspension_request.get_state() if AVAILABLE and context else None


def stored_values(transaction: BaseTransaction) -> dict[str, Any]:
    """All that `transaction.get` can find."""
    parent = transaction.get_parent()
    inherited = stored_values(parent) if parent is not None and parent is not transaction else {}
    return inherited | transaction._stored_values


def forget_staged_value(transaction: BaseTransaction) -> None:
    transaction._staged_value = None


def run_of_rollback_hook(hook: object) -> str | None:
    """The id of the task run that `hook` marks RolledBack, if it is the engine's own hook."""
    if isinstance(hook, partial) and getattr(hook.func, "__name__", "") == "handle_rollback":
        return str(hook.func.__self__.task_run.id)  # type: ignore[attr-defined]
    return None
