"""The operator that maps a function over items on a farm."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, NoReturn

from airflow.sdk import BaseOperator, BaseOperatorLink, Context, conf
from airflow.sdk.exceptions import AirflowException, AirflowFailException

from airflow_provider_hpcfarm import credentials, lifecycle, manifest, xcom
from airflow_provider_hpcfarm.hook import HPCFarmHook
from airflow_provider_hpcfarm.internals import pull_all
from airflow_provider_hpcfarm.items import check, hold, is_reference
from airflow_provider_hpcfarm.portable import NeedsAirflow, portable
from airflow_provider_hpcfarm.trigger import HPCRunTrigger, Narrator
from farmcore import DetachedRun, FarmError, Resources, RunStatus, StartupError, TransferError

_TIMEOUT_GRACE_S = 30


class RunLink(BaseOperatorLink):
    """Leads to the run's folder."""

    name = "hpcfarm run"

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        return getattr(operator, "run_link", "")


class HPCMapOperator(BaseOperator):
    """Call `python_callable(item, **op_kwargs)` for each item on a farm, and return the results in order.

    :param items: A list, a task's output or a manifest. Never rendered as Jinja.
    :param op_kwargs: Keyword arguments of every call, sent once per worker. Templated.
    :param hpc_conn_id: The connection to the cluster. Unset: Airflow runs on the cluster.
    :param farm: The farm's settings, which override the connection's. Templated.
    :param needs: What one call needs: `Resources`, or a dict of its fields.
    :param call_retries: Re-runs of a call after a crash or a lost worker.
    :param on_error: "stop" fails the task; "collect" leaves each exception in its item's place.
    :param reduce: Makes the task's result out of the items' results, on the cluster's side.
    :param return_manifest: Leave the results in the run's folder even if XCom could hold them.
    :param max_xcom_bytes: Larger results stay in the run's folder.
    :param lease: The run cancels itself when Airflow has not asked after it for this long.
    :param master_job: Run the master as a batch job: True, or the `Resources` of that job.
    :param poll_interval: Most seconds between two looks at the run.

    `call_timeout`, `seed`, `chunk_size`, `until` and `dtype` are those of `Farm.run`.
    """

    template_fields: Sequence[str] = ("items", "op_kwargs", "farm")
    template_fields_renderers = {"op_kwargs": "py", "farm": "json"}  # noqa: RUF012
    shallow_copy_attrs: Sequence[str] = ("python_callable", "reduce", "until", "_items", "op_kwargs")
    operator_extra_links = (RunLink(),)
    ui_color = "#d7ecd9"

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        items: Any,
        op_kwargs: Mapping[str, Any] | None = None,
        hpc_conn_id: str | None = None,
        farm: Mapping[str, Any] | None = None,
        needs: Resources | Mapping[str, Any] | None = None,
        call_timeout: float | str | timedelta | None = None,
        call_retries: int | None = None,
        seed: int | None = None,
        chunk_size: int | None = None,
        on_error: Literal["stop", "collect"] = "stop",
        until: Callable[[Any], bool] | None = None,
        dtype: Any = None,
        reduce: Callable[[Any], Any] | None = None,
        return_manifest: bool = False,
        max_xcom_bytes: int = 4_000_000,
        lease: float | str | timedelta = "1h",
        master_job: bool | Resources = False,
        poll_interval: float = 30,
        deferrable: bool = conf.getboolean("operators", "default_deferrable", fallback=False),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not callable(python_callable):
            raise TypeError(f"python_callable={python_callable!r} must be a function")
        if on_error not in ("stop", "collect"):
            raise ValueError(f'on_error={on_error!r} must be "stop" or "collect"')
        if not poll_interval > 0:
            raise ValueError(f"poll_interval={poll_interval!r} must be a number of seconds above zero")
        if not is_reference(items) and not manifest.is_manifest(items):
            check(items)
        self.python_callable = _plain(python_callable)
        self.items = items
        self.op_kwargs = op_kwargs or {}
        self.hpc_conn_id = hpc_conn_id
        self.farm = farm or {}
        self.needs = Resources(**needs) if isinstance(needs, Mapping) else needs
        self.call_timeout = call_timeout
        self.call_retries = call_retries
        self.seed = seed
        self.chunk_size = chunk_size
        self.on_error = on_error
        self.until = _plain(until)
        self.dtype = dtype
        self.reduce = _plain(reduce)
        self.return_manifest = return_manifest
        self.max_xcom_bytes = max_xcom_bytes
        self.lease = lease
        self.master_job = master_job
        self.poll_interval = poll_interval
        self.deferrable = deferrable
        self.run_link = ""
        self._guard = lifecycle.Guard()

    @property
    def items(self) -> Any:
        return self._items

    @items.setter
    def items(self, value: Any) -> None:
        """Airflow sets this again with what it has resolved, which it must not walk either."""
        self._items = hold(value)

    def execute(self, context: Context) -> Any:
        self._began, hook = time.monotonic(), HPCFarmHook(self.hpc_conn_id, self.farm)
        with hook.open_run(lifecycle.run_name(context)) as run, self._guard.owning(run, context, self.log):
            status = self._start(run, context)
            self.run_link = hook.link(run, status.folder)
            context["ti"].xcom_push(key=RunLink().xcom_key, value=self.run_link)
            if self.deferrable and status.is_live:
                self._defer(run)
            return self._finish(hook, run, context, log_from=0)

    def on_kill(self) -> None:
        self._guard.stop()

    def _start(self, run: DetachedRun, context: Context) -> RunStatus:
        items, version = self.items.resolved(), lifecycle.run_version(context)
        common = {name: pull_all(value) for name, value in self.op_kwargs.items()}
        code = {"python_callable": self.python_callable, "reduce": self.reduce, "until": self.until}
        subjects = code | {"items": items} | {f"op_kwargs[{name!r}]": v for name, v in common.items()}
        with contextlib.ExitStack() as stack:
            if manifest.is_manifest(items):
                items = stack.enter_context(manifest.open_manifest(items, self.farm))
            try:
                stack.enter_context(portable(subjects))
            except NeedsAirflow as error:
                raise AirflowFailException(str(error)) from None
            with self._guard.interruptible():
                status = run.start(
                    self.python_callable,
                    items,
                    common=common,
                    version=version,
                    environ=credentials.master_environment(run.settings.scheduler),
                    **self._options(),
                )
        self.log.info("%s", _opening(status, context["ti"].try_number))
        return status

    def _options(self) -> dict[str, Any]:
        same = ("needs", "call_timeout", "seed", "chunk_size", "on_error", "until", "dtype")
        options = {name: getattr(self, name) for name in (*same, "reduce", "lease", "master_job")}
        options |= {"retries": self.call_retries, "label": self.task_id, "if_changed": "restart"}
        # A task that has timed out gets ten seconds, and a login to cancel its run can take longer.
        options["time_limit"] = (left := self._time_left_s()) and left + _TIMEOUT_GRACE_S
        return {name: value for name, value in options.items() if value is not None}

    def _time_left_s(self) -> float | None:
        if not self.execution_timeout:
            return None
        return max(self._began + self.execution_timeout.total_seconds() - time.monotonic(), 0.001)

    def _defer(self, run: DetachedRun) -> NoReturn:
        """Airflow does not apply `execution_timeout` to a deferred task, so what is left of it goes along."""
        self._guard.check()
        left = self._time_left_s()
        farm = manifest.way_to(self.farm, run)
        trigger = HPCRunTrigger(self.hpc_conn_id, farm, run.name, run.id, self.poll_interval)
        self.defer(trigger=trigger, method_name="execute_complete", kwargs={"id": run.id}, timeout=left)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        """After a deferral's timeout, this is the only code of ours that Airflow calls."""
        hook, id = HPCFarmHook(self.hpc_conn_id, self.farm), (next_kwargs or {}).get("id", "")
        with (
            hook.open_run(lifecycle.run_name(context), id) as run,
            self._guard.owning(run, context, self.log),
        ):
            ti = context["ti"]
            self.run_link = ti.xcom_pull(ti.task_id, key=RunLink().xcom_key, map_indexes=ti.map_index) or ""
            return super().resume_execution(
                next_method, {**(next_kwargs or {}), "hook": hook, "run": run}, context
            )

    def execute_complete(
        self, context: Context, event: dict[str, Any], id: str, hook: HPCFarmHook, run: DetachedRun
    ) -> Any:
        if "error" in event:
            raise StartupError(f"{event['error']}\nRun {run.name} ({id}) goes on until its lease ends.")
        return self._finish(hook, run, context, event["log_from"])

    def _finish(self, hook: HPCFarmHook, run: DetachedRun, context: Context, log_from: int) -> Any:
        narrator = Narrator(self.log)
        with self._guard.interruptible():
            for status in run.watch(self.poll_interval, log_from=log_from):
                narrator.tell(status)
        try:
            if status.state != "done":
                raise AirflowException(str(status))
            return self._deliver(hook, run, status, context) if self.do_xcom_push else None
        finally:
            for text in filter(None, [status.summary, status.farm and status.farm.usage]):
                self.log.info("%s", text)

    def _deliver(self, hook: HPCFarmHook, run: DetachedRun, status: RunStatus, context: Context) -> Any:
        """The results if XCom holds them unchanged, and else their manifest."""
        why = xcom.too_large(status.n_bytes, self.max_xcom_bytes)
        if not (why := "return_manifest is set" if self.return_manifest else why):
            try:
                with self._guard.interruptible():
                    value = manifest.fetch(run)
            except Exception as error:
                if isinstance(error, FarmError) and not isinstance(error, TransferError):
                    raise  # a manifest would lead to nothing
                why = f"they cannot be loaded here ({error!r})"
            else:
                if not (why := xcom.try_push(context["ti"], value, self.max_xcom_bytes)):
                    return value
            run.keep()
        message = f"The results stay in {status.folder}, because {why}."
        if context["ti"].map_index in (None, -1) and (mapped := next(self.iter_mapped_dependants(), None)):
            raise AirflowFailException(
                f"{message} So {mapped.node_id} cannot expand over them: make it an HPCMapOperator too."
            )
        self.log.info("%s The task returns their manifest, for read_results or another map.", message)
        return manifest.make_manifest(hook, run, status)


def _plain(function: Any) -> Any:
    """The function inside a `@task`."""
    return function.function if hasattr(type(function), "_airflow_is_task_decorator") else function


def _opening(status: RunStatus, try_number: int) -> str:
    if status.state != "starting":
        return f"Attached to the run of an earlier try, in {status.folder}. {status}"
    if status.attempt > 1:
        return f"Resuming the run in {status.folder}: only missing and failed items run."
    afresh = ", afresh: nothing of an earlier try is used" * (try_number > 1)
    return f"Mapping {status.n_calls:,} items in {status.folder}{afresh}."
