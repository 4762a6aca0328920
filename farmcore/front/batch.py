"""`run`: a stream that is collected into `Results`, with its checkpoint and its rounds of `until`."""

import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress
from typing import TYPE_CHECKING, Any

from farmcore.errors import CallsFailed, CheckpointError, FarmError, FarmWarning
from farmcore.front.inputs import Inputs
from farmcore.front.lifetime import GRACE_S, wait
from farmcore.front.plan import Plan
from farmcore.front.store import ArrayStore, ListStore
from farmcore.front.stream import Cut, Stream
from farmcore.results import Results
from farmcore.summary import Summary, message_of
from farmcore.wire.messages import Offer, Release, Spec
from farmcore.wire.outcomes import Outcomes
from farmcore.wire.shipping import Frozen

if TYPE_CHECKING:
    from farmcore.front.desk import Desk
    from farmcore.runs.checkpoint import Checkpoint


class Ledger:
    """What a run has achieved so far."""

    def __init__(self, inputs: Inputs, dtype: Any, max_messages: int) -> None:
        self.inputs = inputs
        self.store = ListStore(inputs.count) if dtype is None else ArrayStore(inputs.count, dtype)
        self.errors: dict[int, BaseException] = {}
        self.summary = Summary(n_calls=inputs.count, n_not_run=inputs.count, max_messages=max_messages)
        self.checkpoint: Checkpoint | None = None
        self.todo: Sequence[int] = range(inputs.count)
        self.states: dict[int, tuple[int, Any]] = {}
        """The round that a call of `until` has reached, and its input for it."""

    def resume(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        missing = bytearray(b"\1") * self.inputs.count
        for indices, values, rounds in checkpoint.load():
            if rounds is not None:
                self.states.update(zip(indices, zip(rounds, values, strict=True), strict=True))
                continue
            refused = self.store.put(indices, values)
            if isinstance(indices, range) and not refused:
                missing[indices.start : indices.stop] = bytes(len(indices))
            else:
                for place, index in enumerate(indices):
                    missing[index] = place in refused
        if 0 in missing:
            self.todo = list(compress(self.todo, missing))
            self.summary.n_not_run = len(self.todo)

    def name(self, index: int) -> object:
        return index if self.inputs.names is None else self.inputs.names[index]

    def fail(self, index: int, error: BaseException) -> None:
        self.errors[index] = error
        self.store.put_error(index, error)
        self.summary.add_error(index, self.name(index), error)
        self.summary.n_not_run -= 1

    def results(self) -> Results:
        errors = {index: self.errors[index] for index in sorted(self.errors)}
        return Results(self.store.values(), errors, self.summary, self.inputs.names)


class RunStream(Stream):
    """Its first numbers are the calls to do, in order; later ones are rounds of `until`."""

    def __init__(
        self,
        desk: Desk,
        plan: Plan,
        spec: Spec,
        blobs: list[Frozen],
        ledger: Ledger,
        until: Callable[[Any], object] | None,
    ) -> None:
        super().__init__(desk, plan, spec, blobs)
        self._ledger, self._until = ledger, until
        self._again: dict[int, int] = {}
        self._n_offered = len(ledger.todo)
        self._first_failure: int | None = None
        self._taking = threading.RLock()
        self._is_abandoned = False
        self._stirred, self._is_closed = threading.Event(), threading.Event()

    def _indices(self, start: int, stop: int) -> Sequence[int]:
        todo = self._ledger.todo
        if stop <= len(todo):
            return todo[start:stop]
        return [todo[number] if number < len(todo) else self._again[number] for number in range(start, stop)]

    def cut(self, start: int, stop: int) -> Cut:
        inputs, states, indices = self._ledger.inputs, self._ledger.states, self._indices(start, stop)
        if not states:
            return indices, None, inputs.items(indices)
        found = [states.get(index) or (0, inputs.columns[0][index]) for index in indices]
        return indices, [round for round, _ in found], inputs.items(indices, [value for _, value in found])

    def take(self, start: int, outcomes: Outcomes) -> None:
        values, errors, warned = outcomes
        ledger, indices = self._ledger, self._indices(start, start + len(values))
        with self._taking:
            if self._is_abandoned:
                return
            for category, message, place, count in warned:
                index = indices[min(max(place, 0), len(indices) - 1)]
                ledger.summary.add_warning(index, ledger.name(index), category, message, count)
            try:
                again = self._keep(indices, values, errors)
            except CheckpointError as error:
                ledger.checkpoint, again = None, []
                self.desk.close(self, error=error)
            for place, failure in errors.items():
                ledger.fail(indices[place], failure)
                self.desk.bulletin.failure(self.spec.label, indices[place], failure)
        for number in range(max(start, len(ledger.todo)), start + len(values)):
            del self._again[number]
        self._offer_again(again)
        if errors and self.spec.stop_on_error and self._first_failure is None:
            self._first_failure = indices[min(errors)]
            self.desk.close(self)
            self._stirred.set()
        self.desk.count_settled(self, len(values), len(errors))
        if not self.n_open:
            self.desk.close(self)
            self._finish()  # without waiting for the master to agree

    def _keep(self, indices: Sequence[int], values: list[Any], errors: dict[int, BaseException]) -> list[int]:
        """Store the final results, adding to `errors`. Returns the calls that go round again."""
        ledger = self._ledger
        places: Sequence[int] = range(len(values))
        if errors:
            places = [place for place in places if place not in errors]
        again: list[int] = []
        if self._until:
            places, again = self._sort_out(self._until, places, values, errors)
        states = [(indices[p], ledger.states.get(indices[p], (0,))[0] + 1, values[p]) for p in again]
        if len(places) < len(values):
            indices, values = [indices[place] for place in places], [values[place] for place in places]
        refused = ledger.store.put(indices, values)
        errors.update({places[at]: error for at, error in refused.items()})
        ledger.summary.n_not_run -= len(values) - len(refused)
        if ledger.states:
            for index in indices:
                ledger.states.pop(index, None)
        ledger.states.update({index: (round, value) for index, round, value in states})
        if ledger.checkpoint and values:
            ledger.checkpoint.append(indices, values)
        if ledger.checkpoint and states:
            unfinished, rounds, inputs = map(list, zip(*states, strict=True))
            ledger.checkpoint.append(unfinished, inputs, rounds)
        return [index for index, _, _ in states]

    @staticmethod
    def _sort_out(
        until: Callable[[Any], object],
        places: Sequence[int],
        values: list[Any],
        errors: dict[int, BaseException],
    ) -> tuple[list[int], list[int]]:
        final: list[int] = []
        again: list[int] = []
        for place in places:
            try:
                (final if until(values[place]) else again).append(place)
            except Exception as error:
                error.add_note("Raised by until=, on the call's result.")
                errors[place] = error
        return final, again

    def _offer_again(self, indices: list[int]) -> None:
        if indices and not self.is_closing:
            self._again.update(enumerate(indices, self._n_offered))
            self._n_offered += len(indices)
            self.desk.count_open(self, len(indices))
            self.desk.send(Offer(self.id, self._n_offered))

    def closed(self) -> None:
        self._finish()

    def _finish(self) -> None:
        self._is_closed.set()
        self._stirred.set()

    def run(self) -> Results:
        """On the user's thread."""
        self.desk.check_may_wait()
        try:
            with self.desk.lock:
                self.desk.open(self)
                self.desk.count_open(self, self._n_offered)
            self.desk.send(Offer(self.id, self._n_offered))
            wait(self._stirred.wait)
            if not self._is_closed.wait(0.2) and (index := self._first_failure) is not None:
                error = self._ledger.errors[index]
                text = f"Call {self._ledger.name(index)!r} of {self.spec.label} failed with {type(error).__name__}: "
                self.desk.bulletin.warn(
                    f"{text}{message_of(error)}. No more will start; waiting for those that run."
                )
            wait(self._is_closed.wait)
        except BaseException as interruption:
            if self.id:
                try:
                    self._wind_down()
                finally:
                    with suppress(AttributeError):
                        interruption.results = self._abandon()  # type: ignore[attr-defined]
            raise
        return self._conclude(self._ledger.results())

    def _wind_down(self) -> None:
        """Take in what ends within the grace, unless interrupted again. Then let the jobs go."""
        try:
            self.desk.close(self)
            if not self._is_closed.wait(0.1):
                self.desk.bulletin.warn(
                    f"Interrupted: waiting {GRACE_S:g} s for running calls. Ctrl-C stops at once."
                )
                self._is_closed.wait(GRACE_S)
        finally:
            self.desk.close(self, kill=True)
            self.desk.send(Release())

    def _abandon(self) -> Results:
        with self._taking:
            self._is_abandoned = True
        return self._ledger.results()

    def _conclude(self, results: Results) -> Results:
        error: BaseException | None = (
            self.error if results.summary.n_not_run or isinstance(self.error, CheckpointError) else None
        )
        if error and not isinstance(error, FarmError):  # the function or the common data would not load
            self._ledger.fail(self._ledger.store.first_missing(), error)
            results, error = self._ledger.results(), None
            self._first_failure = min(results.errors)
        if error is None and self._first_failure is not None:
            error = CallsFailed(f"{self.spec.label} failed. {results.summary}")
            error.__cause__ = results.errors[self._first_failure]
        if isinstance(error, FarmError):
            error.results = results
            raise error
        if results.errors or results.summary.n_warnings:
            warnings.warn(f"{self.spec.label}: {results.summary}", FarmWarning, stacklevel=4)
        return results
