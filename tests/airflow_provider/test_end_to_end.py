"""The scenarios under one real Airflow; those on the cluster go through real sshd to real Slurm."""

import contextlib
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from farmcore import DetachedRun
from tests.airflow_provider.scenarios import LOCAL, ON_CLUSTER, Stage
from tests.airflow_provider.server import running_airflow
from tests.conftest import _testbed_variables
from tests.detached.cluster import Link, python_without_airflow, ssh_login, wait_until_nothing_is_left

pytestmark = pytest.mark.timeout(900)

AT_ONCE = 7
HERE = Path(__file__).parent


def connections(root, links, stack):
    """The variables that define connections to the testbed: a direct one, and two that can be cut."""
    slurm, ssh = _testbed_variables("slurm"), _testbed_variables("ssh")
    if slurm is None or ssh is None:
        return {}
    login = ssh_login(ssh["HPCFARM_TEST_SSH_CONFIG"], ssh["HPCFARM_TEST_SSH_HOST"])
    extra = {
        "private_key": Path(login["identityfile"]).read_text().replace("\n", " "),
        "host_key": Path(login["userknownhostsfile"]).read_text(),
        "ssh_options": "-F /dev/null -o IdentityAgent=none",
        "scheduler": "slurm",
        "python": python_without_airflow(root / "bare"),
        "setup": "\n".join(f"export {name}={value}" for name, value in slurm.items() if "SLURM" in name),
        "run_dir": str(root / "runs"),
        "queue": "",
    }
    for name in ("blocking_relayed", "deferred_relayed"):
        links[name] = stack.enter_context(contextlib.closing(Link(int(login["port"]))))
    ports = {"cluster": int(login["port"])} | {name: link.port for name, link in links.items()}
    common = {"conn_type": "hpcfarm", "host": login["hostname"], "login": login["user"], "extra": extra}
    return slurm | {
        f"AIRFLOW_CONN_{name.upper()}": json.dumps(common | {"port": n}) for name, n in ports.items()
    }


def play(function, stage):
    function(stage)
    wait_until_nothing_is_left(stage.runs)


def cancel_runs(root):
    for folder in root.glob("**/runs/detached/airflow-*"):
        DetachedRun(folder.name, run_dir=folder.parent.parent).cancel()


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """All have ended before the first test: pytest changes the environment, which their threads pass to squeue."""
    root, links = tmp_path_factory.mktemp("airflow"), {}
    for source in (HERE / "dags", HERE.parents[1] / "examples" / "airflow" / "dags"):
        shutil.copytree(source, root / "dags", dirs_exist_ok=True)
    shutil.copy(HERE.parent / "detached" / "work.py", root / "dags")
    (root / "config").mkdir()
    (root / "config" / "airflow_local_settings.py").write_text('PASSWORD = "hunter2-secret"\n')
    chosen = [item.callspec.id for item in request.session.items if item.module is request.module]
    with contextlib.ExitStack() as stack:
        variables = connections(root, links, stack)
        stack.enter_context(mock.patch.dict(os.environ, _testbed_variables("slurm") or {}))
        scenarios = (ON_CLUSTER if variables else {}) | LOCAL
        variables |= {"SCENARIO_ROOT": str(root), "DATABASE_PASSWORD": "hunter2-secret"}
        stack.callback(cancel_runs, root)
        airflow = stack.enter_context(running_airflow(root, root / "dags", variables, AT_ONCE + 1))
        pool = stack.enter_context(ThreadPoolExecutor(AT_ONCE))
        return {
            name: pool.submit(play, function, Stage(airflow, links, dag_id, root / name))
            for name, (function, dag_id) in scenarios.items()
            if name in chosen
        }


@pytest.mark.testbed("slurm", "ssh")
@pytest.mark.parametrize("name", ON_CLUSTER)
def test_on_the_cluster(outcomes, name):
    outcomes[name].result()


@pytest.mark.parametrize("name", LOCAL)
def test_on_local_workers(outcomes, name):
    outcomes[name].result()
