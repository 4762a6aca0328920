"""What needs no running Airflow: defining tasks, the connection, and the judgement on XCom."""

import copy
import json
import math
import os
import re
import subprocess
import sys
from dataclasses import fields
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from unittest.mock import Mock

import numpy
import pandas
import pytest
from airflow.sdk import DAG, Connection, serde, task
from airflow.sdk.exceptions import AirflowFailException
from airflow.sdk.execution_time.context import set_current_context

from airflow_provider_hpcfarm import HPCFarmHook, HPCMapOperator, lifecycle, manifest
from airflow_provider_hpcfarm.items import Items
from airflow_provider_hpcfarm.xcom import try_push
from farmcore import FarmError, RunStatus, Settings
from tests.detached.cluster import python_without_airflow, ssh_login

ROOT = Path(__file__).parents[2]


def test_airflow_finds_the_provider():
    from airflow.providers_manager import ProvidersManager

    manager = ProvidersManager()
    assert isinstance(Connection(conn_id="c", conn_type="hpcfarm").get_hook(), HPCFarmHook)
    assert "airflow_provider_hpcfarm.operators.RunLink" in manager.extra_links_class_names
    form = {name.removeprefix("extra__hpcfarm__"): w for name, w in manager.connection_form_widgets.items()}
    assert {item.name for item in fields(Settings)} - form.keys() == {"via"}
    assert form["private_key"].is_sensitive


def test_without_airflow_the_extra_is_named(tmp_path):
    command = [python_without_airflow(tmp_path), "-c", "import airflow_provider_hpcfarm"]
    assert (
        "hpcfarm[airflow]"
        in subprocess.run(command, cwd=ROOT / "integrations", capture_output=True).stderr.decode()
    )


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ("{{ params.files }}", "never rendered"),
        ({"a": 1}, r"list\(d\)"),
        ({1, 2}, "sorted"),
        (pandas.DataFrame({"a": [1]}), "records"),
        (Path().glob("*"), r"list\(items\)"),
        (5, "a list"),
    ],
)
def test_items_that_would_map_wrongly_are_refused(items, message):
    with pytest.raises(TypeError, match=message):
        HPCMapOperator(task_id="t", python_callable=abs, items=items)


def test_manifests_are_not_taken_for_items():
    with pytest.raises(ValueError, match="read_results"):
        Items([[1], {"hpcfarm_manifest": 1}]).resolved()


def settings_behind(output, farm):
    with manifest.open_manifest(output, farm) as run:
        return run.settings


def test_a_manifest_never_says_how_to_log_in():
    farm = {"via": "127.0.0.1", "setup": ["export TOKEN=abc"], "run_dir": "/runs"}
    hook = HPCFarmHook(None, farm)
    with hook.open_run("r") as run:
        output = manifest.make_manifest(hook, run, RunStatus(name="r", state="done"))
    assert "TOKEN" not in json.dumps(output)
    assert settings_behind(output, farm) == run.settings
    assert settings_behind(output | {"farm": farm, "login": ""}, {}) == Settings.load(run_dir="/runs")
    with pytest.raises(ValueError, match="Give the same as `farm=`"):
        settings_behind(output, {})
    for add in (
        lambda: task.hpc_map(lambda x: x, task_id="t", farm=farm)([1]),
        lambda: task.hpc_map(lambda x: x, task_id="t", farm=farm).expand(x=[[1]]),
        lambda: HPCMapOperator.partial(task_id="t", python_callable=abs, farm=farm).expand(items=[[1]]),
    ):
        with DAG("d") as dag:
            add()
        with set_current_context({"dag": dag}):
            assert settings_behind(output, {}) == run.settings


@pytest.mark.parametrize(("error", "n_cancels"), [(AirflowFailException, 1), (RuntimeError, 0)])
def test_a_run_is_left_only_to_a_retry_that_will_come(error, n_cancels):
    run, context = Mock(), {"ti": Mock(try_number=1, max_tries=3)}
    with pytest.raises(error), lifecycle.Guard().owning(run, context, Mock()):
        raise error
    assert run.cancel.call_count == n_cancels


def test_results_that_are_gone_fail_the_task():
    operator = HPCMapOperator(task_id="t", python_callable=abs, items=[1])
    hook, run = HPCFarmHook(), Mock(**{"fetch.side_effect": FarmError("gone")})
    with pytest.raises(FarmError, match="gone"):
        operator._deliver(hook, run, RunStatus(name="r", state="done"), {"ti": Mock(map_index=0)})


def test_literal_items_are_opaque_and_outputs_make_edges():
    with DAG("d") as dag:
        made = task(lambda: [1], task_id="made")()
        literal = HPCMapOperator(task_id="literal", python_callable=abs, items=[*range(5000)])
        task.hpc_map(lambda x, y: x, task_id="by_name")(y=made, x=[1])
        task.hpc_map(lambda x: x, task_id="in_list")([1, made])
    assert repr(literal.items) == "<5,000 items>"
    assert copy.deepcopy(dag).get_task("literal").items.resolved() == list(range(5000))
    assert dag.get_task("made").downstream_task_ids == {"by_name", "in_list"}


def test_the_decorator_checks_its_arguments():
    fit = task.hpc_map(lambda sample, k: sample, task_id="fit")
    with DAG("d"):
        with pytest.raises(TypeError, match="needs the items"):
            fit(k=1)
        with pytest.raises(TypeError, match="'k'"):
            fit([1])


class Table:
    """Stores XCom as Airflow's database does."""

    task_id, map_index = "t", -1

    def xcom_push(self, key, value):
        self.text = json.dumps(serde.serialize(value))

    def xcom_pull(self, **_):
        return serde.deserialize(json.loads(self.text))


@pytest.mark.parametrize("value", [None, 2**63, 0.1, "é", (1, [2]), {"a": {1, 2}}, Decimal("1.5")])
def test_xcom_holds(value):
    assert try_push(Table(), [value], 1000) == ""


@pytest.mark.parametrize(
    "value",
    [math.inf, b"x", Path("x"), 1j, 2**64, {1: 2}, "\0", "\ud800", ValueError(), numpy.arange(3), "x" * 1000],
    ids=lambda value: ascii(value)[:20],
)
def test_xcom_does_not_hold(value):
    assert try_push(Table(), [value], 1000)


def test_a_backend_that_refuses_is_no_failure():
    table = Table()
    table.xcom_push = lambda key, value: 1 / 0
    assert "division by zero" in try_push(table, [datetime.now(UTC)], 1000)


def define(monkeypatch, **connection):
    monkeypatch.setenv("AIRFLOW_CONN_C", json.dumps({"conn_type": "hpcfarm", **connection}))
    return HPCFarmHook("c", {"cores": 2, "queue": None})


def test_the_task_overrides_the_connection(monkeypatch):
    extra = {"cores": "8", "queue": "long", "memory": "", "link": "https://{host}/files{folder}"}
    hook = define(monkeypatch, host="login", login="me", extra=extra)
    with hook.open_run("r") as run:
        assert (run.settings.via, run.settings.cores, run.settings.queue) == ("me@login", 2, "long")
        assert hook.link(run, "/a b") == "https://login/files/a%20b"


@pytest.mark.parametrize(
    ("connection", "message"),
    [
        ({"password": "x"}, "only keys log in"),
        ({"extra": {"private_key": "ssh-ed25519 AAAA"}}, "no private key"),
        ({"extra": {"host_key": "SHA256:abc"}}, "not its fingerprint"),
        ({"extra": {"partition": "x"}}, "queue"),
    ],
)
def test_a_bad_connection_is_explained(monkeypatch, connection, message):
    works, said = define(monkeypatch, host="127.0.0.1", **connection).test_connection()
    assert not works and message in said


@pytest.mark.testbed("ssh")
def test_only_the_right_host_key_is_accepted(monkeypatch, tmp_path):
    login = ssh_login(os.environ["HPCFARM_TEST_SSH_CONFIG"], os.environ["HPCFARM_TEST_SSH_HOST"])
    key = Path(login["identityfile"])
    extra = {"python": sys.executable, "ssh_options": "-F /dev/null", "run_dir": str(tmp_path)}
    extra["private_key"] = key.read_text().replace("\n", "\r\n").strip()

    def attempt(host_key):
        place = {"host": login["hostname"], "login": login["user"], "port": int(login["port"])}
        return define(
            monkeypatch, **place, extra=extra | {"host_key": host_key.read_text()}
        ).test_connection()

    assert attempt(Path(login["userknownhostsfile"]))[0]
    works, said = attempt(key.with_suffix(".pub"))
    assert not works and "Host key verification failed" in said


def test_the_dags_in_the_docs_parse():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "airflow.md").read_text(), re.DOTALL)
    assert len(blocks) == 2
    for block in blocks:
        exec(block, {"__name__": "docs"})
