"""A row for each worker, from the submission of its job to its end.

The rows are painted into one image, so that the page's size does not depend on how much happened.
"""

import numpy as np
from matplotlib.colors import to_rgb
from numpy.typing import NDArray

from farmcore.report.charts import Floats, Palette, new_axes, time_axis, to_svg
from farmcore.runs.history import History, Job, Worker

STATES = {
    "queued": "#fbeec1",
    "starting": "#f2c14e",
    "idle": "#dde2e7",
    "unfinished": "#8d6e63",
    "lost": "#d92d20",
}
_COLUMNS = 1000
_NAMED_ROWS = 40
_MAX_IMAGE_ROWS = 500

type Row = tuple[Job, Worker | None]


def draw(history: History, palette: Palette) -> str:
    rows: list[Row] = []
    for job in history.jobs.values():
        rows += [(job, worker) for worker in job.workers] or [(job, None)]
    if not rows:
        return ""
    times = (np.arange(_COLUMNS) + 0.5) * history.now / _COLUMNS
    colours = np.array(
        [
            to_rgb(colour)
            for colour in (*map(palette.colour, range(len(history.labels))), STATES["unfinished"])
        ]
    )
    bands = np.array_split(np.arange(len(rows)), min(len(rows), _MAX_IMAGE_ROWS))
    image = [np.mean([_paint(history, rows[at], times, colours) for at in band], axis=0) for band in bands]

    axes = new_axes(11, 0.6 + min(max(0.24 * len(rows), 0.5), 5.6))
    unit_s = time_axis(axes, history.now)
    extent = (0, history.now / unit_s, len(rows) + 0.5, 0.5)
    axes.imshow(np.clip(image, 0, 1), extent=extent, aspect="auto", interpolation="none")
    losses = {n: (w.left or 0) / unit_s for n, (_, w) in enumerate(rows, 1) if w and w.is_lost}
    size = 70 if len(rows) <= _NAMED_ROWS else 30
    axes.scatter(list(losses.values()), list(losses), size, STATES["lost"], marker="X", lw=0, clip_on=False)
    if len(rows) <= _NAMED_ROWS:
        axes.set_yticks(range(1, len(rows) + 1), [_name(*row) for row in rows], parse_math=False, fontsize=8)
        axes.hlines(np.arange(len(rows) + 1) + 0.5, *extent[:2], color="white", linewidth=2)
    else:
        axes.set_ylabel("workers, in the order of submission")
    return to_svg(axes)


def _name(job: Job, worker: Worker | None) -> str:
    return f"{job.id.partition('.')[0][-10:]} {worker.host.partition('.')[0][-9:] if worker else ''}".strip()


def _paint(history: History, subject: Row, times: Floats, colours: Floats) -> Floats:
    job, worker = subject
    row = np.ones((len(times), 3))
    row[times >= job.submitted] = to_rgb(STATES["queued"])
    if job.started is not None:
        row[times >= job.started] = to_rgb(STATES["starting"])
    end = (worker.left if worker else None) or job.ended or history.now
    if worker:
        bins = (times / history.bin_s).astype(int)
        share, label = _business(history, worker, end)
        idle = np.array(to_rgb(STATES["idle"]))
        shades = idle + (colours[label] - idle) * share[:, None]
        row[times >= worker.joined] = shades[bins[times >= worker.joined]]
    row[times > end] = 1
    return row


def _business(history: History, worker: Worker, end: float) -> tuple[Floats, NDArray[np.int64]]:
    """For each bin: the share of the worker's cores and time that calls took, and their main label."""
    n_bins = int(history.now / history.bin_s) + 1
    core_s, label = np.zeros(n_bins), np.full(n_bins, -1)
    at, cells = list(worker.cells), worker.cells.values()
    core_s[at] = [max(cell.finished_s, cell.seen_s) for cell in cells]
    label[at] = [cell.label for cell in cells]
    # A starting slot looks busy, but no call accounts for the time: it goes with the work that follows.
    following = np.minimum.accumulate(np.where(label >= 0, np.arange(n_bins), n_bins - 1)[::-1])[::-1]
    label = label[following]
    alive_s = np.diff(np.clip(np.arange(n_bins + 1) * history.bin_s, worker.joined, end))
    return np.minimum(core_s / np.maximum(alive_s * worker.cores, 1e-9), 1), label
