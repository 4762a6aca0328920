"""`scheduler="serial"`: calls run in this process, on the thread that asks for them, so that a debugger works.

It stands in for the master, and everything is pickled as usual, so what works here works on a cluster.
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from farmcore.events import Event
from farmcore.master.pace import Pace, budget_s, patience_s
from farmcore.resources import Shape
from farmcore.settings import Settings
from farmcore.wire import messages as m
from farmcore.worker import call as current
from farmcore.worker.board import Board
from farmcore.worker.runner import Runner


@dataclass
class _Stream:
    spec: m.Spec
    pace: Pace = field(default_factory=Pace)
    n_offered: int = 0
    n_done: int = 0
    base: int = 0
    count: int = 0
    most: int = m.MAX_CHUNK
    is_running: bool = False
    is_closing: bool = False


class Serial:
    def __init__(
        self, settings: Settings, deliver: m.Deliver, answer: Callable[[int, m.Buffer], m.Parts]
    ) -> None:
        self._settings, self._deliver, self._answer = settings, deliver, answer
        self._board = Board()
        self._board.reset()
        self._runner = Runner(self._board, self, is_slot=False)
        self._streams: dict[int, _Stream] = {}
        self._turn = threading.RLock()
        self._filled: tuple[int, m.Parts] = 0, ()
        deliver(m.Ready("serial", "", Shape(cores=1), Shape(-1, -1, -1), False, (os.uname().nodename,)), b"")
        data = {"name": "serial", "folder": "", "auto": False}
        deliver(m.Note(Event(kind="scheduler", text="Calls run in this process", data=data)), b"")

    def join(self) -> None:
        with self._turn:
            pass

    def ask(self, stream: int, parts: m.Parts) -> m.Buffer:
        return b"".join(self._answer(stream, b"".join(parts)))

    def send(self, message: m.Message, parts: m.Parts = ()) -> None:
        """Takes the front end's messages, and the runner's."""
        match message:
            case m.Offer() if stream := self._streams.get(message.stream):
                stream.n_offered = max(stream.n_offered, message.stop)
                self._run(message.stream, stream)
            case m.Filled():
                self._filled = message.count, parts
            case m.Done() | m.Aborted():
                self._on_report(message, bytearray().join(parts))
            case m.Emitted():
                self._deliver(message, bytearray().join(parts))
            case m.Open():
                self._streams[message.stream] = _Stream(message.spec)
                self._runner.specs[message.stream] = message.spec
                if message.spec.call_timeout_s:
                    self._deliver(
                        m.Note(Event(kind="warning", text="call_timeout has no effect under serial")), b""
                    )
            case m.Close() if stream := self._streams.get(message.stream):
                stream.is_closing = True
                self._close_if_idle(message.stream, stream)
            case m.Blob():
                self._runner.blobs[message.name] = b"".join(parts)
            case m.DropBlob():
                del self._runner.blobs[message.name]
            case m.Quit():
                self._deliver(m.Ended(), b"")

    def _close_if_idle(self, stream_id: int, stream: _Stream) -> None:
        if stream.is_closing and not stream.is_running and stream_id in self._streams:
            del self._streams[stream_id]
            self._runner.close(stream_id)
            self._deliver(m.Closed(stream_id), b"")

    def _run(self, stream_id: int, stream: _Stream) -> None:
        with self._turn:
            if stream.is_running:  # further up this thread's stack
                return
            stream.is_running = True
            try:
                while stream.n_done < stream.n_offered and not stream.is_closing:
                    self._run_chunk(stream_id, stream)
            except BaseException:
                self._deliver(m.Broken(stream_id, "CallKilled", "The call was interrupted"), b"")
                raise
            finally:
                stream.is_running = False
                self._close_if_idle(stream_id, stream)

    def _run_chunk(self, stream_id: int, stream: _Stream) -> None:
        backlog = stream.n_offered - stream.n_done
        size = min(backlog, stream.most, stream.pace.chunk_size(budget_s(1, 0), 2 * backlog, 1))
        self._deliver(m.Cut(0, stream_id, stream.n_done, stream.n_done + size), b"")
        (count, parts), self._filled = self._filled, (0, ())
        stream.base, stream.count, stream.most = stream.n_done, count, min(2 * stream.most, m.MAX_CHUNK)
        if not parts:
            stream.n_done += count
            return
        order = m.Run(stream_id, stream_id, 0, count, patience_s(budget_s(1, 0)), -1, None, 0)
        with self._as_a_slot():
            self._runner.run(order, bytearray().join(parts))

    @contextmanager
    def _as_a_slot(self) -> Iterator[None]:
        scene, position = current.scene, self._board.words[0]
        env = self._settings.env or {}
        before = {name: os.environ.get(name) for name in env}
        os.environ.update(env)
        try:
            with warnings.catch_warnings():
                self._shown, warnings.showwarning = warnings.showwarning, self._runner.show_warning
                warnings.filterwarnings("always", append=True)
                yield
        finally:
            current.scene, self._board.words[0] = scene, position
            for name, value in before.items():
                os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    def _on_report(self, report: m.Done | m.Aborted, payload: m.Buffer) -> None:
        stream = self._streams[report.chunk]
        if isinstance(report, m.Done):
            start, stream.n_done = stream.n_done, stream.base + report.stop
            if report.is_last and report.stop:
                stream.pace.observe(report.stop, report.seconds, 0)
            if start < stream.n_done:
                with warnings.catch_warnings():
                    warnings.showwarning = self._shown
                    self._deliver(m.Settled(report.chunk, stream.base, start, stream.n_done), payload)
        elif report.cause == "load":
            self._deliver(m.Broken(report.chunk, "TransferError", report.text), payload)
        elif stream.count > 1:
            stream.most = 1
        else:
            stream.n_done += 1
            self._deliver(
                m.Failed(report.chunk, stream.base, stream.n_done, "TransferError", report.text), b""
            )
