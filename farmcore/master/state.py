"""The master's decisions. Events and the time go in, actions come out; there is no I/O and no clock here.

Any message may come late or twice, and name a stream, chunk, job or worker that is no more.
"""

from farmcore.master.books import Action, Books, Policy, ToFront, ToWorker
from farmcore.master.calls import Calls
from farmcore.master.dispatch import Dispatch
from farmcore.master.fleet import Fleet
from farmcore.master.scaling import Scaling
from farmcore.wire import messages as m

TICK_S = 0.25


class MasterState:
    """Call `at`, feed in what has happened (jobs' news goes to `fleet`), then take the `actions`."""

    def __init__(self, policy: Policy) -> None:
        self.books = Books(policy)
        self._dispatch = Dispatch(self.books)
        self._calls = Calls(self.books, self._dispatch)
        self.fleet = Fleet(self.books, self._dispatch, self._calls)
        self._scaling = Scaling(self.books, self._dispatch, self._calls, self.fleet)
        self.tick_due = 0.0
        self._has_new_work = False

    def at(self, now: float) -> None:
        self.books.now = now

    def actions(self) -> list[Action]:
        books = self.books
        self._dispatch.settle()
        if books.now >= self.tick_due:
            self.tick_due = books.now + TICK_S
            self.fleet.check()
            self._scaling.check()
            self._dispatch.settle()
            self._scaling.ask()
        elif self._has_new_work and len(books.jobs) < books.policy.max_jobs:
            self._scaling.ask()
        self._has_new_work = False
        actions, books.out = books.out, []
        return actions

    def quit(self) -> None:
        """Stop all calls and have the workers leave."""
        self.books.is_away = True
        for stream in list(self.books.streams.values()):
            self._calls.close(stream, kill=True)
        for worker in self.books.workers.values():
            self.fleet.retire(worker, "the farm has ended", at_once=True)
        self._scaling.release()

    def end(self) -> None:
        """The jobs have been cancelled."""
        for worker in list(self.books.workers.values()):
            self.fleet.left(worker, "the farm has ended")
        for job in list(self.books.jobs.values()):
            self.fleet.cancel(job, "the farm has ended")

    def from_front(self, message: m.Message, parts: m.Parts = ()) -> None:
        books, calls = self.books, self._calls
        match message:
            case m.Filled():
                if (chunk := books.chunks.get(message.chunk)) and not chunk.is_sent:
                    calls.filled(chunk, message.count, parts)
            case m.Offer() if message.stream in books.streams:
                stream = books.streams[message.stream]
                self._has_new_work |= not stream.backlog or not books.policy.is_queued
                calls.offer(stream, message.stop, parts)
            case m.Open() if message.stream not in books.streams:
                calls.open(message.stream, message.spec)
            case m.Close() if message.stream in books.streams:
                calls.close(books.streams[message.stream], kill=message.kill)
            case m.Kill() if message.stream in books.streams:
                calls.kill(books.streams[message.stream], message.number)
            case m.Reply() if message.worker in books.workers:
                books.out.append(ToWorker(message.worker, message, parts))
            case m.Blob():
                books.blobs[message.name] = parts
            case m.DropBlob():
                self._drop_blob(message)
            case m.Release():
                self._scaling.release()
            case m.Away():
                books.is_away = message.is_away
                if message.is_away:
                    calls.unask()

    def _drop_blob(self, message: m.DropBlob) -> None:
        self.books.blobs.pop(message.name, None)
        for worker in self.books.workers.values():
            if message.name in worker.blobs:
                worker.blobs.remove(message.name)
                self.books.out.append(ToWorker(worker.id, message))

    def from_worker(self, worker_id: int, message: m.Message, payload: m.Buffer = b"") -> None:
        books = self.books
        if (worker := books.workers.get(worker_id)) is None:
            return
        match message:
            case m.Done() | m.Shortened() | m.Aborted():
                chunk = books.chunks.get(message.chunk)
                if chunk is None or chunk.lane.worker is not worker or not chunk.is_sent:
                    return
                if isinstance(message, m.Done):
                    self._calls.done(chunk, message, payload)
                elif isinstance(message, m.Shortened):
                    self._calls.shortened(chunk, message.stop)
                else:
                    self._calls.aborted(chunk, message, payload)
            case m.Asked():
                message.worker = worker_id
                books.out.append(ToFront(message, payload))
            case m.Emitted() | m.Printed() | m.Logged():
                books.out.append(ToFront(message, payload))
            case m.Usage():
                worker.cpu_s, worker.peak_memory_bytes = message.cpu_s, message.peak_memory_bytes
            case m.Leaving():
                self.fleet.leaving(worker, message.reason)
            case m.Left():
                self.fleet.left(worker, message.reason)
                self._has_new_work = True
