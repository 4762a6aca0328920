import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.prefect_runner.server import STEADY, running_server

FLOWS = Path(__file__).with_name("flows")

# Importing Prefect makes its home.
_HOME = tempfile.TemporaryDirectory()
os.environ["PREFECT_HOME"] = _HOME.name


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """It demands a password."""
    settings = STEADY | {"PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "0.5"}
    with running_server(tmp_path_factory.mktemp("server"), "admin:canary-password", **settings) as running:
        yield running


@pytest.fixture(scope="session")
def run_flow(server, tmp_path_factory):
    """Run a function of a script in flows/ as a user would, and return what it prints last."""

    def run(script, *arguments, env=None):
        folder = tmp_path_factory.mktemp("flow")
        variables = {name: value for name, value in server.env.items() if name.startswith("PREFECT")}
        variables |= {"PREFECT_API_KEY": "canary-key", "PREFECT_LOCAL_STORAGE_PATH": str(folder / "results")}
        command = [sys.executable, FLOWS / script, *map(json.dumps, arguments)]
        done = subprocess.run(
            command, cwd=folder, env=os.environ | variables | (env or {}), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-6000:]
        return json.loads(done.stdout.splitlines()[-1]) | {"stderr": done.stderr, "folder": folder}

    return run
