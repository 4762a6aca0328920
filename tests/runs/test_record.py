import os
import shutil
import time

import pytest

from farmcore import FarmError, Settings, Status
from farmcore.runs import prune, record
from farmcore.runs.checkpoint import Checkpoint
from farmcore.runs.folder import RunFolder
from farmcore.runs.record import Recorder
from farmcore.runs.stored import Master, Run, find_run, list_runs
from tests.monitoring.simulated import Story
from tests.support import wait_until


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(record, "_TICK_S", 0.01)


def test_the_record_follows_the_run_and_holds_no_secret(tmp_path):
    folder = RunFolder.create(tmp_path)
    settings = Settings(cores=3, env={"TOKEN": "hunter2"}, setup="export KEY=hunter2")
    recorder = Recorder(folder, settings, "local", False)
    recorder.calls(1, "bad \udcff name", 5, 0, 0.1, 1)
    recorder.status(Status(n_done=5))
    wait_until(lambda: [run.head.status.n_done for run in list_runs(tmp_path)] == [5])
    assert Run.read(folder.path).state == "running"
    recorder.close()
    run = Run.read(folder.path)
    assert (run.state, run.head.settings, run.history().labels[0].n_done) == ("ended", {"cores": 3}, 5)
    for path in folder.path.glob("*.*"):
        assert b"hunter2" not in path.read_bytes() and path.stat().st_mode & 0o077 == 0


def test_a_cancel_request_is_heard_once(tmp_path):
    recorder = Recorder(RunFolder.create(tmp_path), Settings(), "local", False)
    assert not recorder.cancel_requested()
    request = recorder.folder.write("cancel", b"")
    wait_until(recorder.cancel_requested)
    wait_until(lambda: not request.exists())
    assert not recorder.cancel_requested()
    recorder.close()


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    recorder = Recorder(RunFolder(tmp_path / "gone"), Settings(), "local", False)
    wait_until(lambda: "cannot be recorded" in caplog.text)
    recorder.close()
    assert [entry.name for entry in caplog.records].count("hpcfarm") == 1


def test_the_state_of_a_master(tmp_path):
    def state(**head):
        return Run.read(Story().save(tmp_path, has_ended=False, **head).path).state

    me = Master.this_process()
    assert state(master=me, updated=0) == "running"
    assert state(master=Master(me.host, me.pid, me.pid_space, me.born - 99)) == "killed"
    assert state() == "running"
    assert state(updated=time.time() - 600) == "silent"


def test_finding_a_run(tmp_path):
    with pytest.raises(FarmError, match=r"no runs in .* --run-dir"):
        find_run(tmp_path, None)
    old, new = Story().save(tmp_path), Story().save(tmp_path)
    assert find_run(tmp_path, None).folder == new
    for name in (old.name, old.name[-6:], f"hpcfarm-{old.name}", f"{old.path}/"):
        assert find_run(tmp_path, name).folder == old
    old.write("run.json", b'{"format": 2}')
    new.write("run.json", b"\0\0")
    assert list_runs(tmp_path) == []
    for name, message in [
        ("-", "2 runs"),
        ("z", "No run"),
        (old.name, "format 2"),
        (new.name, "no readable"),
    ]:
        with pytest.raises(FarmError, match=message):
            find_run(tmp_path, name)


def test_pruning_keeps_what_is_live_recent_or_not_ours(tmp_path, monkeypatch):
    monkeypatch.setattr(prune, "KEEP_NEWEST", 1)
    me = Master.this_process()

    def aged(number, days, **head):
        path = Story().save(tmp_path, **head).path.rename(tmp_path / f"20200101-000000-{number:06}")
        for part in path.iterdir():
            os.utime(part, (0, time.time() - days * 86400))
        return path

    killed = {"has_ended": False, "master": Master(me.host, me.pid, me.pid_space, -99)}
    kept = [
        aged(9, 29),
        aged(1, 0.5),
        aged(2, 99, has_ended=False, master=me),
        aged(3, 9, **killed),
        aged(4, 99),
    ]
    Checkpoint(kept[-1] / "mine" / "results", 1, {}, "error").close()
    kept.append(shutil.copytree(aged(5, 31), tmp_path / "detached"))
    aged(6, 2)
    aged(7, 31, **killed)
    (aged(8, 31) / "run.json").unlink()
    prune.prune(tmp_path)
    assert sorted(tmp_path.iterdir()) == sorted(kept)


def test_a_new_farm_prunes(tmp_path):
    old = Story().save(tmp_path).path
    os.utime(old / "run.json", (0, 0))
    Recorder(RunFolder.create(tmp_path), Settings(), "local", False).close()
    wait_until(lambda: not old.exists())
