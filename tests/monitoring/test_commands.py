"""The commands, used on real farms that run in other processes."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from click.testing import CliRunner

from farmcore.cancelling import cancel_run
from farmcore.cli import logs
from farmcore.cli.main import main
from farmcore.runs.stored import Master, find_run
from tests.monitoring.simulated import Story
from tests.support import wait_until

SCRIPT = """
import json, sys, time
from farmcore import Farm, FarmError

def fit(n):
    print("fitting", n)
    if n % 2:
        raise ValueError("[/odd] sample")
    return len(b"x" * 50_000_000)

with Farm(**json.loads(sys.argv[1])) as farm:
    farm.run(fit, range(6), on_error="collect")
    try:
        farm.run(time.sleep, [600] * 3)
    except FarmError as error:
        print("stopped:", error)
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("HPCFARM_RUN_DIR", str(tmp_path / "runs"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "runs"


def hpcfarm(*arguments, exit_code=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def status_when(condition):
    return wait_until(lambda: next(filter(condition, json.loads(hpcfarm("status", "--json"))), None))


def is_sleeping(run):
    return run["n_done"] == 6 and run["n_running"] and run["workers"][0]["peak_memory_bytes"]


@contextlib.contextmanager
def started(root, **settings):
    script = root.with_name("fits.py")
    script.write_text(SCRIPT)
    command = [sys.executable, script, json.dumps({"max_jobs": 1, "cores": 1} | settings)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as master:
        try:
            yield master
        finally:
            master.kill()
            master.wait()
            cancel_run(find_run(root, None).folder.path)


def test_watching_and_cancelling_a_live_run(root):
    with started(root, scheduler="local") as master:
        run = status_when(is_sleeping)
        (worker,) = run["workers"]
        assert (run["state"], run["pid"], run["n_failed"], worker["n_done"]) == ("running", master.pid, 3, 6)
        shown = wait_until(lambda: "3 x" in (text := hpcfarm("status")) and text)
        for text in (
            "fits.py on local",
            "6 done (3 failed)",
            "ValueError in fit: [/odd] sample",
            worker["host"],
        ):
            assert text in shown
        assert "fitting 0\n" in hpcfarm("logs", "--job", worker["job_id"])
        assert "has no job '0'" in hpcfarm("logs", "--job", "0", exit_code=1)

        command = [sys.executable, "-m", "farmcore.cli", "status", run["name"], "--watch", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
            assert json.loads(watcher.stdout.readline())["state"] == "running"
            assert hpcfarm("cancel") == f"Run {run['name']} is cancelled.\n"
            last = json.loads(watcher.stdout.readlines()[-1])
        assert "stopped:" in master.communicate()[0]
    assert last["state"] == "ended" and "held by 1 job" in last["usage"]
    assert not psutil.pid_exists(int(worker["job_id"]))
    assert last["usage"] in hpcfarm("status", run["name"])
    assert "nothing to cancel" in hpcfarm("cancel")
    page = root.with_name(hpcfarm("report").strip()).read_text()
    assert "First in call 1" in page and "in fit\n" in page and page.count("<svg") == 4
    assert next(find_run(root, None).history().workers()).peak_memory_bytes > 50e6


def test_the_jobs_of_a_frozen_master_are_cancelled_and_not_replaced(root):
    with started(root, scheduler="local") as master:
        run = status_when(is_sleeping)
        worker = psutil.Process(int(run["workers"][0]["job_id"]))
        master.send_signal(signal.SIGSTOP)
        assert "does not answer. Cancelled 1 job." in cancel_run(root / run["name"], patience_s=0.2)
        wait_until(lambda: worker.status() == psutil.STATUS_ZOMBIE)
        master.send_signal(signal.SIGCONT)
        assert "stopped:" in master.communicate()[0]


@pytest.mark.testbed("slurm")
def test_why_a_job_waits_and_clearing_up_after_a_killed_master(root):
    with started(root, scheduler="slurm", directives="--begin=now+1hour") as master:
        run = status_when(lambda run: "BeginTime" in str(run["reasons"]))
        assert "1 waiting: BeginTime" in hpcfarm("status")
        master.kill()
        status_when(lambda run: run["state"] == "killed")
        assert f"`hpcfarm cancel {run['name']}`" in hpcfarm("status", run["name"])
        queue = ["squeue", "--noheader", f"--name=hpcfarm-{run['name']}"]
        assert subprocess.check_output(queue)
        assert "was killed. Cancelled 1 job." in hpcfarm("cancel", "--killed")
        assert not subprocess.check_output(queue)
        assert "jobs have been cancelled" in hpcfarm("status", run["name"])
        assert "nothing to cancel" in hpcfarm("cancel")


def test_cancel_does_not_guess_or_claim_what_it_cannot_see(root):
    here = Master.this_process()
    Story().save(
        root, scheduler="local", has_ended=False, master=Master(here.host, os.getpid(), here.pid_space, -99)
    )
    far = Story().save(root, scheduler="local", has_ended=False, updated=0)
    assert "Name the run" in hpcfarm("cancel", exit_code=1)
    assert "are on login1: cancel it there" in hpcfarm("cancel", far.name, exit_code=1)


@pytest.mark.parametrize("ending", [b"", b"\n"])
def test_logs_show_the_end_of_each_job_in_order(root, monkeypatch, ending):
    monkeypatch.setattr(logs, "_BLOCK_BYTES", 3)
    folder = Story().save(root)
    assert "No log" in hpcfarm("logs")
    (folder.logs / "job-10.log").write_bytes(b"one\ntwo\n\nfour" + ending)
    (folder.logs / "job-9.log").write_bytes(b"only\n")
    (folder.logs / "job-8.log").touch()
    assert hpcfarm("logs", "-n", "3").replace(f"{folder.logs}/", "") == (
        "==> job-9.log <==\nonly\n\n==> job-10.log <==\ntwo\n\nfour" + ending.decode()
    )


def test_a_job_s_log_comes_with_what_the_scheduler_said_of_it(root):
    story = Story()
    story.submit(0, 4)
    folder = story.save(root)
    for name in ("job-3.log", "job-4.log", "scheduler-3-1", "scheduler-3-2"):
        (folder.logs / name).write_text("text\n")
    assert re.findall(r"logs/(\S+)", hpcfarm("logs", "--job", "4711_4")) == ["job-4.log", "scheduler-3-2"]


def test_following_logs_until_the_run_ends(root, monkeypatch):
    folder = Story().save(root, has_ended=False)
    (folder.logs / "job-1.log").write_text("old\nlast\n")

    def meanwhile(seconds):
        (folder.logs / "job-1.log").write_text("old\nlast\nnew\n")
        (folder.logs / "job-2.log").write_text("a\nb\n")
        (Story().save(root).path / "run.json").replace(folder.path / "run.json")

    monkeypatch.setattr(logs, "time", SimpleNamespace(sleep=meanwhile))  # not for other threads
    lines = hpcfarm("logs", "--follow", "-n", "1").split("\n")
    assert [line for line in lines if line.isalpha()] == ["last", "new", "a", "b"]
