import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.snakemake_executor.helper import SLURM_FARM, finish, make, queued, snakemake, start, wait_for

slurm = pytest.mark.testbed("slurm")
EXAMPLE = Path(__file__).parents[2] / "examples/snakemake/run.py"


def ever_submitted(run_dir):
    """Slurm's own list of the jobs of the one farm that used this folder."""
    (folder,) = (path for path in run_dir.iterdir() if path.is_dir() and not path.is_symlink())
    command = ["squeue", "-h", "-r", "-t", "all", "-n", f"hpcfarm-{folder.name}", "-o", "%i"]
    return subprocess.check_output(command, text=True).split()


@slurm
def test_200_jobs_go_through_two_scheduler_jobs_and_leave_none(tmp_path):
    folder = make(
        tmp_path / "run",
        """
        rule all:
            input: expand("out/{n}", n=range(200))
        rule square:
            output: "out/{n}"
            resources: runtime=30, mem_mb=lambda wildcards: 100 + int(wildcards.n)
            shell: "echo $(( {wildcards.n} ** 2 )) $SLURM_JOB_ID > {output}"
        """,
    )
    limits = "--hpcfarm-max-jobs", "2", "--hpcfarm-idle-timeout", "10m"
    log = snakemake(folder, *SLURM_FARM, *limits, "--hpcfarm-run-dir", str(tmp_path / "runs"))
    rows = [(folder / f"out/{n}").read_text().split() for n in range(200)]
    assert [int(square) for square, _ in rows] == [n * n for n in range(200)]
    ids = ever_submitted(tmp_path / "runs")
    assert 1 <= len({job for _, job in rows}) <= len(ids) <= 2
    assert not queued(ids)
    assert re.search(r"hpcfarm: .*core-\w+ held", log)


@slurm
def test_rules_get_jobs_of_their_size_and_kind_and_ctrl_c_empties_the_queue(tmp_path):
    folder = make(
        tmp_path / "run",
        """
        rule all:
            input: "large", "gpu", "gres", expand("waits{n}", n=range(8))
        rule large:
            output: "large"
            threads: 32
            resources: runtime="6h", mem_mb=700, slurm_extra="'--comment=large --nice=3'"
            shell: "echo threads={threads} >> large.job; bash tell.sh large; sleep 200"
        rule gpu:
            output: "gpu"
            resources: gpu=1, gpu_model="a100", qos="urgent", constraint="fast", cpus_per_gpu=2
            shell: "bash tell.sh gpu; sleep 200"
        rule gres:
            output: "gres"
            threads: 2
            resources: gres="gpu:a100:1", slurm_partition="short", runtime=5, mem_mb_per_cpu=300
            shell: "bash tell.sh gres; sleep 200"
        rule waits:
            output: "waits{n}"
            resources: slurm_extra="--begin=now+1hour"
            shell: "touch {output}"
        """,
    )
    (folder / "waits0").write_text("earlier")
    (folder / "tell.sh").write_text(
        "(scontrol show job $SLURM_JOB_ID; echo seen=$CUDA_VISIBLE_DEVICES) >> $1.job; mv $1.job $1"
    )
    run = start(folder, *SLURM_FARM, "--jobs", "unlimited", "-F", "--hpcfarm-run-dir", str(tmp_path / "runs"))
    told = [folder / name for name in ("large", "gpu", "gres")]
    wait_for(
        run, lambda: all(map(Path.exists, told)) and "BeginTime" in folder.with_suffix(".log").read_text()
    )
    large, gpu, gres = (dict(re.findall(r"(\S+?)=(\S+)", path.read_text())) for path in told)
    # More than the farm's own default of ten, because --jobs allows it.
    wait_for(run, lambda: folder.with_suffix(".log").read_text().count("Submitted job") >= 11)
    ids = ever_submitted(tmp_path / "runs")
    assert len(queued(ids)) == 11
    os.killpg(run.pid, signal.SIGINT)
    log = finish(run, folder, returncode=1)
    assert log.count("so jobs ask for") == 1 and str(sys.maxsize) not in log
    assert not queued(ids)
    assert (folder / "waits0").read_text() == "earlier"
    assert large.items() >= {"threads": "32", "CPUs/Task": "32", "Comment": "large", "Nice": "3"}.items()
    assert "06:00:00" <= large["TimeLimit"] <= "08:00:00" and "gpu" not in large["TRES"]
    assert gpu.items() >= {"QOS": "urgent", "Features": "fast", "CPUs/Task": "2"}.items()
    assert gres.items() >= {"Partition": "short", "TimeLimit": "00:05:00"}.items()
    assert all(job["TresPerNode"].endswith("gpu:a100:1") for job in (gpu, gres))
    assert gpu["seen"].isdigit() and gres["seen"].isdigit() and gpu["seen"] != gres["seen"]


@pytest.mark.parametrize("scheduler", ["", pytest.param("slurm", marks=slurm)])
def test_the_example(tmp_path, scheduler):
    env = os.environ | ({"HPCFARM_SCHEDULER": scheduler} if scheduler else {})
    run = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "match a direct count" in run.stdout and (scheduler or "local") in run.stdout.lower()
    assert not list(tmp_path.iterdir())
