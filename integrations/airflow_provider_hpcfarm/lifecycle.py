"""Which run belongs to a task instance, and when the task's end is the run's end too."""

import contextlib
import hashlib
import re
import uuid
from collections.abc import Iterator
from typing import Any

from airflow.sdk import Context, conf
from airflow.sdk.exceptions import (
    AirflowException,
    AirflowFailException,
    AirflowTaskTimeout,
    TaskDeferralTimeout,
)

from farmcore import DetachedRun, FarmError, StartupError

_TOKEN = "hpcfarm_token"


def run_name(context: Context) -> str:
    """The same for every try of a task instance, cleared or not, so that each finds its predecessor."""
    ti: Any = context["ti"]
    airflow = conf.get("api", "base_url", fallback="")
    key = (airflow, ti.dag_id, ti.run_id, ti.task_id, ti.map_index, str(ti.region_id), ti.region_index)
    words = re.sub(r"[^A-Za-z0-9_.-]+", "_", f"airflow-{ti.dag_id:.60}-{ti.task_id:.60}")
    return f"{words}-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}"


def run_version(context: Context) -> tuple[str, int]:
    """The same for a task's retries, and new once it is cleared.

    Clearing a whole DAG run keeps the task's state, but every clear raises `max_tries`. The token covers a
    DAG run that was deleted and made again under its old id.
    """
    store = context["task_state_store"]
    if not (token := store.get(_TOKEN)):
        store.set(_TOKEN, token := uuid.uuid4().hex)
    return str(token), context["ti"].max_tries


class _Stopped(BaseException):
    """Raised from the handler of SIGTERM, past whatever catches ordinary errors."""


class Guard:
    """Airflow's SIGTERM only calls `on_kill`, and lets the task go on and even succeed. This ends it."""

    def __init__(self) -> None:
        self._is_stopped = False
        self._may_interrupt = False

    def stop(self) -> None:
        self._is_stopped = True
        if self._may_interrupt:
            self._may_interrupt = False
            raise _Stopped

    def check(self) -> None:
        if self._is_stopped:
            raise _Stopped

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """For waits on the cluster. An interrupted exchange with Airflow's supervisor spoils the next."""
        self._may_interrupt = True
        try:
            self.check()
            yield
        finally:
            self._may_interrupt = False

    @contextlib.contextmanager
    def owning(self, run: DetachedRun, context: Context, log: Any) -> Iterator[None]:
        """Cancel the run if the task is stopped or times out, or fails with no retry left to take it over."""
        try:
            yield
            self.check()
        except _Stopped:
            _cancel(run, log)
            raise AirflowException(
                "The task was told to stop. Finished items are kept for a retry."
            ) from None
        except AirflowTaskTimeout, TaskDeferralTimeout:
            _cancel(run, log)
            raise
        except StartupError:  # the cluster is out of reach, and a failed login must not be repeated
            raise
        except Exception as error:
            if isinstance(error, AirflowFailException) or context["ti"].try_number > context["ti"].max_tries:
                _cancel(run, log)
            raise


def _cancel(run: DetachedRun, log: Any) -> None:
    try:
        status = run.cancel()
    except FarmError as error:
        log.warning("Run %s could not be cancelled, and ends when its lease does: %s", run.name, error)
    else:
        if status.state == "cancelled":
            log.info("%s", status)
