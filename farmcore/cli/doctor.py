"""`hpcfarm doctor`: one probe job, and a verdict on each step of its way."""

import queue
import re
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from importlib import import_module
from keyword import iskeyword
from pathlib import Path
from typing import Any

import click

from farmcore import Event, Farm, FarmError, SubmitError
from farmcore.cli.findings import Finding, Login, check_grant, check_login_node, check_versions
from farmcore.cli.flags import setting_flags
from farmcore.cli.on_login import ask
from farmcore.cli.on_node import Machine, describe_machine
from farmcore.config import config_files
from farmcore.settings import Settings
from farmcore.units import format_time, parse_seconds

_LEAST_WAIT_S = 60
"""For the scheduler to answer a submit, however short --wait is."""
_COLOURS = {"ok": "green", "warn": "yellow", "FAIL": "red"}
_REMEDIES = {
    "accepted": "Correct what the scheduler names: usually queue, account, walltime or memory. "
    "`hpcfarm script` prints the job script.",
    "started": "If it waits or is held, ask for less or for another queue, or allow more time with --wait. "
    "If it ended, its log says why: check python, setup, and that nodes see run_dir.",
    "reached master": "If the log shows that Python or a module is missing, correct python or setup. If it "
    "lists addresses, set address to a name of the submitting host that nodes reach, and ports to a range "
    "that the firewall opens. If there is no log, the nodes do not see run_dir.",
    "ran a call": "Read the job's log with `hpcfarm logs`.",
}


@click.command()
@click.option("--import", "modules", multiple=True, metavar="MODULE", help="Import this on the node too.")
@click.option(
    "--wait", default="15m", show_default=True, help="How long the probe job may take, once accepted."
)
@setting_flags()
def command(modules: Sequence[str], wait: str, settings: dict[str, Any]) -> None:
    """Check the set-up with one probe job. The exit status is 1 if a step fails."""
    for name in modules:
        if not all(part.isidentifier() and not iskeyword(part) for part in name.split(".")):
            raise ValueError(f"--import takes a module's name, such as mylab.models, not {name!r}")
    n_failed = 0
    for finding in _examine(settings, modules, parse_seconds(wait, "--wait")):
        n_failed += finding.verdict == "FAIL"
        verdict = click.style(f"{finding.verdict:4}", fg=_COLOURS[finding.verdict])
        remedy = "\n" + textwrap.fill(f"Remedy: {finding.remedy}", 88) if finding.remedy else ""
        click.echo(f"{verdict}  {finding.step:15} " + (finding.text + remedy).replace("\n", "\n" + " " * 22))
    if n_failed:
        raise click.ClickException(f"{n_failed} step{'s' * (n_failed > 1)} failed.")
    click.echo("Ready for work.")


def _examine(flags: dict[str, Any], modules: Sequence[str], wait_s: float) -> Iterator[Finding]:
    step = "settings"
    try:
        settings = Settings.load(**flags)
        profile = f"profile {settings.profile}; " if settings.profile else ""
        yield Finding("ok", step, profile + (", ".join(map(str, config_files())) or "no hpcfarm.toml"))
        if not settings.profile and (unused := ", ".join(settings.profile_names())):
            yield Finding(
                "warn", step, f"no profile is in use; there are: {unused}", "Name one with --profile."
            )
        step = "login" if settings.via else "scheduler"
        login = ask(check_login_node, settings)
        if settings.via:
            yield Finding("ok", step, f"{settings.via} has this Python and this hpcfarm")
    except (FarmError, ValueError) as error:
        yield Finding("FAIL", step, str(error))
        return
    yield from login.findings
    if login.scheduler == "serial":
        return
    with Farm(**flags | {"max_jobs": 1, "progress": False}) as farm:
        try:
            yield from _Probe(farm, wait_s).examine(login, modules)
        finally:
            farm.cancel()


class _Probe:
    def __init__(self, farm: Farm, wait_s: float) -> None:
        self._farm = farm
        self._wait_s = wait_s
        self._began_at = time.monotonic()
        self._deadline = self._began_at + max(wait_s, _LEAST_WAIT_S)
        self._steps = list(_REMEDIES)
        self._last_news = ""
        self._cores = 0
        self._news: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        farm.subscribe(self._news.put)

    def examine(self, login: Login, modules: Sequence[str]) -> Iterator[Finding]:
        try:
            future = self._farm.options(retries=0).submit(describe_machine)
            yield from self._follow(future)
            node: Machine = future.result(0)
        except (FarmError, ValueError, TimeoutError) as error:
            step = "accepted" if isinstance(error, SubmitError) else self._steps[0]
            text = str(error) or f"not within {format_time(self._wait_s)}. {self._last_news}"
            yield Finding("FAIL", step, text, _REMEDIES[step])
            return
        yield Finding("ok", "ran a call", f"on {node.host}, in {node.folder}")
        yield from check_versions(
            node, [name.partition(".")[0].replace("_", "-").lower() for name in modules]
        )
        yield from self._check_modules(modules)
        yield from check_grant(login.ordinary, self._cores, node)

    def _follow(self, future: Future[Machine]) -> Iterator[Finding]:
        """Until the call is done or the time is up."""
        future.add_done_callback(lambda _: self._news.put(None))
        while (left_s := self._deadline - time.monotonic()) > 0:
            try:
                event = self._news.get(timeout=min(left_s, 60))
            except queue.Empty:
                continue
            if event is None:
                return
            yield from self._read(event)

    def _read(self, event: Event) -> Iterator[Finding]:
        data = event.data
        waited = f"after {format_time(time.monotonic() - self._began_at)}"
        if event.kind == "job_submitted":
            self._deadline = time.monotonic() + self._wait_s
            yield from self._passed("accepted", f"job {data['id']}")
        elif event.kind == "job_state" and data["state"] == "running":
            yield from self._passed("started", waited)
        elif event.kind == "job_state" and event.text != self._last_news:
            self._last_news = event.text
            click.echo(f"{'':22}{event.text}")
        elif event.kind == "job_ended" and re.search("exit (code|status)", data["reason"]):
            yield from self._passed("started", waited)
        elif event.kind == "worker_joined":
            self._cores = data["cores"]
            yield from self._passed("started", waited)
            yield from self._passed("reached master", f"from {data['host']}, by {data['address']}")

    def _passed(self, step: str, text: str) -> Iterator[Finding]:
        if step in self._steps:
            del self._steps[: self._steps.index(step) + 1]
            yield Finding("ok", step, text)

    def _check_modules(self, modules: Sequence[str]) -> Iterator[Finding]:
        """A module that no node can see stands in for those beside the user's script."""
        with tempfile.TemporaryDirectory() as folder:
            own = Path(folder, "hpcfarm_doctor_probe.py")
            own.write_text("def where():\n    return 'travel to the node'\n")
            sys.path[:0] = folder, str(Path.cwd())
            yield self._try("own modules", import_module(own.stem).where, "Report this as a bug of hpcfarm.")
        for name in modules:
            remedy = "Install what is missing for the workers' python, or load it in setup."
            yield self._try(f"import {name}", _importer(name), remedy)

    def _try(self, step: str, function: Any, remedy: str) -> Finding:
        try:
            return Finding("ok", step, self._farm.options(retries=0).submit(function).result(self._wait_s))
        except Exception as error:
            return Finding("FAIL", step, f"{type(error).__name__}: {error}", remedy)


def _importer(name: str) -> Any:
    """A function with a real import statement, which is what makes an own module travel."""
    namespace: dict[str, Any] = {"__name__": "__main__"}
    exec(f"def where():\n    import {name} as module\n    return repr(module)", namespace)
    return namespace["where"]
