"""Flows in which things go wrong. The argument names the one to run."""

import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
from prefect import flow, runtime, task
from prefect.cache_policies import INPUTS
from prefect.context import FlowRunContext
from prefect.exceptions import Pause
from prefect.futures import wait
from prefect.locking.memory import MemoryLockManager
from prefect.states import Suspended

from prefect_hpcfarm import HPCTaskRunner, needs

FLOW_PID = os.getpid()


def runner(**settings):
    return HPCTaskRunner(**{"scheduler": "local", "max_jobs": 1, "cores": 1} | settings)


def outcome(future):
    future.wait()
    error = future.result(raise_on_failure=False) if future.state.is_final() else None
    return {"state": future.state.name, "message": future.state.message, "result": repr(error)}


def refusal(submit):
    try:
        submit()
    except (TypeError, ValueError) as error:
        return str(error)


@task
def echo(value):
    return value


@task
def nested_killer():
    os.kill(os.getpid(), signal.SIGKILL)


@flow
def doomed_subflow():
    nested_killer()


@task
def killer():
    doomed_subflow()


@task
def counted(x):
    with open("ran", "a") as file:
        print(x, file=file)
    if x == 3 and not Path("killed").exists():
        Path("killed").touch()
        while not Path("reported").exists():
            time.sleep(0.05)
        psutil.Process().parent().kill()
        os.kill(os.getpid(), signal.SIGKILL)
    return x


@flow(task_runner=runner(crash_retries=1))
def crashes():
    doomed = killer.submit()
    after = echo.submit(doomed)
    wait([doomed, after])
    futures = counted.map(range(3))
    futures.wait()  # or item 3, which waits for these, could overtake them
    futures.extend(counted.map(range(3, 6)))
    while futures[3].state.name != "Running":  # what has not left a worker is lost with it
        time.sleep(0.05)
    Path("reported").touch()
    return {"killer": outcome(doomed), "after": outcome(after), "counted": futures.result()}


class OnlyOnWorkers:
    def __init__(self, value):
        self.value = value

    def __setstate__(self, state):
        if os.getpid() == FLOW_PID:
            raise ImportError("No module named 'cuda_things'")
        vars(self).update(state)


@task
def local_error():
    raise ValueError("plain")


@flow(task_runner=runner())
def misfits():
    remote = task(lambda: OnlyOnWorkers(5), name="remote").submit()
    futures = {
        "passed on": task(lambda thing: thing.value, name="unwrap").submit(remote),
        "unpicklable": task(lambda: threading.Lock(), name="unpicklable").submit(),
        "exit": task(lambda: sys.exit(3), name="exit").submit(),
        "blocking": task(lambda: time.sleep(100), name="blocking", timeout_seconds=0.2).submit(),
    }
    found = {name: outcome(future) for name, future in futures.items()}
    try:
        remote.result()
    except Exception as error:
        found["loading"] = repr(error)
    found["traceback"] = str(local_error.submit().result(raise_on_failure=False).__cause__)
    found["argument"] = refusal(lambda: echo.submit(threading.Lock()))
    locked = INPUTS.configure(isolation_level="SERIALIZABLE", lock_manager=MemoryLockManager())
    found["lock"] = refusal(lambda: echo.with_options(cache_policy=locked).submit(1))
    with needs(cores=100_000):
        found["needs"] = refusal(lambda: echo.submit(1))
    return found


@flow(task_runner=runner(setup="echo 'module: command not found' >&2; exit 127"))
def no_workers():
    first = echo.submit(1)
    return {"first": outcome(first), "second": outcome(echo.submit(first))}


@task
def nap(_):
    Path("new").write_text(str(os.getpid()))
    Path("new").rename("pid")
    while not Path("wake").exists():
        time.sleep(0.05)


@flow(task_runner=runner(), timeout_seconds=200)
def overdue():
    futures = nap.map(range(3))
    echo.submit(futures)
    while futures[0].state.name != "Running" or not Path("pid").exists():
        time.sleep(0.05)
    signal.raise_signal(signal.SIGALRM)  # the timeout, without the wait
    futures.wait()


@flow(task_runner=runner(workdir="node"))
def unshared_storage():
    Path("node").mkdir()  # where the relative path of the storage means another folder
    persisting = echo.with_options(persist_result=True).submit(1)
    return {"plain": outcome(echo.submit(1)), "persisting": outcome(persisting)}


@flow(task_runner=runner())
def suspended():
    print(json.dumps({"flow_run": runtime.flow_run.id}), flush=True)
    first = nap.submit(0)
    echo.submit(first)
    while first.state.name == "Pending":
        time.sleep(0.05)
    # As Prefect's observer does when a deployment's run is suspended.
    FlowRunContext.get().flow_run_suspension_request.mark_requested(Suspended())
    Path("wake").touch()
    first.wait()


def main(name):
    state = globals()[name](return_state=True)
    found = state.result() if state.is_completed() else {"state": state.name}
    return found | {"flow_run": str(state.state_details.flow_run_id)}


if __name__ == "__main__":
    with suppress(Pause):
        print(json.dumps(main(json.loads(sys.argv[1]))))
