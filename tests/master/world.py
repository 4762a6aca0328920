"""A front end, a scheduler and workers in miniature around the real `MasterState`, with a clock that is told."""

import itertools
from collections import Counter, deque
from dataclasses import dataclass, field

from farmcore.master.books import CancelJob, Forget, InspectJob, Policy, SubmitJobs, ToFront, ToWorker
from farmcore.master.state import MasterState
from farmcore.resources import Shape
from farmcore.schedulers import JobStatus
from farmcore.wire import messages as m


@dataclass
class Held:
    order: m.Run
    start: int
    count: int
    n_done: int = 0

    def calls(self):
        return [(self.order.stream, self.start + place) for place in range(self.n_done, self.count)]


@dataclass
class FakeWorker:
    id: int
    job: int
    inbox: deque = field(default_factory=deque)
    outbox: deque = field(default_factory=deque)
    said: list = field(default_factory=list)
    held: dict = field(default_factory=dict)
    streams: set = field(default_factory=set)
    is_connected: bool = True
    is_alive: bool = True

    def say(self, message):
        self.outbox.append(message)

    def running(self):
        """The first chunk of each lane."""
        return list({held.order.lane: held for held in reversed(self.held.values())}.values())

    def finish(self, held, count, seconds_each=0.001, n_failed=0, is_last=True):
        self.say(
            m.Done(
                held.order.chunk, held.n_done, held.n_done + count, n_failed, count * seconds_each, is_last
            )
        )
        held.n_done += count
        if is_last:
            del self.held[held.order.chunk]

    def abort(self, held, cause, seconds=0):
        self.say(m.Aborted(held.order.chunk, held.n_done, cause, "died", seconds))
        del self.held[held.order.chunk]

    def obey(self, message, parts):
        match message:
            case m.Open():
                self.streams.add(message.stream)
            case m.Close():
                assert all(held.order.stream != message.stream for held in self.held.values())
                self.streams.remove(message.stream)
            case m.Run():
                assert message.stream in self.streams
                self.held[message.chunk] = Held(message, int(parts[0]), message.count)
            case m.Recall() if held := self.held.get(message.chunk):
                if held in self.running() and message.start <= held.n_done < min(message.stop, held.count):
                    self.abort(held, "killed")
                else:
                    self.finish(held, 0)
            case m.Leave() if self.is_alive:
                self.leave(message.reason)

    def leave(self, reason, ran_s=0):
        self.say(m.Leaving(reason))
        for held in self.running():
            if held.n_done < held.count:
                self.abort(held, "interrupted", ran_s)
        self.held.clear()
        self.say(m.Left(reason))
        self.is_alive = False


class World:
    def __init__(self, **policy):
        self.policy = Policy(**{"ordinary": Shape(cores=2), "max_jobs": 3, "lease_s": 30} | policy)
        self.state = MasterState(self.policy)
        self.books = self.state.books
        self.now = 0.0
        self.ids = itertools.count(1)
        self.specs, self.offered = {}, Counter()
        self.outcomes = {}
        self.sent = Counter()
        self.cuts = deque()
        self.closed, self.broken = set(), {}
        self.queued, self.submitted = {}, []
        self.workers = {}
        self.events = []

    def open(self, n_calls=0, needs=None, job=None, **spec):
        stream = next(self.ids)
        spec = {"label": f"f{stream}", "is_special": job is not None} | spec
        self.specs[stream] = m.Spec(needs=needs or Shape(cores=1), job=job or self.policy.ordinary, **spec)
        self.state.from_front(m.Open(stream, self.specs[stream]))
        self.offer(stream, n_calls)
        return stream

    def offer(self, stream, count):
        self.offered[stream] += count
        self.front(m.Offer(stream, self.offered[stream]))

    def front(self, message, parts=()):
        self.state.from_front(message, parts)
        self.act()

    def wait(self, seconds):
        self.now += seconds
        self.state.at(self.now)
        self.act()

    def act(self):
        for action in self.state.actions():
            match action:
                case ToFront(message):
                    self._to_front(message)
                case ToWorker(worker, message, parts):
                    self.workers[worker].inbox.append((message, parts))
                case SubmitJobs(first, count, shape):
                    numbers = range(first, first + count)
                    self.queued.update(dict.fromkeys(numbers, shape))
                    self.submitted += [shape] * count
                    self.state.fleet.submitted(numbers, list(map(str, numbers)))
                case CancelJob(job):
                    self.queued.pop(job, None)
                case InspectJob(job, reason):
                    self.state.fleet.polled({job: JobStatus("ended", reason)}, {})
                case Forget(worker):
                    self.workers[worker].is_alive = False
                    self.workers[worker].held.clear()

    def _to_front(self, message):
        match message:
            case m.Cut():
                self.cuts.append(message)
            case m.Settled() | m.Failed():
                assert message.stream not in self.closed
                for number in range(message.start, message.stop):
                    assert (message.stream, number) not in self.outcomes, "delivered twice"
                    self.outcomes[message.stream, number] = getattr(message, "error", "ok")
            case m.Closed():
                self.closed.add(message.stream)
            case m.Broken():
                self.broken[message.stream] = message
            case m.Note():
                self.events.append(message.event)

    def fill(self, most=m.MAX_CHUNK):
        cut = self.cuts.popleft()
        self.front(m.Filled(cut.chunk, min(most, cut.stop - cut.start)), [b"%d" % cut.start])

    def start(self, job):
        worker = FakeWorker(next(self.ids), job)
        self.workers[worker.id] = worker
        shape = self.queued.pop(job)
        join = m.Join(protocol=1, python=(3, 0), executable="", worker=worker.id, job=job, gpus=shape.gpus)
        assert self.state.fleet.join(join) == ""
        self.act()
        return worker

    def exchange(self, worker):
        while worker.is_connected and worker.inbox:
            message, parts = worker.inbox.popleft()
            if worker.is_alive:
                worker.obey(message, parts)
        while worker.is_connected and worker.outbox:
            worker.said.append(message := worker.outbox.popleft())
            self.state.from_worker(worker.id, message)
            self.act()

    def flow(self):
        """Answer every cut and pass every message, until all is quiet."""
        while self.cuts or any(w.is_connected and (w.inbox or w.outbox) for w in self.workers.values()):
            while self.cuts:
                self.fill()
            for worker in list(self.workers.values()):
                self.exchange(worker)

    def end_job(self, job, **status):
        self.queued.pop(job, None)
        for worker in self.workers.values():
            if worker.job == job:
                worker.is_alive = False
                worker.held.clear()
                worker.outbox.clear()
        self.state.fleet.polled({job: JobStatus("ended", **status)}, {job: "the log"})
        self.act()

    def live(self):
        return [worker for worker in self.workers.values() if worker.is_alive]
