"""How long the calls of one label take, and so how many make a chunk."""

from dataclasses import dataclass

from farmcore.wire.messages import CHUNK_BYTES, MAX_CHUNK

_LEAST_BUDGET_S = 0.015
_MOST_BUDGET_S = 1.0
_CHUNKS_PER_S = 2000
"""What the budget aims to leave the master with, however many slots there are."""


def budget_s(n_slots: int, cut_s: float) -> float:
    """How long a chunk should run: long enough to hide the `cut_s` that fetching the next one takes."""
    return min(_MOST_BUDGET_S, max(_LEAST_BUDGET_S, n_slots / _CHUNKS_PER_S, 3 * cut_s))


def patience_s(budget: float) -> float:
    """After so long a chunk has overrun."""
    return 4 * budget


@dataclass(slots=True)
class Pace:
    call_s: float = 0
    """The estimate that sizes chunks: it rises at once and falls by steps. Zero until something is known."""
    mean_s: float = 0
    longest_s: float = 0
    """Of recent calls; zero until one has finished."""
    result_bytes: float = 0

    def observe(self, count: int, seconds: float, n_bytes: int) -> None:
        each_s = max(seconds / count, 1e-9)
        self.call_s = max(each_s, self.call_s / 8)
        self.mean_s = 0.8 * self.mean_s + 0.2 * each_s if self.mean_s else each_s
        self.longest_s = max(each_s, 0.9 * self.longest_s)
        self.result_bytes = n_bytes / count

    def overran(self, seconds: float) -> None:
        """A call that is still running has taken this long."""
        self.call_s = max(self.call_s, seconds)

    def is_short(self, budget: float) -> bool:
        return 0 < self.call_s <= 2 * budget

    def is_rough(self, count: int) -> bool:
        return count > 4096 and 0 < self.call_s < 1e-6

    def chunk_size(self, budget: float, backlog: int, n_slots: int) -> int:
        if not self.call_s:
            return 1
        # The tail shrinks so that slots finish together, but not to where the trip costs more than the calls.
        share = min(backlog / n_slots + 0.99, 0.0005 / self.call_s)
        tail = max(backlog / (2 * n_slots), share, 0.00005 / self.call_s)
        return max(1, int(min(budget / self.call_s, tail, CHUNK_BYTES / (self.result_bytes or 1), MAX_CHUNK)))
