"""`hpcfarm detached`: runs whose master outlives the command."""

import json
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, TextIO

import click
import msgspec

from farmcore.cli.flags import setting_flags
from farmcore.cli.map import read_lines
from farmcore.detached.run import DetachedRun
from farmcore.detached.store import RunStatus
from farmcore.results import Results

_reach_flags = setting_flags("profile", "run_dir", "via", "ssh_options", "python", "setup")


@click.group()
def command() -> None:
    """Start a run that goes on without you, and come back to it by its name."""


@command.command()
@click.argument("name")
@click.argument("function")
@click.argument("file", type=click.File(encoding="utf-8-sig", errors="surrogateescape"))
@click.option("--json", "is_json", is_flag=True, help="Each line is a JSON value, not text.")
@click.option("--common", help="Keyword arguments of every call, as a JSON object.")
@click.option("--reduce", help="module:function that makes one value of all results.")
@click.option("--seed", type=int, help="Makes the calls' random numbers repeatable.")
@click.option("--call-timeout", help="Time after which a call is killed, such as 30m.")
@click.option("--on-error", type=click.Choice(["stop", "collect"]), default="stop", show_default=True)
@click.option("--lease", default="24h", show_default=True, help="Cancel if nobody asks for this long.")
@click.option("--master-job", is_flag=True, help="Run the master as a batch job.")
@click.option("--restart", is_flag=True, help="Replace a different run that has this name.")
@setting_flags()
def start(
    name: str,
    function: str,
    file: TextIO,
    is_json: bool,
    common: str | None,
    reduce: str | None,
    restart: bool,
    settings: dict[str, Any],
    **options: Any,
) -> None:
    """Call FUNCTION (module:function) on each line of FILE (- for standard input).

    Given again, it leaves a live or complete run alone, and resumes any other.
    """
    lines = read_lines(file)
    items = [_parse(line, f"Line {n} of {file.name}") if is_json else line for n, line in lines.items()]
    if not isinstance(shared := _parse(common or "{}", "--common"), dict):
        raise ValueError("""--common must be a JSON object, such as '{"k": 3}'""")
    status = DetachedRun(name, **settings).start(
        _import(function),
        items,
        common=shared,
        reduce=_import(reduce) if reduce else None,
        if_changed="restart" if restart else "error",
        **{option: value for option, value in options.items() if value is not None},
    )
    click.echo(f"{status}\nIts folder: {status.folder}")


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"{place} is not JSON: {error}") from None


def _import(name: str) -> Callable[..., Any]:
    sys.path.insert(0, "")
    try:
        found: Callable[..., Any] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Cannot load {name!r}: {error}. For fit in model.py, write model:fit") from None
    if not callable(found):
        raise ValueError(f"{name!r} is not a function. For fit in model.py, write model:fit")
    return found


@command.command()
@click.argument("name")
@click.option("--json", "is_json", is_flag=True, help="Print the status as JSON.")
@click.option("--wait", is_flag=True, help="Follow the log until the run ends.")
@_reach_flags
def status(name: str, is_json: bool, wait: bool, settings: dict[str, Any]) -> None:
    """Show the state of a run, and renew its lease. The exit status is 1 unless it is live or done."""
    run = DetachedRun(name, **settings)
    found = _follow(run) if wait else run.status()
    text = "\n".join(filter(None, [str(found), found.summary, found.farm.usage if found.farm else ""]))
    click.echo(msgspec.json.encode(found) if is_json else text)
    sys.exit(not (found.is_live or found.state == "done"))


def _follow(run: DetachedRun) -> RunStatus:
    reason = ""
    for found in run.watch():
        click.echo(found.log, err=True, nl=False)
        if found.is_live and found.message not in ("", reason):
            click.echo(found, err=True)
        reason = found.message
    return found


@command.command()
@click.argument("name")
@_reach_flags
def fetch(name: str, settings: dict[str, Any]) -> None:
    """Print the results of a run that is done as JSON, a line each, or the one value of its --reduce.

    A failed call is printed as {"error": ...}, and makes the exit status 1.
    """
    outcome = DetachedRun(name, **settings).fetch()
    errors = outcome.errors if isinstance(outcome, Results) else {}
    for index, value in enumerate(outcome if isinstance(outcome, Results) else [outcome]):
        sys.stdout.write(
            json.dumps({"error": repr(value)} if index in errors else value, default=_plain) + "\n"
        )
    sys.exit(bool(errors))


def _plain(value: Any) -> Any:
    try:
        return value.tolist() if hasattr(value, "tolist") else msgspec.to_builtins(value)
    except TypeError:
        raise ValueError(
            f"A {type(value).__name__} has no JSON form: fetch these results in Python, with DetachedRun"
        ) from None


@command.command()
@click.argument("name")
@click.option("--remove", is_flag=True, help="Also delete its folder, with all results.")
@_reach_flags
def cancel(name: str, remove: bool, settings: dict[str, Any]) -> None:
    """Stop a run and its jobs. Its finished calls are kept for the next start."""
    run = DetachedRun(name, **settings)
    click.echo(found := run.cancel())
    if remove and found.state != "absent":
        run.remove()
        click.echo("Its folder is removed.")
