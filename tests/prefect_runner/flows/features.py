"""A flow that uses every feature of tasks. Its argument is the settings, or null for Prefect's runner."""

import asyncio
import json
import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import httpx
import sibling
from prefect import allow_failure, flow, get_client, get_run_logger, runtime, tags, task, unmapped
from prefect.artifacts import create_markdown_artifact
from prefect.assets import materialize
from prefect.blocks.system import Secret
from prefect.cache_policies import INPUTS, NO_CACHE
from prefect.events import emit_event
from prefect.futures import as_completed, wait
from prefect.settings import get_current_settings
from prefect.states import Failed
from prefect.task_runners import ThreadPoolTaskRunner
from prefect.transactions import get_transaction, transaction
from prefect.utilities import engine as prefect_engine
from prefect.utilities.annotations import opaque, quote
from prefect.variables import Variable
from recorded import wait_until_recorded

from prefect_hpcfarm import HPCTaskRunner, needs

SETTINGS = json.loads(sys.argv[1]) if __name__ == "__main__" else None
RUNNER = ThreadPoolTaskRunner() if SETTINGS is None else HPCTaskRunner(**SETTINGS)
ONLY_THE_FLOW_USES = threading.Lock()
OFFSET = 0


@dataclass
class Point:
    x: object
    y: object = 0


class AwkwardError(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


def final(future):
    future.wait()
    return future.state


def note(line):
    with open("notes", "a") as file:
        print(line, file=file)


def notes():
    lines = Path("notes").read_text().splitlines()
    Path("notes").unlink()
    return lines


@task
def add(x, y=1):
    return x + y


@task
def echo(value):
    return value


@task
def show(*args, **kwargs):
    return repr((args, kwargs))


@task
def fail():
    raise AwkwardError(7, "no")


def arguments():
    chain = add.map(add.map([1000, 2000]), y=unmapped(add.submit(10)))
    one, point = add.submit(0), echo.submit(Point(1.5))
    nested = show.submit([one, {"k": (one,)}], point=Point(one, point), kept=quote([1]), top=opaque(one))
    by_value = show.submit(point.result())
    after = add.map([1, 2], wait_for=[one, point])
    return {
        "chain": chain.result(),
        "nested": nested.result(),
        "by value": [by_value.result(), type(point.result()) is Point],
        "map over a future": add.map(echo.submit([5, 6])).result(),
        "quoted future": task(lambda future: future.result(), name="unquote", cache_policy=NO_CACHE)
        .submit(quote(one))
        .result(),
        "as completed": sorted(future.result() for future in as_completed(after)),
        "wait": len(wait(after, timeout=60).done),
        "state": add.submit(final(add.submit(1))).result(),
        "empty": add.map([]).result(),
    }


def failures():
    failed = fail.submit()
    blocked = add.submit(failed)
    later = [blocked, add.submit(blocked), add.submit(1, wait_for=[failed])]
    allowed = [show.submit(allow_failure(failed)), add.submit(1, wait_for=[allow_failure(failed)])]
    returned = task(lambda: Failed(message="by choice"), name="returns-failed").submit()
    wait([*later, returned])
    error = failed.result(raise_on_failure=False)
    return {
        "error": [type(error) is AwkwardError, str(error), error.code],
        "states": [future.state.name for future in (*later, returned)],
        "allowed": [future.result() for future in allowed],
    }


@task(retries=2, retry_delay_seconds=0.1, task_run_name="flaky-{n}")
def flaky(n):
    if runtime.task_run.run_count < n:
        raise OSError("not yet")
    return runtime.task_run.name


@flaky.on_completion
def completed(task, task_run, state):
    note(f"hook: {task_run.name} {state.name} {state.result()}")


@task(timeout_seconds=0.2, on_failure=[lambda task, task_run, state: note(f"hook: {state.name}")])
async def too_slow():
    await asyncio.sleep(60)


@task(cache_policy=INPUTS)
def cached(x):
    note(f"computed {x}")
    return [x]


def engine():
    results = [flaky.submit(3).result(), final(too_slow.submit()).name]
    states = [final(cached.submit(4)) for _ in range(2)]
    stored = Path(states[0].data.metadata.storage_key).exists()
    return {"results": results, "cached": [(s.name, s.result()) for s in states], "file": stored, "": notes()}


@task(log_prints=True)
def talk():
    print("printed")
    get_run_logger().warning("logged %s", "é")
    get_run_logger().debug("too detailed")
    logging.getLogger("library").info("from a library")
    emit_event("features.custom", {"prefect.resource.id": f"features.{runtime.flow_run.id}"})
    return [
        runtime.flow_run.flow_name,
        repr(runtime.flow_run.parameters["point"]),
        sorted(runtime.task_run.tags),
    ]


@task
def limited():
    Path("inside").mkdir()
    time.sleep(0.2)
    Path("inside").rmdir()


@task
def use_api():
    create_markdown_artifact("# from a task", key="from-a-task")
    Variable.set("written", Variable.get("given") + 1, overwrite=True)
    return [Variable.get("missing", "default"), Secret.load("features").get()]


@task
async def use_api_async(x):
    return x + await Variable.aget("given")


def services():
    tag = f"limit-{uuid4()}"
    get_client(sync_client=True).create_concurrency_limit(tag, 1)
    Variable.set("given", 41, overwrite=True)
    Secret(value="hush").save("features", overwrite=True)
    with tags("outer"):
        talked = talk.submit()
    with tags(tag):
        alone = [limited.submit(), limited.submit()]
    results = [talked, *alone, use_api.submit(), *use_api_async.map([1, 2])]
    return {"results": [future.result() for future in results], "written": Variable.get("written")}


def assets():
    prefix = f"s3://{runtime.flow_run.id}"
    raw = materialize(f"{prefix}/raw", name="raw")(lambda: 1).submit()
    return materialize(f"{prefix}/clean", name="clean")(lambda x: x).submit(add.submit(raw)).result()


@flow(task_runner=RUNNER)
def subflow(x):
    return add.submit(x).result()


@flow(task_runner=RUNNER)
async def async_subflow():
    return use_api_async.submit(0).result()


@task
def parent(x):
    return [add(x), add.submit(x).result(), add.map([x]).result(), subflow(x)]


@task
def submitting():
    return add.submit(70).result()


def nesting():
    return [parent.submit(50).result(), subflow(60), asyncio.run(async_subflow()), submitting()]


@task(cache_policy=INPUTS)
def step(name):
    get_transaction().set("name", f"{name} of {get_transaction().get('batch')}")


step.on_rollback(lambda txn: note(f"undo {txn.get('name')}"))
step.on_commit(lambda txn: note(f"commit {txn.get('name')}"))


def transactions():
    for last in (fail, echo):
        with transaction() as txn:
            txn.set("batch", last.name)
            step.submit("a").wait()
            note("staged")
            (fail.submit() if last is fail else echo.submit(0)).wait()
    return [notes(), final(step.submit("a")).name]


@task
def shifted(x):
    return x + OFFSET


def changing_code():
    global OFFSET
    results = []
    for OFFSET, sibling.FACTOR in ((1, 2), (5, 3), (1, 2)):  # noqa: B007
        results += [shifted.submit(0).result(), sibling.scaled.submit(1).result()]
    return results + [add.with_options(name=f"add-{i}").submit(i).result() for i in range(2)]


@task
def surroundings(url):
    """Differs from runner to runner."""
    settings = get_current_settings()
    reaches_server = False
    with suppress(httpx.ConnectError):
        reaches_server = httpx.get(f"{url}/health", timeout=None, trust_env=False).is_success
    child = "import os; print(os.environ)"
    text = repr(settings.model_dump(context={"include_secrets": True}))
    text += subprocess.check_output([sys.executable, "-c", child], text=True)
    text += Path("/proc/self/environ").read_text()
    has_key = "canary" + "-key" in text or "canary" + "-password" in text
    return {"pid": os.getpid(), "job": os.getenv("SLURM_JOB_ID"), "server": reaches_server, "key": has_key}


@flow(task_runner=RUNNER)
def features(point, lock):
    with ONLY_THE_FLOW_USES:
        logging.getLogger("library").setLevel(logging.INFO)
    parts = (arguments, failures, engine, services, assets, nesting, transactions, changing_code)
    results = {part.__name__: part() for part in parts}
    with needs(cores=1):
        seen = surroundings.submit(get_current_settings().api.url).result()
    forgotten = add.with_options(name="forgotten").submit(1)
    if SETTINGS is None:  # Prefect's own runner drops a task that has not begun, and waits for no server
        wait_until_recorded(forgotten.task_run_id, "Completed")
    return {"flow_run": runtime.flow_run.id, "results": results, "surroundings": seen, "pid": os.getpid()}


def keep_results():
    """Prefect knows a result by its address, so a new list in the place of a freed one would inherit its edge."""
    link, kept = prefect_engine.link_state_to_result, []

    def keep_and_link(state, result, run_type):
        kept.append(result)
        link(state, result, run_type)

    prefect_engine.link_state_to_result = keep_and_link


if __name__ == "__main__":
    keep_results()
    print(json.dumps(features(Point(1, 2), threading.Lock())))
