"""The front end's desk: its streams, its link to the master, and the thread that handles what the master says.

Callbacks of futures and subscribers run on that thread, never on the master's. `lock` guards the tables and the
counts; it is never held while user code runs, nor while calls are offered, since under `serial` that runs them.
"""

import itertools
import os
import queue
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from farmcore import errors
from farmcore.errors import CallKilled, FarmError, SubmitError
from farmcore.front import lifetime
from farmcore.front.blobs import Blobs
from farmcore.front.bulletin import Bulletin, logger
from farmcore.front.futures import SubmitStream
from farmcore.front.requests import Answerers, answer
from farmcore.front.stream import Stream
from farmcore.resources import Shape
from farmcore.settings import Settings
from farmcore.wire import messages as m
from farmcore.wire.outcomes import Outcomes, read_error, read_outcomes
from farmcore.wire.overlay import GLOBALS
from farmcore.wire.pickling import unpack
from farmcore.wire.shipping import Freezer, large_global


class Desk:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.lock = threading.RLock()
        self.bulletin = Bulletin(self.send, self.post)
        self.blobs = Blobs(self.send)
        self.freezer = Freezer(self.blobs.known)
        self.submit_streams: dict[Hashable, SubmitStream] = {}
        self._streams: dict[int, Stream] = {}
        self._ids = itertools.count(1)
        self._checks: dict[int, futures.Future[str]] = {}
        self._is_threaded = settings.scheduler != "serial" or bool(settings.via)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._answerers = Answerers()
        self._starting = threading.RLock()
        self._master: m.MasterLink | None = None
        self._thread: threading.Thread | None = None
        self._ready: m.Ready | None = None
        self._has_answered, self._has_ended = threading.Event(), threading.Event()
        self._is_shut_down = self._has_quit = False
        self._failure: FarmError | None = None
        self._pid = os.getpid()
        self._first_folder = (
            None if settings.workdir or settings.via or not self._is_threaded else os.getcwd()
        )
        self._tend_due = 0.0
        self._kill_due: float | None = None
        if self._is_threaded:
            lifetime.guard(self)

    @property
    def is_running(self) -> bool:
        return self._master is not None and not self._has_ended.is_set()

    @property
    def n_open(self) -> int:
        return self.bulletin.n_open

    def check_accepts(self) -> None:
        if self._failure:
            raise type(self._failure)(*self._failure.args)
        if self._pid != os.getpid():
            raise RuntimeError("A farm cannot be used in a forked process: make one there")
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new calls after shutdown")

    def check_may_wait(self) -> None:
        if threading.current_thread() is self._thread:
            raise RuntimeError("A farm's callback cannot wait for that farm: its thread delivers the results")

    def folder(self) -> str:
        """For `Spec.folder`: workers start in the program's folder, and follow it when it moves."""
        if self._first_folder is None:
            return ""
        with suppress(OSError):
            if (folder := os.getcwd()) != self._first_folder:
                self._first_folder = ""
                return folder
        return ""

    def ready(self) -> m.Ready:
        """Start the master, if this is the first work."""
        if self._ready is None:
            with self._starting:
                self.check_accepts()
                if self._master is None:
                    self._start()
            lifetime.wait(self._has_answered.wait)
            self.check_accepts()
        assert self._ready
        return self._ready

    def check_job(self, shape: Shape, least: Shape) -> None:
        """Ask the scheduler, wherever the master runs."""
        self.check_may_wait()
        with self.lock:
            self.check_accepts()
            verdict = self._checks[number := next(self._ids)] = futures.Future()
            self.send(m.Check(number, shape, least))
        lifetime.wait(lambda seconds: futures.wait([verdict], seconds).done)
        if problem := verdict.result():
            raise SubmitError(problem)

    def _start(self) -> None:
        if not self._is_threaded:
            from farmcore.front.serial import Serial

            def answer_now(stream: int, payload: m.Buffer) -> m.Parts:
                return answer(self._streams[stream].plan.on_request, payload)

            self._master = Serial(self.settings, self._handle, answer_now)
            return
        if self.settings.via:
            from farmcore.remote import connect
        else:
            from farmcore.master.loop import start_master as connect
        self._master = connect(
            self.settings, lambda *arrived: self._inbox.put(partial(self._handle, *arrived))
        )
        self._thread = threading.Thread(target=self._serve, name="hpcfarm-front", daemon=True)
        self._thread.start()

    def send(self, message: m.Message, parts: m.Parts = ()) -> None:
        if self._master:
            self._master.send(message, parts)

    def post(self, work: Callable[[], None]) -> None:
        """Have the front end's thread do this. Safe even in a signal handler or a finalizer."""
        self._inbox.put(work) if self._is_threaded else work()

    def open(self, stream: Stream) -> None:
        with self.lock:
            self.check_accepts()
            stream.blobs = self.blobs.share(stream.blobs)
            stream.id = next(self._ids)
            self._streams[stream.id] = stream
            self.send(m.Open(stream.id, stream.spec))
            for other in [] if self._is_threaded else list(self.submit_streams.values()):
                other.tend(time.monotonic())

    def close(self, stream: Stream, *, kill: bool = False, error: BaseException | None = None) -> None:
        """Start no more of its calls. Those that are left get `error`."""
        with self.lock:
            stream.error = stream.error or error
            if stream.id not in self._streams or (stream.is_closing and not kill):
                return
            stream.is_closing = True
            if isinstance(stream, SubmitStream) and self.submit_streams.get(stream.key) is stream:
                del self.submit_streams[stream.key]
        self.send(m.Close(stream.id, kill))

    def count_open(self, stream: Stream, count: int) -> None:
        with self.lock:
            stream.n_open += count
            self.bulletin.n_open += count

    @contextmanager
    def settling(self, stream: Stream, count: int, n_failed: int) -> Iterator[None]:
        """Around the waking of whoever waits for these calls: they see them counted, and may still add more."""
        self._count(stream, count, count, n_failed)
        try:
            yield
        finally:
            self._quit_if_done()

    def count_settled(self, stream: Stream, count: int, n_failed: int = 0, *, was_run: bool = True) -> None:
        self._count(stream, count, count * was_run, n_failed)
        self._quit_if_done()

    def _count(self, stream: Stream, count: int, n_done: int, n_failed: int) -> None:
        bulletin = self.bulletin
        with self.lock:
            count = min(count, stream.n_open)
            stream.n_open -= count
            bulletin.n_open -= count
            bulletin.n_done += n_done
            bulletin.n_failed += n_failed
        if not bulletin.n_open and threading.current_thread() is self._thread:
            bulletin.all_done()

    def _quit_if_done(self) -> None:
        if self._is_shut_down and not self.n_open:
            self.post(self._quit)

    def _quit(self) -> None:
        if not self._has_quit:
            self._has_quit = True
            self.bulletin.record_failures()
            self.send(m.Quit())

    def cancel(self, reason: str = "the farm's work was cancelled", *, kill: bool = True) -> None:
        for stream in list(self._streams.values()):
            if stream.n_open or not isinstance(stream, SubmitStream):
                self.close(stream, kill=kill, error=CallKilled(f"Stopped, because {reason}"))
        if kill:
            self.send(m.Release())

    def wind_down(self) -> None:
        """Start nothing more, and kill what still runs after the grace."""
        self.cancel("the program was interrupted", kill=False)
        self._kill_due = self._kill_due or time.monotonic() + lifetime.GRACE_S

    def shutdown(self, *, wait: bool, cancel_futures: bool = False) -> None:
        with self._starting, self.lock:
            self._is_shut_down = True
        for stream in list(self._streams.values()) if cancel_futures else []:
            if isinstance(stream, SubmitStream):
                stream.cancel_waiting()
            else:
                self.close(stream, error=CallKilled("Stopped, because the farm was shut down"))
        self._quit_if_done()
        if wait and threading.current_thread() is not self._thread:
            try:
                self._join()
            except BaseException:
                self.stop(grace=True)
                raise

    def stop(self, *, grace: bool = False) -> None:
        """Shut down without finishing the work. Interrupted, it stops at once, and still cancels the jobs."""
        try:
            self.wind_down() if grace else self.cancel()
            self.shutdown(wait=False)
            if grace and self._thread:
                self._has_ended.wait(lifetime.GRACE_S)
        finally:
            self._is_shut_down = True
            self.cancel()
            # Directly, and with no endless wait for our thread: a callback may be stuck on it.
            self.send(m.Quit())
            if self._master and threading.current_thread() is not self._thread:
                self._master.join()
                self._has_ended.wait(5)
            lifetime.unguard(self)

    def _join(self) -> None:
        if self._master:
            lifetime.wait(self._has_ended.wait)
            self._master.join()
        lifetime.unguard(self)

    def _serve(self) -> None:
        while not self._has_ended.is_set():
            try:
                if (now := time.monotonic()) >= self._tend_due:
                    self._tend(now)
                self._inbox.get(timeout=0.5)()
            except queue.Empty:
                pass
            except BaseException as error:  # as from a callback that exits: whoever waits must still be told
                logger.exception("hpcfarm's front end failed")
                self.cancel(f"the front end failed with {error!r}")

    def _tend(self, now: float) -> None:
        self._tend_due = now + 0.5
        self.bulletin.record_failures()
        for stream in list(self._streams.values()):
            stream.tend(now)
        with self.lock:
            self.blobs.sweep(now)
        if self._kill_due and now >= self._kill_due:
            self._kill_due = None
            self.cancel()

    def _handle(self, message: m.Message, payload: m.Buffer) -> None:
        if (stream_id := getattr(message, "stream", None)) is not None:
            return self._handle_for(self._streams.get(stream_id), message, payload)
        match message:
            case m.Note():
                self.bulletin.publish(message.event)
            case m.Printed() | m.Logged():
                self.bulletin.relay(message, payload)
            case m.Ready():
                if payload:  # from the login node, whose files have added to the settings
                    from farmcore.remote import settings_there

                    self.settings = settings_there(payload)
                self._ready = message
                self._has_answered.set()
            case m.Checked():
                self._checks.pop(message.number).set_result(message.problem)
            case m.Cancelled():
                self.cancel(message.reason)
            case m.Ended():
                self._end(message)

    def _handle_for(self, stream: Stream | None, message: Any, payload: m.Buffer) -> None:
        if isinstance(message, m.Asked):
            reply = partial(self.send, m.Reply(message.worker, message.slot, message.request))
            handler = (
                large_global if message.stream == GLOBALS else stream.plan.on_request if stream else None
            )
            return self._answerers.ask(handler, payload, reply)
        if stream is None:
            return
        match message:
            case m.Settled(base=base, start=start, stop=stop):
                stream.take(start, read_outcomes(payload, start - base, stop - start))
            case m.Cut() if not stream.is_closing:
                count, parts = stream.fill(message.start, message.stop)
                self.send(m.Filled(message.chunk, count), parts)
            case m.Emitted() if stream.plan.on_message:
                try:
                    stream.plan.on_message(unpack(payload))
                except Exception:
                    logger.exception("on_message failed")
            case m.Failed(start=start, stop=stop):
                failures = {place: _error(message.error, message.text) for place in range(stop - start)}
                stream.take(start, Outcomes([None] * (stop - start), dict(failures), []))
            case m.Returned() if isinstance(stream, SubmitStream):
                stream.returned(message.start, message.stop)
            case m.Broken():
                self.close(
                    stream, error=read_error(payload) if payload else _error(message.error, message.text)
                )
            case m.Closed():
                self._remove(stream)

    def _remove(self, stream: Stream) -> None:
        with self.lock:
            del self._streams[stream.id]
            self.blobs.linger(stream.blobs)
            stream.blobs = []
            if not self._is_threaded:
                self.blobs.sweep(time.monotonic())
        self._count(stream, stream.n_open, 0, 0)
        stream.closed()
        self._quit_if_done()

    def _end(self, ended: m.Ended) -> None:
        with self.lock:
            self._is_shut_down = self._has_quit = True
        if ended.error:
            self._failure = _error(ended.error, ended.text)
        for stream in list(self._streams.values()):
            stream.error = stream.error or self._failure or CallKilled("Stopped, because the farm has ended")
            self._remove(stream)
        self.submit_streams.clear()
        for verdict in self._checks.values():
            verdict.set_result(ended.text or "The farm has ended")
        self.blobs.sweep(float("inf"))
        self._answerers.close()
        self._has_answered.set()
        self._has_ended.set()


def _error(name: str, text: str) -> FarmError:
    error: FarmError = getattr(errors, name)(text)
    return error
