"""A worker's slots: which one a chunk gets, and when one is replaced."""

import itertools
import time
from collections.abc import Callable

from farmcore.wire.messages import Spec
from farmcore.worker.process import Fittings, SlotProcess

_EXIT_S = 2.0


class Slots:
    def __init__(self, gpu_ids: tuple[str, ...], start: Callable[[int, Fittings], SlotProcess]) -> None:
        self._gpu_ids, self._start = gpu_ids, start
        self._numbers = itertools.count()
        self.all: dict[int, SlotProcess] = {}
        self.idle: list[SlotProcess] = []
        """The most recently used last."""
        self._exiting: dict[SlotProcess, float] = {}
        self._gpus_in_use: set[str] = set()
        self._most_busy = 1

    def start_spare(self) -> None:
        """Start the commonest kind of slot ahead of need, while the worker connects."""
        self.idle.append(self._new(Fittings(1, None)))

    def _new(self, fittings: Fittings) -> SlotProcess:
        number = next(self._numbers)
        slot = self.all[number] = self._start(number, fittings)
        return slot

    def acquire(self, spec: Spec, n_gpus: int) -> SlotProcess:
        code = spec.epoch, spec.slot_setup
        for slot in reversed(self.idle):
            cores, gpu_ids = slot.fittings
            has_gpus = -1 if gpu_ids is None else len(gpu_ids)
            if cores == spec.needs.cores and has_gpus == n_gpus and slot.code in (code, None):
                self.idle.remove(slot)
                break
        else:
            slot = self._new(self._make_room(spec, n_gpus))
        slot.code = code
        self._gpus_in_use.update(slot.fittings.gpu_ids or ())
        return slot

    def _make_room(self, spec: Spec, n_gpus: int) -> Fittings:
        """Choose GPUs for a new slot, and end the idle slots that hold them, run old code or are too many."""
        held = {gpu for slot in self.idle for gpu in slot.fittings.gpu_ids or ()}
        free = sorted((gpu for gpu in self._gpu_ids if gpu not in self._gpus_in_use), key=held.__contains__)
        gpu_ids = None if n_gpus < 0 else tuple(free[:n_gpus])
        for slot in self.idle[:]:
            if set(slot.fittings.gpu_ids or ()) & set(gpu_ids or ()):
                self.discard(slot)  # at once, since it may hold the GPU's memory
            elif slot.code and slot.code[0] < spec.epoch:
                self.retire(slot)
        self._most_busy = max(self._most_busy, len(self.all) - len(self.idle) - len(self._exiting) + 1)
        while len(self.idle) > self._most_busy + 2:
            self.retire(self.idle[0])
        return Fittings(spec.needs.cores, gpu_ids)

    def release(self, slot: SlotProcess, *, is_spent: bool) -> None:
        self._gpus_in_use.difference_update(slot.fittings.gpu_ids or ())
        self.idle.append(slot)
        if is_spent:
            self.retire(slot)

    def retire(self, slot: SlotProcess) -> None:
        """Let an idle slot exit by itself, so that its files are flushed and its exit handlers run."""
        self.idle.remove(slot)
        slot.hang_up()
        self._exiting[slot] = time.monotonic() + _EXIT_S

    def discard(self, slot: SlotProcess) -> None:
        """Be done with a slot in any state."""
        if slot.process.poll() is None:
            slot.kill()
        if slot in self.idle:
            self.idle.remove(slot)
        elif self._exiting.pop(slot, None) is None:
            self._gpus_in_use.difference_update(slot.fittings.gpu_ids or ())
        del self.all[slot.number]
        slot.release()

    def kill_lingering(self, now: float) -> None:
        for slot in [slot for slot, deadline in self._exiting.items() if now > deadline]:
            self.discard(slot)
