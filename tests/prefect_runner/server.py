"""A real Prefect server on loopback, for tests and benchmarks."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import httpx

from tests.support import reserve_port, wait_until

STEADY = {"PYTHONPATH": str(Path(__file__).with_name("steady"))}
"""For the servers of tests. Benchmarks measure a server as it comes."""


def wait_for(condition, seconds=120):
    """With a pause, since each look costs the server more than a task run does."""
    return wait_until(lambda: condition() or time.sleep(0.2), seconds)


def quiet_environment(home):
    """This process's variables, with nothing of the user's own Prefect, and no telemetry."""
    return {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")} | {
        "PREFECT_HOME": str(home),
        "DO_NOT_TRACK": "1",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "120",
    }


class PatientClient(httpx.Client):
    def send(self, *args, **kwargs):
        """The server answers 503 while its SQLite database is locked, and Prefect's own client tries again."""
        for _ in range(20):
            if (response := super().send(*args, **kwargs)).status_code != 503:
                break
            time.sleep(0.2)
        return response


class Server:
    def __init__(self, url, env, password):
        self.url, self.env = url, env
        auth = tuple(password.split(":")) if password else None
        limits = httpx.Limits(max_keepalive_connections=0)  # the server may close an idle one as it is reused
        self.http = PatientClient(base_url=url, auth=auth, timeout=60, limits=limits, trust_env=False)

    def is_up(self):
        try:
            return self.http.get("/health").is_success
        except httpx.TransportError:
            return False

    def post(self, path, /, **body):
        return self.http.post(path, json=body).raise_for_status().json()

    def read_all(self, kind, **filters):
        rows = []
        while page := self.post(f"/{kind}/filter", offset=len(rows), limit=200, **filters):
            rows += page
        return rows

    def task_runs(self, *flow_runs):
        return self.read_all("task_runs", flow_runs={"id": {"any_": flow_runs}})

    def logs(self, *flow_runs):
        return self.read_all("logs", logs={"flow_run_id": {"any_": flow_runs}})

    def history(self, task_run):
        states = self.http.get("/task_run_states/", params={"task_run_id": task_run["id"]}).json()
        states.sort(key=lambda state: datetime.fromisoformat(state["timestamp"]))
        return [state["name"] for state in states]


@contextmanager
def running_server(home, password=None, **settings):
    with reserve_port() as holder:
        yield from _serve(home, holder.getsockname()[1], password, settings)


def _serve(home, port, password, settings):
    url = f"http://127.0.0.1:{port}/api"
    env = quiet_environment(home) | {"PREFECT_API_URL": url}
    if password:
        env["PREFECT_API_AUTH_STRING"], settings["PREFECT_SERVER_API_AUTH_STRING"] = password, password
    command = [
        sys.executable,
        "-m",
        "prefect",
        "server",
        "start",
        "--host=127.0.0.1",
        f"--port={port}",
        "--no-ui",
    ]
    home.mkdir(parents=True, exist_ok=True)
    with open(home / "server.log", "w") as log:
        process = subprocess.Popen(command, env=env | settings, stdout=log, stderr=log)
    server = Server(url, env, password)
    try:
        wait_for(lambda: process.poll() is not None or server.is_up(), 180)
        assert process.poll() is None, (home / "server.log").read_text()
        yield server
    finally:
        server.http.close()
        process.kill()
        process.wait()
