"""A slot's process. It runs calls on its main thread, and starts no other."""

import faulthandler
import fcntl
import itertools
import logging
import mmap
import os
import signal
import socket
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from farmcore.wire.frames import Inbox, frame, keep_freed_buffers
from farmcore.wire.messages import (
    Asked,
    Blob,
    Buffer,
    Close,
    DropBlob,
    Logged,
    Message,
    Open,
    Parts,
    Reply,
    Run,
)
from farmcore.worker.board import Board
from farmcore.worker.runner import Runner


class SupervisorLine:
    """The socket to the supervisor. Whichever thread is waiting for something reads for all."""

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._inbox = Inbox()
        self._writing = threading.RLock()
        self._lock = threading.RLock()
        self._arrived = threading.Condition(self._lock)
        self._is_reading = self._is_closed = False
        self._orders: deque[tuple[Message, Buffer]] = deque()
        self._replies: dict[int, Buffer] = {}
        self._requests = itertools.count()

    def send(self, message: Message, parts: Parts = ()) -> None:
        with self._writing:
            for buffer in frame(message, parts):
                self._socket.sendall(buffer)

    def ask(self, stream: int, parts: Parts) -> Buffer:
        request = next(self._requests)
        self.send(Asked(stream, 0, 0, request), parts)
        self._wait(lambda: request in self._replies)
        return self._replies.pop(request)

    def next_order(self) -> tuple[Message, Buffer]:
        self._wait(self._orders.__len__)
        return self._orders.popleft()

    def _wait(self, is_there: Callable[[], object]) -> None:
        while True:
            with self._lock:
                while self._is_reading and not is_there():
                    self._arrived.wait()
                if is_there():
                    return
                if self._is_closed:
                    raise EOFError("the worker is leaving")
                self._is_reading = True
            try:
                self._read()
            finally:
                with self._lock:
                    self._is_reading = False
                    self._arrived.notify_all()

    def _read(self) -> None:
        messages = self._inbox.read(self._socket)
        self._is_closed = messages is None
        for message, payload in messages or ():
            if isinstance(message, Reply):
                self._replies[message.request] = payload
            else:
                self._orders.append((message, payload))


class _Forwarder(logging.Handler):
    """Takes the records that no handler of the call's own wants."""

    def __init__(self, line: SupervisorLine) -> None:
        super().__init__()
        self._line, self._pid = line, os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)[-20_000:].encode(errors="replace").decode()
            if os.getpid() == self._pid:
                self._line.send(Logged(record.name, record.levelno, text))
            else:
                print(text, file=sys.stderr)
        except Exception:
            self.handleError(record)


def _die_with_supervisor(lifeline: int) -> None:
    """Have the kernel kill this process group when the pipe's other end closes, whatever the calls are doing."""
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _map_blob(files: socket.socket) -> memoryview:
    _, (fd,), _, _ = socket.recv_fds(files, 1, 1)
    try:
        return memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_READ))
    finally:
        os.close(fd)


def _obey(runner: Runner, files: socket.socket, message: Message, payload: Buffer) -> None:
    match message:
        case Run():
            runner.run(message, payload)
        case Open():
            runner.specs[message.stream] = message.spec
        case Close():
            runner.close(message.stream)
        case Blob():
            runner.blobs[message.name] = payload or _map_blob(files)
        case DropBlob():
            del runner.blobs[message.name]


class _FlushingLine(SupervisorLine):
    """What a call has printed goes ahead of what it reports."""

    def send(self, message: Message, parts: Parts = ()) -> None:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        except Exception:  # the call has closed or replaced them
            pass
        super().send(message, parts)


def main() -> None:
    line_fd, files_fd, board_fd, lifeline = fds = list(map(int, sys.argv[1:]))
    del sys.argv[1:]
    for fd in fds:
        os.set_inheritable(fd, False)
    _die_with_supervisor(lifeline)
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("500")  # short of memory, the kernel should take a slot and spare the supervisor
    faulthandler.enable(c_stack=False)  # which would crowd the call's own lines out of the message
    keep_freed_buffers()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    line, files = _FlushingLine(line_fd), socket.socket(fileno=files_fd)
    runner = Runner(Board(board_fd), line, is_slot=True)
    os.register_at_fork(after_in_child=runner.forked)
    logging.lastResort = _Forwarder(line)
    warnings.showwarning = runner.show_warning
    warnings.filterwarnings("always", append=True)
    with suppress(EOFError, ConnectionError):
        while True:
            _obey(runner, files, *line.next_order())
