"""One submitted task, from the submit to its final state.

It waits here for its upstream futures, holding no slot, and then becomes one call on the farm. Whatever
becomes of that call, `_settle` is reached, and ends every run that the engine left open.
"""

import json
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from prefect.client.schemas import State
from prefect.context import TagsContext
from prefect.exceptions import Pause
from prefect.futures import PrefectConcurrentFuture
from prefect.states import Cancelled, Crashed, Pending
from prefect.transactions import get_transaction

from farmcore import CallFuture
from prefect_hpcfarm import internals, reports, transactions
from prefect_hpcfarm.batch import Batch, Inputs
from prefect_hpcfarm.futures import HPCFuture
from prefect_hpcfarm.ledger import Ledger
from prefect_hpcfarm.packing import Sealed
from prefect_hpcfarm.reports import Report
from prefect_hpcfarm.results import track
from prefect_hpcfarm.slot import Order, Outcome

if TYPE_CHECKING:
    from prefect_hpcfarm.dispatcher import Dispatcher


class Submission:
    def __init__(self, dispatcher: Dispatcher, batch: Batch, inputs: Inputs) -> None:
        self._dispatcher, self._batch, self._inputs = dispatcher, batch, inputs
        self.future: HPCFuture[Any] = HPCFuture(internals.new_run_id())
        self.id = str(self.future.task_run_id)
        self.ledger = Ledger(self.id, dispatcher.send)
        self._tags = frozenset(TagsContext.get().current_tags)
        self._transaction = get_transaction()
        self._described = transactions.describe(self._transaction) if self._transaction else None
        self._lock = threading.RLock()
        self._upstream = chain(
            reversed(inputs.futures), reversed(batch.shared.futures if batch.shared else [])
        )
        self._call: CallFuture[Outcome] | None = None
        self._attempt = ""
        self._settled = False

    def advance(self) -> None:
        """Dispatch, or wait for one more upstream future. The last comes first, as it tends to end last."""
        for future in self._upstream:
            if not (isinstance(future, PrefectConcurrentFuture) and future.wrapped_future.done()):
                # A future keeps its callbacks for good, and must not keep all results downstream alive.
                future.add_done_callback(partial(_wake, weakref.ref(self)))
                return
        self._dispatch()

    def on_upstream(self) -> None:
        if not self._settled:
            self._later(self.advance)

    def stop(self, *, kill: bool) -> None:
        """Give up the task if it has not started, or, with `kill`, even then."""
        with self._lock:
            call = self._call
            if kill or call is None:
                self._fail(CancelledError())
        if call:
            (call.kill if kill else call.cancel)()

    def on_reports(self, attempt: str, reports: Sequence[Report]) -> None:
        with self._lock:
            if not self._settled:
                self._on_attempt(attempt)
                self.ledger.record(reports)
                self.future.last_report = self.ledger.own

    def _on_attempt(self, attempt: str) -> None:
        previous, self._attempt = self._attempt, attempt
        if previous not in ("", attempt):
            message = "The process that ran this task was lost."
            self._end_nested(Crashed(message=message))
            self._log(logging.WARNING, f"hpcfarm: {message} It runs again.")

    def _later(self, step: Callable[..., None], *args: object) -> None:
        """Off the farm's thread, and without the recursion that a long chain of tasks would bring."""

        def guarded() -> None:
            try:
                self._batch.context.copy().run(step, *args)
            except BaseException as error:
                self._fail(error)

        self._dispatcher.session.helper.submit(guarded)

    def _dispatch(self) -> None:
        batch = self._batch
        if suspended := internals.suspension(batch.flow):
            raise Pause(state=suspended)
        if reason := self._inputs.why_not_ready or (batch.shared and batch.shared.why_not_ready):
            return self._settle_here(Pending(name="NotReady", message=reason))
        order = Order(self.future.task_run_id, self._inputs.seal(batch.assets), self._tags, self._described)
        with self._lock:
            if not self._settled:
                self._call = self._dispatcher.options(batch).submit(batch.function, order)
                self._call.add_done_callback(self._on_done)

    def _on_done(self, call: Future[Outcome]) -> None:
        try:
            outcome = call.result()
        except BaseException as error:
            return self._fail(error)
        self.on_reports(outcome.attempt, outcome.reports)
        if outcome.assets:
            self._batch.assets[self.future.task_run_id] = outcome.assets
        if outcome.state.state_details.task_run_id is None:
            self._settle_here(outcome.state)
        elif outcome.transactions:
            self._later(self._join_transaction, outcome.transactions, outcome.state)
        else:
            self._settle(outcome.state)

    def _join_transaction(self, children: Sealed, state: State[Any]) -> None:
        transactions.attach(self._transaction, children, self.ledger.roll_back)
        self._settle(state)

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, Pause):
            self._settle(Pending(), error)
        elif isinstance(error, CancelledError):
            state: State[Any] = Cancelled(message="The flow run stopped before this task finished.")
            (self._settle_here if self.ledger.own else self._settle)(state)
        else:
            self._settle_here(Crashed(message=f"{type(error).__name__}: {error}", data=error))

    def _settle_here(self, state: State[Any]) -> None:
        """End in a state that no engine has reported."""
        if self._settled:
            return
        if self.ledger.own is None:
            self.ledger.record([self._first_report()])
        self._log(logging.ERROR, f"Finished in state {state}")
        self._settle(state)

    def _settle(self, state: State[Any], error: BaseException | None = None) -> None:
        with self._lock:
            if self._settled:
                return
            self._settled, self._call = True, None
        flow_run = self._batch.flow_run
        state.state_details.task_run_id = self.future.task_run_id
        state.state_details.flow_run_id = flow_run.id if flow_run else None
        self._end_nested(state)
        self.ledger.end_own(state)
        track(state)
        self.future.last_report = None
        if error:
            self.future.wrapped_future.set_exception(error)
        else:
            self.future.wrapped_future.set_result(state)
        self._dispatcher.on_settled(self, self._batch.task.name, state)

    def _end_nested(self, state: State[Any]) -> None:
        for flow_run in self.ledger.end_nested(state):
            self._dispatcher.session.end_flow_run(flow_run, state)

    def _first_report(self) -> Report:
        task, key = self._batch.task, str(uuid4())
        edges = self._inputs.edges | (self._batch.shared.edges if self._batch.shared else {})
        task_run = {
            "name": f"{task.name}-{key[:3]}",
            "task_key": task.task_key,
            "dynamic_key": key,
            "task_version": task.version,
            "tags": sorted(task.tags | self._tags),
            "task_inputs": {name: [e.model_dump(mode="json") for e in edges[name]] for name in edges},
        }
        return reports.first(self.id, task_run, self._batch.flow_run, Pending())

    def _log(self, level: int, message: str) -> None:
        name = json.loads(own.body)["resource"]["prefect.resource.name"] if (own := self.ledger.own) else ""
        self._batch.log(self.future.task_run_id, name, level, message)


def _wake(reference: weakref.ref[Submission], _: object) -> None:
    if submission := reference():
        submission.on_upstream()
