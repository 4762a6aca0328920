"""The caller's side of a detached run."""

import logging
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, Literal, cast

import farmcore
from farmcore import errors, ssh
from farmcore.detached import requests, service
from farmcore.detached.store import RunStatus
from farmcore.detached.work import Earlier, Work
from farmcore.errors import CallsFailed, FarmError, StartupError
from farmcore.parsers import one_of, patience
from farmcore.resources import Resources, Shape
from farmcore.settings import Settings

log = logging.getLogger("hpcfarm")

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,199}")
_ANSWER_S = 300
_LEAST_BYTES_PER_S = 10_000


class DetachedRun:
    """A `Farm.run` whose master outlives this process. Any process can reach it by its name and settings.

    With an `id`, which `start` also sets, this object never touches a later run of the same name.
    """

    def __init__(self, name: str, *, id: str = "", **settings: Any) -> None:
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"{name!r} cannot name a run: use up to 200 letters, digits and _ . + -, "
                "starting with a letter or digit"
            )
        self.name = name
        self.id = id
        self.settings = Settings.load(**settings)
        self._logins = ssh.RepeatedLogins()

    def __repr__(self) -> str:
        return f"DetachedRun({self.name!r}, id={self.id!r})"

    def start(
        self,
        fn: Callable[..., Any],
        /,
        *iterables: Iterable[Any] | DetachedRun,
        reduce: Callable[[Any], Any] | None = None,
        lease: float | str | timedelta = "24h",
        time_limit: float | str | timedelta | None = None,
        master_job: bool | Resources = False,
        if_changed: Literal["error", "restart"] = "error",
        version: object = None,
        environ: Mapping[str, str] | None = None,
        **options: Any,
    ) -> RunStatus:
        """See to it that this work is running or done. `options` are those of `Farm.run`.

        The same work is left alone if it is live or complete, and otherwise resumed from its checkpoint.
        Work differs if its code, inputs, workers' environment or `version` do. The only iterable may be a
        finished run. `environ` replaces this process's variables for a master started from this host.
        """
        one_of("error", "restart")(if_changed, "if_changed")
        if (lease_s := patience(lease, "lease")) < 1:
            raise ValueError(f"lease={lease!r} must be at least a second")
        work = Work(fn, *self._inputs(iterables), reduce, options)
        # First, since it carries out lazy imports, which may change what the code reaches.
        packed = work.pack()
        request = requests.Start(
            name=self.name,
            identity=work.identity(version),
            n_calls=work.n_calls,
            lease_s=lease_s,
            time_limit_s=None if time_limit is None else patience(time_limit, "time_limit"),
            restart=if_changed == "restart",
            on_error=options.get("on_error", "stop"),
            profile=getattr(options.get("needs"), "profile", None) or "",
            job=_job_shape(master_job),
            items_file=work.earlier.file if work.earlier else "",
        )
        status, _ = self._ask(request, packed, environ)
        self.id = status.id
        return status

    def _inputs(self, iterables: tuple[Any, ...]) -> tuple[tuple[Any, ...], Earlier | None]:
        """The values to send, or an earlier run's outcome that is already on the other side."""
        if len(iterables) != 1 or not isinstance(run := iterables[0], DetachedRun):
            return iterables, None
        status, path = run._insist(requests.Locate(name=run.name, id=run.id))
        _check_complete(status)
        if run.settings.via != self.settings.via:
            return (run.fetch(),), None
        return (), Earlier(os.fsdecode(path), status)

    def status(self, wait: float = 0, *, log_from: int | None = None) -> RunStatus:
        """The state, as soon as the run ends or after `wait` seconds at most. Asking renews the lease."""
        return self._ask(requests.Ask(name=self.name, id=self.id, wait_s=wait, log_from=log_from))[0]

    def watch(self, interval: float = 30, *, log_from: int = 0) -> Iterator[RunStatus]:
        """Statuses until the run ends, with what is new in the log; at first often, then every `interval`.

        While the SSH link is down their state is "unreachable", for as long as the run's lease lasts.
        """
        wait_s, heard, lease_s = min(4.0, interval), time.monotonic(), self.settings.lost_after
        while True:
            try:
                status = self.status(wait_s, log_from=log_from)
            except ssh.Unreachable as error:
                if time.monotonic() - heard > lease_s:
                    raise
                yield RunStatus(name=self.name, id=self.id, state="unreachable", message=str(error))
                time.sleep(wait_s)
            else:
                heard, lease_s, log_from = time.monotonic(), status.lease_s, status.log_end
                yield status
                if not status.is_live:
                    return
            wait_s = min(wait_s * 2, interval)

    def wait(self) -> RunStatus:
        """The run's last status."""
        return next(status for status in self.watch() if not status.is_live)

    def fetch(self) -> Any:
        """The `Results` of a run that is done, or what `reduce` made of them.

        Otherwise this raises a `FarmError`, whose `.results` hold what had finished when the run ended.
        """
        status, payload = self._insist(requests.Fetch(name=self.name, id=self.id))
        outcome = farmcore.loads(payload) if payload else None
        if status.state == "done":
            return outcome
        if status.is_live:
            raise FarmError(
                f"{status}\nWait for its end first, with wait() or `hpcfarm detached status --wait`."
            )
        error = (CallsFailed if status.n_errors else FarmError)(str(status))
        error.results = outcome
        raise error

    def results(self) -> farmcore.Results:
        """The calls' own results as they stand, in any state, with `NOT_RUN` for those that are missing."""
        status, payload = self._insist(requests.Fetch(name=self.name, id=self.id, unreduced=True))
        if not payload:
            raise FarmError(f"There are no results yet. {status}")
        return cast("farmcore.Results", farmcore.loads(payload))

    def keep(self) -> None:
        """Save the run from pruning until it is next fetched."""
        self._insist(requests.Keep(name=self.name, id=self.id))

    def cancel(self) -> RunStatus:
        """Stop the master and its jobs, and wait for that. Finished calls are kept for the next `start`."""
        return self._insist(requests.Cancel(name=self.name, id=self.id))[0]

    def remove(self) -> None:
        """Cancel the run and delete its folder."""
        self._insist(requests.Cancel(name=self.name, id=self.id, remove=True))

    def _insist(self, request: requests.Request) -> tuple[RunStatus, bytes]:
        """Ask, and outlast a broken link for up to `lost_after`."""
        if not self.settings.via:
            return self._ask(request)
        import tenacity

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(ssh.Unreachable),
            wait=tenacity.wait_exponential(max=30),
            stop=tenacity.stop_after_delay(self.settings.lost_after),
            before_sleep=lambda state: log.warning(
                "Trying again: %s", state.outcome and state.outcome.exception()
            ),
            reraise=True,
        )
        return retrying(self._ask, request)

    def _ask(
        self, request: requests.Request, payload: bytes = b"", environ: Mapping[str, str] | None = None
    ) -> tuple[RunStatus, bytes]:
        # Schedulers pass the submitter's variables on, so a master's job is submitted from another process.
        is_job = isinstance(request, requests.Start) and request.job is not None
        if not self.settings.via and not (is_job and environ is not None):
            return service.Service(self.settings, request.name, request.id).answer(request, payload, environ)
        question = requests.pack(requests.Envelope(self.settings.to_remote(), request), payload)
        if self.settings.via:
            timeout_s = _answer_time(request, payload)
            answer = self._logins.run_module(self.settings, service.__name__, question, timeout_s)
        else:
            answer = _run_service(question, environ)
        reply, payload = requests.unpack(answer, requests.Reply)
        if reply.refusal:
            raise getattr(errors, reply.refusal.kind, ValueError)(reply.refusal.message)
        assert reply.status
        return reply.status, payload


def _check_complete(status: RunStatus) -> None:
    if status.state != "done":
        raise FarmError(f"Only a run that is done can be the input of another. {status}")
    if status.n_errors:
        raise FarmError(
            f"Run {status.name} cannot be the input of another, because {status.n_errors:,} of its calls "
            "failed. Run those again, or fetch its results and pass on the ones that you want."
        )


def _job_shape(master_job: bool | Resources) -> Shape | None:
    if isinstance(master_job, Resources):
        return master_job.shape()
    if not isinstance(master_job, bool):
        raise TypeError(f"master_job={master_job!r} must be True, False or the Resources of that job")
    return Shape() if master_job else None


def _answer_time(request: requests.Request, payload: bytes) -> float | None:
    """How long an answer may take. A fetch has no known size; ssh's own keep-alives end a dead link."""
    if isinstance(request, requests.Fetch):
        return None
    wait_s = request.wait_s if isinstance(request, requests.Ask) else 0
    return _ANSWER_S + wait_s + len(payload) / _LEAST_BYTES_PER_S


def _run_service(question: bytes, environ: Mapping[str, str] | None) -> bytes:
    command = [sys.executable, "-P", "-m", service.__name__]
    done = subprocess.run(command, input=question, capture_output=True, env=environ)
    if done.returncode:
        raise StartupError(f"The master's job was not submitted:\n{done.stderr.decode(errors='replace')}")
    return done.stdout
