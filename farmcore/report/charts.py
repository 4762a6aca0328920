"""The report's charts, as SVG. Each is empty if there is nothing to draw.

Names of work go into the page's own keys, never through matplotlib, which would read them as mathematics.
"""

import io
from collections import Counter
from collections.abc import Iterator

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from farmcore.display import format_duration
from farmcore.runs.history import History, Label, bucket_start

Floats = NDArray[np.float64]

MEMORY_COLOURS = ("#2b6cb0", "#1f2933")
_COLOURS = ("#2b6cb0", "#2f9e6e", "#8a5cc2", "#d9730d", "#1aa3b8", "#c94f9b", "#7d8a12")
_OTHER = "#5f6b7a"
_DURATION_TICKS = (*(10.0**n for n in range(-9, 2)), 60, 600, 3600, 36000, 360000)


class Palette:
    """A colour for each of the labels that took most time, and one for all the rest."""

    def __init__(self, history: History) -> None:
        self._labels = history.labels
        self._ranked = sorted(range(len(self._labels)), key=lambda at: -self._labels[at].core_s)
        self._colours = dict(zip(sorted(self._ranked[: len(_COLOURS)]), _COLOURS, strict=False))

    def colour(self, position: int) -> str:
        return self._colours.get(position, _OTHER)

    def groups(self) -> Iterator[tuple[str, list[Label]]]:
        yield from ((colour, [self._labels[at]]) for at, colour in self._colours.items())
        if rest := self._ranked[len(_COLOURS) :]:
            yield _OTHER, [self._labels[at] for at in rest]

    def key(self) -> list[tuple[str, str]]:
        return [(labels[0].name if len(labels) == 1 else "other work", c) for c, labels in self.groups()]


def new_axes(width: float, height: float) -> Axes:
    """With margins of fixed size, in inches, so that charts above each other share their time axis."""
    left, bottom = 1.25 if width > 6 else 0.65, 0.5
    box = (left / width, bottom / height, 1 - (left + 0.2) / width, 1 - (bottom + 0.1) / height)
    axes = Figure(figsize=(width, height)).add_axes(box)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color("#9aa5b1")
    axes.tick_params(color="#9aa5b1", labelsize=9)
    return axes


def to_svg(axes: Axes) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.image_inline": True, "savefig.bbox": None}):
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        axes.figure.figure.savefig(text, format="svg", metadata=metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]


def time_axis(axes: Axes, length_s: float) -> float:
    """Label the x axis, and return the seconds in its unit."""
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    name, unit_s = next((unit for unit in units if length_s >= 3 * unit[1]), ("seconds", 1))
    axes.set(xlabel=f"{name} since the start", xlim=(0, length_s / unit_s))
    return unit_s


def throughput(history: History, palette: Palette) -> str:
    n_done = sum(label.n_done for label in history.labels)
    if not n_done:
        return ""
    n_bins = int(history.now / history.bin_s) + 1
    stored_edges = np.minimum(np.arange(n_bins + 1) * history.bin_s, history.now)
    edges = np.linspace(0, history.now, min(max(n_done // 8, 12), n_bins, 100) + 1)
    mean = n_done / history.now
    name, per_s = ("second", 1) if mean >= 1 else ("minute", 60) if mean >= 1 / 60 else ("hour", 3600)
    axes = new_axes(11, 2.2)
    unit_s = time_axis(axes, history.now)
    rates = {}
    for colour, labels in palette.groups():
        counts = [sum(label.done_by_bin.get(at, 0) for label in labels) for at in range(n_bins)]
        rates[colour] = (
            np.diff(np.interp(edges, stored_edges, np.cumsum([0, *counts]))) / np.diff(edges) * per_s
        )
    _draw_rates(axes, edges / unit_s, rates)
    axes.set_ylabel(f"calls per {name}")
    axes.yaxis.set_major_formatter(lambda rate, _: EngFormatter(sep="")(rate) if rate >= 1e3 else f"{rate:g}")
    return to_svg(axes)


def _draw_rates(axes: Axes, edges: Floats, rates: dict[str, Floats]) -> None:
    """Stacked, unless the slowest work would then be too thin to see."""
    peaks = [rate.max() for rate in rates.values() if rate.any()]
    if max(peaks) > 30 * min(peaks):
        for colour, rate in rates.items():
            axes.stairs(rate, edges, fill=True, facecolor=(colour, 0.5), edgecolor=colour, linewidth=1)
        axes.set(yscale="log", ylim=(min(peaks) / 5, max(peaks) * 1.5))
        axes.minorticks_off()
        return
    below = np.zeros(len(edges) - 1)
    for colour, rate in rates.items():
        axes.stairs(below + rate, edges, baseline=below, fill=True, color=colour, linewidth=0)
        below = below + rate
    axes.set_ylim(0, 1.05 * below.max())


def durations(history: History, palette: Palette) -> str:
    buckets = [bucket for label in history.labels for bucket in label.durations]
    if not buckets:
        return ""
    span = range(min(buckets) - 4, max(buckets) + 5)
    edges = [bucket_start(bucket) for bucket in (*span, span.stop)]
    axes = new_axes(5.4, 2.4)
    for colour, labels in palette.groups():
        counts = sum((Counter(label.durations) for label in labels), Counter[int]())
        shares = [counts[bucket] / (counts.total() or 1) for bucket in span]
        axes.stairs(shares, edges, fill=True, facecolor=(colour, 0.3), edgecolor=colour, linewidth=1)
    axes.set(xscale="log", xlim=(edges[0], edges[-1]), xlabel="duration", ylabel="share of its calls")
    ticks = [tick for tick in _DURATION_TICKS if edges[0] <= tick <= edges[-1]]
    ticks = ticks[:: 1 + len(ticks) // 9]
    axes.set_xticks(ticks, [format_duration(tick) for tick in ticks])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return to_svg(axes)


def memory(history: History) -> str:
    jobs = history.jobs.values()
    pairs = [
        (job.memory_bytes, w.peak_memory_bytes) for job in jobs for w in job.workers if w.peak_memory_bytes
    ]
    if not pairs:
        return ""
    sizes = np.array(sorted(pairs, reverse=True), float)
    name, unit = ("GB", 2**30) if sizes.max() >= 2**31 else ("MB", 2**20)
    requests, peaks = sizes.T / unit
    edges = np.arange(len(pairs) + 1) + 0.5
    peak_colour, request_colour = MEMORY_COLOURS
    axes = new_axes(5.4, 2.4)
    if len(pairs) <= 50:
        axes.bar(edges[1:] - 0.5, peaks, color=peak_colour)
    else:
        axes.stairs(peaks, edges, fill=True, color=peak_colour)
    axes.stairs(np.where(requests, requests, np.nan), edges, baseline=None, color=request_colour, linewidth=2)
    axes.set(
        xlabel="workers, largest first", xlim=edges[[0, -1]], ylabel=name, ylim=(0, 1.1 * sizes.max() / unit)
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return to_svg(axes)
