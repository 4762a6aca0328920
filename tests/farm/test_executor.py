"""`submit`, `map`, `shell` and `shutdown`, as `concurrent.futures` documents them."""

import asyncio
import concurrent.futures as cf
import gc
import itertools
import logging
import operator
import os
import signal
import subprocess
import time
import traceback
import warnings
from pathlib import Path

import pytest

from farmcore import CallKilled, Farm, current_call
from tests.support import is_gone, lines_of, of_kind, record_events, run_notebook, run_script, wait_until


def wait_for_file(path):
    while not os.path.exists(path):
        time.sleep(0.01)
    return path


def test_submit_returns_a_standard_future(any_farm):
    future = any_farm.submit(divmod, 7, 2)
    assert isinstance(any_farm, cf.Executor) and isinstance(future, cf.Future)
    assert future.result() == (3, 1)
    assert any_farm.submit(int, "ff", base=16).result() == 255


def test_many_submits_keep_their_own_results(any_farm):
    futures = [any_farm.submit(lambda x, k=i % 3: x * k, i) for i in range(1500)]
    assert [future.result() for future in futures] == [i * (i % 3) for i in range(1500)]
    assert len(list(cf.as_completed(futures))) == 1500


def test_a_future_raises_the_calls_own_exception_with_its_traceback(any_farm):
    class Picky(Exception):
        def __init__(self, code, *, why):
            super().__init__(f"{code}: {why}")
            self.code = code

    def fail():
        raise Picky(7, why="no")

    with pytest.raises(Picky, match=r"^7: no$") as caught:
        any_farm.submit(fail).result()
    assert caught.value.code == 7
    shown = "".join(traceback.format_exception(caught.value))
    assert 'raise Picky(7, why="no")' in shown and "test_executor.py" in shown


def test_map_is_in_order_and_stops_at_the_shortest(any_farm):
    assert list(any_farm.map(operator.mul, range(50_000), itertools.repeat(2))) == list(range(0, 100_000, 2))
    assert list(any_farm.map(abs, [])) == []


def test_map_raises_in_the_place_of_the_failed_call(any_farm):
    results = any_farm.map(lambda x: 6 // x, [1, 2, 0, 3])
    assert [next(results), next(results)] == [6, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_runs_everything_even_if_nobody_reads_it(tmp_path):
    with Farm(scheduler="local") as farm:
        farm.map(Path.touch, [tmp_path / str(i) for i in range(30)])
    assert len(list(tmp_path.iterdir())) == 30


def test_buffersize_bounds_how_far_an_endless_input_is_read(any_farm):
    source = itertools.count()
    results = any_farm.map(operator.neg, source, buffersize=500)
    assert list(itertools.islice(results, 20_000)) == [-i for i in range(20_000)]
    results.close()
    assert next(source) <= 20_500


def test_an_error_of_the_input_comes_after_the_results_before_it(farm):
    results = farm.map(abs, (1 // (5 - i) for i in range(9)), buffersize=3)
    assert list(itertools.islice(results, 5)) == [0, 0, 0, 0, 1]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_has_a_timeout(farm, tmp_path):
    with pytest.raises(TimeoutError):
        next(farm.map(wait_for_file, [tmp_path / "go"], timeout=0.05))
    (tmp_path / "go").touch()


def test_a_finished_call_is_not_held_up_by_a_later_one_in_its_chunk(new_farm, tmp_path):
    def step(i):
        with open(tmp_path / "started", "a") as file:
            print(i, file=file)
        return wait_for_file(tmp_path / "go") if i == 50 else i

    farm = new_farm(cores=1)
    cf.wait([farm.submit(step, -1) for _ in range(300)])  # known to be short by now
    futures = [farm.submit(step, i) for i in range(200)]
    wait_until(lambda: "50" in lines_of(tmp_path / "started"))
    finished = list(map(int, lines_of(tmp_path / "started")[300:-1]))  # a slot that stalls hands some back
    assert finished and [futures[i].result(60) for i in finished] == finished
    (tmp_path / "go").touch()
    assert not cf.wait(futures, 60).not_done


def test_calls_do_not_wait_behind_a_long_one_while_a_slot_is_free(farm, tmp_path):
    def step(i):  # call 5000 ends only after every later call has run
        if i == 5000:
            wait_for_file(tmp_path / "5001")
            wait_for_file(tmp_path / "9999")
        elif i in (5001, 9999):
            (tmp_path / str(i)).touch()
        return i

    # With a timeout a slot notes every position. Calls this short might otherwise be split only by the stride.
    assert farm.run(step, range(10_000), call_timeout=600) == list(range(10_000))


def test_a_queued_call_can_be_cancelled_and_a_running_one_killed(new_farm, tmp_path):
    def block():
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        (tmp_path / "pids").write_text(f"{os.getpid()}\n{child.pid}")
        child.wait()

    farm = new_farm(cores=1)
    running = farm.submit(block)
    wait_until(lambda: len(lines_of(tmp_path / "pids")) == 2)
    queued = [farm.submit(Path.touch, tmp_path / name) for name in "abc"]
    assert queued[1].cancel() and not running.cancel() and running.running()
    assert cf.wait([queued[1]], 0).done
    running.kill()
    with pytest.raises(CallKilled):
        running.result()
    cf.wait(queued)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c", "pids"]
    wait_until(lambda: all(is_gone(int(pid)) for pid in lines_of(tmp_path / "pids")))


def test_higher_priority_goes_first(new_farm, tmp_path):
    farm = new_farm(cores=1)
    gate = farm.submit(wait_for_file, tmp_path / "go")
    wait_until(gate.running)
    futures = [farm.options(priority=p).submit(time.monotonic) for p in (1, 3, 2)]
    farm.on_hosts(abs, 1)  # by its answer, the master has heard of all three
    (tmp_path / "go").touch()
    low, high, middle = (future.result() for future in futures)
    assert high < middle < low


def test_threads_and_an_event_loop_share_a_farm(farm):
    with cf.ThreadPoolExecutor(6) as threads:
        runs = threads.map(lambda k: farm.run(operator.mul, range(3000), [k] * 3000), range(6))
        assert [sum(results) for results in runs] == [k * sum(range(3000)) for k in range(6)]
        assert list(threads.map(lambda i: farm.submit(abs, -i).result(), range(300))) == list(range(300))

    async def main():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(farm, pow, i, 2) for i in range(20)))

    assert asyncio.run(main()) == [i * i for i in range(20)]


def test_a_callback_may_submit(any_farm):
    second = cf.Future()
    any_farm.submit(abs, -2).add_done_callback(
        lambda f: second.set_result(any_farm.submit(pow, f.result(), 3))
    )
    assert second.result(60).result() == 8


def test_no_job_starts_before_there_is_work(new_farm):
    farm = new_farm()
    events = record_events(farm)
    assert farm.run(abs, []) == [] and farm.largest().cores >= 1
    farm.shutdown()
    assert not of_kind(events, "job_submitted")


def test_shutdown_finishes_the_work_and_refuses_more():
    farm = Farm(scheduler="local", cores=1)
    futures = [farm.submit(os.getppid) for _ in range(5)]
    farm.shutdown()
    assert all(future.done() for future in futures) and is_gone(futures[0].result())
    with pytest.raises(RuntimeError, match="after shutdown"):
        farm.submit(abs, 1)


def test_shutdown_can_cancel_what_has_not_started(tmp_path):
    farm = Farm(scheduler="local", cores=1)
    futures = [farm.submit(wait_for_file, tmp_path / "go") for _ in range(4)]
    wait_until(futures[0].running)
    farm.shutdown(wait=False, cancel_futures=True)
    (tmp_path / "go").touch()
    farm.shutdown()
    assert [future.cancelled() for future in futures] == [False, True, True, True]
    assert futures[0].result() == tmp_path / "go"


def test_leaving_by_an_exception_cancels_what_is_left():
    with pytest.raises(KeyError), Farm(scheduler="local", cores=1) as farm:
        supervisor = farm.submit(os.getppid).result()
        futures = [farm.submit(time.sleep, 600) for _ in range(3)]
        wait_until(futures[0].running)
        raise KeyError
    assert isinstance(futures[0].exception(), CallKilled) and futures[2].cancelled()
    assert is_gone(supervisor)


def test_a_farm_works_again_after_cancel(new_farm):
    farm = new_farm(cores=1)
    future = farm.submit(time.sleep, 600)
    wait_until(future.running)
    farm.cancel()
    assert isinstance(future.exception(), CallKilled)
    assert farm.submit(abs, -1).result() == 1


def test_a_farm_that_nothing_refers_to_ends():
    supervisor = Farm(scheduler="local", cores=1).submit(os.getppid).result()
    gc.collect()
    wait_until(lambda: is_gone(supervisor))


def test_a_script_needs_no_guard_and_no_shutdown(tmp_path):
    script = """
        import pathlib, farmcore
        farm = farmcore.Farm(scheduler="local", progress=False)
        farm.submit(pathlib.Path("done").touch)
    """
    assert run_script(tmp_path, script) == ""
    assert (tmp_path / "done").exists()


def test_shell_gives_status_signal_host_and_output(any_farm, tmp_path):
    result = any_farm.shell("echo $A; pwd >&2; exit 3", env={"A": "é"}, cwd=tmp_path, echo=False).result()
    assert (result.returncode, result.signal, result.host) == (3, None, os.uname().nodename)
    assert result.output == f"é\n{tmp_path}\n"
    with pytest.raises(subprocess.CalledProcessError):
        result.check()
    assert any_farm.shell("kill -KILL $$").result().signal == signal.SIGKILL
    assert any_farm.shell(["echo", "$A;"], echo=False).result().check().output == "$A;\n"
    assert any_farm.shell("seq 100000", echo=False).result().output.endswith("99999\n100000\n")


def test_shell_does_not_wait_for_a_background_child_which_ends_with_the_farm():
    with Farm(scheduler="local", cores=1) as farm:
        pid = int(farm.shell("sleep 600 & echo $!", echo=False).result().output)
        assert not is_gone(pid)
    wait_until(lambda: is_gone(pid))


def test_a_call_emits_before_its_result_and_gets_answers(any_farm):
    def talk(x):
        call = current_call()
        call.emit(("start", x))
        with cf.ThreadPoolExecutor(3) as threads:
            answers = list(threads.map(call.request, [x, x + 1, x + 2]))
        with pytest.raises(ZeroDivisionError):
            call.request(0)
        return answers

    heard = []
    options = any_farm.options(on_message=heard.append, on_request=lambda x: 60 // x)
    future = options.submit(talk, 1)
    future.add_done_callback(lambda _: heard.append("done"))
    assert future.result() == [60, 30, 20]
    wait_until(lambda: heard == [("start", 1), "done"])


def test_slot_setup_runs_once_per_slot_and_slots_have_no_threads(farm, tmp_path):
    def set_up():
        with open(tmp_path / "setups", "a") as file:
            print(os.getpid(), file=file)

    def look(_):
        return os.getpid(), len(os.listdir("/proc/self/task"))

    options = farm.options(slot_setup=set_up)
    seen = {*options.run(look, range(50)), *options.run(look, range(50))}
    assert sorted(seen) == sorted((int(pid), 1) for pid in lines_of(tmp_path / "setups"))


def test_prints_logs_and_warnings_reach_the_user_and_the_log(new_farm, capfd, caplog):
    def speak():
        print("to stdout", end="")
        os.write(2, b"to stderr\n")
        logging.getLogger("mine").info("logged %d", 7)
        logging.getLogger("mine").debug("too fine")
        warnings.warn("careful", RuntimeWarning, stacklevel=1)

    farm = new_farm(cores=1)
    caplog.set_level(logging.INFO)
    with pytest.warns(RuntimeWarning, match="careful"):
        farm.submit(speak).result()
    assert capfd.readouterr() == ("to stdout", "to stderr\n")
    assert [(r.name, r.message) for r in caplog.records if r.name == "mine"] == [("mine", "logged 7")]
    log = Path(farm.status().folder, "logs", "job-1.log").read_text()
    assert "to stdout" in log and "logged 7" in log


def test_a_flood_of_output_is_bounded_and_kept_in_the_log(new_farm, capfd, caplog):
    farm = new_farm(cores=1)
    farm.run(lambda i: print(f"{i:099}"), range(50_000))
    farm.shutdown()
    assert len(capfd.readouterr().out) < 2_000_000 and "print too much" in caplog.text
    assert Path(farm.status().folder, "logs", "job-1.log").read_text().count("0" * 90) == 50_000


def test_serial_runs_on_the_calling_thread():
    import threading

    with Farm(scheduler="serial", env={"MINE": "1"}) as farm:
        here = farm.submit(lambda: (os.getpid(), threading.get_ident(), os.environ["MINE"])).result()
    assert here == (os.getpid(), threading.get_ident(), "1") and "MINE" not in os.environ


def test_a_notebook_can_redefine_and_run_again(tmp_path):
    cells = [
        "from farmcore import Farm\nfarm = Farm(scheduler='local')\nk = 2\ndef f(x): return k * x",
        "assert farm.run(f, [1, 2]) == [2, 4]",
        "k = 3",
        "assert farm.submit(f, 2).result() == 6",
        "def f(x):\n    print('from afar')\n    return -x",
        "farm.run(f, [5])",
    ]
    outputs = str(run_notebook(tmp_path, cells)[-1])
    assert "from afar" in outputs and "[-5]" in outputs and "text/html" in outputs


def test_each_submit_has_its_own_copy_of_its_arguments(farm):
    class Counter:
        n = 0

    def bump(holder):
        holder["counter"].n += 1
        return holder["counter"]

    counter = Counter()
    results = [future.result() for future in [farm.submit(bump, {"counter": counter}) for _ in range(500)]]
    assert {(type(each), each.n) for each in results} == {(Counter, 1)}


def test_calls_that_a_slot_hands_back_can_be_cancelled_again(new_farm, tmp_path):
    farm = new_farm(cores=1)
    cf.wait([farm.submit(wait_for_file, tmp_path) for _ in range(300)])  # known to be short by now
    futures = [farm.submit(wait_for_file, tmp_path / "go") for _ in range(100)]
    wait_until(lambda: futures[0].running() and not any(future.running() for future in futures[1:]))
    farm.shutdown(wait=False, cancel_futures=True)
    wait_until(lambda: all(future.cancelled() for future in futures[1:]))


def test_a_callback_that_would_wait_for_its_farm_is_told_so(farm, tmp_path, caplog):
    future = farm.submit(wait_for_file, tmp_path / "go")
    future.add_done_callback(lambda _: farm.submit(abs, 1).result())
    (tmp_path / "go").touch()
    wait_until(lambda: "cannot wait for that farm" in caplog.text)
    assert farm.submit(abs, -1).result() == 1


def test_calls_follow_the_programs_working_folder(new_farm, tmp_path, monkeypatch):
    farm, first = new_farm(cores=1), os.getcwd()
    for folder in (first, str(tmp_path), first):
        monkeypatch.chdir(folder)
        assert farm.submit(os.getcwd).result() == farm.run(lambda _: os.getcwd(), [0])[0] == folder
