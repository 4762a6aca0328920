"""The process on the login node that holds the master, and its results while the front end is away."""

import os
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from farmcore.errors import FarmError
from farmcore.events import Event
from farmcore.master.loop import start_master
from farmcore.remote.session import SILENCE_S, Farewell, Session
from farmcore.settings import Settings
from farmcore.wire.messages import (
    Away,
    Buffer,
    Cancelled,
    Ended,
    Logged,
    MasterLink,
    Message,
    Note,
    Printed,
    Quit,
    Ready,
)

_CHATTER_BYTES = 32 << 20
"""Beyond this backlog, what calls print is left to the jobs' logs."""


class Server:
    def __init__(self, listener: socket.socket, settings: Settings, farewell: bytes, warnings: Sequence[str]):
        self._listener = listener
        self._settings = settings
        self._warnings = warnings
        self._session = Session(farewell)
        self._gate: tuple[socket.socket, list[int]] | None = None
        self._is_away = False
        self._is_stopping = False
        self._cancelled_at = 0.0
        self._master: MasterLink | None = None

    def serve(self) -> None:
        """Until the front end says farewell or stays away too long, or a signal comes. No job is left."""
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGXCPU):
            signal.signal(number, self._stop)
        self._listener.setblocking(False)
        self._session.watch(self._listener)
        try:
            self._master = start_master(self._settings, self._deliver)
        except (FarmError, ValueError, TypeError) as error:
            self._session.send(Ended("StartupError", f"On {os.uname()[1]}: {error}"))
        try:
            with suppress(Farewell):
                while not self._is_stopping and not self._has_waited_too_long():
                    self._step()
        finally:
            self._listener.close()
            if self._master:
                self._master.send(Quit())
                self._master.join()

    def _has_waited_too_long(self) -> bool:
        """`hpcfarm cancel` is the front end's to act on, unless that has not been heard from since."""
        silent_s = self._session.silent_s
        is_cancelled = time.time() - silent_s < self._cancelled_at
        return self._is_away and (is_cancelled or silent_s > self._settings.reattach_within)

    def _tell_master(self, message: Message, payload: Buffer = b"") -> None:
        if self._master:
            self._master.send(message, [payload] if len(payload) else ())

    def _stop(self, *_: object) -> None:
        self._is_stopping = True
        self._session.wake()

    def _step(self) -> None:
        self._accept()
        try:
            for message, payload in self._session.step(1):
                self._tell_master(message, payload)
        except EOFError:
            self._drop_gate()
        is_away = not self._gate or self._session.silent_s > SILENCE_S
        if is_away != self._is_away:
            self._is_away = is_away
            self._tell_master(Away(is_away))

    def _accept(self) -> None:
        """A new gate replaces the old one, whose end sshd may take hours to notice."""
        try:
            gate, _ = self._listener.accept()
        except BlockingIOError, ConnectionAbortedError:
            return
        gate.settimeout(10)
        pipes: list[int] = []
        with suppress(OSError):
            _, pipes, _, _ = socket.recv_fds(gate, 1, 2)
        if not pipes:
            gate.close()
            return
        for pipe in pipes:
            os.set_inheritable(pipe, False)
        self._drop_gate()
        self._gate = gate, pipes
        self._session.attach(*pipes)

    def _drop_gate(self) -> None:
        self._session.detach()
        if self._gate:
            (gate, pipes), self._gate = self._gate, None
            gate.close()
            for pipe in pipes:
                os.close(pipe)

    def _deliver(self, message: Message, payload: Buffer) -> None:
        """Runs on the master's thread."""
        is_swamped = self._session.backlog_bytes > _CHATTER_BYTES
        if isinstance(message, Note) and message.event.kind == "progress" and (self._is_away or is_swamped):
            return
        if isinstance(message, Printed | Logged) and is_swamped:
            return
        if isinstance(message, Ready):
            payload = msgspec.msgpack.encode(self._settings.to_remote())
        self._session.send(message, [payload] if len(payload) else ())
        if isinstance(message, Cancelled):
            self._cancelled_at = time.time()
        elif isinstance(message, Ready):
            for text in self._warnings:
                self._session.send(Note(Event(kind="warning", text=text)))
