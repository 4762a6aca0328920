"""A stream on the front end: it cuts chunks when the master asks, and takes in their outcomes."""

import builtins
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from farmcore.errors import TransferError
from farmcore.front.plan import Plan
from farmcore.wire.columns import compact
from farmcore.wire.failures import describe
from farmcore.wire.frames import size_of
from farmcore.wire.messages import CHUNK_BYTES, MAX_CHUNK, Buffer, Parts, Spec
from farmcore.wire.outcomes import Outcomes, Warned
from farmcore.wire.shipping import ChunkPacker, Frozen, copy

if TYPE_CHECKING:
    from farmcore.front.desk import Desk

type Cut = tuple[Sequence[int], Sequence[int] | None, Sequence[Any]]
"""Indices, rounds and items."""


class Stream(ABC):
    """Except where said, its methods run on the front end's thread."""

    def __init__(self, desk: Desk, plan: Plan, spec: Spec, blobs: list[Frozen]) -> None:
        self.desk, self.plan, self.spec, self.blobs = desk, plan, spec, blobs
        self.id = 0
        self.n_open = 0
        """Calls offered and not yet settled. The desk counts them."""
        self.is_closing = False
        self.error: BaseException | None = None
        """Why its remaining calls will not run."""
        self._most = 16  # until the size of the arguments is known
        self._refused: set[int] = set()
        self._warned: set[tuple[str, str]] = set()

    @abstractmethod
    def cut(self, start: int, stop: int) -> Cut: ...

    @abstractmethod
    def take(self, start: int, outcomes: Outcomes) -> None:
        """The outcomes of the calls from number `start` on."""

    @abstractmethod
    def closed(self) -> None:
        """Nothing more will come. `error` is set if calls are left."""

    def tend(self, now: float) -> None:  # noqa: B027
        """Called about once a second."""

    def fill(self, start: int, stop: int) -> tuple[int, Parts]:
        """Pack as many of these calls as suit a chunk. No parts means that the one call has failed here."""
        count = min(stop - start, self._most)
        while True:
            try:
                parts = self._pack(self.cut(start, start + count))
            except Exception as problem:
                if count > 1:
                    count //= 2
                    continue
                self._refuse(start, problem)
                return 1, ()
            size = size_of(parts)
            self._most = max(1, min(count * CHUNK_BYTES // size, MAX_CHUNK))
            if count == 1 or size <= 4 * CHUNK_BYTES:
                return count, copy(parts)
            count = self._most

    def _pack(self, calls: Cut) -> list[Buffer]:
        indices, rounds, items = calls
        return ChunkPacker().pack((indices, rounds, compact(items)))

    def _refuse(self, number: int, problem: Exception) -> None:
        self._most = 1  # the next may be like it
        if number not in self._refused:
            self._refused.add(number)
            error = TransferError(f"The call's arguments cannot be pickled: {describe(problem)}")
            error.__cause__ = problem.with_traceback(None)
            self.take(number, Outcomes([None], {0: error}, []))

    def warn_again(self, warned: list[Warned]) -> None:
        """Where there is no summary, a call's warnings become the front end's: each once, and not too many."""
        for category, message, _, _ in warned:
            key = category, message
            if category and key not in self._warned and len(self._warned) < self.desk.settings.max_messages:
                self._warned.add(key)
                known = getattr(builtins, category, None)
                with suppress(Warning):  # a filter has made it an error, but the call is over
                    text = message if known else f"{category}: {message}"
                    warnings.warn_explicit(text, known or UserWarning, f"<{self.spec.label}>", 0)
