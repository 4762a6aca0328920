"""The core's promises, on a real Slurm."""

import os
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest

from farmcore import Resources, StartupError, current_call
from tests.support import lines_of, of_kind, record_events, start_script, wait_until

pytestmark = pytest.mark.testbed("slurm")


def queue_of(folder):
    command = ["squeue", "-h", "-r", "-o", "%i", "-t", "PD,R,S", "-n", f"hpcfarm-{Path(folder).name}"]
    return subprocess.check_output(command, text=True).split()


def job_id():
    """The last element of an array shares its own id with the whole array."""
    array = [os.environ.get(f"SLURM_ARRAY_{name}_ID") for name in ("JOB", "TASK")]
    return "_".join(array) if all(array) else os.environ["SLURM_JOB_ID"]


def test_scancel_and_suspend_mid_run_lose_nothing(new_farm, tmp_path):
    def step(i):
        with open(tmp_path / "log", "a") as log:
            print(i, job_id(), file=log)
        wait_until((tmp_path / "go").exists, 200)
        return i, current_call().seconds_left

    farm = new_farm(scheduler="slurm", max_jobs=2, cores=1, queue="short", lost_after=3)
    events = record_events(farm)
    results = farm.map(step, range(20))
    wait_until(lambda: len(lines_of(tmp_path / "log")) == 2)
    (again, cancelled), (_, suspended) = map(str.split, lines_of(tmp_path / "log"))
    subprocess.run(["scancel", cancelled], check=True)
    subprocess.run(["scontrol", "suspend", suspended], check=True)
    cut_off = wait_until(lambda: of_kind(events, "worker_disconnected"))[0]
    wait_until(lambda: time.time() > cut_off.time + 9)  # well past its lease
    subprocess.run(["scontrol", "resume", suspended], check=True)
    wait_until(lambda: of_kind(events, "worker_reconnected") and len(lines_of(tmp_path / "log")) == 3)
    (tmp_path / "go").touch()
    indices, lefts = zip(*results, strict=True)
    farm.shutdown()
    assert indices == tuple(range(20)) and any(left and left < 300 for left in lefts)  # the partition's limit
    runs = Counter(line.split()[0] for line in lines_of(tmp_path / "log"))
    assert runs == {str(i): 1 + (str(i) == again) for i in range(20)}
    assert not of_kind(events, "worker_lost") and not queue_of(farm.status().folder)


def test_a_job_that_exits_127_is_reported_with_its_log(new_farm):
    farm = new_farm(scheduler="slurm", max_jobs=2, setup="no-such-command")
    with pytest.raises(StartupError, match=r"(?s)Job \d+.*exit code 127.*no-such-command: command not found"):
        farm.run(abs, range(5))
    farm.shutdown()
    assert not queue_of(farm.status().folder)


def test_after_sigkill_of_the_master_running_and_late_workers_leave(tmp_path):
    script = """
        import time, farmcore
        late = "sleep $((SLURM_ARRAY_TASK_ID % 2 * 4))"
        farm = farmcore.Farm(scheduler="slurm", max_jobs=2, lost_after=2, setup=late, progress=False)
        farm.subscribe(lambda event: event.kind == "worker_joined" and print(farm.status().folder, flush=True))
        farm.run(time.sleep, [600, 600])
    """
    with start_script(tmp_path, script) as process:
        folder = process.stdout.readline().strip()
        assert len(queue_of(folder)) == 2
        process.kill()
    wait_until(lambda: not queue_of(folder))


def test_a_call_gets_a_job_of_its_own_size(new_farm):
    farm = new_farm(scheduler="slurm", max_jobs=2, cores=1)
    # Under one label, the small call would be known to be short, and might fill a gap in the large job.
    large = farm.options(needs=Resources(cores=2, memory="1500MB"), label="large")
    futures = [each.submit(os.getenv, "SLURM_CPUS_ON_NODE") for each in (farm, large)]
    assert [future.result() for future in futures] == ["1", "2"]


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_work_lasting_three_one_minute_walltimes_finishes_unattended(new_farm, tmp_path):
    def step(i):
        with open(tmp_path / "log", "a") as log:
            print(i, file=log)
        time.sleep(5)
        return job_id()

    farm = new_farm(scheduler="slurm", max_jobs=2, cores=1, walltime="1m")
    most = []
    farm.subscribe(lambda event: event.kind == "progress" and most.append(len(queue_of(event.status.folder))))
    assert len(set(farm.run(step, range(72), retries=0))) >= 7
    farm.shutdown()
    assert len(lines_of(tmp_path / "log")) == 72 and max(most) == 2 and not queue_of(farm.status().folder)
