"""What runs in a slot: Prefect's own task engine, once for each call, in a context that is built once."""

import asyncio
import json
import os
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from contextvars import Context, copy_context
from functools import cached_property
from typing import Any, NamedTuple
from uuid import UUID

from cachetools import LRUCache
from prefect import Task, tags
from prefect.assets import Asset
from prefect.client.schemas import State
from prefect.context import AsyncClientContext, FlowRunContext
from prefect.states import Crashed, Failed
from prefect.task_engine import run_task_async, run_task_sync
from prefect.task_runners import ThreadPoolTaskRunner

from farmcore import TransferError
from prefect_hpcfarm import internals, scope, storage, transactions
from prefect_hpcfarm.outbox import Outbox
from prefect_hpcfarm.packing import Sealed, register_reducers
from prefect_hpcfarm.relay import Relay
from prefect_hpcfarm.reports import Report
from prefect_hpcfarm.results import make_portable

IN_SLOT = "PREFECT_HPCFARM_IN_SLOT"
"""Set in a slot and in the processes that it starts, where no runner may start a farm."""


class Arguments(NamedTuple):
    parameters: Sealed
    wait_for: Sealed | None
    edges: dict[str, set[Any]]
    assets: dict[UUID, set[Asset]]
    """Those that the upstream runs hand down."""


class Common(NamedTuple):
    """What many task runs share, and a worker gets once."""

    id: str
    scope: scope.Scope
    arguments: Arguments | None
    markers: tuple[str, ...]


class Order(NamedTuple):
    run: UUID
    arguments: Arguments
    tags: frozenset[str]
    transaction: Sealed | None


class Outcome(NamedTuple):
    state: State[Any]
    assets: set[Asset] | None = None
    transactions: Sealed | None = None
    attempt: str = ""
    reports: Sequence[Report] = ()


class NestedRunner(ThreadPoolTaskRunner[Any]):
    """Runs the tasks that a task submits on threads of its slot, and lets them finish."""

    def __init__(self, max_workers: int | None = None) -> None:
        super().__init__(max_workers)
        self._submitted: list[Any] = []

    def submit(self, *args: Any, **kwargs: Any) -> Any:
        future = super().submit(*args, **kwargs)
        self._submitted.append(future.wrapped_future)
        return future

    def __exit__(self, *exc_info: Any) -> None:
        while self._submitted:
            wait([self._submitted.pop()])
        super().__exit__(*exc_info)


class _Environment:
    """A scope, entered."""

    def __init__(self, saved: scope.Scope, relay: Relay) -> None:
        self.context = Context()
        self.context.run(scope.enter, saved, relay.url, relay.password)

    @cached_property
    def async_context(self) -> Context:
        async def connect() -> None:
            await AsyncClientContext().__aenter__()

        context = self.context.copy()
        _slot.loop.run(connect(), context=context)
        return context


class _Slot:
    def __init__(self, inline: bool) -> None:
        self.outbox = Outbox(inline and internals.AVAILABLE)
        self.relay = Relay(self.outbox.ask, self.outbox.on_event)
        self.loop = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._environments: LRUCache[str, _Environment] = LRUCache(16)
        self._opened: LRUCache[str, dict[str, Any]] = LRUCache(8)

    def environment(self, saved: scope.Scope) -> _Environment:
        if saved.id not in self._environments:
            self._environments[saved.id] = _Environment(saved, self.relay)
        return self._environments[saved.id]

    def shared_parameters(self, common: Common) -> dict[str, Any]:
        if common.id not in self._opened:
            for marker in common.markers:
                storage.check_marker(marker)
            self._opened[common.id] = _open(common.arguments)
        return self._opened[common.id]


_slot: _Slot


def start(inline: bool) -> None:
    global _slot
    os.environ[IN_SLOT] = "1"
    register_reducers()
    _slot = _Slot(inline)
    _slot.relay.export()


def run_task(order: Order, *, task: Task[..., Any], common: Common) -> Outcome:
    environment = _slot.environment(common.scope)
    shared = environment.context.run(_slot.shared_parameters, common)
    context = environment.async_context if task.isasync else environment.context
    attempt = _slot.outbox.open(str(order.run), may_wait=bool(task.tags or order.tags))
    try:
        outcome = context.copy().run(_run, task, shared, order, common)
    finally:
        reports = environment.context.run(_slot.outbox.close)
    if outcome.state.state_details.task_run_id is None:  # not the engine's own state, so its word is void
        reports = [report for report in reports if not _says_finished(report, str(order.run))]
    return outcome._replace(attempt=attempt, reports=reports)


def _run(task: Task[..., Any], shared: dict[str, Any], order: Order, common: Common) -> Outcome:
    parts = [order.arguments, common.arguments] if common.arguments else [order.arguments]
    assets = {run: inherited for part in parts for run, inherited in part.assets.items()}
    parameters = shared | _open(order.arguments)
    stand_in = order.transaction and transactions.enter_stand_in(order.transaction)
    with ExitStack() as stack:
        if flow := FlowRunContext.get():
            own = {"run_results": {}, "task_run_assets": assets, "task_runner": NestedRunner()}
            stack.enter_context(stack.enter_context(flow.model_copy(update=own)).task_runner)
        if order.tags:
            stack.enter_context(tags(*order.tags))
        edges = {name: inputs for part in parts for name, inputs in part.edges.items()}
        state = _run_engine(storage.without_idle_cache(task), order.run, parameters, edges)
    try:
        make_portable(state)
        return Outcome(state, assets.get(order.run), transactions.detach(stand_in) if stand_in else None)
    except TypeError as error:
        return Outcome(Failed(message=str(error), data=TransferError(str(error))))


def _run_engine(task: Any, run: UUID, parameters: dict[str, Any], edges: dict[str, set[Any]]) -> State[Any]:
    wait_for = parameters.pop("wait_for", None)
    arguments: Any = (task, run, None, parameters, wait_for, "state", edges)
    try:
        state: Any = (
            _slot.loop.run(_run_async(arguments), context=copy_context())
            if task.isasync
            else run_task_sync(*arguments)
        )
    except BaseException as error:
        state = Crashed(message=f"Execution was interrupted by {error!r}", data=error)
    return state  # type: ignore[no-any-return]


async def _run_async(arguments: Any) -> Any:
    try:
        return await run_task_async(*arguments)
    finally:  # as `asyncio.run` would
        left = asyncio.all_tasks() - {asyncio.current_task()}
        for stray in left:
            stray.cancel()
        await asyncio.gather(*left, return_exceptions=True)


def _open(arguments: Arguments | None) -> dict[str, Any]:
    if arguments is None:
        return {}
    parameters: dict[str, Any] = arguments.parameters.open()
    return parameters | ({"wait_for": arguments.wait_for.open()} if arguments.wait_for else {})


def _says_finished(report: Report, run: str) -> bool:
    if report.kind == "event":
        return report.run == run and report.ends_run
    log = json.loads(report.body)
    return log["task_run_id"] == run and bool(log["message"].startswith("Finished in state"))
