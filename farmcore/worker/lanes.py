"""The chunks that a worker holds, from their arrival to their last report."""

import math
import selectors
import signal
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from farmcore.units import format_size
from farmcore.wire import messages as m
from farmcore.worker.blobs import Blobs
from farmcore.worker.output import Output, log
from farmcore.worker.process import Fittings, SlotProcess
from farmcore.worker.running import Running
from farmcore.worker.shell import describe_exit
from farmcore.worker.slots import Slots
from farmcore.worker.usage import Meter


class Lanes:
    """The master keeps the lanes within the job's resources. Each lane runs one chunk, and may hold the next."""

    def __init__(
        self,
        send: Callable[[m.Message, m.Parts], None],
        selector: selectors.BaseSelector,
        blobs: Blobs,
        gpu_ids: tuple[str, ...],
    ) -> None:
        self._send, self._blobs = send, blobs
        self._output = Output(send)

        def start(number: int, fittings: Fittings) -> SlotProcess:
            return SlotProcess(number, fittings, selector, self._output, self._on_slot_message)

        self.slots = Slots(gpu_ids, start)
        self._specs: dict[int, m.Spec] = {}
        self._halted: set[int] = set()
        self._running: dict[int, Running] = {}  # by lane
        self._by_slot: dict[SlotProcess, Running] = {}
        self._next: dict[int, deque[tuple[m.Run, m.Buffer]]] = {}  # by lane
        self._terminated: dict[SlotProcess, float] = {}
        self.memory_limit_bytes = 0
        self.due = math.inf
        """When `check` wants to be called."""

    def obey(self, message: m.Message, payload: m.Buffer, now: float) -> None:
        match message:
            case m.Run():
                self.memory_limit_bytes = message.memory_limit_bytes
                self._next.setdefault(message.lane, deque()).append((message, payload))
                self._advance(message.lane, now)
            case m.Open():
                self._specs[message.stream] = message.spec
            case m.Blob():
                self._blobs.add(message.name, payload)
            case m.Recall():
                self._recall(message, now)
            case m.Reply() if message.slot in self.slots.all:
                self.slots.all[message.slot].send(message, [payload])
            case m.Close():
                del self._specs[message.stream]
                self._halted.discard(message.stream)
                for slot in self.slots.all.values():
                    slot.forget(message)
            case m.DropBlob():
                self._blobs.drop(message.name)
                for slot in self.slots.all.values():
                    slot.forget(message)

    def _advance(self, lane: int, now: float) -> None:
        """Start the lane's next chunk if it is free, or hand that back if it would wait behind a long call."""
        waiting = self._next.get(lane)
        while waiting:
            running = self._running.get(lane)
            if running and not running.is_closed:
                return
            order, payload = waiting.popleft()
            if running or order.stream in self._halted:
                self._hand_back(order)
            else:
                self._start(order, payload, now)
        self._next.pop(lane, None)

    def _hand_back(self, order: m.Run) -> None:
        self._send(m.Done(order.chunk, 0, 0, 0, 0, True), [])

    def _start(self, order: m.Run, payload: m.Buffer, now: float) -> None:
        spec = self._specs[order.stream]
        slot = self.slots.acquire(spec, order.gpus)
        running = self._running[order.lane] = self._by_slot[slot] = Running(
            order, spec, slot, self._send, now
        )
        self.due = min(self.due, running.due)
        slot.take_error_output()
        slot.introduce(order.stream, spec, self._blobs)
        if spec.max_calls_per_slot:
            order = replace(order, count=min(order.count, max(1, spec.max_calls_per_slot - slot.n_calls)))
        slot.send(order, [payload])

    def _recall(self, recall: m.Recall, now: float) -> None:
        for lane, running in self._running.items():
            waiting = self._next.get(lane, ())
            if running.order.chunk == recall.chunk:
                running.close(now, range(recall.start, recall.stop))
                self.due = min(self.due, running.due)
                return self._advance(lane, now)
            for item in waiting:
                if item[0].chunk == recall.chunk:
                    self._next[lane].remove(item)
                    return self._hand_back(item[0])

    def _on_slot_message(self, slot: SlotProcess, message: m.Message, payload: m.Buffer) -> None:
        running = self._by_slot.get(slot)
        match message:
            case m.Done() if running and running.order.chunk == message.chunk:
                slot.flush_output()
                running.report(message, payload)
                if message.n_failed and running.spec.stop_on_error:
                    self._halt(running.order.stream)
                if message.is_last:
                    self._finish(running)
            case m.Aborted() if running:
                slot.flush_output()
                self._send(message, [payload])
                self._finish(running)
            case m.Asked():
                message.slot = slot.number
                self._send(message, [payload])
            case m.Emitted():
                self._send(message, [payload])
            case m.Logged():
                self._output.logged(message)

    def _halt(self, stream: int) -> None:
        """Without waiting for the master to hear of the error and say so."""
        self._halted.add(stream)
        for running in self._running.values():
            if running.order.stream == stream:
                running.close(time.monotonic())

    def _finish(self, running: Running) -> None:
        slot = running.slot
        del self._running[running.order.lane], self._by_slot[slot]
        if slot.process.returncode is None:
            self.slots.release(slot, is_spent=0 < running.spec.max_calls_per_slot <= slot.n_calls)
        elif self._terminated.pop(slot, None) is not None:
            self.slots.discard(slot)
        else:
            return  # `_abort` is at work, and does the rest
        self._advance(running.order.lane, time.monotonic())

    def _abort(self, running: Running, cause: m.Cause, text: str) -> None:
        """Kill the slot if it lives, save what it had finished, and name the call that it was in."""
        slot, position = running.slot, running.slot.board.words[0]
        self._terminated.pop(slot, None)
        slot.kill()
        running.collect()
        slot.flush_output()
        if slot in self._by_slot:
            if cause in ("timeout", "killed") and slot.board.words[0] != position:  # it had just moved on
                cause, text = "interrupted", "was killed in the place of the call before it"
            if cause == "crash" and (output := slot.take_error_output()):
                text += f". Its last words:\n{output}"
            log(f"a slot that ran {running.spec.label} {text.splitlines()[0]}")
            running.abort(cause, text)
            del self._running[running.order.lane], self._by_slot[slot]
        self.slots.discard(slot)
        self._advance(running.order.lane, time.monotonic())

    def reap(self, now: float) -> None:
        """Deal with the slots that have died."""
        for slot in list(self.slots.all.values()):
            if slot.number not in self.slots.all or (code := slot.process.poll()) is None:
                continue
            if slot not in self._by_slot:
                self.slots.discard(slot)
            elif code != -signal.SIGTERM or now > self._terminated.setdefault(slot, now + 0.3):
                # A scheduler signals all processes of a job, in any order. That is no crash, so wait and see.
                hint = ", most likely for lack of memory" * (code == -signal.SIGKILL)
                self._abort(self._by_slot[slot], "crash", describe_exit(code) + hint)

    def check(self, now: float) -> None:
        for running in [running for running in self._running.values() if running.due <= now]:
            if self._by_slot.get(running.slot) is running:
                running.collect()
            if self._by_slot.get(running.slot) is running:
                if verdict := running.check(now):
                    self._abort(running, *verdict)
                elif running.is_closed:
                    self._advance(running.order.lane, now)
        if self._terminated:
            self.reap(now)
        self.due = min((running.due for running in self._running.values()), default=math.inf)

    def relieve_memory(self, meter: Meter) -> None:
        """The job is about to overrun its memory. End the idle slots, or else the call furthest over its share."""
        if idle := self.slots.idle[:]:
            for slot in idle:
                self.slots.discard(slot)
        elif by_group := {slot.process.pid: running for slot, running in self._by_slot.items()}:
            limit = self.memory_limit_bytes
            cores = sum(running.spec.needs.cores for running in by_group.values())
            shares = {
                group: running.spec.needs.memory_bytes or limit * running.spec.needs.cores // cores
                for group, running in by_group.items()
            }
            group = meter.greediest(shares)
            text = (
                f"was killed for using {format_size(meter.used_by(group))} of memory, when its share was "
                f"{format_size(shares[group])} of the job's {format_size(limit)}. Ask for more with memory= or needs="
            )
            self._abort(by_group[group], "crash", text)

    def interrupt(self, reason: str) -> None:
        """The worker is leaving: kill what runs, and start nothing."""
        self._next.clear()
        while self._running:
            self._abort(next(iter(self._running.values())), "interrupted", f"was stopped, because {reason}")
