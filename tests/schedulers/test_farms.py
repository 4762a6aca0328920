"""A whole farm on each scheduler."""

import re
import shlex
import subprocess
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from farmcore import FarmWarning, Resources, StartupError, SubmitError
from tests.schedulers import calls
from tests.schedulers.sites import EVERY, on
from tests.support import wait_until

AWKWARD = """a b'c"d $HOME $(touch pwned) 100%j,x:y;\\z"""


def open_folder(path):
    path.mkdir()
    path.chmod(0o777)
    return path


def texts(events, kind):
    return [event.text for event in events if event.kind == kind]


@on(*EVERY)
def test_calls_run_side_by_side_with_awkward_paths_and_nothing_is_left(site, monkeypatch):
    monkeypatch.setenv("PREFECT_API_KEY", "credential")
    monkeypatch.setenv("AIRFLOW_CONN_DB", "credential")
    odd = open_folder(site.path / AWKWARD)
    python = site.command("python", f'exec {site.python} "$@"').rename(odd / "python")
    paths = {"python": python, "workdir": odd, "run_dir": odd}
    sizes = {"max_jobs": 2, "cores": 2, "memory": "600MB", "walltime": "4m"}
    farm, events = site.farm(**paths, **sizes, setup="export FROM_SETUP=yes", env={"MINE": AWKWARD})
    with farm:
        meet = partial(calls.meet, folder=str(open_folder(site.path / "met")), n_calls=4)
        seen = list(farm.map(meet, range(4), timeout=120))
        assert list(farm.run(calls.square, range(10_000))) == [x * x for x in range(10_000)]
    site.check_clean(farm)

    assert [event.data["cores"] for event in events if event.kind == "worker_joined"] == [2, 2]
    for one in seen:
        assert one["cwd"] == str(odd)
        assert (one["env"]["FROM_SETUP"], one["env"]["MINE"]) == ("yes", AWKWARD)
        assert one["env"]["OMP_NUM_THREADS"] == "1"
        assert "credential" not in one["env"].values()
    assert texts(events, "warning") == []
    assert not list(site.path.rglob("pwned"))
    assert "connected to the master" in Path(farm.status().folder, "logs/job-1.log").read_text()


@on(*EVERY)
def test_a_job_that_dies_at_start_raises_with_the_shells_message(site):
    farm, events = site.farm(max_jobs=1, setup=["no-such-tool load python", "echo too far"])
    with farm, pytest.raises(StartupError) as caught:
        farm.submit(calls.square, 2).result(120)
    site.check_clean(farm)
    [job_id] = [event.data["id"] for event in events if event.kind == "job_submitted"]
    for evidence in (job_id, "127", "no-such-tool: command not found", "job-1.log"):
        assert evidence in str(caught.value)
    assert "too far" not in str(caught.value)


@on("slurm")
def test_submits_that_time_out_are_retried_and_their_jobs_cancelled(site):
    site.command(
        "sbatch",
        """echo >>tries; (($(wc -l <tries) > 2)) && exec $real "$@"
        $real --hold "$@" >>strays
        echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1""",
    )
    farm, _ = site.farm(max_jobs=1)
    with farm:
        assert farm.submit(calls.square, 3).result(120) == 9
    site.check_clean(farm)
    assert len((site.path / "strays").read_text().split()) == 2


@on("slurm")
def test_an_invalid_partition_is_not_retried(site):
    site.command("sbatch", 'echo >>tries; exec $real "$@"')
    farm, _ = site.farm(queue="nowhere")
    with farm, pytest.raises(SubmitError, match="Invalid partition"):
        farm.submit(calls.square, 3).result(120)
    assert (site.path / "tries").read_text() == "\n"


@on("lsf")
def test_the_work_goes_on_under_a_job_limit_and_a_hung_status_command(site):
    (site.cluster / "limit").write_text("3")
    bjobs = (site.path / "bin/bjobs").read_text()
    site.command("bjobs", f"touch asked; until [ -e released ]; do sleep 0.1; done\n{bjobs}")
    farm, events = site.farm(max_jobs=10)
    with farm:
        try:
            meet = partial(calls.meet, folder=str(open_folder(site.path / "met")), n_calls=3)
            assert len({one["pid"] for one in farm.map(meet, range(10), timeout=120)}) == 3
            wait_until((site.path / "asked").exists)
            assert farm.submit(calls.square, 3).result(30) == 9
        finally:
            (site.path / "released").touch()
    site.check_clean(farm)
    assert len(site.fake_jobs()) == 3
    [warning] = texts(events, "warning")
    assert "only 3" in warning


@on("pbs")
def test_a_worker_tries_each_address_and_its_log_lists_those_that_failed(site):
    """The master listens on 127.0.0.1 alone, so the first address is closed."""
    farm, _ = site.farm(max_jobs=1, address=["127.0.0.2", "127.0.0.1"])
    with farm:
        assert farm.submit(calls.square, 3).result(120) == 9
    log = Path(farm.status().folder, "logs/job-1.log").read_text()
    assert re.search(r"(?s)tried the master at 127.0.0.2.*connected to the master at 127.0.0.1", log)


@on("pbs")
def test_if_no_address_works_the_error_lists_each(site):
    farm, _ = site.farm(max_jobs=1, address=["127.0.0.2", "127.0.0.3"], lost_after=1)
    with farm, pytest.raises(StartupError, match=r"Tried 127\.0\.0\.2: .*; 127\.0\.0\.3: "):
        farm.submit(calls.square, 3).result(120)


@on("lsf")
def test_a_job_that_only_waits_is_no_failure_and_shows_why(site):
    farm, events = site.farm(directives="-b 2099:1:1:0:0", start_timeout=0.1)
    with farm:
        future = farm.submit(calls.square, 3)
        wait_until(lambda: "start time" in str(farm.status()))
        assert not future.done()
        farm.cancel()
    site.check_clean(farm)
    assert texts(events, "warning") == []


@on("manual")
def test_a_worker_started_by_hand_joins_by_the_command_that_the_farm_shows(site):
    farm, _ = site.farm()
    with farm:
        future = farm.options(needs=Resources(memory="10MB")).submit(calls.square, 3)
        [reason] = wait_until(lambda: [text for text in farm.status().reasons if "farmcore.worker" in text])
        worker = subprocess.Popen(shlex.split(reason.partition("start workers with: ")[2]))
        assert future.result(120) == 9
    assert worker.wait(60) == 0
    site.check_clean(farm)


@on("mpi")
def test_the_ranks_are_launched_again_when_one_is_killed(site):
    farm, _ = site.farm(cores=1)
    with farm:
        meet = partial(calls.meet, folder=str(open_folder(site.path / "met")), n_calls=3)
        futures = [farm.submit(meet, name) for name in "ab"]
        wait_until(lambda: len(list((site.path / "met").iterdir())) == 2)
        [launcher] = site.left_over(farm.status().folder)
        psutil.Process(int(launcher)).children()[0].kill()
        wait_until(lambda: site.left_over(farm.status().folder) not in ([launcher], []))
        (site.path / "met/go").touch()
        assert [future.result(120)["cores"] for future in futures] == [1, 1]
    site.check_clean(farm)


@pytest.mark.testbed("slurm")
@on("mpi")
def test_inside_a_slurm_job_the_ranks_are_started_by_srun(site):
    program = f"""
from functools import partial
from farmcore import Farm
from tests.schedulers import calls
with Farm(scheduler="mpi", run_dir="runs") as farm:
    cores = []
    farm.subscribe(lambda event: event.kind == "worker_joined" and cores.append(event.data["cores"]))
    seen = farm.map(partial(calls.meet, folder={str(open_folder(site.path / "met"))!r}, n_calls=2), range(2))
    ranks = sorted(one["env"]["SLURM_PROCID"] for one in seen)
    print("ranks", ranks, cores)
"""
    (site.path / "main.py").write_text(program)
    command = f"PYTHONPATH={Path(__file__).parents[2]} {site.python} main.py"
    subprocess.run(["sbatch", "-n2", "-t3", "-o", "out", "--wrap", f"{command}; touch done"], check=True)
    wait_until((site.path / "done").exists, 200)
    assert "ranks ['0', '1'] [1, 1]" in (site.path / "out").read_text()


@on("lsf")
def test_the_sites_cap_on_the_submit_rate_holds_whatever_the_user_sets(site, monkeypatch):
    (site.path / "hpcfarm").mkdir()
    (site.path / "hpcfarm/hpcfarm.toml").write_text('[limits]\nsubmit_interval = "1.5s"')
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(site.path))
    site.command("bsub", f"date +%s.%N >>times\n{(site.path / 'bin/bsub').read_text()}")
    with pytest.warns(FarmWarning, match="is changed to 1"):
        farm, _ = site.farm(submit_interval=0)
    with farm:
        began = time.time()
        futures = [farm.options(needs=Resources(queue=queue)).submit(abs, -1) for queue in ("main", "short")]
        assert [future.result(120) for future in futures] == [1, 1]
    assert float((site.path / "times").read_text().split()[1]) >= began + 1.5
