import pytest


@pytest.fixture(scope="module")
def run(run_flow):
    return run_flow("modes.py", "options")


def test_a_chunked_map_is_one_task_run_for_each_chunk(server, run):
    chunks = run["chunks"]
    assert chunks["right"] and chunks["items"] == [1001, 4, 1000] and chunks["mixed"] == [3, 6]
    assert chunks["failing"] == ["1.0", "0.5", *["ZeroDivisionError('division by zero')"] * 2]
    assert chunks["allowed"] == ["float", "float", "ZeroDivisionError", "ZeroDivisionError"]
    assert chunks["blocked"] == ["Completed", "Completed", "NotReady", "NotReady"]
    assert "persist_result=False" in chunks["refused"]
    names = [task_run["name"] for task_run in server.task_runs(run["flow_run"])]
    assert names.count("add[0:400]") == names.count("add[800:1000]") == 2
    assert len(names) < 30


def test_only_short_tasks_skip_their_early_states(server, run):
    assert run["brief"]["results"] == [1, 2, 3, 4, 5]
    task_runs = sorted(server.task_runs(run["brief"]["flow_run"]), key=lambda task_run: task_run["name"])
    assert list(map(server.history, task_runs)) == [["Completed"]] * 5 + [["Pending", "Running", "Completed"]]
    assert all(task_run["start_time"] and task_run["run_count"] == 1 for task_run in task_runs)


def test_needs_sizes_the_tasks_inside_it(run):
    assert run["needs"] == [[1, "1"], [2, "2"]]


def test_the_relay_serves_child_processes_and_subscribers_but_no_stranger(server, run):
    assert run["relay"] == [[200, 401], True]
    assert any(log["message"] == "from a forked child" for log in server.logs(run["flow_run"]))


def test_without_the_private_api_states_and_logs_still_arrive(server, run_flow):
    run = run_flow("modes.py", "public_api_only")
    assert run["results"] == [2, 3] and "inside a transaction" in run["refused"]
    assert (
        list(map(server.history, server.task_runs(run["flow_run"])))
        == [["Pending", "Running", "Completed"]] * 3
    )
    assert any(log["message"] == "printed" and log["task_run_id"] for log in server.logs(run["flow_run"]))


def test_serial_runs_tasks_in_the_flows_process(run_flow):
    run = run_flow("modes.py", "serial")
    assert run["here"] and run["results"] == [2, 3]
