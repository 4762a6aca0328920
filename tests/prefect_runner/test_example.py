import subprocess
import sys
from pathlib import Path

import pytest

from tests.prefect_runner.server import STEADY, quiet_environment

EXAMPLE = Path(__file__).parents[2] / "examples" / "prefect_bootstrap.py"


def run_example(env):
    done = subprocess.run([sys.executable, EXAMPLE], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    assert "95% interval of the mean" in done.stdout
    assert done.stderr.count("Finished in state Completed()") == 23
    return done.stderr


def test_on_local_workers_with_the_temporary_server(tmp_path):
    log = run_example(quiet_environment(tmp_path) | STEADY)
    assert "Starting temporary server" in log and "ERROR" not in log
    assert not list(tmp_path.iterdir())


@pytest.mark.testbed("slurm")
def test_on_slurm_with_the_users_server(server, tmp_path):
    ours = {name: value for name, value in server.env.items() if name.startswith("PREFECT")}
    log = run_example(quiet_environment(tmp_path) | ours | {"HPCFARM_SCHEDULER": "slurm"})
    assert "slurm" in log.lower()
    assert len(server.read_all("task_runs", flows={"name": {"any_": ["bootstrap"]}})) == 22
