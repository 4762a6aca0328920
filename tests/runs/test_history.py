import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from farmcore.runs import historian
from farmcore.runs.usage import describe_usage
from tests.monitoring.simulated import GB, Story


@given(st.lists(st.tuples(st.floats(1e-12, 1e5), st.sampled_from("abc"), st.integers(1, 10**6)), max_size=30))
def test_widening_bins_loses_nothing(chunks):
    story, now = Story(), 0
    story.join(0, 1)
    for seconds, label, count in chunks:
        story.calls(now := now + seconds, 1, label, count, 0, seconds, 2)
    (worker,) = story.history.workers()
    assert len(worker.cells) <= historian.MAX_BINS
    assert sum(cell.finished_s for cell in worker.cells.values()) == pytest.approx(2 * now)
    for label in story.history.labels:
        count = sum(count for _, name, count in chunks if name == label.name)
        assert sum(label.done_by_bin.values()) == sum(label.durations.values()) == label.n_done == count


def test_a_bin_is_labelled_with_the_work_that_took_most_of_it():
    story = Story()
    story.join(0, 1)
    for now, label, seconds in [(1, "short", 1), (6, "long", 5), (7, "short", 1)]:
        story.calls(now, 1, label, 1, 0, seconds, 1)
    story.advance(10**5)
    (cell,) = next(story.history.workers()).cells.values()
    assert story.history.labels[cell.label].name == "long"


def test_an_endless_run_has_a_bounded_record_and_exact_totals(monkeypatch):
    monkeypatch.setattr(historian, "MAX_JOBS", 50)
    story, sizes = Story(), []
    for n in range(2000):
        story.submit(100 * n, n)
        story.join(100 * n + 10, n)
        story.calls(100 * n + 50, n, f"rule {n}", 7, 1, 40, 4)
        story.tell(100 * n + 50, "call_failed", label="a", type="E", message=str(n), traceback="x" * 10**4)
        story.leave(100 * n + 60, n, "worker_lost")
        if n % 1000 == 999:
            sizes.append(len(msgspec.msgpack.encode(story.history)))
    assert sizes[1] < 1.01 * sizes[0] < 10**6
    totals = story.history.totals()
    assert (totals.n_jobs, totals.n_lost, totals.wait_s) == (2000, 2000, 20_000)
    assert (totals.held_s, totals.used_s) == (2000 * 200, 2000 * 160)
    assert sum(label.n_done for label in story.history.labels) == 14_000


def test_many_workers_get_wider_bins(monkeypatch):
    monkeypatch.setattr(historian, "MAX_CELLS", 5000)
    story = Story()
    for n in range(100):
        story.join(0, n)
    for n in range(100):
        story.calls(500, n, "fit", 1, 0, 500, 1)
    assert sum(len(worker.cells) for worker in story.history.workers()) < 5500


def test_a_long_call_counts_while_it_runs_and_only_once():
    story = Story()
    story.join(0, 1)
    for now in range(101):
        story.sample(now, 1, busy_cores=3)
    assert story.history.totals().used_s == 300
    story.calls(101, 1, "fit", 1, 0, 101, 3)
    assert story.history.totals().used_s == 303


def usage(length=3600, busy=0.9, peak_gb=8, wait=30, call_cores=1, cpu=1, end="worker_left", **request):
    story = Story()
    story.submit(0, 1, **request)
    story.join(wait, 1)
    story.calls(wait + length, 1, "fit", 1000, 0, 4 * length * busy / call_cores, call_cores)
    story.sample(wait + length, 1, peak_memory_bytes=int(peak_gb * GB), cpu_s=4 * length * busy * cpu)
    story.leave(wait + length, 1, end)
    story.advance(10**6)
    return describe_usage(story.history).split("\nAdvice: ")


def test_a_well_sized_run_gets_figures_and_no_advice():
    assert usage() == [
        "4.0 core-hours held by 1 job, 3.6 used (90%); queue wait 30 s; peak memory 8 GB of 16 GB requested."
    ]


def test_without_a_queue_there_is_no_wait_and_no_advice():
    story = Story(is_queued=False)
    story.submit(0, 1)
    story.join(100, 1)
    story.tell(900, "worker_left", 1, peak_memory_bytes=GB)
    expected = "1.0 core-hours held by 1 job, 0.0 used (0%); peak memory 1 GB of 16 GB available."
    assert describe_usage(story.history) == expected


@pytest.mark.parametrize(
    ("run", "advice"),
    [
        ({"peak_gb": 1.1}, "2 GB of memory would do for the jobs that asked for 16 GB."),
        ({"peak_gb": 15.2}, "A worker reached 95% of its 16 GB: ask for more memory."),
        (
            {"busy": 0.2, "peak_gb": 1},
            "Cores had no call 80% of the time: lower max_jobs, cores or idle_timeout.",
        ),
        (
            {"call_cores": 4, "cpu": 0.25},
            "Calls kept 1.0 of their 4 cores busy: ask for fewer cores per call.",
        ),
        (
            {"walltime_s": 86400, "wait": 600},
            "No job ran over 1 h of its 24 h: a shorter walltime may start sooner.",
        ),
    ],
)
def test_advice_follows_from_the_figures(run, advice):
    assert usage(**run)[1:] == [advice]


@pytest.mark.parametrize(
    "run",
    [
        {"peak_gb": 1, "length": 20, "busy": 0.1},
        {"peak_gb": 1, "end": "worker_lost"},
        {"peak_gb": 1, "memory_bytes": 0},
        {"peak_gb": 0.1, "memory_bytes": GB},
        {"peak_gb": 0},
        {"cpu": 0.1},
        {"walltime_s": 86400, "wait": 5},
    ],
)
def test_no_advice_without_evidence(run):
    assert len(usage(**run)) == 1
