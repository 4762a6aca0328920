"""The jobs that are ready, kept in order so that choosing some does not cost a look at all."""

import heapq
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

type Weights = tuple[tuple[str, int], ...]
"""What a job takes of each limited resource."""


class ReadyJobs(set[Any]):
    """A set that notes newcomers, and hands out ranked jobs as Snakemake's greedy selector would.

    That is: best first, passing over any that does not fit. Jobs that leave the set stay in the heaps until
    they surface. There is a heap for each kind of weight, so jobs that wait for a resource cost nothing.
    """

    def __init__(self, jobs: Iterable[Any] = ()) -> None:
        super().__init__(jobs)
        self._newcomers = list(self)
        self._heaps: dict[Weights, list[tuple[tuple[float, ...], int, Any]]] = {}
        self._order = itertools.count()

    def add(self, job: Any) -> None:
        if job not in self:
            super().add(job)
            self._newcomers.append(job)

    def update(self, *groups: Iterable[Any]) -> None:
        for job in itertools.chain(*groups):
            self.add(job)

    def clear(self) -> None:
        super().clear()
        self._newcomers, self._heaps = [], {}

    def newcomers(self) -> list[Any]:
        """The jobs that have yet to be `rank`ed."""
        jobs, self._newcomers = self._newcomers, []
        return [job for job in dict.fromkeys(jobs) if job in self]

    def rank(self, job: Any, reward: tuple[float, ...], weights: Weights) -> None:
        entry = tuple(-part for part in reward), next(self._order), job
        heapq.heappush(self._heaps.setdefault(weights, []), entry)

    def take(self, free: Mapping[str, int], most: int) -> list[Any]:
        """Up to `most` jobs that fit in `free` together. They are offered again only if added again."""
        left, taken = dict(free), dict[Any, None]()
        heads = [(heap[0], weights) for weights, heap in self._heaps.items()]
        heapq.heapify(heads)
        while heads and len(taken) < most:
            _, weights = heapq.heappop(heads)
            if any(amount > left[name] for name, amount in weights):
                continue
            heap = self._heaps[weights]
            job = heapq.heappop(heap)[-1]
            if job in self and job not in taken:
                taken[job] = None
                for name, amount in weights:
                    left[name] -= amount
            if heap:
                heapq.heappush(heads, (heap[0], weights))
            else:
                del self._heaps[weights]
        return list(taken)
