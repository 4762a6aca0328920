import io
import logging
import re
import subprocess
import sys
import threading

import pytest

from farmcore import Event, Status
from farmcore.progress import Progress
from tests.monitoring.simulated import worker_status


@pytest.fixture
def progress():
    return Progress()


@pytest.fixture(autouse=True)
def _plain_logging(caplog):
    caplog.set_level(logging.WARNING, "hpcfarm")


def tell(progress, time, done, left, kind="progress", before=(0, 0), **more):
    values = {"n_done": done, "n_running": min(left, 1), "n_waiting": max(left - 1, 0)}
    status = Status(**values | {"workers": [worker_status(1)]} | more)
    progress(Event(kind=kind, text="", time=time, status=status, data={"before": before}))


def test_a_short_run_shows_nothing_and_imports_no_rich():
    script = """
import sys
from farmcore import Event, Status
from farmcore.progress import Progress
sys.stderr.isatty = lambda: True
progress = Progress()
progress(Event(kind="scheduler", text="local", data={"auto": False}))
progress(Event(kind="progress", text="", time=1, status=Status(n_waiting=5), data={"before": [0, 0]}))
progress(Event(kind="summary", text="", time=2, status=Status(n_done=5, usage="some")))
assert "rich" not in sys.modules
"""
    assert subprocess.check_output([sys.executable, "-c", script], stderr=subprocess.STDOUT) == b""


def test_lines_tell_why_jobs_wait_then_the_rate_then_the_usage(progress, capsys):
    progress(Event(kind="scheduler", text="Using slurm.", data={"auto": True}))
    for time in range(16):
        tell(
            progress,
            time,
            0,
            1000,
            n_running=0,
            n_waiting=1000,
            workers=[],
            jobs_pending=2,
            reasons={"Priority": 2},
        )
    for time in range(16, 25):
        tell(progress, time, 100 * (time - 15), 1000 - 100 * (time - 15), n_failed=3)
    tell(progress, 25, 1000, 0, n_failed=3)
    tell(progress, 26, 1000, 0, "summary", usage="Held.\nAdvice.")
    assert capsys.readouterr().err.replace("hpcfarm: ", "").splitlines() == [
        "Using slurm.",
        "0/1,000 calls, 0 workers up, 2 pending (Priority)",
        "500/1,000 calls (3 failed), 100/s, ETA 5 s, 1 worker up",
        "1,000/1,000 calls (3 failed) in 25 s",
        "Held.",
        "Advice.",
    ]


def test_each_spell_counts_from_its_own_start_and_lines_go_to_a_log_that_takes_them(progress, caplog, capsys):
    caplog.set_level(logging.INFO, "hpcfarm")
    for time in range(0, 86400, 10):
        tell(progress, 100 + time, 500 + time // 1800, 50 - time // 1800, before=(500, 9), n_failed=9)
    assert caplog.messages[-1] == "47/50 calls, 2.0/h, ETA 1 h 30 min, 1 worker up"
    assert len(caplog.messages) < 200
    assert capsys.readouterr().err == ""


def test_stopped_work_is_not_shown_as_complete(progress, capsys):
    for time, done, left in [(0, 0, 100), (10, 4, 96), (11, 5, 0)]:
        tell(progress, time, done, left)
    assert capsys.readouterr().err.endswith("5/100 calls in 11 s\n")


def test_nothing_is_drawn_over_a_prompt_but_a_wait_at_it_shows_progress(progress, monkeypatch, capsys):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    for time in (0, 10):
        background = threading.Thread(target=tell, args=(progress, time, time, 20 - time))
        background.start()
        background.join()
    assert capsys.readouterr().err == ""
    tell(progress, 11, 11, 9)  # now the main thread is within farmcore
    assert "11/20 calls" in capsys.readouterr().err


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_bar_leaves_piped_output_alone_and_is_not_shared(progress, monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    second = Progress()
    for each in (progress, second):
        for time in (0, 10):
            tell(each, time, time, 20 - time, jobs_pending=1, reasons={"[/bold]": 1})
    print("data")
    print("[/note]", file=sys.stderr, end="", flush=True)
    tell(progress, 20, 20, 0)
    assert sys.stderr is terminal
    assert capsys.readouterr().out == "data\n"
    shown = re.sub(r"\x1b\[[\d;?]*\w", "", terminal.getvalue())
    assert re.search(r"━ +10/20 calls, 1.0/s, ETA 10 s, 1 worker up, 1 pending \(\[/bold\]\)", shown)
    assert "hpcfarm: 10/20 calls" in shown and "[/note]" in shown
    assert shown.rstrip().endswith("━ 20/20 calls in 20 s")
