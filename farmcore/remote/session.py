"""A `Link` over one pair of pipes after another. Both ends of `via` run this."""

import fcntl
import os
import selectors
import socket
import struct
import time
from collections import deque
from contextlib import suppress
from itertools import islice

from farmcore.wire.link import HEADER, PIECE, Link
from farmcore.wire.messages import Buffer, Message, Parts, Quit

HEARTBEAT_S = 10.0
SILENCE_S = 60.0
"""After so long without a byte, the other side counts as away."""
_SIZE = struct.Struct("<I")
_BODY_AT = _SIZE.size + HEADER.size


class Farewell(Exception):
    """The other side has gone for good."""


class Session:
    """`send` and `wake` are safe from any thread; the rest belongs to the thread that calls `step`."""

    def __init__(self, farewell: bytes = b"") -> None:
        self._farewell = farewell
        self._link = Link()
        self._queued: deque[tuple[Message, Parts]] = deque()
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self._has_rung = False
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._pipes: tuple[int, int] | None = None
        self._unwritten: deque[Buffer] = deque()
        self._scratch = memoryview(bytearray(1 << 16))
        self._unread = bytearray()
        self._record: tuple[Buffer, Buffer] = b"", b""
        self._missing = memoryview(b"")
        """The rest of `_record`, a piece of a large payload, which is read straight into its place."""
        self._tail = b""
        self._pinged_at = 0.0
        self._heard_at = time.time()

    @property
    def silent_s(self) -> float:
        """By the wall clock, which goes on while a laptop sleeps."""
        return time.time() - self._heard_at

    @property
    def backlog_bytes(self) -> int:
        return self._link.backlog_bytes

    def send(self, message: Message, parts: Parts = ()) -> None:
        self._queued.append((message, parts))
        self.wake()

    def wake(self) -> None:
        if not self._has_rung:
            self._has_rung = True
            with suppress(OSError):
                self._ringer.send(b".")

    def watch(self, listener: socket.socket) -> None:
        """Make `step` return when a connection waits there."""
        self._selector.register(listener, selectors.EVENT_READ)

    def attach(self, reading: int, writing: int) -> None:
        """Go on over these pipes, which stay the caller's to close after `detach`."""
        self._pipes = reading, writing
        for pipe in self._pipes:
            os.set_blocking(pipe, False)
            with suppress(AttributeError, OSError):  # only Linux can widen a pipe, which saves most wake-ups
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PIECE)
        self._selector.register(reading, selectors.EVENT_READ)
        self._heard_at = time.time()
        self._link.rewind()

    def detach(self) -> None:
        for pipe in self._pipes or ():
            with suppress(KeyError):
                self._selector.unregister(pipe)
        self._pipes, self._tail = None, b""
        self._unwritten.clear()
        self._unread.clear()
        self._missing = memoryview(b"")

    def step(self, timeout_s: float) -> list[tuple[Message, Buffer]]:
        """Write what can be written, wait, and return what arrived. Raises `EOFError` or `Farewell`."""
        while self._queued:
            message, parts = self._queued.popleft()
            self._link.send(message, parts, urgent=isinstance(message, Quit))
        if self._pipes:
            self._write(self._pipes[1])
        ready = {key.fd for key, _ in self._selector.select(min(timeout_s, HEARTBEAT_S))}
        if self._bell.fileno() in ready:
            self._bell.recv(4096)
            self._has_rung = False
        return self._read(self._pipes[0]) if self._pipes and self._pipes[0] in ready else []

    def _write(self, pipe: int) -> None:
        unwritten = self._unwritten
        if not unwritten and time.monotonic() - self._pinged_at >= HEARTBEAT_S:
            self._pinged_at = time.monotonic()
            self._link.ping()
        for header, body in self._link.records():
            unwritten += _SIZE.pack(len(body)) + header, body
        try:
            while unwritten:
                n_bytes = os.writev(pipe, list(islice(unwritten, 64)))
                while unwritten and n_bytes >= len(unwritten[0]):
                    n_bytes -= len(unwritten.popleft())
                if n_bytes:
                    unwritten[0] = memoryview(unwritten[0])[n_bytes:]
        except BlockingIOError:
            pass
        except OSError:  # Reading goes on to its own end, where a farewell may be.
            unwritten.clear()
        if unwritten and pipe not in self._selector.get_map():
            self._selector.register(pipe, selectors.EVENT_WRITE)
        elif not unwritten and pipe in self._selector.get_map():
            self._selector.unregister(pipe)

    def _read(self, pipe: int) -> list[tuple[Message, Buffer]]:
        room = self._missing or self._scratch
        try:
            n_bytes = os.readv(pipe, [room])
        except BlockingIOError:
            return []
        except OSError as error:
            raise EOFError from error
        if not n_bytes:
            raise EOFError
        self._heard_at = time.time()
        data = room[:n_bytes]
        if self._farewell:
            self._tail = (self._tail + data[-len(self._farewell) :])[-len(self._farewell) :]
            if self._tail == self._farewell:
                raise Farewell
        if not self._missing:
            self._unread += data
            return self._parse()
        self._missing = room[n_bytes:]
        if self._missing:
            return []
        record, self._record, self._missing = self._record, (b"", b""), memoryview(b"")  # lets the payload go
        return self._link.receive(*record, in_place=True)

    def _parse(self) -> list[tuple[Message, Buffer]]:
        unread, messages = self._unread, []
        while len(unread) >= _BODY_AT:
            (size,) = _SIZE.unpack_from(unread)
            if size > PIECE:
                raise ValueError("something else than hpcfarm wrote into the SSH connection")
            header, n_here = unread[_SIZE.size : _BODY_AT], len(unread) - _BODY_AT
            if n_here < size:
                if body := self._link.space(header, size):
                    body[:n_here] = unread[_BODY_AT:]
                    self._record, self._missing = (header, body), body[n_here:]
                    unread.clear()
                break
            messages += self._link.receive(header, unread[_BODY_AT : _BODY_AT + size])
            del unread[: _BODY_AT + size]
        return messages

    def close(self) -> None:
        self.detach()
        self._selector.close()
        self._bell.close()
        self._ringer.close()
