import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from farmcore import (
    NOT_RUN,
    CallsFailed,
    CheckpointError,
    DetachedRun,
    FarmError,
    Resources,
    dumps,
)
from farmcore.detached import launch
from tests.detached.cluster import jobs_left, ledger, masters, wait_for, wait_until_nothing_is_left
from tests.detached.work import RESULTS


def test_start_fetch_and_cancel_are_safe_to_repeat(bench):
    assert bench.run().status().state == bench.run().cancel().state == "absent"
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: bench.start(), range(4)))
    assert len({run.id for run in runs}) == 1
    with pytest.raises(FarmError, match=r"(starting|running).*\nWait for its end"):
        runs[0].fetch()
    assert bench.finish(bench.run()) == RESULTS
    assert bench.start().cancel().state == "done"
    assert list(bench.run().fetch()) == RESULTS
    assert bench.run().status().attempt == 1
    assert ledger(bench.folder) == [0, 1, 2, 3, 4, 5]
    assert not list(bench.runs.glob("detached/steps/*/checkpoint"))
    assert stat.S_IMODE((bench.runs / "detached").stat().st_mode) == 0o700


def test_a_cancelled_run_resumes(bench):
    run = bench.hold()
    assert run.cancel().state == run.cancel().state == "cancelled"
    assert not jobs_left(bench.runs)
    with pytest.raises(FarmError, match="cancelled on request") as raised:
        run.fetch()
    assert list(raised.value.results)[:3] == RESULTS[:3]
    assert bench.finish(bench.start()) == RESULTS
    assert ledger(bench.folder) == [0, 1, 2, 3, 3, 4, 5]


def test_a_failed_run_does_only_the_failed_and_missing_calls_again(bench):
    for flag in ("broken", "open"):
        (bench.folder / flag).touch()
    run = bench.start()
    status = run.wait()
    assert (status.state, status.failed) == ("failed", [1])
    assert "item one is broken" in status.summary
    with pytest.raises(CallsFailed) as raised:
        run.fetch()
    assert isinstance(raised.value.results.errors[1], RuntimeError)
    (bench.folder / "broken").unlink()
    assert bench.finish(bench.start()) == RESULTS
    assert ledger(bench.folder) == [0, 1, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_master_is_reported_and_its_work_resumes(bench, number):
    run = bench.hold()
    (master,) = masters(bench.runs)
    master.send_signal(number)
    assert run.wait().state == "lost"
    wait_until_nothing_is_left(bench.runs)
    assert bench.finish(bench.start()) == RESULTS
    assert ledger(bench.folder) == [0, 1, 2, 3, 3, 4, 5]


def test_a_master_on_another_host_is_judged_by_its_heartbeat(bench):
    run = bench.hold()
    (file,) = bench.runs.glob("detached/steps/*/*/launch.json")
    file.write_text(file.read_text().replace(f'"{os.uname().nodename}"', '"login2"'))
    assert run.status().state == "running"
    masters(bench.runs)[0].kill()
    wait_for(lambda: not masters(bench.runs), "the master to end")
    for silence_s, state, words in ((60, "running", "No word"), (400, "lost", "on login2")):
        os.utime(file.with_name("report.json"), (time.time() - silence_s,) * 2)
        assert (status := run.status()).state == state
        assert words in status.message


def test_other_work_under_the_same_name_never_gets_the_old_results(bench):
    old = bench.hold()
    with pytest.raises(CheckpointError, match="What differs: inputs"):
        bench.start([2, 0])
    (master,) = masters(bench.runs)
    new = bench.start([2, 0], if_changed="restart")
    wait_for(lambda: master not in masters(bench.runs), "the old master to end")
    assert old.cancel().state == "absent"
    assert bench.finish(new) == [20, 0]
    with pytest.raises(FarmError, match="started afresh"):
        old.fetch()


def test_a_run_in_other_surroundings_is_other_work(bench, monkeypatch):
    (bench.folder / "hpcfarm.toml").write_text('[profiles.new]\nsetup = "module load new"\n')
    (template := bench.folder / "job.j2").write_text("{{ worker }}")
    bench.settings["template"] = template
    monkeypatch.chdir(bench.folder)
    run = bench.start([])
    run.wait()

    def refused(name, **options):
        with pytest.raises(CheckpointError, match=rf"What differs: {name}\."):
            bench.start([], **options)

    for name, value in {"workdir": "/", "setup": "true", "python": "/bin/python", "env": {"A": "1"}}.items():
        with monkeypatch.context() as patch:
            patch.setitem(bench.settings, name, value)
            refused(name)
    refused("setup", needs=Resources(profile="new"))
    refused("slot_setup", slot_setup=print)
    bench.settings |= {"memory": "1GB", "max_jobs": 2, "workdir": f"{bench.folder}/."}
    assert bench.start([]).id == run.id
    del bench.settings["workdir"]
    monkeypatch.chdir(bench.runs)
    refused("workdir")
    monkeypatch.chdir(bench.folder)
    template.write_text("module load new\n{{ worker }}")
    refused("template")


def test_a_caller_that_stops_on_errors_never_attaches_to_a_run_that_collects_them(bench):
    (bench.folder / "broken").touch()
    bench.hold(on_error="collect")
    run = bench.start()
    (bench.folder / "open").touch()
    assert run.wait().state == "failed"


def test_a_run_that_nobody_asks_after_cancels_itself(bench):
    run, lease = bench.hold(lease="10m"), bench.runs / "detached" / "steps" / "lease"
    os.utime(lease, (asked_at := time.time() - 300,) * 2)
    assert run.status().state == "running"
    assert lease.stat().st_mtime > asked_at + 299
    os.utime(lease, (time.time() - 601,) * 2)
    wait_until_nothing_is_left(bench.runs)
    status = run.status()
    assert status.state == "cancelled"
    assert "lease of 10 min" in status.message


def test_a_caller_that_attaches_sets_the_time_limit(bench):
    run = bench.hold(time_limit="1h")
    bench.start(time_limit=0.1)
    assert str(run.wait()) == "Run steps: cancelled. It reached its time limit."


def test_one_run_feeds_another_which_is_reduced(bench):
    first, second = bench.start(), bench.run("second")
    with pytest.raises(FarmError, match="Only a run that is done"):
        second.start(str, first)
    bench.finish(first)
    second.start(lambda x: x + 1, first, reduce=sum)
    first.remove()
    assert second.wait().n_calls == 6
    assert second.fetch() == sum(RESULTS) + 6
    assert list(second.results()) == [x + 1 for x in RESULTS]
    assert not (bench.runs / "detached" / "steps").exists()


def test_own_modules_reach_the_workers_through_a_master_that_cannot_see_them(bench):
    files = {
        "early.py": "FACTOR = 1\ndef scale(x):\n    from kit.late import negate\n    return negate(x) * FACTOR\n",
        "kit/__init__.py": "",
        "kit/late.py": "from . import sign\ndef negate(x): return sign.MINUS * x\n",
        "kit/sign.py": "MINUS = -1\n",
    }
    (code := bench.folder / "code").joinpath("kit").mkdir(parents=True)
    for name, text in files.items():
        (code / name).write_text(text)
    script = f"""if True:
        import shutil, sys
        sys.path.insert(0, {str(code)!r})
        import early, farmcore.detached.launch as launch
        from farmcore import DetachedRun
        early.FACTOR, start = 7, launch.start
        launch.start = lambda *arguments: (shutil.rmtree({str(code)!r}), start(*arguments))
        DetachedRun("steps", scheduler="local", run_dir={str(bench.runs)!r}).start(early.scale, [1, 2])
    """
    subprocess.run([sys.executable, "-c", script], check=True)
    assert bench.finish(bench.run()) == [-7, -14]


def test_the_options_of_run_apply(bench):
    run = bench.run()
    rows = ({"by": by} for by in (2, 3))
    run.start(lambda x, by: x * by, [1, 1], rows=rows, names="ab", until=lambda x: x > 10, dtype="int16")
    run.wait()
    results = run.fetch()
    assert (results.as_dict(), results.values.dtype) == ({"a": 16, "b": 27}, "int16")


def test_a_failing_reduce_loses_no_result(bench):
    run = bench.start(range(3), reduce=lambda results: 1 / 0)
    assert "ZeroDivisionError" in run.wait().message
    assert list(run.results()) == RESULTS[:3]


def test_only_runs_that_were_fetched_long_ago_are_pruned(bench):
    runs = {name: bench.run(name) for name in ("fetched", "kept", "unfetched")}
    for run in runs.values():
        run.start(abs, [])
        run.wait()
    assert list(runs["fetched"].fetch()) == list(runs["kept"].fetch()) == []
    runs["kept"].keep()
    long_ago = time.time() - 31 * 86400
    for path in (bench.runs / "detached").rglob("*"):
        os.utime(path, (long_ago, long_ago))
    bench.start([])
    assert [run.status().state for run in runs.values()] == ["absent", "done", "done"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lease": 0.5}, "at least a second"),
        ({"checkpoint": "x"}, "its own folder"),
        ({"if_changed": "keep"}, "error"),
        ({"on_error": "ignore"}, "on_error"),
        ({"call_timout": 3}, "call_timout"),
        ({"master_job": True}, "needs a batch scheduler"),
    ],
)
def test_bad_options_are_refused_at_start(bench, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bench.start(**options)
    assert not masters(bench.runs)


@pytest.mark.parametrize("name", ["", "..", "a/b", "-x", "a b"])
def test_a_name_is_never_a_path(name):
    with pytest.raises(ValueError, match="cannot name a run"):
        DetachedRun(name)


def test_the_command_starts_a_run_that_outlives_it(bench):
    def hpcfarm(*arguments, **options):
        argv = [sys.executable, "-m", "farmcore.cli", "detached", *arguments, "--run-dir", "runs"]
        return subprocess.run(argv, cwd=bench.folder, capture_output=True, text=True, **options)

    (bench.folder / "model.py").write_text("def share(x, of):\n    return {'share': of / x}\n")
    start = ["start", "shares", "model:share", "-", "--json", "--common", '{"of": 8}', "--scheduler", "local"]
    assert "Line 2 of <stdin> is not JSON" in hpcfarm(*start, input="1\nx\n").stderr
    assert hpcfarm(*start, "--on-error", "collect", input="2\r\n0\r\n\r\n4").returncode == 0
    status = json.loads(hpcfarm("status", "shares", "--wait", "--json").stdout)
    assert (status["state"], status["failed"]) == ("done", [1])
    fetched = hpcfarm("fetch", "shares")
    first, error, last = map(json.loads, fetched.stdout.splitlines())
    assert (first, last, fetched.returncode) == ({"share": 4}, {"share": 2}, 1)
    assert "ZeroDivisionError" in error["error"]
    (bench.folder / "model.py").write_text("def share(x, of):\n    return of * x\n")
    assert "What differs: code." in hpcfarm(*start, input="2\n0\n4").stderr
    assert "Did you mean shares?" in hpcfarm("status", "share").stdout
    assert "removed" in hpcfarm("cancel", "shares", "--remove").stdout
    assert hpcfarm("status", "shares").returncode == 1


def test_the_example_in_the_docs(bench, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "detached.md").read_text()
    for name, value in bench.settings.items():
        monkeypatch.setenv(f"HPCFARM_{name.upper()}", str(value))
    first, later = (block.partition("```")[0] for block in page.split("```python\n")[1:3])
    subprocess.run([sys.executable, "-c", first], check=True)
    assert subprocess.check_output([sys.executable, "-c", later], text=True).split()[-1] == "168"


@pytest.mark.testbed("slurm")
def test_the_log_says_why_the_workers_wait(bench):
    bench.settings |= {"scheduler": "slurm", "directives": "--begin=now+1hour"}
    run = bench.start()
    assert any("BeginTime" in status.log for status in run.watch(0.5))
    assert run.cancel().state == "cancelled"


def test_a_run_whose_outcome_was_purged_says_so_and_runs_again(bench):
    first, second = bench.start(range(3)), bench.run("second")
    first.wait()
    for lost in ("reduced.pickle", "*.pickle"):
        second.start(abs, first, reduce=sum)
        second.wait()
        assert second.fetch() == 30
        for path in (bench.runs / "detached" / "second").rglob(lost):
            path.unlink()
        with pytest.raises(FarmError, match="missing or incomplete"):
            second.fetch()


def test_a_master_that_was_given_up_cannot_replace_the_results_of_the_next(bench, monkeypatch):
    attempts = []
    with monkeypatch.context() as patch:
        patch.setattr(launch, "start", lambda attempt, *_: attempts.append(attempt))
        assert bench.start(range(3)).status().state == "lost"
    run = bench.start(range(3))
    run.wait()
    attempts[0].results.write_bytes(dumps([0, NOT_RUN, NOT_RUN]))
    assert list(run.fetch()) == RESULTS[:3]


def test_a_start_during_a_removal_survives_it(bench, monkeypatch):
    old, started, rmtree = bench.start([]), [], shutil.rmtree
    old.wait()
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", lambda *a, **k: (started.append(bench.start([])), rmtree(*a, **k)))
        old.remove()
    assert started[0].wait().state == "done"


def test_the_run_of_another_user_is_not_read(bench, monkeypatch):
    run, me = bench.start([]), os.geteuid()
    run.wait()
    with monkeypatch.context() as patch, pytest.raises(FarmError, match="another user"):
        patch.setattr(os, "geteuid", lambda: me + 1)
        run.fetch()
