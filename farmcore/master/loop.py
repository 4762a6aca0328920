"""The one loop that does the master's I/O. Nothing slow runs on its thread."""

import os
import select
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import zmq
from msgspec.structs import astuple

from farmcore.errors import StartupError
from farmcore.events import Event, Status
from farmcore.master import addresses
from farmcore.master.books import Action, Forget, Policy, RecordCalls, ToFront, ToWorker
from farmcore.master.clerk import Clerk
from farmcore.master.port import Port
from farmcore.master.state import MasterState
from farmcore.runs.folder import RunFolder
from farmcore.runs.record import Recorder
from farmcore.schedulers import Scheduler, create_scheduler
from farmcore.settings import Settings
from farmcore.wire import messages as m
from farmcore.wire.sockets import heartbeat_s, prepare_process
from farmcore.wire.ticket import Ticket

_FAREWELL_S = 2.5
"""At the end, how long workers may take to leave by themselves before their jobs are cancelled."""
_FILES_PER_JOB, _OWN_FILES = 2, 100
"""A worker's connection, and another while it reconnects or for a local one's pipe; what else must stay open."""


def start_master(settings: Settings, deliver: m.Deliver) -> m.MasterLink:
    """Start a master on a thread of its own. It delivers `Ready` at once, or this raises."""
    try:
        folder = RunFolder.create(settings.run_dir)
    except OSError as error:
        raise StartupError(
            f"Cannot make a run folder: {error}. Set run_dir to a folder that you can write"
        ) from None
    return Master(settings, create_scheduler(settings, folder), deliver)


def _mismatch(join: m.Join) -> str:
    if join.protocol != m.PROTOCOL:
        return (
            f"The worker on {join.host} has another hpcfarm in {join.executable}. Install this version there"
        )
    if join.python != sys.version_info[:2]:
        theirs, ours = ("{}.{}".format(*version) for version in (join.python, sys.version_info))
        return (
            f"The worker on {join.host} runs Python {theirs} ({join.executable}), but the farm runs Python {ours} "
            f"({sys.executable}), and pickled code does not cross versions. Point the python setting at a {ours}"
        )
    return ""


class Master:
    def __init__(self, settings: Settings, scheduler: Scheduler, deliver: m.Deliver) -> None:
        self._deliver, self._scheduler = deliver, scheduler
        self._ping_s = min(1.0, heartbeat_s(settings.lost_after))
        wanted = settings.allowed_jobs(scheduler.max_jobs())
        n_files = prepare_process(n_files=_FILES_PER_JOB * wanted + 900)
        policy = Policy(
            ordinary=scheduler.ordinary(),
            max_jobs=min(wanted, max(1, (n_files - _OWN_FILES) // _FILES_PER_JOB)),
            max_cores=settings.max_cores or 0,
            max_gpus=settings.max_gpus or 0,
            is_queued=scheduler.is_queued,
            hosts=tuple(scheduler.hosts()),
            start_timeout_s=settings.start_timeout,
            idle_timeout_s=settings.idle_timeout,
            lease_s=settings.lost_after + 4 * heartbeat_s(settings.lost_after) + 0.5,
        )
        self._state = MasterState(policy)
        ticket = self._listen(settings)
        self._inbox: deque[Callable[[], None]] = deque()
        self._bell, self._clapper = socket.socketpair()
        self._is_asleep = self._was_busy = False
        self._quit_by: float | None = None
        self._ping_due = 0.0
        self._status_due = time.monotonic() + 1
        self._recorder = Recorder(scheduler.folder, settings, scheduler.name, scheduler.is_queued)
        self._clerk = Clerk(scheduler, ticket, self._state.fleet, self._post)
        folder, is_auto = str(scheduler.folder.path), settings.scheduler == "auto"
        deliver(
            m.Ready(
                scheduler.name, folder, policy.ordinary, scheduler.largest(), policy.is_queued, policy.hosts
            ),
            b"",
        )
        text = f"Jobs run under {scheduler.name}; their scripts and logs are in {folder}"
        self._state.books.note("scheduler", text, name=scheduler.name, folder=folder, auto=is_auto)
        if policy.max_jobs < wanted:
            text = f"This process may open only {n_files} files, so it runs at most {policy.max_jobs} jobs"
            self._state.books.note("warning", f"{text}, not {wanted}. Have `ulimit -Hn` raised for more")
        self._thread = threading.Thread(target=self._run, name="hpcfarm-master", daemon=True)
        self._thread.start()

    def _listen(self, settings: Settings) -> Ticket:
        secret, self._context = os.urandom(32), zmq.Context()
        on_message = self._state.from_worker
        self._port = Port(
            self._context,
            secret,
            settings.lost_after,
            on_join=self._on_join,
            on_message=on_message,
            on_cut=self._on_cut,
        )
        try:
            found = addresses.candidates(settings, is_local=self._scheduler.is_local)
            port = addresses.bind(self._port.router, found, settings.port_numbers())
        except BaseException:
            self._context.destroy(0)
            raise
        return Ticket(addresses=found, port=port, secret=secret, lost_after_s=settings.lost_after)

    def send(self, message: m.Message, parts: m.Parts = ()) -> None:
        if isinstance(message, m.Quit):
            self._post(self._quit)
        elif isinstance(message, m.Check):
            self._clerk.put(message)
        elif isinstance(message, m.Tally):
            self._post(partial(self._recorder.tally, *astuple(message)))
        elif isinstance(message, m.Note):
            self._post(partial(self._recorder.event, message.event))
        else:
            self._post(partial(self._state.from_front, message, parts))

    def join(self) -> None:
        self._thread.join()

    def _post(self, work: Callable[[], None]) -> None:
        self._inbox.append(work)
        if self._is_asleep:
            self._is_asleep = False
            with suppress(OSError):
                self._clapper.send(b".")

    def _on_join(self, join: m.Join) -> str:
        fleet = self._state.fleet
        if worker := self._state.books.workers.get(join.worker):
            fleet.back(worker)
            return ""
        if join.is_back or self._quit_by is not None:
            return "it has been given up"
        if mismatch := _mismatch(join):
            fleet.refused(join, mismatch)
        return mismatch or fleet.join(join)

    def _on_cut(self, worker_id: int) -> None:
        if worker := self._state.books.workers.get(worker_id):
            self._state.fleet.cut_off(worker)

    def _quit(self) -> None:
        if self._quit_by is None:
            self._quit_by = time.monotonic() + _FAREWELL_S
            self._state.quit()

    def _run(self) -> None:
        ended = m.Ended()
        try:
            self._serve()
        except BaseException:
            ended = m.Ended(
                "FarmError", f"hpcfarm's master failed, which is a bug:\n{traceback.format_exc()}"
            )
        try:
            self._finish()
        finally:
            self._deliver(ended, b"")

    def _serve(self) -> None:
        state, port = self._state, self._port
        handlers: dict[int, Callable[[], object]] = {
            self._bell.fileno(): partial(self._bell.recv, 4096),
            port.gate.fileno(): port.admit,
            port.router.fileno(): port.stir,
        }
        poller = select.poll()
        for fd in handlers:
            poller.register(fd, select.POLLIN)
        port.admit()
        then = time.monotonic()
        while not self._has_quit():
            state.at(now := time.monotonic())
            if now - then > 2:
                state.fleet.stalled(now - then)
            then = now
            self._turn(now)
            self._is_asleep = True
            is_busy = self._inbox or state.books.out or port.has_input()
            wait_s = 0 if is_busy else max(0, min(state.tick_due, self._ping_due) - now)
            for fd, _ in poller.poll(1000 * wait_s):
                handlers[fd]()
            self._is_asleep = False

    def _has_quit(self) -> bool:
        if self._quit_by is None:
            return False
        is_awaited = any(worker.cut_off_at is None for worker in self._state.books.workers.values())
        return not is_awaited or time.monotonic() > self._quit_by

    def _turn(self, now: float) -> None:
        # The sockets come first: a job's end, or a lease's, must not overtake the worker's last results.
        if self._port.has_input():
            self._port.receive()
        for _ in range(len(self._inbox)):
            self._inbox.popleft()()
        if now >= self._ping_due:
            self._ping_due = now + self._ping_s
            self._port.ping()
        for action in self._state.actions():
            self._act(action)
        self._port.flush()
        if now >= self._status_due:
            self._status_due = now + 1
            self._report_progress()

    def _act(self, action: Action) -> None:
        if type(action) is ToFront:
            if isinstance(action.message, m.Note):
                action.message.event.time = time.time()
                self._recorder.event(action.message.event)
            self._deliver(action.message, action.payload)
        elif type(action) is ToWorker:
            self._port.send(action.worker, action.message, action.parts, action.is_urgent)
        elif type(action) is RecordCalls:
            self._recorder.calls(*astuple(action))
        elif type(action) is Forget:
            self._port.forget(action.worker)
        else:
            self._clerk.put(action)  # type: ignore[arg-type]

    def _status(self) -> Status:
        status = self._state.books.status()
        status.scheduler, status.folder = self._scheduler.name, str(self._scheduler.folder.path)
        self._recorder.status(status)
        return status

    def _report_progress(self) -> None:
        if self._recorder.cancel_requested():
            self._deliver(m.Cancelled("`hpcfarm cancel` was run"), b"")
        books = self._state.books
        was_busy, self._was_busy = self._was_busy, bool(books.jobs or books.streams)
        if was_busy or self._was_busy:
            status = self._status()
            status.usage = self._recorder.usage()
            self._deliver(
                m.Note(Event(kind="progress", text=str(status), time=time.time(), status=status)), b""
            )

    def _finish(self) -> None:
        """Leave no job, whatever has gone wrong."""
        self._clerk.finish()
        try:
            self._port.close()
            self._clerk.join()
            self._state.at(time.monotonic())
            while self._inbox:
                self._inbox.popleft()()
            self._state.end()
            for action in self._state.books.out:
                if type(action) is ToFront:
                    self._act(action)
            status = self._status()
            status.usage = self._recorder.usage()
            self._deliver(
                m.Note(Event(kind="summary", text=status.usage, time=time.time(), status=status)), b""
            )
        finally:
            self._recorder.close()
            self._context.destroy(0)
            self._bell.close()
            self._clapper.close()
