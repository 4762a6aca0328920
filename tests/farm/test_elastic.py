"""Jobs follow the work, and calls get what they need."""

import os
import socket
import time
from contextlib import ExitStack, suppress

import pytest

from farmcore import Resources, StartupError, WorkerLost, current_call
from tests.support import is_gone, lines_of, of_kind, record_events, reserve_port, run_script, wait_until


def most_at_once(steps):
    level = most = 0
    for step in steps:
        level += step
        most = max(most, level)
    return most


def test_work_outlasts_three_walltimes_within_the_cap(new_farm, tmp_path):
    """Whether a call is cut depends on the load here, so the master's tests show that none is."""

    def step(i):
        with open(tmp_path / "log", "a") as log:
            print(i, file=log)
        time.sleep(0.8)
        return i, current_call().seconds_left

    farm = new_farm(max_jobs=2, cores=1, walltime="4s")
    events = record_events(farm)
    indices, lefts = zip(*farm.run(step, range(26)), strict=True)
    assert indices == tuple(range(26)) and 0 < max(lefts) < 4 - 0.8
    n_jobs = len(of_kind(events, "job_submitted"))
    assert n_jobs >= 6 and len(lines_of(tmp_path / "log")) <= 26 + n_jobs
    assert most_at_once({"job_submitted": 1, "job_ended": -1}.get(event.kind, 0) for event in events) == 2


def test_a_call_that_outlasts_every_job_stops_the_run(new_farm):
    with pytest.raises(WorkerLost, match="outlasts every job"):
        new_farm(cores=1, walltime="3s").run(time.sleep, [600] * 9, retries=1, on_error="collect")


def test_idle_jobs_go_and_new_work_brings_them_back(new_farm, tmp_path):
    def meet(name, n):
        (tmp_path / f"{name}-{os.getppid()}").touch()
        wait_until(lambda: len(list(tmp_path.glob(f"{name}-*"))) >= n)
        return os.getppid()

    farm = new_farm(max_jobs=3, cores=1, idle_timeout=1)
    straggler = farm.submit(meet, "last", 2)
    others = [farm.submit(meet, "first", 2) for _ in range(2)]
    wait_until(lambda: all(is_gone(future.result()) for future in others))
    assert not straggler.done()
    assert farm.submit(meet, "last", 2).result() != straggler.result()


def test_no_more_jobs_than_the_backlog_can_use(new_farm):
    farm = new_farm(max_jobs=8, cores=2)
    events = record_events(farm)
    farm.run(time.sleep, [0.1] * 3)
    assert len(of_kind(events, "job_submitted")) == 2


def test_calls_are_packed_without_oversubscribing_and_see_their_own_gpus(new_farm, monkeypatch):
    def look():
        start = time.monotonic()
        time.sleep(0.03)
        return start, time.monotonic(), int(os.environ["OMP_NUM_THREADS"]), os.environ["CUDA_VISIBLE_DEVICES"]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    farm = new_farm(cores=4, gpus=3)
    shapes = [(1, 0), (2, 1), (3, 2), (1, 1), (4, 0)] * 6
    futures = [farm.options(needs=Resources(cores=c, gpus=g)).submit(look) for c, g in shapes]
    seen = [future.result() for future in futures]
    assert [(cores, len(gpus.replace(",", ""))) for _, _, cores, gpus in seen] == shapes
    for moment, *_ in seen:
        running = [(cores, gpus) for start, end, cores, gpus in seen if start <= moment < end]
        in_use = "".join(gpus for _, gpus in running).replace(",", "")
        assert sum(cores for cores, _ in running) <= 4
        assert len(set(in_use)) == len(in_use) and set(in_use) <= set("457")
    assert farm.submit(look).result()[3] in ("4", "5", "7")  # a farm with GPUs gives each call one


def test_thread_counts_are_set_before_imports_and_explicit_ones_win(new_farm, monkeypatch):
    names = [f"{name}_NUM_THREADS" for name in ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "NUMBA")]
    for name in names:
        monkeypatch.delenv(name, raising=False)

    def at_start():
        with open("/proc/self/environ") as file:
            found = dict(item.split("=", 1) for item in file.read().split("\0") if item)
        return [found[name] for name in names]

    farm = new_farm(cores=2, env={"MKL_NUM_THREADS": "7"})
    assert farm.submit(at_start).result() == ["1", "7", "1", "1", "1"]
    assert farm.options(needs=Resources(cores=2)).submit(at_start).result() == ["2", "7", "2", "2", "2"]


def test_a_large_call_is_not_starved_by_endless_small_ones(new_farm):
    farm = new_farm(cores=3)
    small = farm.map(time.sleep, [0.01] * 1_000_000)
    next(small)
    assert farm.options(needs=Resources(cores=3)).submit(abs, -1).result(60) == 1


def test_a_call_that_fits_no_ordinary_job_gets_its_own_even_at_the_cap(new_farm):
    farm = new_farm(cores=1, memory="200MB")
    events = record_events(farm)
    small = farm.submit(os.getppid).result()
    large = farm.options(needs=Resources(memory="900MB")).submit(os.getppid).result()
    assert large != small and is_gone(small)
    assert [e.data["memory_bytes"] >> 20 for e in of_kind(events, "job_submitted")] == [200, 1024]


def test_a_profile_has_its_own_jobs_and_setup(new_farm, tmp_path, monkeypatch):
    (tmp_path / "hpcfarm.toml").write_text('[profiles.other]\nsetup = "export WHO=other"\n')
    monkeypatch.chdir(tmp_path)
    farm = new_farm(max_jobs=2, cores=1)
    other = farm.options(needs=Resources(profile="other"))
    futures = [each.submit(os.getenv, "WHO") for each in (farm, other) * 20]
    assert [future.result() for future in futures] == [None, "other"] * 20


@pytest.mark.parametrize(
    ("settings", "needs", "message"),
    [
        ({"cores": 1}, Resources(cores=9999), r"needs 9999 cores, but the most .* is \d+ core"),
        ({}, Resources(memory="900TB"), r"needs 900 TB, but the most .* is [\d.]+ GB"),
        ({"cores": 4, "max_cores": 2}, None, "has 4 cores, but max_cores is 2"),
    ],
)
def test_an_impossible_request_fails_before_submission_with_both_numbers(new_farm, settings, needs, message):
    with pytest.raises(ValueError, match=message):
        new_farm(**settings).options(needs=needs).submit(abs, 1)


def test_max_cores_caps_all_jobs_together(new_farm):
    farm = new_farm(max_jobs=5, cores=2, max_cores=5)
    assert len(set(farm.run(lambda _: time.sleep(0.1) or os.getppid(), range(30)))) <= 2


def test_max_calls_per_slot_recycles_a_slot(new_farm):
    pids = list(new_farm(cores=1, max_calls_per_slot=40).run(lambda _: os.getpid(), range(130)))
    assert sorted(map(pids.count, set(pids))) == [10, 40, 40, 40]


def listen_around_a_reserved_port(stack):
    while True:
        middle = stack.enter_context(reserve_port()).getsockname()[1]
        with suppress(OSError):
            for port in (middle - 1, middle + 1):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return middle


def test_the_master_takes_a_free_port_of_the_range_or_says_that_there_is_none(new_farm):
    with ExitStack() as stack:
        middle = listen_around_a_reserved_port(stack)
        ports = f"{middle - 1}-{middle + 1}"
        farm = new_farm(ports=ports)
        with socket.create_server(("127.0.0.1", middle)), pytest.raises(StartupError, match=f"ports {ports}"):
            farm.submit(abs, 1)
        assert farm.submit(abs, -1).result() == 1


def test_on_hosts_runs_whatever_the_load(new_farm):
    farm, host = new_farm(cores=1), os.uname().nodename
    busy = farm.submit(time.sleep, 600)
    wait_until(lambda: farm.status().workers)
    assert farm.on_hosts(pow, 2, 5) == {host: 32} and busy.running()
    with pytest.raises(ZeroDivisionError, match=f"On host {host}"):
        farm.on_hosts(divmod, 1, 0, parallel=False)
    with pytest.raises(ValueError, match="'elsewhere' is not one of"):
        farm.on_hosts(abs, 1, hosts=["elsewhere"])


def test_a_low_limit_of_open_files_caps_the_jobs_and_says_so(tmp_path):
    script = """
        import os, resource, time, farmcore
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 104))
        with farmcore.Farm(scheduler="local", max_jobs=50, cores=1) as farm:
            print("workers:", len(set(farm.run(lambda _: time.sleep(0.1) or os.getppid(), range(30)))))
    """
    output = run_script(tmp_path, script)
    assert "only 104 files, so it runs at most 2 jobs, not 50" in output
    assert "workers: 2" in output or "workers: 1\n" in output
