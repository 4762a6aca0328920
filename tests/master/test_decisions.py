"""Chunk sizes, scaling and leases, against a clock that is told."""

import heapq
import itertools

import pytest

from farmcore.master.pace import Pace, budget_s
from farmcore.resources import Shape
from farmcore.schedulers import JobStatus
from farmcore.wire import messages as m
from tests.master.world import World


def simulate(world, seconds_of, start_s=0):
    """Run until the work is done, each call taking `seconds_of(stream)`. Returns the core time held and used."""
    ends, timed, ready_at, held_s, used_s = [], set(), {}, 0, 0
    while any(stream.backlog or stream.chunks for stream in world.books.streams.values()):
        for job in list(world.queued):
            if job in world.queued and ready_at.setdefault(job, world.now + start_s) <= world.now:
                world.start(job)
        world.flow()
        for worker in world.live():
            for held in worker.running():
                if held.order.chunk not in timed:
                    timed.add(held.order.chunk)
                    seconds = held.count * seconds_of(held.order.stream)
                    used_s += seconds * world.specs[held.order.stream].needs.cores
                    heapq.heappush(ends, (world.now + seconds, held.order.chunk, worker, held))
        step = min(0.25, ends[0][0] - world.now) if ends else 0.25
        held_s += step * sum(worker.granted.cores for worker in world.books.workers.values())
        world.wait(step)
        while ends and ends[0][0] <= world.now + 1e-9:
            _, chunk, worker, held = heapq.heappop(ends)
            if chunk in worker.held:
                worker.finish(held, held.count, seconds_of(held.order.stream))
        world.flow()
        assert world.now < 1e5
    return held_s, used_s


def test_chunks_start_at_one_grow_to_the_budget_and_shrink_at_the_tail():
    pace, budget = Pace(), budget_s(2, 0)
    assert pace.chunk_size(budget, 10**6, 2) == 1
    pace.observe(1, 1e-4, 10)
    assert pace.chunk_size(budget, 10**6, 2) == pytest.approx(budget / 1e-4, abs=1)
    assert pace.chunk_size(budget, 100, 2) == 25
    assert pace.chunk_size(budget_s(1000, 0), 10**9, 1000) > 10 * pace.chunk_size(budget, 10**9, 2)
    pace.observe(1, 1e-4, m.CHUNK_BYTES // 4)
    assert pace.chunk_size(budget, 10**6, 2) == 4


@pytest.mark.parametrize(("call_s", "most_held"), [(0.001, 2), (5, 1)])
def test_only_short_calls_are_prefetched(call_s, most_held):
    world = World(ordinary=Shape(cores=1), max_jobs=1)
    world.open(1000)
    worker = world.start(1)
    for _ in range(3):
        world.flow()
        worker.finish(held := worker.running()[0], held.count, call_s)
    world.flow()
    assert len(worker.held) == most_held


@pytest.mark.parametrize(("call_s", "fewest", "most"), [(0.01, 1, 8), (3600, 200, 200)])
def test_short_calls_share_a_few_jobs_and_long_ones_go_wide(call_s, fewest, most):
    world = World(ordinary=Shape(cores=1), max_jobs=200)
    world.open(200 if call_s > 1 else 2000)
    for _ in range(480 if call_s > 1 else 0):
        for job in list(world.queued):
            world.start(job)
        world.flow()
        world.wait(0.25)
    if call_s < 1:
        simulate(world, lambda _: call_s, start_s=3)
    assert fewest <= len(world.submitted) <= most


@pytest.mark.parametrize("queue_s", [1, 50])
def test_neither_cold_first_calls_nor_a_wait_in_the_queue_floods_it(queue_s):
    world, n_started = World(ordinary=Shape(cores=1), max_jobs=500), itertools.count()
    world.open(600)
    simulate(world, lambda _: 2 if next(n_started) < 8 else 0.005, start_s=queue_s)
    assert len(world.submitted) <= 12


def test_jobs_keep_their_place_in_a_long_queue_when_the_first_starts():
    world = World(ordinary=Shape(cores=1), max_jobs=100, idle_timeout_s=5)
    world.open(1000)
    for second in range(330):
        if second == 300:
            world.start(min(world.queued))
        world.flow()
        world.wait(1)
    assert len(world.submitted) == 100 and len(world.queued) == 99


@pytest.mark.parametrize("large_cores", [3, 8])
def test_a_mix_of_large_and_tiny_calls_keeps_the_cores_busy(large_cores):
    world = World(ordinary=Shape(cores=8), max_jobs=2)
    large = world.open(60, Shape(cores=large_cores))
    world.open(3000)
    held_s, used_s = simulate(world, lambda stream: 5 if stream == large else 0.2)
    assert used_s / held_s > 0.85 and set(world.outcomes.values()) == {"ok"}


def test_small_calls_do_not_keep_a_gpu_job_alive():
    world, gpu = World(max_jobs=2, idle_timeout_s=5), Shape(cores=1, gpus=1)
    first = world.open(1, gpu, gpu._replace(cores=4))
    world.open(3000)
    simulate(world, lambda stream: 1 if stream == first else 0.1)
    assert [job.pool.shape.gpus for job in world.books.jobs.values()] == [0, 0]
    assert world.submitted.count(gpu._replace(cores=4)) == 1


def test_calls_of_different_queues_never_share_a_job():
    world = World()
    other = world.open(50, job=Shape(cores=2, queue="other"), is_special=False)
    world.open(50)
    simulate(world, lambda _: 0.1)
    shapes = dict(enumerate(world.submitted, 1))
    assert all((s == other) == bool(shapes[w.job].queue) for w in world.workers.values() for s in w.streams)


def test_work_of_unknown_length_does_not_go_to_a_job_past_half_its_time():
    world = World(ordinary=Shape(cores=1, walltime_s=1000), max_jobs=1, idle_timeout_s=1e6)
    world.open(1)
    simulate(world, lambda _: 1)
    world.wait(600)
    world.open(1)
    simulate(world, lambda _: 1)
    assert len(world.submitted) == 2 and len(world.workers[2].streams) == 1


@pytest.mark.parametrize("call_s", [3, 80, 170])
def test_no_call_is_cut_by_the_end_of_a_job(call_s):
    world, n_calls = World(ordinary=Shape(cores=1, walltime_s=400), max_jobs=2), 2400 // call_s
    world.open(n_calls)
    _, started_s = simulate(world, lambda _: call_s)
    assert started_s == n_calls * call_s and len(world.submitted) > 6
    assert list(world.outcomes.values()) == ["ok"] * n_calls


def test_a_call_outlasts_every_job_even_if_its_imports_take_half_the_time():
    world = World(ordinary=Shape(cores=1, walltime_s=100), max_jobs=1)
    stream = world.open(1, retries=1)
    for job in (1, 2):
        worker = world.start(job)
        world.flow()
        world.wait(94)
        worker.leave("its job's time is up", ran_s=47)
        world.flow()
    assert "outlasts every job" in world.broken[stream].text


def test_the_time_limit_is_learned_from_the_scheduler():
    world = World(ordinary=Shape(cores=1), max_jobs=1)
    world.open(2)
    worker = world.start(1)
    world.state.fleet.polled({1: JobStatus("running", seconds_left=100)}, {})
    world.flow()
    world.wait(60)
    worker.finish(worker.running()[0], 1, 60)
    world.flow()
    world.wait(1)
    world.flow()
    assert not worker.is_alive and len(world.outcomes) == 1 and len(world.submitted) == 2


def test_calls_move_only_after_the_lease_and_not_while_the_job_is_suspended():
    world = World(max_jobs=1)
    stream = world.open(1)
    worker = world.start(1)
    world.flow()
    world.state.fleet.cut_off(world.books.workers[worker.id])
    world.state.fleet.polled({1: JobStatus("suspended")}, {})
    world.wait(1e4)
    world.state.fleet.polled({1: JobStatus("running")}, {})
    world.wait(29)
    world.state.fleet.stalled(100)
    world.wait(100)
    assert worker.is_alive and not world.books.streams[stream].backlog
    world.state.fleet.polled({1: JobStatus("running")}, {})
    world.wait(2)
    assert not worker.is_alive and world.books.streams[stream].backlog == 1


def test_an_out_of_memory_job_is_named_as_such():
    world = World(ordinary=Shape(cores=1, memory_bytes=4 << 30))
    world.open(1)
    world.start(1)
    world.flow()
    world.end_job(1, reason="OUT_OF_MEMORY", cause="memory")
    assert any("out of memory, with 4 GB requested" in event.text for event in world.events)


def test_pending_jobs_are_no_failure_and_go_when_the_work_is_done_without_them():
    world = World(ordinary=Shape(cores=1))
    world.open(3)
    world.state.fleet.polled(dict.fromkeys([1, 2, 3], JobStatus("pending", "Priority")), {})
    world.wait(1e5)
    assert not world.broken and world.books.status().reasons == {"Priority": 3}
    worker = world.start(1)
    for _ in range(3):
        world.flow()
        worker.finish(worker.running()[0], 1, 5)
    for _ in range(3):
        world.flow()
        world.wait(40)
    assert not world.queued and not world.books.jobs


def test_repeated_start_failures_stop_the_work():
    world = World(max_jobs=1)
    stream = world.open(5)
    for job in (1, 2, 3):
        assert not world.broken
        world.end_job(job, reason="NODE_FAIL", cause="node")
        world.wait(2)
    assert world.broken[stream].error == "StartupError" and "the log" in world.broken[stream].text


def test_no_job_is_kept_for_a_front_end_that_is_away():
    world = World()
    world.open(100)
    world.start(1)
    world.front(m.Away(True))
    world.cuts.clear()
    for _ in range(3):
        world.wait(61)
        world.flow()
    assert not world.books.jobs
    world.front(m.Away(False))
    world.wait(1)
    simulate(world, lambda _: 0.1)
    assert len(world.outcomes) == 100


def test_a_crash_in_a_rough_chunk_is_charged_to_its_call_alone():
    world = World(ordinary=Shape(cores=1), max_jobs=1)
    stream, culprit, n_crashes = world.open(200_000, retries=1), 100_000, 0
    worker = world.start(*world.queued)
    world.flow()
    while worker.held:
        held = worker.running()[0]
        if 0 <= (position := culprit - held.start) < held.count:
            assert held.order.is_rough == (n_crashes == 0)
            n_crashes += 1
            noted = position - position % m.STRIDE if held.order.is_rough else position
            worker.say(m.Aborted(held.order.chunk, noted, "crash", "died"))
            del worker.held[held.order.chunk]
        else:
            worker.finish(held, held.count, 1e-7)
        world.flow()
    assert n_crashes == 2 and len(world.outcomes) == 200_000
    assert {key: outcome for key, outcome in world.outcomes.items() if outcome != "ok"} == {
        (stream, culprit): "CallCrashed"
    }
