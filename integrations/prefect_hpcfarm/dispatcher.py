"""The tasks that one flow run has submitted."""

import threading
from collections import Counter
from dataclasses import replace
from typing import Any

import httpx
from cachetools import LRUCache
from prefect import Task
from prefect.client.schemas import State
from prefect.context import FlowRunContext, SettingsContext, TaskRunContext
from prefect.exceptions import Pause

from farmcore import Options
from prefect_hpcfarm import scope, storage, summary
from prefect_hpcfarm.batch import Batch, Inputs
from prefect_hpcfarm.futures import HPCFuture
from prefect_hpcfarm.options import NEEDS
from prefect_hpcfarm.packing import register_reducers
from prefect_hpcfarm.reports import Report
from prefect_hpcfarm.session import Session
from prefect_hpcfarm.submission import Submission


class Dispatcher:
    def __init__(self, session: Session, *, final_only: bool, crash_retries: int) -> None:
        self.session = session
        self._flow_run = flow.flow_run if (flow := FlowRunContext.get()) else None
        self._counts: Counter[tuple[str, str]] = Counter()
        """Finished runs, by task and state."""
        self._final_only, self._crash_retries = final_only, crash_retries
        self._lock = threading.RLock()
        self._idle = threading.Condition()
        self._unsettled: dict[str, Submission] = {}
        self._scopes: LRUCache[object, tuple[scope.Scope, object]] = LRUCache(16)
        self._batches: LRUCache[object, Batch] = LRUCache(64)
        self._options: LRUCache[object, Options] = LRUCache(64)
        register_reducers()
        self.logger = session.connect()

    def submit(
        self, task: Task[..., Any], rows: list[dict[str, Any]], edges: dict[str, set[Any]]
    ) -> list[HPCFuture[Any]]:
        """Start a task run for each row of parameters. What all rows share is pickled and sent once."""
        batch = self._batch(task)
        shared = {}
        if len(rows) > 1:
            shared = {
                name: value for name, value in rows[0].items() if all(row[name] is value for row in rows)
            }
            batch = replace(batch, shared=Inputs(task, shared, edges), options=None)
        own = ({name: value for name, value in row.items() if name not in shared} for row in rows)
        return [self._start(Submission(self, batch, Inputs(task, values, edges))) for values in own]

    def options(self, batch: Batch) -> Options:
        """Shared by equal batches, such as `with_options` makes in a loop."""
        key = (batch.scope.id, batch.task.name, batch.needs, batch.markers, batch.shared)
        with self._lock:
            batch.options = batch.options or self._options.get(key)
            if batch.options is None:
                batch.options = self.session.options(
                    common=batch.common(),
                    needs=batch.needs,
                    label=batch.task.name,
                    retries=self._crash_retries,
                )
                if batch.shared is None:
                    self._options[key] = batch.options
        return batch.options

    def send(self, reports: list[Report]) -> None:
        self.session.reporter.send(reports, final_only=self._final_only)

    def on_settled(self, submission: Submission, task: str, state: State[Any]) -> None:
        with self._idle:
            self._counts[task, str(state.name)] += 1
            self._forget(submission)

    def finish(self, error: BaseException | None) -> None:
        """The flow's function has ended. As on threads, its tasks still run, unless it was stopped."""
        try:
            if isinstance(error, Pause):
                self._stop(kill=False)
            elif self._unsettled and (error or self._was_stopped()):
                self._stop(kill=True)
            if self._unsettled:
                self.logger.info(f"hpcfarm: waiting for {len(self._unsettled):,} submitted task(s).")
            self._wait()
        except BaseException:
            self._stop(kill=True)
            self._wait()
            raise
        finally:
            self.session.loggers.remove(self.logger)

    def summarise(self) -> None:
        if self._flow_run and self._counts:
            artifact = summary.artifact(self._counts, self.session.farm.status(), self._flow_run.id)
            try:
                self.session.api.client.create_artifact(artifact)
            except httpx.HTTPError as error:
                self.logger.warning("hpcfarm: the summary artifact was not saved: %r", error)

    def _was_stopped(self) -> bool:
        """The engine deals with a flow's timeout before it leaves the runner, so only the server can tell."""
        state = self._flow_run and self.session.api.client.read_flow_run(self._flow_run.id).state
        return bool(state and state.name in ("TimedOut", "Cancelling", "Cancelled", "Crashed"))

    def _stop(self, *, kill: bool) -> None:
        # Last first, so that no task is set off by the end of one that it waits for.
        for submission in reversed(list(self._unsettled.values())):
            submission.stop(kill=kill)

    def _wait(self) -> None:
        with self._idle:
            self._idle.wait_for(lambda: not self._unsettled)

    def _start(self, submission: Submission) -> HPCFuture[Any]:
        self._unsettled[submission.id] = self.session.submissions[submission.id] = submission
        try:
            submission.advance()
        except Exception:
            self._forget(submission)
            raise
        return submission.future

    def _forget(self, submission: Submission) -> None:
        with self._idle:
            del self._unsettled[submission.id], self.session.submissions[submission.id]
            if not self._unsettled:
                self._idle.notify_all()

    def _batch(self, task: Task[..., Any]) -> Batch:
        with self._lock:
            saved = self._scope()
            key = (saved.id, id(task), NEEDS.get())
            if key not in self._batches:
                storage.check_locks(task)
                self._batches[key] = Batch(task, saved, NEEDS.get(), self.session.markers.place(task))
            return self._batches[key]

    def _scope(self) -> scope.Scope:
        contexts = (FlowRunContext.get(), TaskRunContext.get(), SettingsContext.get())
        key = tuple(map(id, contexts))
        if key not in self._scopes:
            self._scopes[key] = scope.save(), contexts  # kept, so that their ids stay theirs
        return self._scopes[key][0]
