"""What is done to a DAG run under a real Airflow, and what must hold afterwards. All run side by side."""

import contextlib
import re
import signal
import threading
import time
from pathlib import Path

import psutil

from farmcore import DetachedRun
from tests.detached.cluster import jobs_left, ledger, masters, wait_for, wait_until_nothing_is_left

RESULTS = [0, 10, 20, 30, 40, 50]
ON_CLUSTER = {}
LOCAL = {}

# Airflow tells no trigger of what happened to its task while the triggerer was down.
_needs_the_triggerer = threading.Lock()


def scenario(table, *dag_ids):
    def register(function):
        for dag_id in dag_ids:
            table[function.__name__ + (f"-{dag_id}" if len(dag_ids) > 1 else "")] = function, dag_id
        return function

    return register


def _key_folders(task):
    with contextlib.suppress(psutil.Error):
        return [Path(words[-1]) for child in task.children() if "rm -rf" in str(words := child.cmdline())]


class Stage:
    """One DAG run and its folder."""

    def __init__(self, airflow, links, dag_id, folder):
        self.airflow, self.links, self.dag_id = airflow, links, dag_id
        self.folder, self.runs = folder, folder / "runs"
        folder.mkdir()

    def trigger(self, *flags):
        for flag in flags:
            (self.folder / flag).touch()
        self.run = self.airflow.trigger(self.dag_id, self.folder.name)
        return self.run

    def hold(self):
        """Start the DAG, and wait until its task follows a job that is stuck at item 3."""
        run = self.trigger()
        wait_for(lambda: 3 in ledger(self.folder), "item 3")
        run.logs("joined")
        assert jobs_left(self.runs)
        return run

    def task_process(self):
        return psutil.Process(int((self.folder / "pid").read_text()))

    def release(self):
        (self.folder / "open").touch()

    def detached(self):
        (folder,) = (self.runs / "detached").glob("airflow-*")
        return DetachedRun(folder.name, run_dir=self.runs)

    def ends_cancelled(self):
        assert self.run.wait() == "failed"
        wait_until_nothing_is_left(self.runs)
        assert self.detached().status().state == "cancelled"
        assert list(self.runs.glob("2*/*.sh")), "no job was ever submitted"

    def ends_with(self, begun):
        self.run.succeeds()
        assert self.run.xcom("steps") == RESULTS
        assert ledger(self.folder) == begun


@scenario(ON_CLUSTER, "blocking_timeout", "deferred_timeout")
def a_timeout_cancels_the_jobs(stage):
    """The timeout is an hour, so that the job comes first on any machine. It is then brought forward."""
    began, run = time.time(), stage.trigger()
    wait_for(lambda: 3 in ledger(stage.folder), "item 3")
    (deadline,) = stage.runs.glob("detached/*/*/*/deadline.json")
    assert began + 3600 < float(deadline.read_text()) < time.time() + 3700
    if stage.dag_id == "blocking_timeout":
        run.logs("joined")
        stage.task_process().send_signal(signal.SIGALRM)
    else:
        (stage.folder / "hurry").touch()
    stage.ends_cancelled()
    run.logs(r"cancelled on request[\s\S]*Timeout")


@scenario(ON_CLUSTER, "over_ssh")
def dag_code_runs_on_nodes_without_airflow(stage):
    run = stage.trigger()
    run.succeeds()
    folder = run.xcom("points")["folder"]
    link = run.call("GET", "/taskInstances/points/links")["extra_links"]["hpcfarm run"]
    assert re.fullmatch(rf"sftp://\w+@127.0.0.1:\d+{folder}", link)
    assert run.xcom("total", "_link_RunLink").startswith("sftp://")
    run.logs(r"2,000 calls[\s\S]*core-", "points")


@scenario(ON_CLUSTER, "blocking")
def clearing_starts_afresh(stage):
    run = stage.hold()
    first, jobs = stage.detached().status().id, set(jobs_left(stage.runs))
    run.clear_task("steps")
    wait_for(lambda: ledger(stage.folder).count(3) == 2, "a second start")
    wait_for(lambda: not jobs & set(jobs_left(stage.runs)), "the first job to end", pause=0.5)
    assert stage.detached().status().id != first
    stage.release()
    stage.ends_with([0, 0, 1, 1, 2, 2, 3, 3, 4, 5])
    (stage.folder / "ledger").unlink()
    run.clear()
    stage.ends_with([0, 1, 2, 3, 4, 5])


@scenario(ON_CLUSTER, "retried")
def a_retry_runs_only_missing_and_failed_items(stage):
    run = stage.trigger("broken", "open")
    run.succeeds()
    begun = ledger(stage.folder)
    assert run.xcom("steps") == RESULTS
    assert begun == [0, 1, 1, 1, 2, 3, 4, 5]
    run.logs("RuntimeError: item one is broken")
    run.logs(r"Resuming the run[\s\S]*Resuming the run")
    assert run.log().count("Resuming the run") == 2


@scenario(ON_CLUSTER, "retried")
def a_retry_attaches_after_sigkill(stage):
    run = stage.hold()
    (master,) = masters(stage.runs)
    task = stage.task_process()
    (keys,) = wait_for(lambda: _key_folders(task), "the task's key")
    task.kill()
    wait_for(lambda: not keys.exists(), "the key to be removed")
    run.logs("Attached to the run")
    assert masters(stage.runs) == [master]
    stage.release()
    stage.ends_with([0, 1, 2, 3, 4, 5])
    assert run.task("steps")["try_number"] == 2


@scenario(ON_CLUSTER, "blocking")
def marking_failed_cancels_the_jobs(stage):
    stage.hold().mark_failed("steps")
    stage.ends_cancelled()


@scenario(ON_CLUSTER, "deferred")
def marking_a_deferred_task_failed_cancels_the_jobs(stage):
    with _needs_the_triggerer:
        run = stage.hold()
        assert run.task("steps")["state"] == "deferred"
        run.mark_failed("steps")
        stage.ends_cancelled()


@scenario(ON_CLUSTER, "blocking_relayed", "deferred_relayed")
def a_dropped_link_or_a_restart_cancels_nothing(stage):
    run, link = stage.hold(), stage.links[stage.dag_id]
    run.logs("3/6 calls")
    link.cut()
    run.logs("unreachable")
    link.is_up = True
    if stage.dag_id == "deferred_relayed":
        with _needs_the_triggerer:
            stage.airflow.stop("triggerer")
            stage.airflow.start("triggerer")
    assert stage.detached().status().state == "running"
    stage.release()
    stage.ends_with([0, 1, 2, 3, 4, 5])
    assert run.task("steps")["try_number"] == 1


@scenario(ON_CLUSTER, "deferred")
def a_failed_item_fails_the_task(stage):
    run = stage.trigger("broken", "open")
    assert run.wait() == "failed"
    run.logs("RuntimeError: item one is broken")
    run.logs(r'raise RuntimeError\("item one is broken"\)')


@scenario(ON_CLUSTER, "on_cluster")
def secrets_reach_no_job(stage):
    run = stage.trigger()
    run.succeeds()
    assert run.xcom("master_job_False") == run.xcom("master_job_True") == [[]]
    files = [path for path in stage.runs.rglob("*") if path.is_file()]
    assert files and not [path for path in files if b"hunter2" + b"-secret" in path.read_bytes()]


@scenario(ON_CLUSTER, "sweep_off_cluster")
def the_example_for_airflow_off_the_cluster(stage):
    run = stage.trigger()
    run.succeeds()
    run.logs(r"resonance at frequency 0\.96", "check")


@scenario(LOCAL, "sources")
def items_come_from_anywhere_and_are_never_rendered(stage):
    stage.trigger().succeeds()


@scenario(LOCAL, "results")
def results_that_xcom_would_change_return_as_a_manifest(stage):
    run = stage.trigger()
    run.succeeds()
    run.logs("keys that are not text", "keys")
    run.logs("ZeroDivisionError", "invert")


@scenario(LOCAL, "refused")
def code_that_needs_airflow_is_refused_before_any_job(stage):
    run = stage.trigger()
    assert run.wait() == "failed"
    run.logs("'Variable', which look_up uses, holds Airflow's Variable")
    assert run.task("variable")["try_number"] == 1
    assert not stage.runs.exists()


@scenario(LOCAL, "changed")
def a_retry_with_other_inputs_returns_nothing_stale(stage):
    run = stage.trigger()
    run.succeeds()
    assert run.xcom("stamp") == ["2", "2"]


@scenario(LOCAL, "shapes")
def a_map_fits_in_a_loop_and_before_an_expand(stage):
    run = stage.trigger()
    assert run.wait() == "failed"
    tasks = run.call("GET", "/taskInstances")["task_instances"]
    assert {task["task_id"] for task in tasks if task["state"] != "success"} == {"manifest", "over_manifest"}
    run.logs("over_manifest cannot expand over them", "manifest")
    assert "stay in" not in run.log("rounds.map")
    assert len(list(stage.runs.glob("detached/*rounds.map*"))) == 2
