"""A worker's main loop. It runs no user code, so it always answers."""

import os
import selectors
import signal
import socket
import sys
import time
from contextlib import suppress

import zmq

from farmcore.wire.link import Link
from farmcore.wire.messages import PROTOCOL, Join, Leave, Leaving, Left
from farmcore.wire.ticket import Ticket
from farmcore.worker.blobs import Blobs
from farmcore.worker.connection import Connection, CutOff
from farmcore.worker.grant import read_grant
from farmcore.worker.lanes import Lanes
from farmcore.worker.output import log
from farmcore.worker.process import WORKER_MARK, kill_marked
from farmcore.worker.usage import Meter

_LEAVE_ON = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGHUP
_MOST_BACKLOG = 64 << 20
_FAREWELL_S = 20


class Supervisor:
    def __init__(self, ticket: Ticket, job: int | None, *, watch_stdin: bool) -> None:
        grant = read_grant()
        os.environ.update(ticket.env)
        self._selector = selectors.DefaultSelector()
        self._blobs, self._meter = Blobs(), Meter()
        self._link = Link(self._blobs.allocate)
        self._leaving = ""
        self._is_orphan = self._is_paused = False
        self._watch_signals()
        if watch_stdin:
            self._selector.register(sys.stdin, selectors.EVENT_READ, self._on_stdin)
        self._lanes = Lanes(self._link.send, self._selector, self._blobs, grant.gpu_ids)
        self._lanes.slots.start_spare()
        join = Join(
            protocol=PROTOCOL,
            python=sys.version_info[:2],
            executable=sys.executable,
            worker=int.from_bytes(os.urandom(7)),
            job=job,
            host=grant.host,
            cores=grant.cores,
            memory_bytes=grant.memory_bytes,
            gpus=len(grant.gpu_ids),
            age_s=grant.age_s,
        )
        log(f"worker {os.getpid()} of job {job} starts on {grant.host} with {sys.executable}")
        now = time.monotonic()
        self._connection = Connection(zmq.Context(), ticket, join, self._link, self._selector, log, now)
        self._chores_due, self._usage_due = now + 0.25, now + 1

    def _watch_signals(self) -> None:
        self._signals = reader, writer = socket.socketpair()
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        for number in (*_LEAVE_ON, signal.SIGCHLD):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: None)
        self._selector.register(reader, selectors.EVENT_READ, self._on_signals)

    def _on_signals(self) -> None:
        for number in set(self._signals[0].recv(4096)) - {signal.SIGCHLD}:
            self._leaving = self._leaving or f"the job got {signal.Signals(number).name}"
        if not self._leaving:
            self._lanes.reap(time.monotonic())

    def _on_stdin(self) -> None:
        if not os.read(sys.stdin.fileno(), 4096):
            self._selector.unregister(sys.stdin)
            self._leaving, self._is_orphan = self._leaving or "the master has ended", True

    def run(self) -> int:
        """Returns the exit status."""
        try:
            while not self._leaving:
                self._turn()
            log(f"leaving, because {self._leaving}")
            self._link.send(Leaving(self._leaving))
            self._lanes.interrupt(self._leaving)
            self._say_farewell()
            return 0
        except CutOff as problem:
            log(f"leaving: {problem}")
            return 1
        finally:
            for slot in list(self._lanes.slots.all.values()):
                self._lanes.slots.discard(slot)
            kill_marked(WORKER_MARK)
            self._connection.close()

    def _turn(self) -> None:
        now, lanes = time.monotonic(), self._lanes
        if now >= lanes.due:
            lanes.check(now)
        if now >= self._chores_due:
            self._do_chores(now)
        while messages := self._connection.exchange(now):
            for message, payload in messages:
                if isinstance(message, Leave):
                    self._leaving = message.reason
                elif not self._leaving:
                    lanes.obey(message, payload, now)
            del message, payload  # a large one must not linger while the worker is idle
        if self._is_paused != (self._link.backlog_bytes > _MOST_BACKLOG):
            self._is_paused = not self._is_paused
            for slot in lanes.slots.all.values():
                slot.pause(self._is_paused)
        if not self._leaving:
            self._wait(min(lanes.due, self._chores_due, self._connection.due) - now)

    def _wait(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            key.data()

    def _do_chores(self, now: float) -> None:
        self._chores_due = now + 0.25
        self._link.acknowledge()
        self._lanes.slots.kill_lingering(now)
        limit = self._lanes.memory_limit_bytes
        if limit or now >= self._usage_due:
            self._meter.measure(self._blobs.n_bytes, limit)
            # Measuring takes a while on a crowded node; keep it to a small part of a core.
            self._chores_due = max(self._chores_due, now + min(5, 20 * (time.monotonic() - now)))
            if self._meter.is_full(limit):
                self._lanes.relieve_memory(self._meter)
        if now >= self._usage_due:
            self._usage_due = now + 2
            if self._connection.is_up:
                self._link.send(self._meter.usage())

    def _say_farewell(self) -> None:
        """Let the idle slots exit, and see that the last results arrive."""
        slots = self._lanes.slots
        for slot in slots.idle[:]:
            slots.retire(slot)
        deadline = time.monotonic() + _FAREWELL_S
        has_said = False
        while (now := time.monotonic()) < deadline and (slots.all or not self._is_orphan):
            self._lanes.reap(now)
            slots.kill_lingering(now)
            if not slots.all and not has_said:
                self._link.send(self._meter.usage())
                self._link.send(Left(self._leaving))
                has_said = True
            with suppress(CutOff):
                while self._connection.exchange(now):
                    pass
            if has_said and not (self._link.backlog_bytes and self._connection.is_up):
                return
            self._wait(0.01)
