import os
import re
import resource
import subprocess
import sys

import pytest

from farmcore.cli.findings import check_grant, check_versions
from farmcore.cli.on_node import describe_machine
from farmcore.resources import Shape


def verdicts(done):
    return {
        step.strip(): verdict for verdict, step in re.findall(r"^(\w+) +(.{15})", done.stdout, re.MULTILINE)
    }


def failures(done):
    assert "Remedy: " in done.stdout
    return [step for step, verdict in verdicts(done).items() if verdict == "FAIL"]


@pytest.mark.testbed("ssh", "slurm")
def test_a_sound_cluster_passes_every_step_through_a_login_node(hpcfarm, tmp_path):
    (tmp_path / "mine.py").write_text("import json")
    done = hpcfarm(
        *("doctor", "--via", "testbed", "--ssh-options", f"-F {os.environ['HPCFARM_TEST_SSH_CONFIG']}"),
        *("--python", sys.executable, "--setup", f"export SLURM_CONF={os.environ['SLURM_CONF']}"),
        *("--run-dir", tmp_path / "runs", "--cores", 1, "--memory", "500M", "--import", "mine"),
    )
    steps = {
        "login",
        "accepted",
        "started",
        "reached master",
        "packages",
        "own modules",
        "import mine",
        "cores",
    }
    assert {verdicts(done)[step] for step in steps} == {"ok"}
    assert "by 127.0.0.1" in done.stdout and "500 MB usable, 500 MB requested" in done.stdout


@pytest.mark.testbed("slurm")
@pytest.mark.parametrize(
    ("flags", "step", "evidence"),
    [
        (["--queue", "nowhere"], "accepted", "nvalid partition"),
        (["--directives=--begin=now+1hour", "--wait", 3], "started", "not within 3 s"),
        (["--setup", "frobnicate"], "reached master", "frobnicate: command not found"),
    ],
)
def test_a_failing_step_is_named_and_leaves_no_job(hpcfarm, tmp_path, flags, step, evidence):
    done = hpcfarm("doctor", "--scheduler", "slurm", "--run-dir", "runs", *flags, status=1)
    assert failures(done) == [step]
    assert evidence in done.stdout
    (logs,) = (tmp_path / "runs").glob("*/logs")
    assert not subprocess.check_output(
        ["squeue", "-h", "-t", "pending,running", "-n", f"hpcfarm-{logs.parent.name}"]
    )


def test_a_missing_package_and_the_login_nodes_limits(hpcfarm, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_CPU, (600, 600))
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    (tmp_path / "mine.py").write_text("import not_installed")
    (tmp_path / "hpcfarm.toml").write_text("[profiles.forgotten]")
    flags = ["--scheduler", "local", "--cores", 1, "--max-jobs", 500, "--import", "mine"]
    done = hpcfarm("doctor", *flags, preexec_fn=limit, status=1)
    for evidence in (
        "there are: forgotten",
        "256 open files",
        "after 10 min of CPU time",
        "No module named 'not_installed'",
    ):
        assert evidence in done.stdout
    assert verdicts(done)["import mine"] == "FAIL"


def test_only_packages_whose_objects_travel_must_match():
    here = describe_machine()

    def verdict(also=(), **packages):
        return list(check_versions(here._replace(packages=here.packages | packages), also))[-1].verdict

    assert verdict() == "ok"
    assert verdict(click="1.0") == verdict(cloudpickle=here.packages["cloudpickle"] + ".1") == "warn"
    assert verdict(cloudpickle="1.0") == verdict(["click"], click="1.0") == "FAIL"


def test_a_job_with_less_than_was_requested(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA A100 (UUID: GPU-0a1b)'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    node = describe_machine()._replace(usable_cpus=2, usable_memory_bytes=1 << 30)

    def verdicts(asked, cores):
        return [finding.verdict for finding in check_grant(asked, cores, node)]

    assert verdicts(Shape(4, 4 << 30, 2), 2) == ["FAIL"] * 3
    assert verdicts(Shape(4, 1 << 30, 1), 4) == ["warn", "ok", "ok"]
