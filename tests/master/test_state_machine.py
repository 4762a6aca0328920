"""Any order of joins, losses, reconnects, cancels and late or repeated messages keeps every call accounted for."""

from collections import Counter

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from farmcore.resources import Shape
from farmcore.schedulers import JobStatus
from farmcore.wire import messages as m
from tests.master.world import World

PICK = st.integers(0, 1000)
NEEDS = [(Shape(cores=1), False), (Shape(cores=2), False), (Shape(cores=3, gpus=1), True)]


def pick(things, n):
    things = list(things)
    return things[n % len(things)] if things else None


class Master(RuleBasedStateMachine):
    @initialize(walltime=st.sampled_from([0, 200]), is_queued=st.booleans(), retries=st.sampled_from([0, 2]))
    def begin(self, walltime, is_queued, retries):
        self.world = world = World(ordinary=Shape(cores=2, walltime_s=walltime), is_queued=is_queued)
        self.started = Counter()
        world.open(40, retries=retries)
        world.start(1)
        world.flow()

    @rule(
        n=st.integers(0, 600),
        needs=st.sampled_from(NEEDS),
        retries=st.integers(0, 2),
        stop_on_error=st.booleans(),
        priority=st.integers(0, 1),
        chunk_size=st.sampled_from([0, 0, 5]),
    )
    def open(self, n, needs, **spec):
        self.world.open(n, needs[0], needs[0] if needs[1] else None, **spec)

    @rule(n=PICK, count=st.integers(1, 30))
    def offer(self, n, count):
        self.world.offer(pick(self.world.specs, n), count)

    @rule(n=PICK, number=st.integers(0, 50))
    def kill(self, n, number):
        self.world.front(m.Kill(pick(self.world.specs, n), number))

    @rule(n=PICK, kill=st.booleans())
    def close(self, n, kill):
        self.world.front(m.Close(pick(self.world.specs, n), kill))

    @precondition(lambda self: self.world.cuts)
    @rule(most=st.sampled_from([1, 3, 10_000]))
    def fill(self, most):
        self.world.fill(most)

    @rule()
    def flow(self):
        self.world.flow()

    @precondition(lambda self: self.world.queued)
    @rule(n=PICK)
    def join(self, n):
        self.world.start(pick(self.world.queued, n))
        self.world.flow()

    @rule(
        n=PICK,
        share=st.sampled_from([0.5, 1, 1]),
        ending=st.sampled_from(["last", "last", "more", "error", "shorten", "crash", "timeout", "results"]),
        is_heard=st.booleans(),
    )
    def work(self, n, share, ending, is_heard):
        found = pick([(worker, held) for worker in self.world.live() for held in worker.running()], n)
        if not found:
            return
        worker, held = found
        count = int((held.count - held.n_done) * share)
        self.started.update(held.calls()[: count + (ending in ("crash", "timeout"))])
        is_last = ending in ("last", "error") or held.n_done + count == held.count
        worker.finish(held, count, n_failed=int(ending == "error" and count > 0), is_last=is_last)
        if not is_last and ending == "shorten":
            held.count = held.n_done + 1
            worker.say(m.Shortened(held.order.chunk, held.count))
        elif not is_last and ending != "more":
            worker.abort(held, ending)
        if is_heard:
            self.world.flow()

    @rule(n=PICK, which=PICK)
    def repeat_an_old_message(self, n, which):
        worker = pick(self.world.workers.values(), n)
        if message := pick(worker.said, which):
            self.world.state.from_worker(worker.id, message)
            self.world.act()

    @rule(n=PICK)
    def cut_or_reconnect(self, n):
        if known := pick(self.world.books.workers.values(), n):
            worker, fleet = self.world.workers[known.id], self.world.state.fleet
            worker.is_connected = not worker.is_connected
            fleet.back(known) if worker.is_connected else fleet.cut_off(known)
            self.world.act()

    @rule(n=PICK)
    def leave(self, n):
        if worker := pick(self.world.live(), n):
            worker.leave("it got SIGTERM")

    @rule(n=PICK, cause=st.sampled_from(["", "walltime", "node"]))
    def end_job(self, n, cause):
        if job := pick(self.world.books.jobs, n):
            self.world.end_job(job, cause=cause)

    @rule(n=PICK, state=st.sampled_from(["running", "suspended"]))
    def poll(self, n, state):
        if job := pick(self.world.books.jobs, n):
            self.world.state.fleet.polled({job: JobStatus(state)}, {})
            self.world.act()

    @rule(seconds=st.sampled_from([0.3, 20, 70]))
    def wait(self, seconds):
        self.world.wait(seconds)

    @invariant()
    def every_call_is_in_exactly_one_place(self):
        world = self.world
        for stream in world.books.streams.values():
            places = [range(span.start, span.stop) for span in stream.spans + stream.choosy]
            assert stream.backlog == sum(map(len, places)) and (stream.rank is None) == (not places)
            places += [
                range(chunk.start + chunk.n_done, chunk.start + chunk.count)
                for chunk in stream.chunks.values()
            ]
            numbers = [n for place in places for n in place] + [
                n for s, n in world.outcomes if s == stream.id
            ]
            assert len(numbers) == len(set(numbers))
            assert stream.is_halted or len(numbers) == world.offered[stream.id]

    @invariant()
    def no_call_is_held_by_two_live_workers(self):
        calls = [
            call for worker in self.world.live() for held in worker.held.values() for call in held.calls()
        ]
        assert len(calls) == len(set(calls))

    @invariant()
    def without_retries_no_call_starts_twice(self):
        assert all(n == 1 or self.world.specs[stream].retries for (stream, _), n in self.started.items())

    @invariant()
    def nothing_is_oversubscribed(self):
        books = self.world.books
        assert len(books.jobs) <= books.policy.max_jobs
        for worker in books.workers.values():
            lanes = worker.lanes.values()
            assert 0 <= worker.free_cores == worker.granted.cores - sum(lane.holds.cores for lane in lanes)
            assert 0 <= worker.free_gpus == worker.granted.gpus - sum(lane.holds.gpus for lane in lanes)
            assert all(1 <= len(lane.chunks) <= 2 for lane in lanes)

    def teardown(self):
        """Once the faults stop, all the work gets done and every job goes."""
        world = getattr(self, "world", None)
        if world is None:
            return
        for known in world.books.workers.values():
            world.workers[known.id].is_connected = True
            world.state.fleet.back(known)
        for _ in range(5000):
            world.state.fleet.polled(
                {n: JobStatus("running") for n, j in world.books.jobs.items() if j.has_joined}, {}
            )
            world.flow()
            for job in list(world.queued):
                if job in world.queued:
                    world.start(job)
            world.flow()
            busy = [(worker, held) for worker in world.live() for held in worker.running()]
            for worker, held in busy:
                worker.finish(held, held.count - held.n_done)
            world.flow()
            world.wait(0.3 if busy else 5)
            if not world.books.jobs and not any(stream.backlog for stream in world.books.streams.values()):
                break
        assert not world.books.jobs and not world.books.chunks and not world.books.workers
        for stream in world.books.streams.values():
            assert not stream.is_closing
            assert stream.is_halted or all(
                (stream.id, n) in world.outcomes for n in range(world.offered[stream.id])
            )


TestMaster = Master.TestCase
TestMaster.settings = settings(
    settings.get_profile("seeded"),
    max_examples=100,
    stateful_step_count=60,
    suppress_health_check=list(HealthCheck),
)
