import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.prefect_runner.server import wait_for

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def start_run(server, tmp_path):
    """Starts runs of a deployment that a process worker serves."""
    pool = server.post("/work_pools/", name=tmp_path.name, type="process")["name"]
    deployment = server.post(
        "/deployments/",
        name="nightly",
        flow_id=server.post("/flows/", name="deployed")["id"],
        work_pool_name=pool,
        path=str(Path(__file__).with_name("flows")),
        entrypoint="deployed.py:deployed",
    )
    env = os.environ | {name: value for name, value in server.env.items() if name.startswith("PREFECT")}
    env |= {"PREFECT_WORKER_QUERY_SECONDS": "1"}
    with open(tmp_path / "worker.log", "w") as log:
        command = [sys.executable, "-m", "prefect", "worker", "start", "--pool", pool]
        worker = subprocess.Popen(command, env=env, cwd=tmp_path, stdout=log, stderr=log)

    def start(scheduler, seconds):
        wait_for(lambda: server.http.get(f"/work_pools/{pool}").json()["base_job_template"])
        body = {
            "parameters": {"seconds": seconds},
            "job_variables": {"env": {"HPCFARM_SCHEDULER": scheduler}},
        }
        return server.post(f"/deployments/{deployment['id']}/create_flow_run", **body)["id"]

    yield start
    worker.terminate()
    worker.wait(60)


@pytest.mark.testbed("slurm")
def test_a_process_worker_runs_a_deployment_and_cancelling_it_cancels_the_jobs(server, start_run):
    def state(run):
        return server.http.get(f"/flow_runs/{run}").json()["state_name"]

    def messages(run):
        return "\n".join(log["message"] for log in server.logs(run))

    def task_states(run):
        return sorted(task_run["state_name"] for task_run in server.task_runs(run))

    short, long = start_run("local", 0), start_run("slurm", 600)
    job = wait_for(lambda: re.search(r"nightly has \d in job (\d+)", messages(long)))[1]
    server.post(f"/flow_runs/{long}/set_state", state={"type": "CANCELLING"})
    wait_for(lambda: state(long) == "Cancelled")
    wait_for(lambda: job not in subprocess.check_output(["squeue", "-h", "-o", "%A"], text=True).split())
    wait_for(lambda: set(task_states(long)) == {"Cancelled", "Completed"})

    wait_for(lambda: state(short) == "Completed" and task_states(short) == ["Completed"] * 4)
    wait_for(lambda: "nightly has 2 in job None" in messages(short))
    wait_for(lambda: server.read_all("artifacts", artifacts={"flow_run_id": {"any_": [short]}}))
