"""`run`: results, errors, the summary, inputs, types and seeds."""

import asyncio
import gc
import operator
import pickle
import random
import time
import warnings
from dataclasses import dataclass

import numpy
import pandas
import pytest

from farmcore import (
    NOT_RUN,
    CallsFailed,
    FarmWarning,
    Resources,
    Summary,
    TransferError,
    current_call,
    read_checkpoint,
)
from tests.support import lines_of, of_kind, record_events, wait_until

GENERATOR = numpy.random.default_rng(1)


@dataclass
class Point:
    x: int


@pytest.mark.parametrize("n", [1, 7, 200_000])
def test_results_are_in_input_order(any_farm, n):
    results = any_farm.run(operator.add, range(n), (1 for _ in range(n)))
    assert results == list(range(1, n + 1)) and not results.errors
    assert (results.summary.n_calls, results.summary.n_not_run) == (n, 0)


def test_objects_come_back_as_their_own_class(any_farm):
    assert any_farm.run(lambda p: Point(-p.x), map(Point, range(5000))) == [Point(-i) for i in range(5000)]


def test_large_arguments_and_results_arrive_whole_and_writable(any_farm):
    arrays = [numpy.arange(n, dtype="f8") for n in (3, 10_000, 3_000_000)]
    results = any_farm.run(lambda a: numpy.negative(a, out=a), arrays)
    for array, result in zip(arrays, results, strict=True):
        assert array[-1] > 0 and (result == -array).all() and result.flags.aligned and result.flags.writeable


@pytest.mark.parametrize("scheduler", ["local", "serial"])
def test_stop_raises_with_all_that_finished(new_farm, scheduler):
    farm = new_farm(scheduler=scheduler, cores=1)  # a second slot might be any way ahead or behind
    with pytest.raises(CallsFailed, match="call 3000: ZeroDivisionError") as caught:
        farm.run(lambda x: 1 / (3000 - x), range(2_000_000))
    results = caught.value.results
    assert list(results.errors) == [3000] and isinstance(caught.value.__cause__, ZeroDivisionError)
    assert results[0] == 1 / 3000 and results[-1] is NOT_RUN
    assert results.summary.n_not_run == sum(value is NOT_RUN for value in results) > 1_000_000


def test_stop_reports_at_once_starts_nothing_more_and_takes_in_what_runs(farm, tmp_path):
    def step(i):
        (tmp_path / f"started-{i}").touch()
        if i == 1:
            wait_until((tmp_path / "started-0").exists)
            raise KeyError("early")
        wait_until((tmp_path / "reported").exists)
        return i

    stop = farm.subscribe(
        lambda e: e.kind == "warning" and "early" in e.text and (tmp_path / "reported").touch()
    )
    with pytest.raises(CallsFailed) as caught:
        farm.run(step, range(50))
    stop()
    assert caught.value.results[0] == 0 and caught.value.results.summary.n_not_run == 48
    assert len(list(tmp_path.glob("started-*"))) == 2


def test_collect_counts_everything_keeps_little_and_warns_once(any_farm):
    def step(i):
        if i % 3 == 0:
            warnings.warn("same" if i < 600 else f"warning {i}", stacklevel=1)
        if i % 2:
            raise ValueError("same" if i < 600 else f"error {i}")
        return i

    gc.collect()  # or what earlier tests have left open may warn in the middle of the run
    with pytest.warns(FarmWarning) as caught:
        results = any_farm.run(step, range(30_000), on_error="collect")
    summary = results.summary
    assert len(caught) == 1 and caught[0].filename == __file__
    assert (summary.n_errors, summary.n_warnings, summary.n_not_run) == (15_000, 10_000, 0)
    assert list(results.errors) == list(range(1, 30_000, 2)) and results[3] is results.errors[3]
    assert results[::2] == list(range(0, 30_000, 2))
    assert len(summary.errors) == len(summary.warnings) == 50
    first = summary.errors[0]
    assert (first.index, first.count, first.message) == (1, 300, "same") and "in step" in first.traceback
    assert (summary.warnings[0].index, summary.warnings[0].count) == (0, 200)
    assert str(summary).index("Errors:") < str(summary).index("Warnings:")


def test_a_million_failures_cost_the_summary_no_more_than_fifty():
    def size(n):
        summary = Summary()
        for i in range(n):
            summary.add_error(i, i, ValueError(i))
        assert summary.n_errors == n
        return len(pickle.dumps(summary))

    assert size(1_000_000) <= size(50) + 8


def test_stop_iteration_and_system_exit_are_errors_like_any_other(farm):
    def step(i):
        if i in (7000, 9000):
            raise StopIteration if i == 7000 else SystemExit(1)
        return i

    with pytest.warns(FarmWarning):
        results = farm.run(step, range(10_000), on_error="collect")
    assert {i: type(e) for i, e in results.errors.items()} == {7000: StopIteration, 9000: SystemExit}
    assert results[-1] == 9999


def test_common_data_is_as_it_was_and_read_only(any_farm):
    big, small = numpy.ones(500_000), numpy.ones(3)
    options = any_farm.options(common={"big": big, "small": small})
    big[:] = small[:] = 5
    assert options.run(lambda i, big, small: big[i] + small[i], range(3)) == [2, 2, 2]
    for name in ("big", "small"):
        with pytest.raises(ValueError, match="read-only"):
            options.submit(lambda name, **arrays: arrays[name].fill(0), name).result()


def test_common_data_is_one_copy_on_a_worker_and_is_dropped_when_unused(new_farm):
    def shared_files(*_, **__):
        time.sleep(0.05)
        with open("/proc/self/maps") as maps:
            shared = [line.replace("-", " ", 1).split() for line in maps if "memfd:hpcfarm" in line]
        return {
            inode for start, end, _, _, _, inode, *_ in shared if int(end, 16) - int(start, 16) >= 8_000_000
        }

    farm = new_farm(cores=3)
    options = farm.options(common={"data": numpy.ones(1_000_000)})
    seen = [*options.run(shared_files, range(20)), *options.run(shared_files, range(20))]
    assert len(set.union(*seen)) == 1
    del options
    wait_until(lambda: not farm.submit(shared_files).result())


def test_very_large_common_data_warns_and_too_much_is_refused(new_farm):
    farm = new_farm(memory="400MB")
    events = record_events(farm)
    with (
        pytest.warns(FarmWarning, match="common is 501 MB"),
        pytest.raises(ValueError, match=r"501 MB.* 400 MB"),
    ):
        farm.run(lambda x, data: x, [1], common={"data": numpy.zeros(501 << 20, "u1")})
    farm.shutdown()
    assert not of_kind(events, "job_submitted")


def test_rows_and_names(any_farm):
    def describe(a, b, c=0):
        return type(a).__name__, a + b + c

    frame = pandas.DataFrame({"a": [1, 2], "b": [0.5, 1.5]}, index=[9, 8])
    results = any_farm.run(describe, rows=frame, names=["x", "y"], common={"c": 10})
    assert results.as_dict() == {"x": ("int", 11.5), "y": ("int", 13.5)} and results["y"] == results[1]
    assert any_farm.run(describe, [1, 2], rows=[{"b": 1}, {"b": 1, "c": 1}]) == [("int", 2), ("int", 4)]
    with pytest.raises(CallsFailed, match="call 'y': TypeError"):
        any_farm.run(describe, rows=[{"a": 1, "b": 1}, {"a": 1, "b": None}], names="xy")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([[1, 2], [1]], {}, "iterable 1 has 2, iterable 2 has 1"),
        ([[1], [1]], {"names": "ab"}, "names has 2"),
        ([[1, 2], [1, 2]], {"names": "aa"}, "'a' comes more than once"),
        ([], {"rows": [{"a": 1, "b": 1}, {"a": 1, "bb": 2}]}, "unexpected keyword argument 'bb'"),
        ([[1]], {}, "missing a required argument: 'b'"),
        ([], {"rows": [{"a": 1, "b": 1}], "common": {"b": 1}}, "both in rows and in common"),
        ([pandas.DataFrame({"a": [1]})], {}, "rows=frame"),
        ([[1], [1]], {"retry": 1}, "Did you mean 'retries'"),
        ([[1], [1]], {"on_error": "skip"}, "on_error='skip'"),
        ([[1]], {"common": {"b": GENERATOR}}, r"common\['b'\] is a random generator"),
    ],
)
def test_wrong_input_is_refused_before_any_job(new_farm, arguments, options, message):
    farm = new_farm()
    with pytest.raises((TypeError, ValueError), match=message):
        farm.run(lambda a, b: a, *arguments, **options)
    assert not farm.status().folder


def test_dtype_gives_one_array_with_failures_masked(any_farm):
    results = any_farm.run(operator.neg, range(10_000), dtype="i4")
    assert numpy.asarray(results).dtype == "i4" and (results.values == -numpy.arange(10_000)).all()
    assert any_farm.run(lambda i: [i, 2 * i], range(3), dtype=(float, 2)).values.tolist() == [
        [0, 0],
        [1, 2],
        [2, 4],
    ]
    with pytest.warns(FarmWarning):
        results = any_farm.run(
            eval, ["1", "1.5", "None", "2**40", "1/0", "'3'", "4.0"], dtype="i4", on_error="collect"
        )
    assert results.values.tolist() == [1, None, None, None, None, None, 4]
    assert "1.5 does not fit dtype int32" in str(results.errors[1])
    with pytest.raises(ValueError, match="no result"):
        numpy.asarray(results)


def draw(_):
    call = current_call()
    return random.random(), numpy.random.random(), call.rng.random(), call.random.random()


def test_a_seed_gives_the_same_streams_whatever_the_chunks_and_workers(farm, new_farm):
    state = random.getstate()
    serial = new_farm(scheduler="serial").run(draw, range(600), seed=5)
    assert random.getstate() == state
    assert serial == farm.run(draw, range(600), seed=5) == farm.run(draw, range(600), seed=5, chunk_size=7)
    assert serial == list(farm.map(draw, range(600), seed=5))
    other = farm.run(draw, range(600), seed=6)
    assert len({x for draws in (*serial, *other) for x in draws}) == 2 * 4 * 600


def test_unseeded_slots_never_share_a_stream(farm):
    gauss = random.gauss  # a method of the hidden generator, which must not be copied

    def unseeded(i):
        return *draw(i), gauss(0, 1)

    farm.run(draw, [0], seed=1)
    runs = [farm.run(unseeded, range(200), chunk_size=5) for _ in range(2)]
    assert len({x for results in runs for draws in results for x in draws}) == 2 * 5 * 200


def test_a_global_generator_is_refused_by_name(farm):
    with pytest.raises(ValueError, match="global 'GENERATOR'"):
        farm.submit(lambda: GENERATOR.random())
    with pytest.raises(ValueError, match="default argument"):
        farm.run(lambda x, rng=GENERATOR: rng.random(), [1])


def test_until_feeds_results_back_with_a_stream_for_each_round(any_farm):
    def advance(state, step):
        return [*state, (current_call().round, step, random.random())]

    def run():
        return any_farm.run(advance, [[], []], [1, 2], until=lambda s: len(s) == 2 + s[0][1], seed=1)

    results = run()
    assert [[round for round, _, _ in state] for state in results] == [[0, 1, 2], [0, 1, 2, 3]]
    assert len({x for state in results for _, _, x in state}) == 7 and results == run()


def test_a_checkpoint_redoes_only_missing_and_failed_calls_and_rounds(any_farm, tmp_path):
    def step(n):
        if n == 13 and not (tmp_path / "mended").exists():
            raise ValueError
        with open(tmp_path / "log", "a") as log:
            print(n, file=log)
        return n + 1

    def run():
        return any_farm.run(step, [0, 10, 20], until=lambda n: n % 5 == 0, checkpoint=tmp_path / "cp")

    with pytest.raises(CallsFailed):
        run()
    assert read_checkpoint(tmp_path / "cp")[1] is NOT_RUN
    (tmp_path / "mended").touch()
    assert run() == run() == [5, 15, 25]
    assert sorted(map(int, lines_of(tmp_path / "log"))) == [n + k for n in (0, 10, 20) for k in range(5)]


@pytest.mark.parametrize(
    "show",
    [
        lambda i, flat, array, point: flat,
        lambda i, flat, array, point: array[:1],
        lambda i, flat, array, point: array[0],
        lambda i, flat, array, point: point,
        lambda i, flat, array, point: (i, flat),
        lambda i, flat, array, point: {"flat": flat} if i % 1000 > 990 else None,
    ],
    ids=["list", "view", "scalar", "record", "nested", "seldom"],
)
def test_a_reused_result_buffer_gives_each_calls_own_value(any_farm, show):
    flat, array, point = [0], numpy.zeros(1, int), Point(0)

    def fill(i):
        flat[0] = array[0] = point.x = i
        return show(i, flat, array, point)

    expected = [show(i, [i], numpy.array([i]), Point(i)) for i in range(10_000)]
    assert any_farm.run(fill, range(10_000)) == expected


def test_serial_keeps_the_slow_calls_that_finished_among_quick_ones(new_farm):
    def step(i):
        if i == 50_003:
            raise KeyboardInterrupt
        return time.sleep(0.1) if i >= 50_000 else i

    with pytest.raises(KeyboardInterrupt) as caught:
        new_farm(scheduler="serial").run(step, range(200_000))
    assert caught.value.results[49_999:50_004] == [49_999, None, None, None, NOT_RUN]


def test_values_from_arrays_work_as_options(farm):
    options = {"retries": 10**20, "chunk_size": numpy.int64(2), "label": "caf\udce9", "seed": numpy.int8(1)}
    assert farm.run(abs, [-1], needs=Resources(cores=numpy.int64(1), account=numpy.str_("a")), **options) == [
        1
    ]


def test_common_slips_are_named_with_their_remedy(new_farm):
    farm = new_farm()

    def lazy(x):
        yield x

    for slip, remedy in [
        (lambda: farm.run(pow, [1], exp=2), r"common=\{'exp'"),
        (lambda: farm.run(abs, [1], cores=2), r"needs=Resources\(cores="),
        (lambda: farm.map(abs, [1], checkpoint="cp"), "an option of run alone"),
        (lambda: farm.run(abs, 5), "5 is not iterable"),
        (lambda: farm.submit(lazy, 1), "generator or async"),
        (lambda: farm.run(abs, [1], until=asyncio.Event().wait), "until is a generator or async"),
        (lambda: farm.run(lambda x: farm.submit(abs, x), [1]), "cannot be sent to its own workers"),
    ]:
        with pytest.raises((TypeError, TransferError), match=remedy):
            slip()
    assert not farm.status().folder
