"""Detached runs through a login node."""

import os
import sys

import pytest

from farmcore import (
    DetachedRun,
    Resources,
    StartupError,
    SubmitError,
)
from tests.detached.cluster import jobs_left, ledger, masters, wait_for, wait_until_nothing_is_left
from tests.detached.work import RESULTS


@pytest.mark.parametrize(
    ("said", "n_failed_logins"),
    [
        ("Connection closed by 127.0.0.1 port 22", 2),
        ("Connection to login closed by remote host.", 2),
        ("Permission denied (publickey). Connection closed by 127.0.0.1", 1),
    ],
)
def test_only_a_login_that_is_cut_off_after_a_good_one_is_tried_again(
    bench, monkeypatch, said, n_failed_logins
):
    (fake := bench.folder / "ssh").write_text('#!/bin/bash\nexec sh -c "${@: -1}"\n')
    fake.chmod(0o700)
    monkeypatch.setenv("PATH", f"{bench.folder}:{os.environ['PATH']}")
    run = DetachedRun("steps", via="127.0.0.1", python=sys.executable, run_dir=bench.runs)
    assert run.status().state == "absent"
    fake.write_text(f"#!/bin/sh\necho >>'{bench.folder}/tries'; echo '{said}' >&2; exit 255\n")
    with pytest.raises(StartupError, match="closed by"):
        list(run.watch(0))
    assert (bench.folder / "tries").read_text() == "\n" * n_failed_logins


@pytest.fixture
def remote(bench):
    bench.settings |= {
        "scheduler": "slurm",
        "via": os.environ["HPCFARM_TEST_SSH_HOST"],
        "ssh_options": ["-F", os.environ["HPCFARM_TEST_SSH_CONFIG"]],
        "python": sys.executable,
    }
    return bench


@pytest.mark.testbed("slurm", "ssh")
def test_a_master_job_over_ssh_that_dies_leaves_no_job_and_resumes(remote):
    run = remote.hold(master_job=Resources(walltime="10m"))
    assert len(jobs_left(remote.runs)) == 2
    (master,) = masters(remote.runs)
    master.kill()
    status = run.wait()
    assert (status.state, "Its job" in status.message) == ("lost", True)
    wait_until_nothing_is_left(remote.runs)
    assert remote.finish(remote.start(master_job=True)) == RESULTS
    assert ledger(remote.folder) == [0, 1, 2, 3, 3, 4, 5]


@pytest.mark.testbed("slurm", "ssh")
def test_a_waiting_master_job_says_why_and_can_be_cancelled(remote):
    with pytest.raises(SubmitError, match="nowhere"):
        remote.start(master_job=Resources(queue="nowhere"))
    run = remote.start(master_job=Resources(directives="--begin=now+1hour"))
    wait_for(lambda: "pending (BeginTime" in run.status().message, "the reason")
    assert run.cancel().state == "cancelled"
