"""A real front end, gate, server, master and workers; only `ssh` is a stand-in, unless a test says otherwise."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from farmcore import Farm, FarmError, Resources, StartupError
from farmcore.cancelling import cancel_run
from farmcore.remote import client, connect
from farmcore.remote.handshake import GATE
from farmcore.settings import Settings
from farmcore.wire.messages import Ended, Quit
from tests.support import (
    is_gone,
    lines_of,
    of_kind,
    record_events,
    reserve_port,
    run_script,
    wait_until,
    watch_children,
)

OFFLINE = "echo 'ssh: connect to host login port 22: Network is unreachable' >&2; exit 255"
DENIED = "echo 'me@login: Permission denied (publickey).' >&2; exit 255"


@pytest.fixture
def settings(ssh):
    return ssh.settings | {"scheduler": "local", "max_jobs": 1, "cores": 1, "progress": False}


def held_call(folder):
    """A call that notes each start, and returns once the file `go` exists."""

    def call(size):
        import time

        with open(folder / "starts", "a") as starts:
            print(os.getpid(), file=starts)
        while not (folder / "go").exists():
            time.sleep(0.02)
        (folder / "done").touch()
        return b"x" * size

    return call


def family(farm):
    """The slot, its worker and the server, as processes."""
    return lineage(farm.submit(os.getpid).result(60))


def lineage(slot_id):
    processes = [psutil.Process(slot_id)]
    while GATE not in processes[-1].cmdline():
        processes.append(processes[-1].parent())
    return processes


def have_ended(processes):
    return lambda: all(is_gone(process.pid) for process in processes)


def test_results_wait_while_the_link_is_down_and_idle_jobs_end(ssh, settings, tmp_path):
    with Farm(**settings, idle_timeout=0.5) as farm:
        events = record_events(farm)
        options = farm.options(chunk_size=1)
        futures = [options.submit(held_call(tmp_path), size) for size in (20_000_000, 1, 2)]
        slot, *_, server = lineage(int(wait_until(lambda: lines_of(tmp_path / "starts"))[0]))
        ssh.behave(OFFLINE)
        ssh.signal()
        wait_until(lambda: of_kind(events, "warning"))
        (tmp_path / "go").touch()
        wait_until(lambda: not server.children())
        assert not futures[0].done()
        ssh.behave("")
        assert [len(future.result(60)) for future in futures] == [20_000_000, 1, 2]
    assert len(lines_of(tmp_path / "starts")) == 3
    (warning,) = of_kind(events, "warning")
    assert "Results wait for 12 h" in warning.text
    wait_until(have_ended([slot, server]))


def test_a_frozen_link_is_replaced(ssh, settings, monkeypatch):
    with Farm(**settings) as farm:
        before = farm.submit(os.getpid).result(60)
        ssh.signal(signal.SIGSTOP)
        future = farm.submit(os.getpid)
        with monkeypatch.context() as patch:
            patch.setattr(client, "SILENCE_S", 0.5)
            wait_until(lambda: len(ssh.logins()) > 1)
        assert future.result(60) == before


@pytest.mark.parametrize("can_hop", [True, False])
def test_an_alias_that_leads_to_another_host_still_finds_the_master(ssh, settings, can_hop):
    ssh.behave("FAKE_HOST=login1")
    with Farm(**settings) as farm:
        before = farm.submit(os.getpid).result(60)
        rotate = '[ $host = login ] && [ "$(wc -l <logins)" -lt 5 ] && FAKE_HOST=login2 || FAKE_HOST=login1'
        ssh.behave(rotate if can_hop else f"[ $host = login ] || {{ {DENIED}; }}\n{rotate}")
        ssh.signal()
        assert farm.submit(os.getpid).result(60) == before
        processes = family(farm)
    assert ssh.logins() == ["login", "login", "login1"] + ["login", "login"] * (not can_hop)
    wait_until(have_ended(processes))


def test_a_refused_login_is_not_repeated_and_the_master_ends_at_its_limit(ssh, settings, tmp_path):
    with Farm(**settings, reattach_within=1) as farm:
        processes = family(farm)
        future = farm.submit(held_call(tmp_path), 1)
        ssh.behave("echo 'Connection closed by 10.0.0.1 port 22' >&2; exit 255")
        ssh.signal()
        with pytest.raises(FarmError, match=r"(?s)Lost the master.*not tried again.*hpcfarm cancel \d"):
            future.result(60)
    wait_until(have_ended(processes))
    assert ssh.logins() == ["login", "login"]


def test_after_a_refused_login_the_run_goes_on_through_one_made_by_hand(ssh, settings):
    with Farm(**settings) as farm:
        events = record_events(farm)
        before = farm.submit(os.getpid).result(60)
        (ssh.folder / "shared").write_text("255")
        ssh.behave(DENIED)
        ssh.signal()
        assert "log in by hand" in wait_until(lambda: of_kind(events, "warning"))[0].text
        ssh.behave("")
        (ssh.folder / "shared").write_text("0")
        assert farm.submit(os.getpid).result(60) == before
    assert ssh.logins() == ["login"] * 3


def test_a_killed_master_is_an_error(ssh, settings, tmp_path):
    with Farm(**settings) as farm:
        processes = family(farm)
        future = farm.submit(held_call(tmp_path), 1)
        processes[-1].kill()
        with pytest.raises(FarmError, match=r"Lost the master on login\. It was killed"):
            future.result(60)
    wait_until(have_ended(processes))


@pytest.mark.parametrize("how", ["Ctrl-C", "SIGKILL"])
def test_a_front_end_that_is_stopped_leaves_nothing(settings, how):
    code = f"""if True:
        import os, signal, time
        from farmcore import Farm
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with Farm(**{settings}) as farm:
            print(farm.submit(os.getpid).result(), flush=True)
            farm.submit(time.sleep, 600).result()
    """
    with subprocess.Popen([sys.executable, "-c", code], stdout=-1, start_new_session=True) as front:
        processes = lineage(int(front.stdout.readline())) + psutil.Process(front.pid).children()
        if how == "Ctrl-C":
            os.killpg(front.pid, signal.SIGINT)
        else:
            front.kill()
    wait_until(have_ended(processes))


def test_mistakes_on_the_login_node_come_before_any_job(ssh, settings):
    with (
        Farm(**settings, profile="nowhere") as farm,
        pytest.raises(StartupError, match=r"On login: .*no profile"),
    ):
        farm.submit(abs, 1).result(60)
    with Farm(**settings, run_dir="/dev/null/runs") as farm, pytest.raises(StartupError, match="Set run_dir"):
        farm.submit(abs, 1).result(60)
    ssh.behave(DENIED)
    with Farm(**settings) as farm, pytest.raises(StartupError, match="Permission denied"):
        farm.submit(abs, 1).result(60)
    assert ssh.logins() == ["login"] * 3


def test_cancel_on_the_login_node_ends_a_master_whose_front_end_is_away(ssh, settings, tmp_path):
    ssh.behave("unset FAKE_HOST")
    with Farm(**settings) as farm:
        processes = family(farm)
        future = farm.submit(held_call(tmp_path), 1)
        ssh.behave(OFFLINE)
        ssh.signal()
        cancel_run(Path(farm.status().folder))
        wait_until(have_ended(processes))
        ssh.behave("unset FAKE_HOST")
        with pytest.raises(FarmError, match="cancelled there"):
            future.result(60)


def test_the_login_nodes_own_file_counts_as_it_would_there(ssh, settings):
    (ssh.folder / "hpcfarm.toml").write_text('max_calls_per_slot = 1\n[profiles.theirs]\nenv = {A = "there"}')
    with Farm(**settings | {"max_jobs": 2}, env={"A": "here"}, workdir="~") as farm:
        assert farm.submit(os.getcwd).result(60) == str(ssh.folder)
        assert farm.submit(os.getenv, "A").result(60) == "here"
        assert farm.options(needs=Resources(profile="theirs")).submit(os.getenv, "A").result(60) == "there"
        assert len({farm.submit(os.getpid).result(60) for _ in range(3)}) == 3
        with pytest.raises(ValueError, match="Did you mean 'theirs'"):
            farm.options(needs=Resources(profile="their")).submit(abs, 1)


def test_the_master_keeps_to_the_ports_that_the_login_node_allows(ssh, settings):
    with reserve_port() as reserved:
        port = reserved.getsockname()[1]
        (ssh.folder / "hpcfarm.toml").write_text(f"[limits]\nports = {port}")
        taken = socket.create_server(("127.0.0.1", port))
        with taken, Farm(**settings) as farm, pytest.raises(StartupError, match=str(port)):
            farm.submit(abs, 1).result(60)
        with Farm(**settings, ports="1024-65535") as farm:
            assert port in {connection.laddr.port for connection in family(farm)[-1].net_connections()}


def test_leaving_does_not_wait_for_a_slow_login(ssh, settings):
    ssh.behave("read -d '' script; read never")
    delivered = []
    link = connect(Settings(**settings), lambda message, payload: delivered.append(message))
    wait_until(ssh.logins)
    link.send(Quit())
    link.join()
    assert delivered == [Ended()]


@pytest.mark.testbed("ssh", "slurm")
def test_through_real_sshd_to_real_slurm_within_the_sites_limits(tmp_path):
    (tmp_path / "hpcfarm").mkdir()
    (tmp_path / "hpcfarm/hpcfarm.toml").write_text('address = "127.0.0.1"\n[limits]\nmax_jobs = 2')
    settings = {
        "via": "testbed",
        "ssh_options": ["-F", os.environ["HPCFARM_TEST_SSH_CONFIG"]],
        "setup": [
            f"export SLURM_CONF={os.environ['SLURM_CONF']} XDG_CONFIG_DIRS={tmp_path}",
            f"PATH={Path(sys.executable).parent}:$PATH",
        ],
        "run_dir": tmp_path / "runs",
    }
    table = os.urandom(20_000_000)

    def look_up(index, table):
        import time

        time.sleep(0.05)
        return table[index], os.environ["SLURM_JOB_ID"]

    ssh_clients = watch_children("ssh")
    with Farm(**settings, max_jobs=9) as farm:
        events = record_events(farm)
        options = farm.options(common={"table": table})
        jobs = set()
        while len(jobs) < 2:
            jobs |= {job for _, job in options.run(look_up, range(100))}
        (link,) = ssh_clients()
        assert len(table) < link.io_counters().read_chars < 1.2 * len(table)
        results = options.map(look_up, range(40))
        first = next(results)
        link.kill()
        assert bytes(value for value, _ in [first, *results]) == table[:40]
    assert len(of_kind(events, "job_submitted")) == 2
    assert any("max_jobs=9 is changed to 2" in event.text for event in events)
    assert not ssh_clients()
    (folder,) = (tmp_path / "runs").glob("*/logs/..")
    squeue = ["squeue", "-h", "-t", "pending,running", "-n", f"hpcfarm-{folder.resolve().name}"]
    assert subprocess.check_output(squeue) == b""


def test_the_front_end_needs_nothing_that_only_linux_has(settings, tmp_path, monkeypatch):
    """What macOS lacks is taken from the front end's process, and its temporary folder is as deep."""
    (deep := tmp_path / ("T" * 120)).mkdir()
    monkeypatch.setenv("TMPDIR", str(deep))
    program = f"""
        import fcntl, mmap, os, re, select, signal, socket, sys, time

        LINUX = re.compile(
            r"memfd|MFD_|sched_[gs]etaff|pidfd|epoll|EPOLL|eventfd|pipe2|splice|fdatasync|posix_fa|O_TMPFILE"
            r"|F_SETPIPE|MADV_HUGE|MAP_POPULATE|SO_PEERCRED|TCP_KEEPIDLE|CLOCK_BOOTTIME|sigtimedwait|SIGRT|[gs]etxattr"
        )
        for module in (fcntl, mmap, os, select, signal, socket, time):
            for name in filter(LINUX.match, dir(module)):
                delattr(module, name)
        sys.modules.pop("selectors", None)
        sys.modules["psutil"] = None  # it would go on reading /proc

        def no_proc(event, arguments):
            if event in ("open", "os.listdir") and str(arguments[0]).startswith(("/proc", "/sys", "/dev/shm")):
                raise FileNotFoundError(arguments[0])

        sys.addaudithook(no_proc)
        from farmcore import Farm
        from farmcore.cli.main import main

        with Farm(**{settings | {"progress": True}}) as farm:
            results = farm.run(lambda n, data: data * n, [1, 2], common={{"data": bytes(5 << 20)}}, checkpoint="kept")
            print([len(result) >> 20 for result in results])
        sys.argv[1:] = ["doctor", "--via=login", "--python", sys.executable, "--scheduler=local", "--cores=1"]
        main()
    """
    output = run_script(tmp_path, program)
    assert "[5, 10]" in output and "Ready for work." in output
