"""The report's words and tables, around its charts."""

import time

from farmcore.display import Table, describe_state, format_duration, past_workers, templates
from farmcore.errors import FarmError
from farmcore.runs.history import History
from farmcore.runs.stored import Run
from farmcore.runs.usage import format_core_time
from farmcore.units import format_time

_MAX_ROWS = 5000


def render(run: Run) -> str:
    try:
        from farmcore.report import charts, timeline
    except ModuleNotFoundError as error:
        raise FarmError(f"The report needs {error.name}: install hpcfarm with its `report` extra.") from error

    history = run.history()
    palette = charts.Palette(history)
    failures = sorted(history.failures, key=lambda failure: -failure.count)
    notes = [[format_time(round(note.time)), note.text] for note in history.notes]
    page = templates().get_template("report.html")
    return page.render(
        run=run,
        history=history,
        began=time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(run.head.began)),
        shape=run.settings.shape(),
        notice="" if run.state == "ended" else describe_state(run),
        figures=_figures(run, history),
        states=list(timeline.STATES.items()),
        colours=palette.key(),
        memory_key=zip(("peak of a worker", history.memory_word), charts.MEMORY_COLOURS, strict=True),
        charts={
            "timeline": timeline.draw(history, palette),
            "throughput": charts.throughput(history, palette),
            "durations": charts.durations(history, palette),
            "memory": charts.memory(history),
        },
        failures=failures,
        n_unlisted=run.head.status.n_failed - sum(failure.count for failure in failures),
        tables=[
            ("work", "Work", _work(history)),
            ("events", "Warnings and losses", Table(("After", "Event"), notes, range(0))),
            ("jobs", "Jobs", past_workers(history)),
        ],
        limit=_MAX_ROWS,
    )


def _figures(run: Run, history: History) -> list[tuple[str, str, bool]]:
    status, totals = run.head.status, history.totals()
    held, unit = format_core_time(totals.held_s)
    return [
        (f"{status.n_done:,}", "calls done", False),
        (f"{status.n_failed:,}", "failed", status.n_failed > 0),
        (
            format_time(round(run.seconds, 1)),
            "from start to end" if run.state == "ended" else "so far",
            False,
        ),
        (f"{totals.n_workers:,}", "workers", False),
        (f"{totals.n_lost:,}", "lost", totals.n_lost > 0),
        (held, f"{unit} held", False),
    ]


def _work(history: History) -> Table:
    total_s = sum(label.core_s for label in history.labels) or 1
    rows = [
        [
            *(label.name, f"{label.n_done:,}", f"{label.n_failed:,}"),
            format_duration(label.seconds / label.n_done) if label.n_done else "-",
            *(" ".join(format_core_time(label.core_s)), f"{label.core_s / total_s:.0%}"),
        ]
        for label in sorted(history.labels, key=lambda label: -label.core_s)
    ]
    return Table(("Name", "Calls", "Failed", "Mean duration", "Core time", "Share"), rows, range(1, 6))
