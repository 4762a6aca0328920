"""The future that `submit` returns."""

from concurrent.futures import Future
from typing import Any
from uuid import UUID

from prefect.client.schemas import State
from prefect.client.schemas.objects import StateType
from prefect.futures import PrefectConcurrentFuture

from prefect_hpcfarm.reports import Report
from prefect_hpcfarm.results import LazyRecord


class HPCFuture[R](PrefectConcurrentFuture[R]):
    """Knows its state without asking the server, which may be far behind."""

    def __init__(self, task_run_id: UUID) -> None:
        future: Future[R] = Future()
        future.set_running_or_notify_cancel()
        super().__init__(task_run_id, future)
        self.last_report: Report | None = None

    @property
    def state(self) -> State[Any]:
        report, future = self.last_report, self.wrapped_future
        if future.done() and future.exception() is None:
            return super().state
        state: State[Any] = State(type=StateType.PENDING)
        if report is not None and not report.ends_run:
            state = State(type=StateType(report.type), name=report.name)
        state.state_details.task_run_id = self.task_run_id
        return state

    def result(self, timeout: float | None = None, raise_on_failure: bool = True) -> R:
        self.wait(timeout)
        if not self.wrapped_future.done():
            raise TimeoutError(f"Task run {self.task_run_id} did not complete within {timeout} seconds")
        # `State.result` goes by way of an event loop on another thread, which costs more than a short task.
        if (state := self.state).is_completed() and isinstance(state.data, LazyRecord):
            return state.data.result  # type: ignore[no-any-return]
        return super().result(None, raise_on_failure)
