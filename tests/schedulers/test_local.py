import os

import psutil
import pytest

from farmcore import SubmitError
from farmcore.worker.grant import usable
from tests.schedulers.sites import on, request
from tests.support import is_gone, wait_until

pytestmark = on("local")


def test_the_machine_is_divided_over_the_jobs_and_no_gpu_is_shared(site, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    machine = usable()
    assert site.scheduler().ordinary()[:3] == (machine.cores, machine.memory_bytes, 4)
    assert site.scheduler(cores=999).largest()[:3] == (999, machine.memory_bytes, 4)
    scheduler = site.scheduler(max_jobs=2)
    assert scheduler.ordinary()[:3] == (max(1, machine.cores // 2), machine.memory_bytes // 2, 2)

    def start(count, first_job):
        command = ("sh", "-c", "echo $FARMCORE_GPUS; exec sleep 200")
        ids = scheduler.submit(request(scheduler, count, first_job, command=command))
        wait_until(lambda: all("ends:" in scheduler.log_tail(job_id) for job_id in ids))
        return {scheduler.log_tail(job_id).split()[-1]: job_id for job_id in ids}

    jobs = start(3, first_job=1)
    assert list(jobs) == ["4,5", "6,7"]
    scheduler.cancel([jobs["6,7"]])
    assert list(start(1, first_job=3)) == ["6,7"]
    with pytest.raises(ValueError, match=r"gpus=5.*can see 4"):
        site.scheduler(gpus=5)


def test_a_job_that_ignores_term_is_killed_with_its_children_and_reaped(site):
    scheduler = site.scheduler()
    scheduler.grace_s = 0.3
    [job_id] = scheduler.submit(request(scheduler, command=("sh", "-c", "trap '' TERM; sleep 200; true")))
    [child] = wait_until(psutil.Process(int(job_id)).children)
    scheduler.cancel([job_id])
    wait_until(lambda: scheduler.status([job_id])[job_id].exit_code == 137)
    assert not psutil.pid_exists(int(job_id))
    wait_until(lambda: is_gone(child.pid))


@pytest.mark.parametrize("setting", ["python", "workdir"])
def test_a_wrong_path_is_named(site, setting):
    scheduler = site.scheduler(**{setting: "/no/such/place"})
    with pytest.raises(SubmitError, match="/no/such/place"):
        scheduler.submit(request(scheduler))


def test_on_hosts_knows_this_machine_before_any_work(site):
    farm, _ = site.farm(cores=1)
    with farm:
        assert farm.on_hosts(abs, -1) == {os.uname().nodename: 1}
        assert farm.submit(abs, -2).result(60) == 2
        assert farm.on_hosts(abs, -3) == {os.uname().nodename: 3}
