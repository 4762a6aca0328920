"""How a farm and its results look in a notebook, and the tables that the terminal and the report share."""

import functools
import reprlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2

from farmcore.events import Status, WorkerStatus
from farmcore.runs.history import History
from farmcore.runs.stored import Run
from farmcore.units import format_size, format_time

if TYPE_CHECKING:
    from farmcore.results import Results

_NOTEBOOK_ROWS = 20


class Table(NamedTuple):
    columns: Sequence[str]
    rows: list[list[str]]
    numeric: range
    """The columns that are aligned to the right."""


def format_duration(seconds: float) -> str:
    """Of a call, which may be very short."""
    for unit, size in (("ns", 1e-9), ("µs", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return format_time(seconds)


def describe_state(run: Run) -> str:
    length, master = format_time(round(run.seconds)), run.head.master
    where = f"process {master.pid} on {master.host}"
    remedy = f"`hpcfarm cancel {run.folder.name}` removes any jobs that are left."
    if not run.may_have_jobs:
        remedy = "Its jobs have been cancelled."
    return {
        "running": f"Running for {length}, in {where}.",
        "ended": f"Ended after {length}.",
        "killed": f"The master ({where}) was killed after {length}. {remedy}",
        "silent": f"The master ({where}) fell silent after {length}. {remedy}",
    }[run.state]


def _memory(peak_bytes: int, granted_bytes: int) -> str:
    peak = format_size(peak_bytes) if peak_bytes else "-"
    return f"{peak} of {format_size(granted_bytes)}" if granted_bytes else peak


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else format_time(max(round(seconds, 1), 0))


def live_workers(workers: Iterable[WorkerStatus]) -> Table:
    rows = [
        [
            *(worker.job_id or "-", worker.host, worker.state, f"{worker.busy_cores}/{worker.cores}"),
            *(
                f"{worker.n_done:,}",
                _time(worker.cpu_s),
                _memory(worker.peak_memory_bytes, worker.memory_bytes),
            ),
            _time(worker.seconds_left),
        ]
        for worker in workers
    ]
    columns = ("Job", "Host", "State", "Cores", "Calls", "CPU", "Peak memory", "Time left")
    return Table(columns, rows, range(3, 8))


def past_workers(history: History) -> Table:
    """Every worker, and every job that had none; those that came to a bad end first."""
    bad: list[list[str]] = []
    good: list[list[str]] = []
    for job in history.jobs.values():
        if not job.workers:
            end = "no worker yet" if job.ended is None else "no worker"
            row = [job.id, "-", "-", "-", "-", f"{end}: {job.reason}" if job.reason else end]
            (good if job.started is None else bad).append(row)
        for worker in job.workers:
            end = f"lost: {worker.reason}" if worker.is_lost else worker.reason
            memory = _memory(worker.peak_memory_bytes, job.memory_bytes)
            row = [job.id or "-", worker.host, f"{worker.n_done:,}", _time(worker.cpu_s), memory, end]
            (bad if worker.is_lost else good).append(row)
    return Table(("Job", "Host", "Calls", "CPU", "Peak memory", "End"), bad + good, range(2, 5))


@functools.cache
def templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("farmcore.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _render(name: str, **values: Any) -> str:
    return templates().get_template(name).render(values, limit=_NOTEBOOK_ROWS)


def status_html(status: Status) -> str:
    return _render("status.html", status=status, workers=live_workers(status.workers))


def results_html(results: Results) -> str:
    short = reprlib.Repr()
    short.maxstring = short.maxother = 120
    count, edge = len(results), _NOTEBOOK_ROWS // 4
    shown = range(count) if count <= 2 * edge else [*range(edge), None, *range(count - edge, count)]
    names = range(count) if results.names is None else results.names
    rows = [["…", ""] if at is None else [str(names[at]), short.repr(results[at])] for at in shown]
    return _render("results.html", summary=results.summary, values=Table(("Call", "Result"), rows, range(0)))
