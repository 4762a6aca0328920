from collections import Counter

from tests.support import is_gone


def states(server, run):
    return Counter((r["name"].split("-")[0], r["state_name"]) for r in server.task_runs(run["flow_run"]))


def test_lost_processes_leave_nothing_running_and_repeat_nothing_finished(server, run_flow):
    run = run_flow("faults.py", "crashes")
    assert run["killer"]["state"] == "Crashed" and "SIGKILL" in run["killer"]["message"]
    assert run["after"]["state"] == "NotReady"
    assert run["counted"] == list(range(6))
    assert Counter((run["folder"] / "ran").read_text().split()) == Counter("0123345")
    assert states(server, run) == {
        ("killer", "Crashed"): 1,
        ("doomed", "Crashed"): 2,
        ("echo", "NotReady"): 1,
        ("counted", "Completed"): 6,
    }
    subflows = server.read_all("flow_runs", flow_runs={"parent_flow_run_id": {"any_": [run["flow_run"]]}})
    assert [subflow["state_name"] for subflow in subflows] == ["Crashed"] * 2
    assert [r["state_name"] for r in server.task_runs(*(s["id"] for s in subflows))] == ["Crashed"] * 2
    assert sum("It runs again" in log["message"] for log in server.logs(run["flow_run"])) == 2


def test_what_cannot_cross_processes_is_named(server, run_flow):
    run = run_flow("faults.py", "misfits")
    assert run["passed on"]["result"] == "5"
    assert "TransferError" in run["loading"] and "cuda_things" in run["loading"]
    assert "cannot pickle '_thread.lock'" in run["unpicklable"]["message"]
    assert run["exit"]["result"] == "SystemExit(3)"
    assert 'raise ValueError("plain")' in run["traceback"]
    assert "An argument of task 'echo'" in run["argument"]
    assert "FileSystemLockManager" in run["lock"]
    assert "100" in run["needs"] and "cores" in run["needs"]
    assert dict(list(states(server, run))) == {
        "remote": "Completed",
        "unwrap": "Completed",
        "unpicklable": "Failed",
        "exit": "Crashed",
        "blocking": "TimedOut",
        "local_error": "Failed",
    }
    [lock] = [r for r in server.task_runs(run["flow_run"]) if r["name"].startswith("unpicklable")]
    assert server.history(lock) == ["Pending", "Running", "Failed"]


def test_jobs_that_cannot_start_crash_the_tasks_with_the_reason(server, run_flow):
    run = run_flow("faults.py", "no_workers")
    assert "module: command not found" in run["first"]["message"]
    assert states(server, run) == {("echo", "Crashed"): 1, ("echo", "NotReady"): 1}


def test_results_are_not_persisted_where_only_the_node_sees_them(run_flow):
    run = run_flow("faults.py", "unshared_storage", env={"PREFECT_LOCAL_STORAGE_PATH": "results"})
    assert run["plain"]["state"] == "Completed"
    assert run["persisting"]["state"] == "Crashed" and "shared folder" in run["persisting"]["message"]


def test_suspending_lets_running_tasks_finish_and_starts_no_more(server, run_flow):
    run = run_flow("faults.py", "suspended")
    assert states(server, run) == {("nap", "Completed"): 1}


def test_a_flow_that_times_out_stops_its_tasks(server, run_flow):
    run = run_flow("faults.py", "overdue")
    assert run["state"] == "TimedOut"
    assert states(server, run) == {("nap", "Cancelled"): 1}
    assert is_gone(int((run["folder"] / "pid").read_text()))
