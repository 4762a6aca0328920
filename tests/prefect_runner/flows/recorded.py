"""For flows and tasks that must not go on before the server has a state."""

import time

from prefect import get_client
from prefect.client.schemas.filters import TaskRunFilter


def wait_until_recorded(task_run, state):
    chosen = TaskRunFilter(id={"any_": [task_run]})
    with get_client(sync_client=True) as client:
        while not any(
            r.state and r.state.name == state for r in client.read_task_runs(task_run_filter=chosen)
        ):
            time.sleep(0.2)
