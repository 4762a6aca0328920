"""A bound on output: a generous burst, then a trickle."""

import time


class Allowance:
    def __init__(self, burst: float, per_s: float) -> None:
        self._burst, self._per_s = burst, per_s
        self._left, self._then = burst, time.monotonic()
        self.n_refused = 0

    def take(self, amount: int) -> bool:
        now = time.monotonic()
        self._left, self._then = min(self._burst, self._left + (now - self._then) * self._per_s), now
        if amount > self._left:
            self.n_refused += 1
            return False
        self._left -= amount
        return True
