"""A task's context and arguments, as they were at the submit."""

import logging
from collections.abc import Callable
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any
from uuid import UUID, uuid4

from prefect import Task
from prefect.assets import Asset
from prefect.client.schemas import FlowRun
from prefect.context import FlowRunContext
from prefect.exceptions import PrefectException, UpstreamTaskError
from prefect.logging import get_logger
from prefect.utilities.engine import collect_task_run_inputs_sync, resolve_inputs_sync

from farmcore import Options, Resources
from prefect_hpcfarm.items import gather
from prefect_hpcfarm.packing import pack
from prefect_hpcfarm.scope import Scope
from prefect_hpcfarm.slot import Arguments, Common, Outcome, run_task


class Inputs:
    """Parameters, and `wait_for` as if it were one. Futures that are only waited for send no result."""

    def __init__(self, task: Task[..., Any], values: dict[str, Any], more_edges: dict[str, set[Any]]) -> None:
        self.edges: dict[str, set[Any]] = {}
        parameters = {}
        for name, value in values.items():
            parameters[name], chunks = gather(value)
            if edges := collect_task_run_inputs_sync(chunks or value) | more_edges.get(name, set()):
                self.edges[name] = edges
        what = f"An argument of task {task.name!r}"
        self._wait_for = pack(parameters.pop("wait_for"), what) if "wait_for" in parameters else None
        self._parameters = pack(parameters, what)
        self.futures = list(
            (self._parameters.futures | (self._wait_for.futures if self._wait_for else {})).values()
        )

    def seal(self, assets: dict[UUID, set[Asset]]) -> Arguments:
        upstream = (edge.id for inputs in self.edges.values() for edge in inputs)
        return Arguments(
            self._parameters.seal(),
            self._wait_for and self._wait_for.seal(results=False),
            self.edges,
            {run: assets[run] for run in upstream if assets.get(run)},
        )

    @cached_property
    def why_not_ready(self) -> str | None:
        """What the engine would say if an upstream run keeps the task from starting, which takes no job."""
        if all(future.state.is_completed() for future in self.futures):
            return None
        parcels = filter(None, [self._parameters, self._wait_for])
        try:
            resolve_inputs_sync({"all": [parcel.seal(results=False).open() for parcel in parcels]})
        except UpstreamTaskError as error:
            return str(error)
        except PrefectException:  # a failed chunk's results do not load here, so the worker must judge
            return None
        return None


@dataclass
class Batch:
    """What the runs of one map, or of one loop of submits, have in common."""

    task: Task[..., Any]
    scope: Scope
    needs: Resources | None
    markers: tuple[str, ...]
    shared: Inputs | None = None
    """Set for a map."""
    flow: FlowRunContext | None = field(default_factory=FlowRunContext.get)
    context: Context = field(default_factory=copy_context)
    options: Options | None = None
    """Made when the first run is ready, since the shared inputs may hold futures."""

    @cached_property
    def function(self) -> Callable[..., Outcome]:
        """A map's task is common data. A lone one is in the function, which the farm checks for changes."""
        return run_task if self.shared else partial(run_task, task=self.task)

    @property
    def assets(self) -> dict[UUID, set[Asset]]:
        return self.flow.task_run_assets if self.flow else {}

    @property
    def flow_run(self) -> FlowRun | None:
        return self.flow.flow_run if self.flow else None

    def common(self) -> dict[str, object]:
        shared = self.shared.seal(self.assets) if self.shared else None
        common = Common(uuid4().hex, self.scope, shared, self.markers)
        return {"common": common, "task": self.task} if self.shared else {"common": common}

    def log(self, run: UUID, name: str, level: int, message: str) -> None:
        """Write in the log of a task run."""
        if flow_run := self.flow_run:
            names = {"task_run_name": name, "task_name": self.task.name, "flow_run_name": flow_run.name}
            extra = names | {"task_run_id": str(run), "flow_run_id": str(flow_run.id)}
            logger: logging.Logger = get_logger("prefect.task_runs")
            self.context.copy().run(logger.log, level, message, extra=extra)
