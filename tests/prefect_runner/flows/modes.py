"""Flows that use the runner's options. The argument names the one to run."""

import asyncio
import json
import multiprocessing
import os
import subprocess
import sys
from dataclasses import dataclass

import httpx
from prefect import allow_failure, flow, get_run_logger, runtime, task, unmapped
from prefect.events import emit_event
from prefect.events.clients import get_events_subscriber
from prefect.events.filters import EventFilter
from prefect.futures import as_completed, wait
from prefect.logging.handlers import APILogHandler
from prefect.transactions import transaction
from prefect.utilities.annotations import quote
from recorded import wait_until_recorded

from farmcore import current_call
from prefect_hpcfarm import HPCTaskRunner, chunked, internals, needs, reporter

LOCAL = {"scheduler": "local", "max_jobs": 1, "cores": 1}


@task
def add(x, y=1):
    return x + y


@task
async def inverse(x, /):
    return 1 / x


@dataclass
class Box:
    x: int


class Odd(Exception):
    pass


@task
def unless_odd(box):
    if box.x % 2 or not isinstance(box, Box):
        raise Odd(box.x)
    return box


@task
def echo(x):
    return x


@task
def kind(x):
    return type(x).__name__


@task
def slow():
    wait_until_recorded(runtime.task_run.id, "Running")


@flow(task_runner=HPCTaskRunner(report="final"))
def brief():
    reporter.SHORT_S = 600  # short on any machine
    results = add.map(range(5)).result()
    reporter.SHORT_S = 0.1
    slow.submit()
    return {"flow_run": runtime.flow_run.id, "results": results}


def chunks():
    with chunked(400):
        first = add.map(range(1000), y=unmapped(add.submit(1)))
        second = add.map(first, y=first)
        mixed = add.map([add.submit(1), 5])
    with chunked(2):
        failing = inverse.map([1, 2, 0, 4])
        allowed = kind.map(allow_failure(failing))
        boxes = unless_odd.map([Box(1), Box(2)]).result(raise_on_failure=False)
        # This exception's pickle leaves out its attributes.
        parsed = task(lambda text: json.loads(text), name="parse").map(["{", "1"])
        blocked = add.map(failing)
        after_blocked = kind.map(allow_failure(blocked))
        nested = echo.map([{"a": first[0]}, {"a": 0}, [add.submit(1, return_state=True)], 0, quote(1), [0]])
        shared = task(lambda x, every: x + sum(every), name="offset").map([0], unmapped(first[:2]))
        try:
            add.with_options(persist_result=True).map([1])
        except ValueError as error:
            refused = str(error)
    gathered = echo.with_options(name="gather").submit(first)
    waiters = [
        echo.submit(1, wait_for=items) for items in (first, failing[3:], failing, [first[0], gathered])
    ]
    singles = add.map(failing)
    wait([*blocked, *waiters, *singles])
    return {
        "right": second.result() == [2 * (x + 2) for x in range(1000)],
        "items": [first[999].result(), add.submit(first[1]).result(), len(list(as_completed(first)))],
        "mixed": mixed.result(),
        "failing": list(map(repr, failing.result(raise_on_failure=False))),
        "own_classes": type(boxes[0]) is Odd and boxes[1] == Box(2),
        "parsed": [type(value).__name__ for value in parsed.result(raise_on_failure=False)],
        "states": [future.state.name for future in failing],
        "allowed": allowed.result() + after_blocked.result(),
        "nested": nested.result() + shared.result(),
        "gathered": gathered.result() == first.result(),
        "waiters": [future.state.name for future in waiters],
        "singles": [future.result() if future.state.is_completed() else None for future in singles],
        "blocked": [future.state.name for future in blocked],
        "refused": refused,
    }


def log_in_child():
    get_run_logger().info("from a forked child")
    asyncio.run(APILogHandler.aflush())


@task
def relay_users():
    child = multiprocessing.get_context("fork").Process(target=log_in_child)
    child.start()
    child.join()
    script = "from prefect import get_client; print(get_client(sync_client=True).hello().status_code)"
    stranger = httpx.get(os.environ["PREFECT_API_URL"] + "/hello", timeout=None, trust_env=False).status_code
    return [int(subprocess.check_output([sys.executable, "-c", script])), stranger]


@task
async def listen():
    name = f"modes.{runtime.flow_run.id}"
    async with get_events_subscriber(EventFilter(event={"name": [name]})) as subscriber:
        while True:
            emit_event(name, {"prefect.resource.id": name})
            try:
                return (await asyncio.wait_for(anext(subscriber), 1)).event == name
            except TimeoutError:
                continue


@flow(task_runner=HPCTaskRunner(**LOCAL | {"cores": 2}))
def options():
    cores = task(lambda: [current_call().cores, os.environ["OMP_NUM_THREADS"]], name="cores")
    found = {
        "chunks": chunks(),
        "brief": brief(),
        "relay": [relay_users.submit().result(), listen.submit().result()],
    }
    with needs(cores=2), needs(memory="100MB"):
        big = cores.submit()
    return found | {"needs": [cores.submit().result(), big.result()], "flow_run": runtime.flow_run.id}


@flow(task_runner=HPCTaskRunner(**LOCAL), log_prints=True)
def public_api_only():
    internals.AVAILABLE = False
    results = add.map(task(lambda: print("printed") or [1, 2], name="talk").submit()).result()
    try:
        with transaction():
            add.submit(1)
    except RuntimeError as error:
        return {"flow_run": runtime.flow_run.id, "results": results, "refused": str(error)}


@flow(task_runner=HPCTaskRunner())
def pid_in_subflow():
    return task(lambda: os.getpid(), name="pid").submit().result()


@flow(task_runner=HPCTaskRunner(scheduler="serial"))
def serial():
    return {"here": pid_in_subflow() == os.getpid(), "results": add.map([1, 2]).result()}


if __name__ == "__main__":
    print(json.dumps(globals()[json.loads(sys.argv[1])]()))
