"""Whatever a call or a worker does, nothing else is lost and nothing hangs."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

from farmcore import CallCrashed, CallTimeout, Resources, StartupError, TransferError, WorkerLost
from tests.support import is_gone, lines_of, of_kind, record_events, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::farmcore.FarmWarning")


def note(path, *words):
    with open(path, "a") as file:
        file.write(" ".join(map(str, words)) + "\n")


@pytest.mark.parametrize("n", [1000, 300_000], ids=["careful", "rough"])
@pytest.mark.parametrize("call_timeout", [None, 600], ids=["", "exact"])
def test_only_the_call_that_segfaults_fails(farm, tmp_path, n, call_timeout):
    def step(i):
        if i == n - 400:
            note(tmp_path / "attempts", i)
            ctypes.string_at(0)
        return i

    results = farm.run(step, range(n), on_error="collect", call_timeout=call_timeout)
    (error,) = results.errors.values()
    assert isinstance(error, CallCrashed) and "SIGSEGV" in str(error) and "in step" in str(error)
    assert [x for x in results if x is not error] == [i for i in range(n) if i != n - 400]
    assert len(lines_of(tmp_path / "attempts")) == 3


def test_with_no_retries_a_crash_runs_nothing_twice(farm, tmp_path):
    def step(i):
        note(tmp_path / "log", i)
        return os._exit(4) if i == 2500 else i

    results = farm.run(step, range(3000), on_error="collect", retries=0)
    assert list(results.errors) == [2500] and "status 4" in str(results[2500])
    assert sorted(map(int, lines_of(tmp_path / "log"))) == list(range(3000))


def test_an_exception_is_never_retried_and_a_passing_crash_is(farm, tmp_path):
    def step(name):
        note(tmp_path / name, "ran")
        if name == "raises":
            raise OSError
        return os.abort() if len(lines_of(tmp_path / name)) < 3 else "third time"

    assert farm.run(step, ["raises", "crashes"], on_error="collect")[1] == "third time"
    assert len(lines_of(tmp_path / "raises")) == 1


def test_a_stuck_call_times_out_with_its_children_and_the_rest_complete(farm, tmp_path):
    def step(i):
        if i == 700:
            daemon = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True, text=True)
            note(tmp_path / "pids", os.getpid(), subprocess.Popen(["sleep", "600"]).pid, daemon.strip())
            ctypes.PyDLL(None).sleep(600)
        return i

    results = farm.run(step, range(1000), on_error="collect", call_timeout=6)
    assert list(results.errors) == [700] and isinstance(results[700], CallTimeout) and results[701] == 701
    (pids,) = lines_of(tmp_path / "pids")
    wait_until(lambda: all(is_gone(int(pid)) for pid in pids.split()))


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


class Deadly:
    def __reduce__(self):
        return os._exit, (9,)


@pytest.mark.parametrize("n", [50, 50_000])
def test_what_cannot_travel_fails_alone_with_the_reason(any_farm, n):
    def step(x):
        if x == n - 5:
            raise OSError(threading.Lock())
        return {n - 3: threading.Lock(), n - 4: Unloadable()}.get(x, x) if x > n - 5 else x

    items = [*range(n - 2), threading.Lock(), Unloadable(), 0]
    results = any_farm.run(step, items, on_error="collect")
    reasons = ["raised OSError", "result cannot be loaded", "result, a lock, cannot be pickled"]
    reasons += ["arguments cannot be pickled", "arguments could not be loaded"]
    assert list(results.errors) == list(range(n - 5, n))
    for error, reason in zip(results.errors.values(), reasons, strict=True):
        assert isinstance(error, TransferError) and reason in str(error)
    assert results[: n - 5] == list(range(n - 5)) and results[-1] == 0
    assert isinstance(any_farm.submit(id, threading.Lock()).exception(), TransferError)


def test_a_crash_while_loading_is_no_hang(farm):
    results = farm.run(str, [1, 2, Deadly(), 3], on_error="collect")
    assert list(results.errors) == [2] and "loaded the call's arguments" in str(results[2])
    with pytest.raises(CallCrashed, match="common data"):
        farm.run(lambda x, data: x, range(100_000), common={"data": Deadly()}, on_error="collect")


def test_a_forked_child_that_exits_does_not_go_on_with_the_chunk(farm):
    def step(i):
        if (pid := os.fork()) == 0:
            sys.exit(i)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    assert farm.run(step, range(20)) == list(range(20))


@pytest.mark.parametrize("n", [10, 100_000])
def test_a_forked_child_that_returns_gives_no_result(farm, n):
    def step(i):
        if i == n - 5:
            return os.waitpid(pid, 0)[1] + i if (pid := os.fork()) else "the child's"
        return i

    assert farm.run(step, range(n)) == list(range(n))


def kill_own_worker_once(flag):
    try:
        open(flag, "x").close()
    except FileExistsError:
        return
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)


@pytest.mark.parametrize("n", [200, 400_000])
def test_the_calls_of_a_killed_worker_finish_elsewhere(new_farm, tmp_path, n):
    def step(i):
        if i == n // 2:
            note(tmp_path / "pids", os.getpid(), subprocess.Popen(["sleep", "600"]).pid)
            kill_own_worker_once(tmp_path / "flag")
        return i

    farm = new_farm(max_jobs=2, cores=1)
    events = record_events(farm)
    assert farm.run(step, range(n)) == list(range(n))
    assert len(of_kind(events, "worker_lost")) == 1
    wait_until(lambda: all(is_gone(int(pid)) for pid in lines_of(tmp_path / "pids")[0].split()))


def test_with_no_retries_a_lost_call_is_not_run_again(new_farm, tmp_path):
    farm = new_farm(cores=1)
    error = farm.options(retries=0).submit(kill_own_worker_once, tmp_path / "flag").exception()
    assert isinstance(error, WorkerLost) and os.uname().nodename in str(error)


def test_a_call_that_kills_its_worker_is_the_only_one_charged(new_farm, tmp_path):
    def step(i):
        if i == 20:
            note(tmp_path / "attempts", i)
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(0.6 if i in (19, 20) else 0)
        return i

    results = new_farm(cores=2).run(step, range(40), on_error="collect")
    assert list(results.errors) == [20] and isinstance(results[20], WorkerLost)
    assert len(lines_of(tmp_path / "attempts")) == 4  # one free, then the first attempt and two retries


def test_a_held_gil_on_either_side_kills_nothing(new_farm, tmp_path):
    def hold():
        note(tmp_path / "log", "ran")
        ctypes.PyDLL(None).sleep(7)

    farm = new_farm(cores=1, lost_after=4)
    events = record_events(farm)
    future = farm.submit(hold)
    wait_until(lambda: lines_of(tmp_path / "log"))
    ctypes.PyDLL(None).sleep(7)
    future.result()
    assert lines_of(tmp_path / "log") == ["ran"] and not of_kind(events, "worker_lost")


def test_a_frozen_worker_is_replaced_after_its_lease(new_farm, tmp_path):
    def step(i):
        if i == 3 and not lines_of(tmp_path / "frozen"):
            note(tmp_path / "frozen", os.getppid(), os.getpid())
            os.kill(os.getppid(), signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
        return i

    farm = new_farm(cores=1, lost_after=2)
    events = record_events(farm)
    assert farm.run(step, range(10)) == list(range(10))
    assert "out of reach" in of_kind(events, "worker_lost")[0].text
    wait_until(lambda: all(is_gone(int(pid)) for pid in lines_of(tmp_path / "frozen")[0].split()))


def test_a_freeze_shorter_than_the_lease_costs_no_work(new_farm, tmp_path):
    def step():
        note(tmp_path / "log", os.getppid())
        wait_until((tmp_path / "go").exists)
        return b"x" * 20_000_000

    farm = new_farm(cores=1, lost_after=9)
    events = record_events(farm)
    future = farm.submit(step)
    supervisor = int(wait_until(lambda: lines_of(tmp_path / "log"))[0])
    os.kill(supervisor, signal.SIGSTOP)
    wait_until(lambda: of_kind(events, "worker_disconnected"))
    (tmp_path / "go").touch()
    os.kill(supervisor, signal.SIGCONT)
    assert len(future.result()) == 20_000_000
    assert len(lines_of(tmp_path / "log")) == 1 and of_kind(events, "worker_reconnected")


def test_a_terminated_job_costs_no_retry_and_no_finished_work(new_farm, tmp_path):
    def step(i):
        note(tmp_path / "log", i)
        if i == 5 and Counter(lines_of(tmp_path / "log"))["5"] <= 3:
            os.kill(os.getppid(), signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGTERM)
        return i

    assert new_farm(cores=1).run(step, range(10), retries=1) == list(range(10))
    assert Counter(lines_of(tmp_path / "log")) == {str(i): 4 if i == 5 else 1 for i in range(10)}


def test_jobs_that_die_at_start_stop_the_run_with_the_evidence(new_farm):
    farm = new_farm(max_jobs=2, setup="no-such-module-command load python")
    with pytest.raises(
        StartupError, match=r"(?s)Job \d+.*127.*no-such-module-command: command not found"
    ) as caught:
        farm.run(abs, range(10))
    assert caught.value.results.summary.n_not_run == 10
    assert isinstance(farm.submit(abs, 1).exception(), StartupError)


def test_a_job_that_never_joins_runs_into_start_timeout(new_farm):
    has_spoken = ["sh", "-c", 'until grep -qr loading "$FARMCORE_FOLDER/logs"; do sleep 0.02; done']
    farm = new_farm(setup="echo still loading; sleep 600", after_submit=has_spoken, start_timeout=0.1)
    with pytest.raises(StartupError, match=r"(?s)start_timeout.*still loading"):
        farm.run(abs, [1])


@pytest.mark.parametrize(
    ("version", "is_accepted"), [((3, 99, 0), False), ((*sys.version_info[:2], 99), True)]
)
def test_another_minor_version_of_python_is_refused_and_another_patch_is_not(
    new_farm, tmp_path, version, is_accepted
):
    python = tmp_path / "python"
    python.write_text(
        f"#!{sys.executable}\nimport sys, farmcore.worker.__main__ as worker\n"
        f"sys.version_info = {version}\ndel sys.argv[1:3]\nsys.exit(worker.main())"
    )
    python.chmod(0o755)
    error = new_farm(python=str(python)).submit(abs, 1).exception()
    if is_accepted:
        assert error is None
    else:
        assert (
            isinstance(error, StartupError) and "Python 3.99" in str(error) and sys.executable in str(error)
        )
        assert "Python {}.{}".format(*sys.version_info) in str(error)


def test_the_call_that_overruns_its_memory_is_the_one_that_dies(new_farm, tmp_path):
    def use(megabytes):
        held = b"x" * (megabytes << 20)
        wait_until((tmp_path / "go").exists)
        return len(held) >> 20

    options = new_farm(cores=2, memory="400MB").options(retries=0)
    modest = options.options(needs=Resources(memory="300MB")).submit(use, 220)
    greedy = options.options(needs=Resources(memory="50MB")).submit(use, 180)
    assert isinstance(greedy.exception(), CallCrashed) and "its share was 50 MB" in str(greedy.exception())
    (tmp_path / "go").touch()
    assert modest.result() == 220


def test_the_secret_is_in_no_command_line_environment_or_log(new_farm):
    import base64

    from farmcore.wire.ticket import Ticket

    farm = new_farm(cores=1, setup="true")
    pids = farm.submit(lambda: (os.getpid(), os.getppid())).result()
    folder = Path(farm.status().folder)
    secret = Ticket.decode((folder / "ticket").read_bytes()).secret
    seen = [Path(f"/proc/{pid}/{name}").read_bytes() for pid in pids for name in ("cmdline", "environ")]
    assert folder.stat().st_mode & 0o077 == 0 == (folder / "ticket").stat().st_mode & 0o077
    farm.shutdown()
    seen += [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    assert not any(
        form in text for text in seen for form in (secret, secret.hex().encode(), base64.b64encode(secret))
    )
