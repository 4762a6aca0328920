"""A slot as its supervisor sees it: a process group, a socket, two pipes and a board."""

import os
import select
import selectors
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from farmcore.wire.frames import KEPT_BYTES, Inbox, Outbox, allocate
from farmcore.wire.messages import Blob, Buffer, Close, DropBlob, Message, Open, Parts, Spec
from farmcore.worker.blobs import Blobs
from farmcore.worker.board import Board
from farmcore.worker.output import Output, OutputPipe

THREAD_COUNTS = (
    *(f"{name}_NUM_THREADS" for name in ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "NUMBA", "BLIS", "RAYON")),
    "VECLIB_MAXIMUM_THREADS",
    "POLARS_MAX_THREADS",
)
MARK = "FARMCORE_SLOT"
"""Inherited by all that a slot starts, so that even a process that has left its group can be found."""
WORKER_MARK = os.urandom(8).hex()


class Fittings(NamedTuple):
    """What is fixed before a slot imports anything."""

    cores: int
    gpu_ids: tuple[str, ...] | None
    """None leaves the job's own."""

    def environment(self) -> dict[str, str]:
        variables = dict.fromkeys(THREAD_COUNTS, str(self.cores)) | dict(os.environ)
        if self.gpu_ids is not None:
            # AMD's runtime applies both lists, one to the other, so only one may be narrowed.
            is_amd = "ROCR_VISIBLE_DEVICES" in variables and "CUDA_VISIBLE_DEVICES" not in variables
            variables["ROCR_VISIBLE_DEVICES" if is_amd else "CUDA_VISIBLE_DEVICES"] = ",".join(self.gpu_ids)
        return variables


def kill_marked(mark: str) -> None:
    """Kill the processes whose `MARK` starts with this."""
    import psutil

    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(MARK, "").startswith(mark):
                process.kill()


def _passing(size: int, message: Message) -> memoryview:
    """Room for a payload that soon moves on, so that the allocator's own is best."""
    return memoryview(bytearray(size)) if size < KEPT_BYTES else allocate(size)


class SlotProcess:
    def __init__(
        self,
        number: int,
        fittings: Fittings,
        selector: selectors.BaseSelector,
        output: Output,
        on_message: Callable[[SlotProcess, Message, Buffer], None],
    ) -> None:
        self.number, self.fittings = number, fittings
        self.code: tuple[int, str] | None = None
        """The epoch and set-up that it serves, once it has run anything."""
        self.n_calls = 0
        self._selector, self._on_message = selector, on_message
        self._streams: set[int] = set()
        self._blobs: set[str] = set()
        self._inbox, self._outbox = Inbox(_passing), Outbox()
        self._events = 0
        self._is_paused = self._is_closed = False
        self._pipes = OutputPipe(output, is_stderr=False), OutputPipe(output, is_stderr=True)
        self._mark = f"{WORKER_MARK}-{number}."
        self._start()
        self._watch()
        self._news = select.poll()
        for pipe in self._pipes:
            self._news.register(pipe.fd, select.POLLIN)
            selector.register(pipe.fd, selectors.EVENT_READ, lambda pipe=pipe: self._read_output(pipe))

    def _start(self) -> None:
        self._socket, line = socket.socketpair()
        self._files, files = socket.socketpair()
        for end in (self._socket, line):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        self._socket.setblocking(False)
        lifeline, self._lifeline = os.pipe()
        self.board = Board(board_fd := Board.new_file())
        fds = [line.detach(), files.detach(), board_fd, lifeline]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", "from farmcore.worker.slot import main; main()", *map(str, fds)],
            stdin=subprocess.DEVNULL,
            stdout=self._pipes[0].slot_fd,
            stderr=self._pipes[1].slot_fd,
            pass_fds=fds,
            env=self.fittings.environment() | {MARK: self._mark},
            process_group=0,
        )
        for fd in (*fds, *(pipe.slot_fd for pipe in self._pipes)):
            os.close(fd)

    def introduce(self, stream: int, spec: Spec, blobs: Blobs) -> None:
        """Give the slot what it lacks for this stream."""
        if stream in self._streams:
            return
        for name in spec.blobs:
            if name not in self._blobs:
                self._blobs.add(name)
                if name in blobs.files:
                    with suppress(ConnectionError):
                        socket.send_fds(self._files, [b"."], [blobs.files[name]])
                self._outbox.put(Blob(name), [blobs.small.get(name, b"")])
        self._streams.add(stream)
        self._outbox.put(Open(stream, spec))

    def forget(self, message: Close | DropBlob) -> None:
        if isinstance(message, Close) and message.stream in self._streams:
            self._streams.remove(message.stream)
            self.send(message)
        elif isinstance(message, DropBlob) and message.name in self._blobs:
            self._blobs.remove(message.name)
            self.send(message)

    def send(self, message: Message, parts: Parts = ()) -> None:
        self._outbox.put(message, parts)
        self._write()

    def _write(self) -> None:
        while self._outbox.n_bytes and not self._is_closed:
            data = self._outbox.take(1 << 20)
            try:
                n_bytes = self._socket.send(data)
            except BlockingIOError:
                n_bytes = 0
            except ConnectionError:  # it has died, which SIGCHLD reports
                continue
            if n_bytes < len(data):
                self._outbox.put_back(memoryview(data)[n_bytes:])
                break
        self._watch()

    def pause(self, is_paused: bool) -> None:
        """A slot that is not read from waits, which bounds what piles up while the master is away."""
        self._is_paused = is_paused
        self._watch()

    def _watch(self) -> None:
        events = selectors.EVENT_READ * (not self._is_paused) | selectors.EVENT_WRITE * bool(
            self._outbox.n_bytes
        )
        if (events := 0 if self._is_closed else events) != self._events:
            if self._events:
                self._selector.unregister(self._socket)
            if events:
                self._selector.register(self._socket, events, self._on_ready)
            self._events = events

    def _on_ready(self) -> None:
        if self._outbox.n_bytes:
            self._write()
        if not self._is_paused:
            self.read()

    def read(self) -> bool:
        """Read once, and pass on the messages. Returns whether there was anything."""
        if self._is_closed:
            return False
        try:
            messages = self._inbox.read(self._socket)
        except BlockingIOError:
            return False
        except ConnectionError, ValueError:  # the latter: a call has written to the slot's socket
            messages = None
        if messages is None:
            self.hang_up()
            return False
        for message, payload in messages:
            self._on_message(self, message, payload)
        return True

    def _read_output(self, pipe: OutputPipe) -> None:
        if pipe.fd in self._selector.get_map() and not pipe.read():
            self._selector.unregister(pipe.fd)

    def flush_output(self) -> None:
        has_news = self._news.poll(0)
        for pipe in self._pipes:
            if has_news or pipe.unfinished:
                pipe.read(flush=True)

    def take_error_output(self) -> str:
        """The end of its standard error since this was last asked."""
        tail, self._pipes[1].tail = self._pipes[1].tail, b""
        return tail.decode(errors="replace").strip()

    def hang_up(self) -> None:
        """An idle slot then exits in good order."""
        if not self._is_closed:
            self._is_closed = True
            self._watch()
            self._socket.close()

    def kill(self) -> None:
        """End the slot and everything that it started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        kill_marked(self._mark)
        with suppress(subprocess.TimeoutExpired):  # stuck in the kernel, as on a dead file server
            self.process.wait(1)

    def release(self) -> None:
        """Free the descriptors of a slot that has ended. Closing the lifeline kills none but a live slot."""
        self.hang_up()
        self.flush_output()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        for pipe in self._pipes:
            with suppress(KeyError):
                self._selector.unregister(pipe.fd)
            os.close(pipe.fd)
            pipe.fd = 1 << 30  # matches nothing, should the last wait have found it ready
        self._files.close()
        os.close(self._lifeline)
