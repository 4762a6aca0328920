"""What a worker's slots use, and which one to kill before the job runs out of memory."""

import os
import resource
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from farmcore.wire.messages import Usage

_FULL = 0.95


class Meter:
    def __init__(self) -> None:
        self._cpu_s = 0.0
        self._peak_bytes = 0
        self._by_group: Counter[int] = Counter()
        self._total_bytes = 0

    def measure(self, shared_bytes: int, limit_bytes: int) -> None:
        """Look at every process below this one. `shared_bytes` is the common data, which counts once."""
        import psutil

        me = psutil.Process()
        processes = [me, *me.children(recursive=True)]
        cpu_s, by_group = 0.0, Counter[int]()
        for process in processes:
            with suppress(psutil.Error, OSError), process.oneshot():
                memory = process.memory_info()
                by_group[os.getpgid(process.pid)] += memory.rss - getattr(memory, "shared", 0)
                cpu_s += sum(process.cpu_times()[:4])
        if limit_bytes and by_group.total() + shared_bytes > _FULL * limit_bytes:
            # Forked children share their pages, so count those properly before anything dies for them.
            by_group, shared_bytes = Counter[int](), 0
            for process in processes:
                with suppress(psutil.Error, OSError):
                    whole = process.memory_full_info()
                    by_group[os.getpgid(process.pid)] += getattr(whole, "pss", whole.uss)
        self._by_group, self._total_bytes = by_group, by_group.total() + shared_bytes
        self._cpu_s, self._peak_bytes = max(self._cpu_s, cpu_s), max(self._peak_bytes, self._total_bytes)

    def is_full(self, limit_bytes: int) -> bool:
        return self._total_bytes > _FULL * limit_bytes > 0

    def used_by(self, group: int) -> int:
        return self._by_group[group]

    def greediest(self, shares: Mapping[int, int]) -> int:
        """Of these process groups, the one that is furthest over its share."""
        return max(shares, key=lambda group: self._by_group[group] - shares[group])

    def usage(self) -> Usage:
        """With what the kernel knows of the slots that have ended, which covers a run too short to be measured."""
        own, ended = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        peak_bytes = ended.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Usage(max(self._cpu_s, sum(own[:2]) + sum(ended[:2])), max(self._peak_bytes, peak_bytes))
