"""However the program ends, finished work is kept and no job is left."""

import os
import signal

import pytest

from farmcore import NOT_RUN, read_checkpoint
from tests.support import is_gone, lines_of, run_script, start_script, wait_until

SCRIPT = """
    import os, time, farmcore
    from farmcore.front import batch, lifetime
    if os.path.exists("patient"):
        batch.GRACE_S = lifetime.GRACE_S = 600
    def step(i):
        with open("started", "a") as file:
            print(i, os.getpid(), os.getppid(), file=file)
        while i >= 4 and not os.path.exists(f"go-{i}") and not os.path.exists("go"):
            time.sleep(0.01)
        return i
    with farmcore.Farm(scheduler="local", max_jobs=2, cores=1, progress=False) as farm:
        print(sum(farm.run(step, range(20), checkpoint="cp", chunk_size=1)))
"""


def started(folder):
    return [list(map(int, line.split())) for line in lines_of(folder / "started")]


def assert_nothing_is_left(folder):
    wait_until(lambda: all(is_gone(pid) for _, *pids in started(folder) for pid in pids))


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name
)
def test_a_signal_starts_nothing_takes_in_what_ends_and_the_rerun_does_the_rest(tmp_path, number):
    (tmp_path / "patient").touch()
    with start_script(tmp_path, SCRIPT, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)) as process:
        wait_until(lambda: len(started(tmp_path)) == 6)
        process.send_signal(number)
        wait_until(lambda: "waiting 600 s" in process.stdout.readline())
        (tmp_path / "go").touch()
        assert process.wait(60) in (-number, 128 + number)
    assert all(is_gone(pid) for _, *pids in started(tmp_path) for pid in pids)
    assert len(started(tmp_path)) == 6
    assert list(read_checkpoint(tmp_path / "cp")) == [0, 1, 2, 3, 4, 5] + [NOT_RUN] * 14
    assert run_script(tmp_path, SCRIPT, env=os.environ | {"PYTHONHASHSEED": "7"}).endswith("190\n")
    assert sorted(i for i, _, _ in started(tmp_path)[6:]) == list(range(6, 20))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_calls_that_outlast_the_grace_are_killed(tmp_path, number):
    with start_script(tmp_path, SCRIPT) as process:
        wait_until(lambda: len(started(tmp_path)) == 6)
        process.send_signal(number)
        assert process.wait(60) in (-number, 128 + number)
    assert all(is_gone(pid) for _, *pids in started(tmp_path) for pid in pids)
    assert list(read_checkpoint(tmp_path / "cp")) == [0, 1, 2, 3] + [NOT_RUN] * 16


def test_a_second_ctrl_c_stops_at_once_and_keeps_what_ended_since_the_first(tmp_path):
    (tmp_path / "patient").touch()
    with start_script(tmp_path, SCRIPT) as process:
        wait_until(lambda: len(started(tmp_path)) == 6)
        process.send_signal(signal.SIGINT)
        wait_until(lambda: "waiting 600 s" in process.stdout.readline())
        (tmp_path / "go-4").touch()
        wait_until(lambda: read_checkpoint(tmp_path / "cp")[4] == 4)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
    assert all(is_gone(pid) for _, *pids in started(tmp_path) for pid in pids)


def test_after_sigkill_of_the_master_nothing_runs_and_the_checkpoint_resumes(tmp_path):
    with start_script(tmp_path, SCRIPT) as process:
        wait_until(
            lambda: len(started(tmp_path)) == 6 and read_checkpoint(tmp_path / "cp").summary.n_not_run == 16
        )
        process.kill()
    assert_nothing_is_left(tmp_path)
    (tmp_path / "go").touch()
    assert run_script(tmp_path, SCRIPT).endswith("190\n")
    assert sorted(i for i, _, _ in started(tmp_path)[6:]) == list(range(4, 20))


def test_nohup_and_the_users_handlers_are_left_alone(tmp_path):
    script = """
        import os, signal, farmcore
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: print("mine"))
        with farmcore.Farm(scheduler="local", cores=1, progress=False) as farm:
            farm.submit(abs, 1).result()
            signal.raise_signal(signal.SIGHUP)
            signal.raise_signal(signal.SIGTERM)
            print(farm.submit(abs, -2).result())
    """
    assert run_script(tmp_path, script) == "mine\n2\n"


@pytest.mark.parametrize("ending", ["raise KeyError", "signal.raise_signal(signal.SIGTERM)"])
def test_a_failing_program_leaves_no_job_even_without_with(tmp_path, ending):
    script = f"""
        import os, signal, threading, time, farmcore
        farm = farmcore.Farm(scheduler="local", cores=1, progress=False)
        print(farm.submit(os.getppid).result(), flush=True)
        farm.submit(time.sleep, 600)
        {ending}
    """
    with start_script(tmp_path, script) as process:
        supervisor = int(process.stdout.readline())
        assert process.wait(60) != 0
    assert is_gone(supervisor)


def test_ctrl_c_while_reading_a_map_frees_the_farm_for_the_next_work(tmp_path):
    script = """
        import os, signal, time, farmcore
        def step(pid):
            os.kill(pid, signal.SIGINT)
            time.sleep(600)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with farmcore.Farm(scheduler="local", cores=1) as farm:
            try:
                list(farm.map(step, [os.getpid()] * 3))
            except KeyboardInterrupt:
                print("next:", farm.submit(abs, -1).result(60))
    """
    assert "next: 1" in run_script(tmp_path, script)


@pytest.mark.parametrize(
    "waiting",
    [
        "calls.run(step, [0])",
        "next(calls.map(step, [0]))",
        "calls.submit(step, 0).result()",
        "calls.submit(step, 0)",
    ],
)
def test_a_signal_that_another_thread_takes_still_ends_the_wait(tmp_path, waiting):
    """Any thread may take one that is sent to a stopped program, as by `kill %1` after Ctrl-Z."""
    script = f"""
        import signal, threading, time, farmcore
        from farmcore.front import batch, lifetime
        def step(_):
            farmcore.current_call().emit(signal.SIGTERM)
            time.sleep(600)
        batch.GRACE_S = lifetime.GRACE_S = 0.01
        with farmcore.Farm(scheduler="local", cores=1) as farm:
            calls = farm.options(on_message=lambda number: signal.pthread_kill(threading.get_ident(), number))
            {waiting}
    """
    with start_script(tmp_path, script) as process:
        try:
            assert process.wait(60) == 128 + signal.SIGTERM, process.stdout.read()
        finally:
            process.kill()
