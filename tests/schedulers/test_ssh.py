"""A pool of hosts. Its two names lead to the testbed's one sshd."""

import os
from dataclasses import replace
from functools import partial

import pytest

from farmcore import FarmError, Settings
from farmcore.resources import Shape
from farmcore.schedulers import Unavailable
from farmcore.schedulers.hosts import parse_hosts
from tests.schedulers import calls
from tests.schedulers.sites import on, request, wait_for_state
from tests.support import is_gone, start_script, wait_until, watch_children

SLEEP = ("sleep", "200")


@pytest.mark.parametrize(
    ("settings", "jobs_and_cores"),
    [
        ({"hosts": "a me@b.site fd00::1:jobs=2"}, [(1, 0), (1, 0), (2, 0)]),
        ({"hosts": "a:cores=8 b:cores=8:jobs=4"}, [(1, 8), (4, 2)]),
        ({"hosts": "a:cores=8 b:cores=8:jobs=2 c", "cores": 2}, [(4, 2), (2, 2), (1, 2)]),
        ({"hosts": "a b:cores=2", "max_jobs": 6}, [(3, 0), (2, 1)]),
    ],
)
def test_limits_give_each_host_its_jobs(settings, jobs_and_cores):
    assert [(host.jobs, host.cores) for host in parse_hosts(Settings(**settings)).values()] == jobs_and_cores


@pytest.mark.parametrize(
    "hosts", ["", "a:22", "a:core=4", "a:jobs=0", "a:load=x", "a a", "-oX=y", "a;id", "a:cores=1"]
)
def test_a_wrong_entry_is_refused(hosts):
    with pytest.raises(ValueError, match="hosts"):
        parse_hosts(Settings(hosts=hosts, cores=2))


@on("ssh")
def test_jobs_keep_to_the_limits_unless_their_host_is_named(site):
    site.command(
        "ssh", '[[ $* == *"alpha bash -s" ]] && exec echo "load average: 9.50, 9, 9"; exec $real "$@"'
    )
    scheduler = site.scheduler(hosts="alpha:load=4 beta:cores=2:load=999", cores=1)
    assert scheduler.submit(request(scheduler, 4, command=SLEEP)) == ["beta/1", "beta/2"]
    with pytest.raises(Unavailable, match=r"alpha has load 9\.5, over 4"):
        scheduler.submit(request(scheduler, first_job=3, least=Shape(cores=3), command=SLEEP))
    pinned = replace(request(scheduler, first_job=3, command=SLEEP), shape=Shape(host="alpha"))
    assert scheduler.submit(pinned) == ["alpha/3"]
    scheduler.cancel(["beta/1", "beta/2", "alpha/3"])
    wait_until(lambda: scheduler.find_jobs() == [])


@on("ssh")
@pytest.mark.parametrize("said", ["me@alpha: Permission denied", "Connection closed by 10.0.0.1 port 22"])
def test_a_refused_login_fails_at_once_and_is_not_tried_again(site, said):
    site.command("ssh", f"echo >>tries; echo '{said}' >&2; exit 255")
    farm, _ = site.farm(hosts="alpha")
    with farm:
        for _ in range(2):
            with pytest.raises(FarmError, match=said):
                farm.submit(calls.square, 2).result(60)
    assert (site.path / "tries").read_text() == "\n"
    (site.path / "bin/ssh").unlink()


@on("ssh")
def test_the_work_goes_on_without_hosts_that_are_down(site):
    site.command("ssh", '[[ $* == *" down"* ]] && { echo No route to host >&2; exit 255; }; exec $real "$@"')
    farm, events = site.farm(hosts="down1 down2 down3 down4 alpha")
    with farm:
        assert farm.submit(calls.square, 2).result(120) == 4
    assert any("No route to host" in event.text for event in events if event.kind == "warning")


@on("ssh")
@pytest.mark.parametrize("delay_s", [1, pytest.param(20, marks=pytest.mark.soak)])
def test_a_slow_login_with_a_banner_succeeds(site, delay_s):
    site.command("ssh", f'echo Welcome to node 7; sleep {delay_s}; exec $real "$@"')
    farm, _ = site.farm(hosts="alpha")
    with farm:
        assert farm.submit(calls.square, 2).result(120) == 4
    (site.path / "bin/ssh").unlink()


@on("ssh")
def test_a_dropped_connection_costs_no_work_and_leaves_no_job(site):
    met = site.path / "met"
    met.mkdir()
    farm, events = site.farm(hosts="alpha", cores=1)
    ssh_clients = watch_children("ssh")
    with farm:
        future = farm.options(retries=0).submit(partial(calls.meet, folder=str(met), n_calls=2), "call")
        wait_until((met / "call").exists)
        [client] = ssh_clients()
        client.kill()
        wait_until(lambda: not client.is_running())  # it is reaped when the master next asks after the job
        (met / "go").touch()
        pid = future.result(60)["pid"]
        farm.submit(print, "x" * 500_000).result(60)
        assert farm.submit(os.getpid).result(60) == pid
    site.check_clean(farm)
    assert [event.kind for event in events].count("job_submitted") == 1


@on("ssh")
def test_a_job_without_a_connection_is_cancelled_through_a_new_one(site):
    scheduler = site.scheduler()
    [job_id] = scheduler.submit(
        request(scheduler, command=("sh", "-c", "trap '' TERM; echo pid $$; sleep 200"))
    )
    wait_until(lambda: "\npid " in scheduler.log_tail(job_id))
    pid = int(scheduler.log_tail(job_id).split()[-1])
    scheduler.children[job_id].process.kill()
    wait_until(scheduler.children[job_id].has_ended)
    wait_for_state(scheduler, [job_id], "running")
    scheduler.cancel([job_id])
    wait_until(lambda: is_gone(pid))


@on("ssh")
def test_on_hosts_calls_once_on_each_host_whatever_its_load(site):
    def where():
        return os.getppid()

    def fail():
        raise OSError("disk full")

    farm, _ = site.farm(cores=1)
    with farm:
        parents = farm.on_hosts(where)
        assert list(parents) == ["alpha", "beta"]
        assert parents["alpha"] != parents["beta"]
        assert farm.on_hosts(calls.square, 3, hosts=["beta"], parallel=False) == {"beta": 9}
        with pytest.raises(ValueError, match="gamma"):
            farm.on_hosts(where, hosts=["gamma"])
        with pytest.raises(Exception, match="beta"):
            farm.on_hosts(fail, hosts=["beta"])

        met = site.path / "met"
        met.mkdir()
        busy = [farm.submit(calls.meet, name, str(met), 3) for name in "ab"]
        wait_until(lambda: len(list(met.iterdir())) == 2)
        assert farm.on_hosts(calls.square, 2) == {"alpha": 4, "beta": 4}
        (met / "go").touch()
        assert len({future.result(60)["pid"] for future in busy}) == 2
    site.check_clean(farm)


@on("ssh")
def test_a_host_that_dies_does_not_block_the_pool(site):
    scheduler = site.scheduler()
    scheduler.warn = (warnings := []).append
    [job_id] = scheduler.submit(request(scheduler, command=SLEEP))
    wait_until(lambda: "has started" in scheduler.log_tail(job_id))
    site.command("ssh", '[[ $* == *alpha* ]] && { echo No route to host >&2; exit 255; }; exec $real "$@"')
    scheduler.children[job_id].process.kill()
    wait_until(scheduler.children[job_id].has_ended)
    assert scheduler.status([job_id]) == {}
    scheduler.cancel([job_id])
    assert "by hand" in warnings[0]
    assert scheduler.submit(request(scheduler, 2, first_job=2, command=SLEEP)) == ["beta/2"]
    wait_until(lambda: "has started" in scheduler.log_tail("beta/2"))
    (site.path / "bin/ssh").unlink()
    later = site.scheduler(scheduler.folder)
    assert later.find_jobs() == [job_id, "beta/2"]
    later.cancel(later.find_jobs())
    wait_until(lambda: later.find_jobs() == [])


@on("ssh")
def test_one_host_after_another_shows_its_output_while_it_runs(site):
    program = """
        import os, time
        from farmcore import Farm

        def work():
            print("working")
            while not os.path.exists("go"):
                time.sleep(0.02)
            os.remove("go")
            print("done")

        with Farm(hosts="alpha beta", ssh_options="-F ssh_config", cores=1, progress=False) as farm:
            print(farm.on_hosts(work, parallel=False))
    """
    with start_script(site.path, program) as script:
        for _ in ("alpha", "beta"):
            assert script.stdout.readline().endswith("working\n")
            (site.path / "go").touch()
            assert script.stdout.readline().endswith("done\n")
        assert script.stdout.read() == "{'alpha': None, 'beta': None}\n"
