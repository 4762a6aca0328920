"""`hpcfarm status`: what the runs are doing, from their records."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import msgspec
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table as RichTable

from farmcore.cli.runs import root_option
from farmcore.display import Table, describe_state, live_workers, past_workers
from farmcore.progress import describe_workers
from farmcore.runs.history import History
from farmcore.runs.stored import FORMAT, Run, find_run, list_runs
from farmcore.units import format_time

_REFRESH_S = 2
_RECENT = 10
_TROUBLES = 3
_ROWS = 50


@click.command()
@click.argument("run", required=False)
@click.option("--watch", is_flag=True, help="Keep the view up to date, until RUN ends or Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON: one line for each view.")
@click.option("--all", "show_all", is_flag=True, help="List every run, and every worker.")
@root_option
def command(run: str | None, watch: bool, as_json: bool, show_all: bool, root: Path) -> None:
    """Show the live and recent runs, or one RUN: a name, part of one, or a run folder."""
    chosen = find_run(root, run).folder.path if run else None
    looks = _looks(lambda: [Run.read(chosen)] if chosen else _listed(root, show_all), watch, bool(chosen))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200

    def view(runs: list[Run]) -> Group:
        limit = None if show_all else min(_ROWS, console.height) if watch else _ROWS
        return Group(*(_details(runs[0], limit) if chosen else _overview(root, runs, limit)))

    if as_json:
        for runs in looks:
            click.echo(msgspec.json.encode(_plain(runs[0]) if chosen else [_plain(each) for each in runs]))
    elif watch and console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            for runs in looks:
                live.update(view(runs), refresh=True)
    else:
        for runs in looks:
            console.print(view(runs))


def _listed(root: Path, show_all: bool) -> list[Run]:
    runs = enumerate(list_runs(root))
    return [run for rank, run in runs if show_all or rank < _RECENT or run.state == "running"]


def _looks(read: Callable[[], list[Run]], watch: bool, until_end: bool) -> Iterator[list[Run]]:
    while True:
        yield (runs := read())
        if not watch or (until_end and runs[0].state in ("ended", "killed")):
            return
        try:
            time.sleep(_REFRESH_S)
        except KeyboardInterrupt:
            return


def _plain(run: Run) -> dict[str, Any]:
    head = run.head
    return {
        "format": FORMAT,
        "name": run.folder.name,
        "state": run.state,
        "program": head.program,
        "host": head.master.host,
        "pid": head.master.pid,
        "began": head.began,
        "updated": head.updated,
        **msgspec.to_builtins(head.status),
    }


def _overview(root: Path, runs: list[Run], limit: int | None) -> Iterator[RenderableType]:
    if not runs:
        yield f"There are no runs in {root}."
        return
    for run in runs:
        if run.state == "running":
            yield from _details(run, limit)
            yield ""
    rows = []
    for run in runs:
        status = run.head.status
        counts = (f"{status.n_done:,}", f"{status.n_running + status.n_waiting:,}", f"{status.n_failed:,}")
        rows.append([run.folder.name, run.head.program, run.state, format_time(round(run.seconds)), *counts])
    yield _rich(Table(("Run", "Program", "State", "Time", "Done", "Left", "Failed"), rows, range(3, 7)), None)


def _details(run: Run, limit: int | None) -> Iterator[RenderableType]:
    status, history = run.head.status, run.history()
    yield f"Run {run.folder.name}: {run.head.program} on {run.head.scheduler}"
    yield describe_state(run)
    calls = f"Calls: {status.n_done:,} done ({status.n_failed:,} failed)"
    if run.state == "running":
        yield f"{calls}, {status.n_running:,} running, {status.n_waiting:,} waiting"
        yield f"Jobs: {describe_workers(msgspec.structs.replace(status, reasons={}))}"
        reasons = status.reasons.items()
        yield from (f"  {count:,} waiting: {reason}" for reason, count in reasons if reason != "pending")
    else:
        yield calls
    yield from _troubles(history)
    yield from status.usage.splitlines()
    workers = live_workers(status.workers) if run.state == "running" else past_workers(history)
    if workers.rows:
        yield ""
        yield _rich(workers, limit)


def _troubles(history: History) -> Iterator[str]:
    for failure in sorted(history.failures, key=lambda failure: -failure.count)[:_TROUBLES]:
        message = failure.message.partition("\n")[0][:200]
        yield f"Error: {failure.count:,} x {failure.type} in {failure.label}: {message}"
    for note in history.notes[-_TROUBLES:]:
        yield f"After {format_time(round(note.time))}: {note.text}"


def _rich(data: Table, limit: int | None) -> RichTable:
    table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for at, column in enumerate(data.columns):
        is_number = at in data.numeric
        table.add_column(
            column, justify="right" if is_number else "left", no_wrap=is_number or not at, overflow="fold"
        )
    for row in data.rows[:limit]:
        table.add_row(*row)
    if limit and len(data.rows) > limit:
        table.caption = f"and {len(data.rows) - limit:,} more, which --all shows"
    return table
