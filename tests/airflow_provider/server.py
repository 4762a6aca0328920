"""A real Airflow on loopback: API server, scheduler and triggerer, each in a process group of its own."""

import contextlib
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

from tests.detached.cluster import wait_for
from tests.support import reserve_port

COMMANDS = {
    "api-server": ["api-server"],
    "scheduler": ["scheduler", "--skip-serve-logs"],
    "triggerer": ["triggerer", "--skip-serve-logs"],
}
ENDED = ("success", "failed")
_PATIENCE_S = 400  # a task may wait its turn behind those of all other runs


class Airflow:
    def __init__(self, home, port, dags, variables, parallelism):
        self.home, self.processes, self.token = Path(home), {}, ""
        self.url = f"http://127.0.0.1:{port}"
        options = {
            "CORE__DAGS_FOLDER": dags,
            "CORE__LOAD_EXAMPLES": False,
            "CORE__EXECUTOR": "LocalExecutor",
            "CORE__PARALLELISM": parallelism,
            "CORE__DAGS_ARE_PAUSED_AT_CREATION": False,
            "CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": True,
            "CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            "API__HOST": "127.0.0.1",
            "API__PORT": port,
            "API__BASE_URL": self.url,
            "API_AUTH__JWT_SECRET": secrets.token_hex(32),
            "SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": 0.5,
            "SCHEDULER__TRIGGER_TIMEOUT_CHECK_INTERVAL": 2,
            "TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": 5,  # until the next takes over from one that hung
            # A busy machine outlasts the defaults, some of them 5 s.
            "DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{home}/airflow.db?timeout=120",
            "WORKERS__EXECUTION_API_TIMEOUT": 120,
            "CORE__DAGBAG_IMPORT_TIMEOUT": 120,
            "TRIGGERER__RUNNER_HEALTH_CHECK_THRESHOLD": 120,
        }
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
        self.variables |= {f"AIRFLOW__{name}": str(value) for name, value in options.items()}
        self.variables |= {"AIRFLOW_HOME": str(home), **variables}

    def command(self, *arguments):
        argv = [sys.executable, "-m", "airflow", *arguments]
        done = subprocess.run(argv, env=self.variables, cwd=self.home, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def start(self, name):
        with open(self.home / f"{name}.log", "ab") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-m", "airflow", *COMMANDS[name]],
                env=self.variables,
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def stop(self, *names):
        processes = [self.processes.pop(name) for name in names]
        for number in (signal.SIGTERM, signal.SIGKILL):
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, number)
            for process in processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(10)

    def is_healthy(self):
        with contextlib.suppress(OSError):
            return self.call("GET", "/api/v2/monitor/health")["scheduler"]["status"] == "healthy"

    def call(self, method, path, body=None):
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self.token}"} if self.token else {}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                request, None, 120
            ) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise OSError(f"{method} {path}: {error.code} {error.read()}") from None

    def trigger(self, dag_id, run_id):
        self.call("POST", f"/api/v2/dags/{dag_id}/dagRuns", {"dag_run_id": run_id, "logical_date": None})
        return DagRun(self, dag_id, run_id)


class DagRun:
    def __init__(self, airflow, dag_id, run_id):
        self.airflow, self.dag_id, self.run_id = airflow, dag_id, run_id

    def call(self, method, path="", body=None):
        return self.airflow.call(method, f"/api/v2/dags/{self.dag_id}/dagRuns/{self.run_id}{path}", body)

    def wait(self):
        wait_for(
            lambda: self.call("GET")["state"] in ENDED, f"the end of {self.run_id}", _PATIENCE_S, pause=1
        )
        return self.call("GET")["state"]

    def succeeds(self):
        assert self.wait() == "success", self.log()

    def task(self, task_id):
        return self.call("GET", f"/taskInstances/{task_id}")

    def xcom(self, task_id, key="return_value"):
        return self.call("GET", f"/taskInstances/{task_id}/xcomEntries/{key}?stringify=false")["value"]

    def mark_failed(self, task_id):
        self.call("PATCH", f"/taskInstances/{task_id}", {"new_state": "failed"})

    def clear_task(self, task_id):
        body = {"dry_run": False, "only_failed": False, "dag_run_id": self.run_id, "task_ids": [task_id]}
        self.airflow.call("POST", f"/api/v2/dags/{self.dag_id}/clearTaskInstances", body)

    def clear(self):
        self.call("POST", "/clear", {"dry_run": False})

    def log(self, task_id="*"):
        """The messages and exceptions of all tries and triggers of a task."""
        folder = self.airflow.home / "logs" / f"dag_id={self.dag_id}" / f"run_id={self.run_id}"
        lines = []
        for path in sorted(folder.glob(f"task_id={task_id}/**/*.log")):
            for line in path.read_text().split("\n")[:-1]:
                entry = json.loads(line)
                lines.append(entry["event"])
                lines += [f"{e['exc_type']}: {e['exc_value']}" for e in entry.get("error_detail") or ()]
        return "\n".join(lines)

    def logs(self, pattern, task_id="*"):
        """Wait for a match in the log, which may be written after the task's state is."""
        what = f"{pattern!r} in the log of {self.run_id}"
        wait_for(lambda: re.search(pattern, self.log(task_id)), what, _PATIENCE_S, pause=0.5)


@contextlib.contextmanager
def running_airflow(home, dags, variables, parallelism, daemons=("scheduler", "triggerer")):
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(reserve_port()).getsockname()[1]
        airflow = Airflow(home, port, dags, variables, parallelism)
        stack.callback(lambda: airflow.stop(*airflow.processes))
        airflow.command("db", "migrate")
        airflow.start("api-server")
        airflow.command("dags", "reserialize")
        for name in daemons:
            airflow.start(name)
        wait_for(airflow.is_healthy, f"Airflow to start; see {home}", pause=0.5)
        airflow.token = airflow.call("GET", "/auth/token")["access_token"]
        assert not (errors := airflow.call("GET", "/api/v2/importErrors")["import_errors"]), errors
        yield airflow
