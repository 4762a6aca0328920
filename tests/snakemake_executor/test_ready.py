from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st
from snakemake.scheduling.greedy import Scheduler, SchedulerSettings

from snakemake_executor_plugin_hpcfarm.ready import ReadyJobs


class Job:
    input = ()

    def __init__(self, priority, **weights):
        self.priority, self.scheduler_resources = priority, {"_nodes": 1, **weights}


def rank(ready):
    for job in ready.newcomers():
        ready.rank(job, (job.priority,), tuple(job.scheduler_resources.items()))


@given(
    st.lists(st.tuples(st.integers(1, 999), st.integers(0, 3), st.integers(0, 3)), unique_by=lambda t: t[0]),
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 6), st.integers(0, 6)), max_size=6),
)
def test_each_round_selects_what_snakemakes_greedy_selector_would(specs, rounds):
    waiting = [Job(priority, db=db, mem_mb=mem) for priority, db, mem in specs]
    greedy = Scheduler(SimpleNamespace(), SchedulerSettings(), None)
    ready = ReadyJobs()
    for nodes, db, mem in rounds:
        ready.update(waiting[::2])
        waiting = waiting[1::2]
        rank(ready)
        free = {"_nodes": nodes, "db": db, "mem_mb": mem}
        taken = ready.take(free, 100)
        assert set(taken) == set(greedy.select_jobs(list(ready), [], free, {}))
        assert taken == sorted(taken, key=lambda job: -job.priority)
        ready -= set(taken)


def test_jobs_that_left_are_not_offered_and_those_that_came_back_are_offered_once():
    gone, back, other = jobs = [Job(3), Job(2), Job(1)]
    ready = ReadyJobs(jobs)
    rank(ready)
    ready -= {gone, back}
    ready.add(back)
    rank(ready)
    assert ready.take({"_nodes": 9}, 9) == [back, other]


def test_a_rebuilt_dag_is_ranked_anew_within_the_rate_limit():
    first, second = jobs = [Job(2), Job(1)]
    ready = ReadyJobs(jobs)
    rank(ready)
    ready.clear()
    first.priority = 0
    ready.update(jobs)
    rank(ready)
    assert ready.take({"_nodes": 9}, 1) == [second]
