"""Checkpoints as users meet them: one script, run again in a new process after something went wrong."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from farmcore import NOT_RUN, CallsFailed, CheckpointError, Farm, read_checkpoint
from tests.support import wait_until

SCRIPT = """
import dataclasses, os, time
from farmcore import CallsFailed, Farm

KINDS = {"a", "b", "c"}

@dataclasses.dataclass
class Fit:
    value: int

def fit(n, scale):
    while n == 20 and os.path.exists("hang"):
        time.sleep(0.01)
    if n == 30 and os.path.exists("fail"):
        raise OSError("not now")
    with open("calls", "a") as file:
        print(n, file=file)
    return Fit(n * scale * len(KINDS))

with Farm(scheduler="local", max_jobs=1, cores=1) as farm:
    try:
        results = farm.run(fit, range(40), common={"scale": 2}, checkpoint="fits.ckpt", chunk_size=1)
        print(results == [Fit(6 * n) for n in range(40)])
    except CallsFailed as error:
        print(error.results[:30] == [Fit(6 * n) for n in range(30)], list(error.results.errors))
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def missing():
    return [index for index, value in enumerate(read_checkpoint("fits.ckpt")) if value is NOT_RUN]


def run_script(hash_seed):
    Path("calls").write_text("")
    env = {**os.environ, "PYTHONHASHSEED": hash_seed}
    done = subprocess.run([sys.executable, "fits.py"], capture_output=True, text=True, env=env)
    return done, sorted(map(int, Path("calls").read_text().split()))


@pytest.mark.filterwarnings("ignore:.*damaged")
def test_only_missing_calls_run_after_a_kill_a_failure_and_damage():
    Path("fits.py").write_text(SCRIPT)
    Path("hang").touch()
    with subprocess.Popen([sys.executable, "fits.py"]) as first:
        try:
            wait_until(lambda: Path("fits.ckpt").exists() and missing() == list(range(20, 40)))
            assert "Another run is using" in run_script("1")[0].stderr
            workers = psutil.Process(first.pid).children(recursive=True)
        finally:
            first.kill()
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()

    Path("hang").rename("fail")
    done, calls = run_script("2")
    assert (done.stdout, calls[:10]) == ("True [30]\n", list(range(20, 30)))

    Path("fail").unlink()
    size = os.path.getsize("fits.ckpt")
    with open("fits.ckpt", "r+b") as file:
        file.seek(size - 1500)
        file.write(bytes(500))
    lost = missing()
    done, calls = run_script("3")
    assert (done.stdout, calls) == ("True\n", lost)
    assert "damaged" in done.stderr and 10 < lost[0] < 29 and 29 not in lost and 30 in lost

    Path("fits.py").write_text(SCRIPT.replace('"c"}', '"d"}'))
    done, calls = run_script("4")
    assert "What differs: code (KINDS as used by fit)." in done.stderr and calls == []


def test_rounds_go_on_from_the_last_one_stored():
    def step(n):
        if n == 3 and os.path.exists("fail"):
            raise OSError("not now")
        Path(f"after {n}").touch(exist_ok=False)
        return n + 1

    Path("fail").touch()
    with Farm(scheduler="local", max_jobs=1, cores=1) as farm:
        with pytest.raises(CallsFailed, match="not now"):
            farm.run(step, [0], until=lambda n: n == 6, checkpoint="fits.ckpt")
        assert missing() == [0]
        Path("fail").unlink()
        with pytest.raises(CheckpointError, match="What differs: until"):
            farm.run(step, [0], until=lambda n: n == 7, checkpoint="fits.ckpt")
        assert farm.run(step, [0], until=lambda n: n == 6, checkpoint="fits.ckpt") == [6]


def test_what_prepares_or_answers_the_calls_belongs_to_the_run():
    def run(settings, **options):
        with Farm(scheduler="local", cores=1, **{"env": {"K": "1"}} | settings) as farm:
            return farm.run(os.getenv, ["K"], checkpoint="fits.ckpt", **options)

    assert run({}) == run({"max_jobs": 2}, retries=0) == ["1"]
    for settings, options, part in [
        ({"env": {"K": "2"}}, {}, "env"),
        ({"setup": "export K=2"}, {}, "setup"),
        ({}, {"slot_setup": list}, "slot_setup"),
    ]:
        with pytest.raises(CheckpointError, match=f"What differs: {part}"):
            run(settings, **options)
