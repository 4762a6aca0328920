"""The same flow under Prefect's own runner and under ours: results, and all that the server has of it."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import UTC, datetime

import pytest

from tests.prefect_runner.server import wait_for

pytestmark = pytest.mark.timeout(600)

ENV = {"PREFECT_LOGGING_EXTRA_LOGGERS": "library"}
TWO_WORKERS = {"max_jobs": 2, "cores": 1}


def plain(text):
    text = re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "ID", text or "")
    text = re.sub(r"run '[a-z]+-[a-z-]+'", "run NAME", text)
    return re.sub(r"(?s)\nTraceback.*\n", "\nTraceback\n", text)


def family(server, flow_run):
    children = server.read_all("flow_runs", flow_runs={"parent_flow_run_id": {"any_": [flow_run]}})
    return [flow_run, *(run for child in children for run in family(server, child["id"]))]


def task_runs(server, flow_runs):
    runs, logs = server.task_runs(*flow_runs), server.logs(*flow_runs)
    names = {run["id"]: re.sub(r"-[0-9a-f]{3}$", "", plain(run["name"])) for run in runs}
    described = (
        {
            "name": names[run["id"]],
            "states": server.history(run),
            "message": plain(run["state"]["message"]),
            "persisted": run["state"]["data"] is not None,
            "run count": run["run_count"],
            "timed": [run["start_time"] is not None, run["end_time"] is not None],
            "tags": sorted(map(plain, run["tags"])),
            "edges": {k: sorted(names[e["id"]] for e in v) for k, v in run["task_inputs"].items() if v},
            "logs": [
                (log["level"], plain(log["message"])) for log in logs if log["task_run_id"] == run["id"]
            ],
        }
        for run in runs
    )
    return sorted(json.dumps(run, sort_keys=True) for run in described)


def other_events(server, flow_run):
    query = {"resource": {"id_prefix": [f"s3://{flow_run}", f"features.{flow_run}"]}}
    events = server.post("/events/filter", filter=query)["events"]
    described = (
        (
            e["event"],
            plain(e["resource"]["prefect.resource.id"]),
            *sorted(r["prefect.resource.role"] for r in e["related"]),
        )
        for e in events
    )
    return sorted(described) if len(events) >= 4 else None


@pytest.fixture(scope="module")
def on_threads(server, run_flow):
    run = run_flow("features.py", None, env=ENV)
    flow_runs = family(server, run["flow_run"])
    events = wait_for(lambda: other_events(server, run["flow_run"]))
    return run | {"task_runs": task_runs(server, flow_runs), "events": events}


def compare(server, run, on_threads):
    assert run["results"] == on_threads["results"]
    ours, theirs = (
        Counter(task_runs(server, family(server, run["flow_run"]))),
        Counter(on_threads["task_runs"]),
    )
    assert ours == theirs, "\n".join(["Ours:", *(ours - theirs), "Prefect's:", *(theirs - ours)])
    assert wait_for(lambda: other_events(server, run["flow_run"])) == on_threads["events"]
    assert run["surroundings"]["pid"] != run["pid"]
    assert on_threads["surroundings"]["key"] and not run["surroundings"]["key"]
    artifacts = server.read_all("artifacts", artifacts={"flow_run_id": {"any_": [run["flow_run"]]}})
    artifacts = {artifact["key"]: artifact for artifact in artifacts}
    assert artifacts["from-a-task"]["task_run_id"]
    assert "| add | NotReady | 3 |" in artifacts["hpcfarm-summary"]["data"]
    assert "core-" in artifacts["hpcfarm-summary"]["data"]


def test_local_workers(server, run_flow, on_threads):
    run = run_flow("features.py", {"scheduler": "local", **TWO_WORKERS}, env=ENV)
    compare(server, run, on_threads)
    assert re.search(r"Task run 'talk-\w+' - printed", run["stderr"])
    assert not list(run["folder"].glob("results/.hpcfarm*"))


@pytest.mark.testbed("slurm")
def test_slurm_workers_and_subflows_share_the_jobs(server, run_flow, on_threads, tmp_path):
    """The jobs are held back until the flow's log has said why they wait."""
    held = {"run_dir": str(tmp_path), "directives": "--begin=now+1hour"}
    since = {"timestamp": {"after_": datetime.now(UTC).isoformat()}}
    with ThreadPoolExecutor(1) as thread:
        flow = thread.submit(run_flow, "features.py", {"scheduler": "slurm", **held, **TWO_WORKERS}, env=ENV)
        try:
            wait_for(lambda: flow.done() or "pending (BeginTime" in str(server.read_all("logs", logs=since)))
        finally:
            while not wait([flow], 0.5).done:
                for folder in tmp_path.iterdir():
                    listing = ["squeue", "-hr", "-o", "%i", "-t", "PD", "--name", f"hpcfarm-{folder.name}"]
                    for job in subprocess.check_output(listing, text=True).split():
                        subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"])
    run = flow.result()
    compare(server, run, on_threads)
    assert run["surroundings"]["job"]
    assert any("pending (BeginTime" in log["message"] for log in server.logs(run["flow_run"]))
    [folder] = tmp_path.iterdir()
    wait_for(lambda: not subprocess.check_output(["squeue", "-h", "--name", f"hpcfarm-{folder.name}"]))


@pytest.fixture
def namespace(tmp_path):
    """An interpreter that runs in a network namespace, and the one address outside that it can reach."""
    if os.geteuid():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("network namespaces need root")
    name, net = f"hpcf{os.getpid()}", f"198.18.{1 + os.getpid() % 250}"
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        for command in (
            f"link add {name} type veth peer name eth0 netns {name}",
            f"address add {net}.1/30 dev {name}",
            f"link set {name} up",
            f"-n {name} address add {net}.2/30 dev eth0",
            f"-n {name} link set eth0 up",
            f"-n {name} link set lo up",
        ):
            subprocess.run(["ip", *command.split()], check=True)
        python = tmp_path / "python"
        python.write_text(
            f'#!/bin/sh\nexec nsenter --net=/run/netns/{name} {shlex.quote(sys.executable)} "$@"\n'
        )
        python.chmod(0o700)
        yield {"python": str(python), "address": f"{net}.1"}
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


def test_workers_with_no_route_to_the_server(server, run_flow, on_threads, namespace):
    run = run_flow("features.py", {"scheduler": "local", **TWO_WORKERS, **namespace}, env=ENV)
    compare(server, run, on_threads)
    assert on_threads["surroundings"]["server"] and not run["surroundings"]["server"]
