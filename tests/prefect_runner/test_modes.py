import pytest


@pytest.fixture(scope="module")
def run(run_flow):
    return run_flow("modes.py", "options")


def test_a_chunked_map_is_one_task_run_for_each_chunk(server, run):
    chunks = run["chunks"]
    assert chunks["right"] and chunks["items"] == [1001, 4, 1000] and chunks["mixed"] == [3, 6]
    assert chunks["nested"] == [{"a": 2}, {"a": 0}, [2], 0, 1, [0], 5] and chunks["gathered"]
    assert "persist_result=False" in chunks["refused"]
    task_runs = server.task_runs(run["flow_run"])
    names = [task_run["name"] for task_run in task_runs]
    assert names.count("add[0:400]") == names.count("add[800:1000]") == 2
    assert len(names) < 50
    (gather,) = (task_run for task_run in task_runs if task_run["name"].startswith("gather"))
    assert len(gather["task_inputs"]["x"]) == 3


def test_an_items_exception_fails_its_chunk_but_spares_the_other_items(server, run):
    chunks = run["chunks"]
    assert chunks["failing"] == ["1.0", "0.5", "ZeroDivisionError('division by zero')", "0.25"]
    assert chunks["states"] == ["Completed", "Completed", "Failed", "Completed"]
    assert chunks["own_classes"] and chunks["parsed"] == ["JSONDecodeError", "int"]
    assert chunks["singles"] == [2, 1.5, None, 1.25]
    assert chunks["waiters"] == ["Completed", "Completed", "NotReady", "Completed"]
    assert chunks["blocked"] == ["Completed", "Completed", "NotReady", "NotReady"]
    assert chunks["allowed"] == ["float", "float", "ZeroDivisionError", *["float"] * 3, *["NoneType"] * 2]
    states = {task_run["name"]: task_run["state_name"] for task_run in server.task_runs(run["flow_run"])}
    assert (states["inverse[0:2]"], states["inverse[2:4]"]) == ("Completed", "Failed")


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
