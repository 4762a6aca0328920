"""The task runner."""

import os
import threading
from collections.abc import Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, Self, cast

from prefect import Task
from prefect.futures import PrefectFuture, PrefectFutureList
from prefect.task_runners import TaskRunner

from farmcore import Settings
from prefect_hpcfarm.chunks import map_in_chunks
from prefect_hpcfarm.dispatcher import Dispatcher
from prefect_hpcfarm.futures import HPCFuture
from prefect_hpcfarm.options import CHUNK_SIZE
from prefect_hpcfarm.session import Session
from prefect_hpcfarm.slot import IN_SLOT, NestedRunner

_enclosing: ContextVar[tuple[tuple[dict[str, Any], Session], ...]] = ContextVar("hpcfarm_flows", default=())
_serial = ContextVar("hpcfarm_serial", default=False)


class HPCTaskRunner(TaskRunner[HPCFuture[Any]]):
    """Runs a flow's submitted tasks on warm workers in a few batch jobs.

    Args:
        report: "final" reports only the final state of task runs that end within two seconds.
        crash_retries: How often a task runs again after its process or its worker was lost.
        settings: Those of `farmcore.Farm`. A subflow with none, or equal ones, shares its parent's farm.
    """

    def __init__(
        self, *, report: Literal["all", "final"] = "all", crash_retries: int = 2, **settings: Any
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        if report not in ("all", "final"):
            raise ValueError(f"report={report!r} must be 'all' or 'final'")
        if not isinstance(crash_retries, int) or crash_retries < 0:
            raise ValueError(f"crash_retries={crash_retries!r} must be a whole number of at least 0")
        self.report, self.crash_retries, self.settings = report, crash_retries, settings
        self._lock = threading.Lock()
        self._dispatcher: Dispatcher | None = None

    def duplicate(self) -> Self:
        if IN_SLOT in os.environ:
            return cast(Self, NestedRunner())
        inherits = _serial.get() and not self.settings
        if inherits or Settings.load(**self.settings).scheduler == "serial":
            return cast(Self, _SerialRunner())
        return type(self)(**self._arguments())

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._arguments()), ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HPCTaskRunner) and self._arguments() == other._arguments()

    def submit(
        self,
        task: Task[..., Any],
        parameters: dict[str, Any],
        wait_for: Iterable[PrefectFuture[Any]] | None = None,
        dependencies: dict[str, set[Any]] | None = None,
    ) -> HPCFuture[Any]:
        return self._work().submit(task, [_row(parameters, wait_for)], dependencies or {})[0]

    def map(
        self,
        task: Task[..., Any],
        parameters: dict[str, Any],
        wait_for: Iterable[PrefectFuture[Any]] | None = None,
    ) -> PrefectFutureList[Any]:
        if size := CHUNK_SIZE.get():
            return map_in_chunks(self._work(), task, parameters, wait_for, size)
        with _Expander() as expander:
            expander.map(task, parameters, wait_for)
        return PrefectFutureList(self._work().submit(task, expander.rows, expander.edges))  # type: ignore[abstract]

    def __enter__(self) -> Self:
        if IN_SLOT in os.environ:
            raise RuntimeError("A task on a worker cannot start a farm. Submit with `task.submit` instead.")
        super().__enter__()
        self._outer = _enclosing.get()
        shareable = (s for settings, s in reversed(self._outer) if self.settings in ({}, settings))
        self._session = next((s for s in shareable if s.acquire()), None) or Session(self.settings)
        _enclosing.set((*self._outer, (self.settings, self._session)))
        return self

    def __exit__(self, exc_type: Any, exc_value: Any, traceback: Any) -> None:
        dispatcher, session = self._dispatcher, self._session
        try:
            if dispatcher:
                dispatcher.finish(exc_value)
        finally:
            super().__exit__(exc_type, exc_value, traceback)
            _enclosing.set(self._outer)
            self._dispatcher = None
            session.leave(dispatcher.summarise if dispatcher else None)

    def _arguments(self) -> dict[str, Any]:
        return {"report": self.report, "crash_retries": self.crash_retries, **self.settings}

    def _work(self) -> Dispatcher:
        if not self._started:
            raise RuntimeError("The task runner must be started before submitting work.")
        with self._lock:
            self._dispatcher = self._dispatcher or Dispatcher(
                self._session, final_only=self.report == "final", crash_retries=self.crash_retries
            )
            return self._dispatcher


def _row(parameters: dict[str, Any], wait_for: object) -> dict[str, Any]:
    return parameters | {"wait_for": wait_for} if wait_for else parameters


class _Expander(TaskRunner[Any]):
    """Collects the calls that Prefect's own `map` would submit."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rows: list[dict[str, Any]] = []
        self.edges: dict[str, set[Any]] = {}

    def duplicate(self) -> Self:
        return type(self)()

    def submit(self, task: Any, parameters: Any, wait_for: Any = None, dependencies: Any = None) -> Any:
        self.rows.append(_row(parameters, wait_for))
        self.edges = dependencies


class _SerialRunner(NestedRunner):
    """For `scheduler="serial"`: one task at a time in the flow's process, where a debugger works."""

    def submit(self, *args: Any, **kwargs: Any) -> Any:
        future = super().submit(*args, **kwargs)
        future.wait()
        return future

    def __enter__(self) -> Self:
        self._token = _serial.set(True)
        return super().__enter__()

    def __exit__(self, *exc_info: Any) -> None:
        _serial.reset(self._token)
        super().__exit__(*exc_info)
