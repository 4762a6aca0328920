"""Order, limits, late files, lost workers and interruptions, on local workers."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.snakemake_executor.helper import LOCAL_FARM, finish, make, snakemake, start, wait_for, ways
from tests.support import is_gone, lines_of, wait_until

RANKED = """
    onstart:
        scheduler = workflow.scheduler
        print("limit:", getattr(scheduler.job_rate_limiter, "max_jobs", None), type(scheduler).__name__)
    rule all:
        input: expand("{rank}/{n}", rank=["low", "high", "middle"], n=range(30))
    for rank, priority in [("low", 0), ("high", 2), ("middle", 1)]:
        rule:
            name: rank
            output: touch(rank + "/{n}")
            priority: priority
            resources: db=1
            shell: "mkdir held; echo {rule} >> order; rmdir held"
"""


def test_priorities_and_global_resources_hold_without_a_rate_limit(tmp_path):
    folder = make(tmp_path / "run", RANKED)
    log = snakemake(folder, *LOCAL_FARM, "--resources", "db=1")
    assert (folder / "order").read_text().split() == ["high"] * 30 + ["middle"] * 30 + ["low"] * 30
    assert "limit: None _Incremental" in log


def test_a_profile_gives_settings_and_the_users_scheduling_is_kept(tmp_path):
    folder = make(tmp_path / "run", RANKED.replace("range(30)", "[1]").replace("echo {rule}", "echo $A $B"))
    (folder / "site").mkdir()
    (folder / "site/config.yaml").write_text(
        "executor: hpcfarm\njobs: 1\nscheduler: ilp\nmax-jobs-per-timespan: 100/1s\n"
        "hpcfarm-scheduler: local\nhpcfarm-cores: 1\nhpcfarm-progress: false\nhpcfarm-path: plain\n"
        "hpcfarm-env: {A: from a table}\nhpcfarm-setup: [B=listed, export B]\n"
        "default-resources: {slurm_partition: short, runtime: 60, mem_mb: 99000000, gpu: 99}\n"
    )
    log = snakemake(folder, "high/1", "low/1", "--profile", "site")
    assert (folder / "order").read_text() == "from a table listed\n" * 2
    assert "limit: 100 _Batching" in log
    assert ways(log) == {"high": "plain", "low": "plain"}
    assert log.count("slurm_partition has no effect on local workers") == 1


def test_late_outputs_and_lost_workers_hold_up_no_other_job(tmp_path):
    folder = make(
        tmp_path / "run",
        """
        rule all:
            input: "late", "step3", "ledger"
        rule late:
            output: "late"
            priority: 1
            shell: "touch late_ended"
        for n in (1, 2, 3):
            rule:
                input: f"step{n - 1}" if n > 1 else []
                output: f"step{n}"
                shell: "test -e late_ended; touch {output}"
        rule loses_its_worker:
            input: "step3"
            output: update("ledger")
            shell: "echo spoilt >> {output}; echo $$ >> starts; exec sleep 200"
        """,
    )
    (folder / "ledger").write_text("earlier\n")
    # With one slot, the result of `late` has left the worker before any other job starts.
    run = start(folder, *LOCAL_FARM, "--hpcfarm-cores", "1", "--latency-wait", "150", "--keep-going")
    wait_for(run, lambda: lines_of(folder / "starts"))
    (folder / "late").touch()
    job = psutil.Process(int((folder / "starts").read_text()))
    worker = [parent for parent in job.parents() if "farmcore.worker" in parent.cmdline()][-1]
    for process in [worker, *worker.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):  # a slot dies with its worker
            process.kill()
    log = finish(run, folder, returncode=1)
    assert re.search(rf"Error in rule loses_its_worker:\n +message: WorkerLost.*{os.uname().nodename}", log)
    assert log.count("Error in rule") == 1 and "(Rule: late)" in log
    assert len((folder / "starts").read_text().split()) == 1
    assert (folder / "ledger").read_text() == "earlier\n"


def test_ctrl_c_leaves_no_process_and_the_rerun_completes(tmp_path):
    folder = make(
        tmp_path / "run",
        """
        rule all:
            input: "direct", "forked"
        rule direct:
            output: "direct"
            shell: "bash wait.sh > {output}"
        rule forked:
            output: "forked"
            run: shell("bash wait.sh > {output}")
        """,
    )
    (folder / "wait.sh").write_text("test -e go || { sleep 200 & echo $! >> pids; wait; }; echo done")
    run = start(folder, *LOCAL_FARM)
    wait_for(run, lambda: len(lines_of(folder / "pids")) == 2)
    processes = psutil.Process(run.pid).children(recursive=True)
    assert {int(pid) for pid in (folder / "pids").read_text().split()} < {p.pid for p in processes}
    os.killpg(run.pid, signal.SIGINT)
    assert "Traceback" not in finish(run, folder, returncode=1)
    wait_until(lambda: all(is_gone(process.pid) for process in processes))
    (folder / "go").touch()
    snakemake(folder, *LOCAL_FARM, "--rerun-incomplete")
    assert (folder / "direct").read_text() == (folder / "forked").read_text() == "done\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--immediate-submit", "--notemp"], "--immediate-submit cannot work"),
        (["--hpcfarm-memory", "16"], "memory='16' is not a size"),
        (
            ["--set-resources", "last:mpi=srun"],
            "rule last cannot run: the resource mpi='srun' cannot be honoured",
        ),
    ],
)
def test_bad_input_is_refused_before_any_job(tmp_path, arguments, message):
    rules = "rule last:\n input: 'a'\n output: 'b'\n shell: 'touch b'\n"
    rules += "rule first:\n output: 'a'\n shell: 'touch a'"
    folder = make(tmp_path / "run", rules)
    log = snakemake(folder, *LOCAL_FARM, *arguments, returncode=1)
    assert message in log and "Traceback" not in log
    assert not (folder / "a").exists()


def test_a_job_that_never_started_keeps_its_old_output(tmp_path):
    rules = "assert 'NODE' not in os.environ, 'no parse here'\nrule a:\n output: 'a'\n shell: 'echo new > a'"
    folder = make(tmp_path / "run", rules)
    (folder / "a").write_text("earlier")
    broken = "--hpcfarm-setup", "exit 3", "--retries", "1"
    assert "StartupError" in snakemake(folder, *LOCAL_FARM, *broken, "-F", returncode=1)
    # That left no mark of incompleteness either, or this run would stop at it.
    assert "no parse here" in snakemake(folder, *LOCAL_FARM, "--hpcfarm-env", "NODE=1", "-F", returncode=1)
    assert (folder / "a").read_text() == "earlier"


def test_the_api_keeps_its_solver(tmp_path):
    folder = make(
        tmp_path / "run",
        RANKED.replace("range(30)", "[1]").replace('"mkdir held; ', '"').replace("; rmdir held", ""),
    )
    script = """if True:
        from pathlib import Path
        from snakemake.api import SnakemakeApi
        from snakemake.settings.types import ResourceSettings, SchedulingSettings
        from snakemake_executor_plugin_hpcfarm import ExecutorSettings
        with SnakemakeApi() as api:
            api.workflow(ResourceSettings(nodes=3), snakefile=Path("Snakefile")).dag().execute_workflow(
                "hpcfarm",
                executor_settings=ExecutorSettings(scheduler="local", cores=1),
                scheduling_settings=SchedulingSettings(scheduler="ilp"),
            )
    """
    assert "_Batching" in subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True)
    assert (folder / "order").read_text().split() == ["high", "middle", "low"]


def test_memory_and_walltime_are_named_and_a_larger_attempt_gets_a_larger_job(tmp_path):
    folder = make(
        tmp_path / "run",
        """
        onstart:
            # The time of the last job's batch job is up once it has started, however long that took.
            import time
            clock, starts = time.monotonic, Path("starts")
            time.monotonic = lambda: clock() + 600 * bool(starts.exists() and starts.read_text())
        rule all:
            input: "endless"
        rule hungry:
            output: "hungry"
            retries: 1
            resources: mem_mb=lambda wildcards, attempt: [150, 1500][attempt - 1], runtime=5
            run:
                data = b"x" * 400_000_000
                shell("test {resources.mem_mb} = 1500 || sleep 200; touch {output}")
        rule endless:
            input: "hungry"
            output: "endless"
            resources: hpcfarm_profile="brief"
            shell: "echo started >> starts; sleep 200"
        """,
    )
    (folder / "hpcfarm.toml").write_text('[profiles.brief]\nwalltime = "9m"\n')
    limits = "--hpcfarm-max-jobs", "3", "--hpcfarm-memory", "300MB", "--hpcfarm-walltime", "1h"
    log = snakemake(folder, *LOCAL_FARM, *limits, "--hpcfarm-lost-after", "1h", returncode=1)
    assert re.search(r"Error in rule hungry:\n +message: .*memory", log)
    assert re.search(r"Error in rule endless:\n +message: .*time.*\n.*for time with runtime", log)
    assert (folder / "hungry").exists() and (folder / "starts").read_text() == "started\n"


def test_awkward_text_a_directory_and_the_cache_reach_forked_jobs(tmp_path):
    folder = make(
        tmp_path / "run",
        """
        workdir: "overridden"
        rule all:
            input: expand("out/{name}", name=["it's", 'a,"b"']), "cached", "daemon"
        rule awkward:
            output: "out/{name}"
            run: Path(output[0]).write_text(wildcards.name + config["word"])
        rule cached:
            output: "cached"
            cache: True
            shell: "echo once > {output}"
        rule leaves_a_daemon:
            output: "daemon"
            shell: "sleep 300 & touch {output}"
        """,
    )
    word, cache = 'it\'s "x" $HOME', tmp_path / "outputs"
    cache.mkdir()
    arguments = "--directory", "chosen", "--cache", "--config", f"word={word}"
    snakemake(folder, *LOCAL_FARM, *arguments, env={"SNAKEMAKE_OUTPUT_CACHE": str(cache)})
    found = {path.name: path.read_text() for path in (folder / "chosen/out").iterdir()}
    assert found == {name: name + word for name in ("it's", 'a,"b"')}
    assert [path.read_text() for path in cache.iterdir()] == ["once\n"]
