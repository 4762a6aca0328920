"""The line or two that end a run: what was held and used, and advice where the figures bear it out."""

import math

from farmcore.runs.history import History, Totals
from farmcore.units import format_size, format_time

_GB = 2**30
_ENOUGH_CORE_S = 600
"""Less work than this is mostly start-up, and says little about the next run."""


def format_core_time(seconds: float, like: float | None = None) -> tuple[str, str]:
    """A number and its unit, which is the one that suits `like`."""
    scale = seconds if like is None else like
    unit, size = ("hours", 3600) if scale >= 3600 else ("minutes", 60) if scale >= 120 else ("seconds", 1)
    return f"{seconds / size:,.{0 if scale >= 100 * size else 1}f}", f"core-{unit}"


def describe_usage(history: History) -> str:
    totals = history.totals()
    if not totals.held_s:
        return ""
    used_s = min(totals.used_s, totals.held_s)
    (held, unit), (used, _) = format_core_time(totals.held_s), format_core_time(used_s, totals.held_s)
    jobs = f"{totals.n_started:,} job{'s' * (totals.n_started != 1)}"
    facts = [f"{held} {unit} held by {jobs}, {used} used ({used_s / totals.held_s:.0%})"]
    if history.is_queued:
        facts.append(_wait(totals))
    if any(totals.peaks.values()):
        request, peak = max(totals.peaks.items(), key=lambda item: item[1])
        of = f" of {format_size(request)} {history.memory_word}" if request else ""
        facts.append(f"peak memory {format_size(peak)}{of}")
    advice = _advice(history, totals) if history.is_queued else []
    return "; ".join(facts) + "." + ("\nAdvice: " + " ".join(advice) if advice else "")


def _wait(totals: Totals) -> str:
    mean = format_time(round(totals.wait_s / totals.n_started, 1))
    longest = format_time(round(totals.longest_wait_s, 1))
    is_even = totals.longest_wait_s < 1.2 * totals.wait_s / totals.n_started + 1
    return f"queue wait {mean}" + ("" if is_even else f" on average, {longest} at most")


def _advice(history: History, totals: Totals) -> list[str]:
    advice = [_tight_memory(totals)]
    # A run that lost workers or calls may have ended before it showed what it needs.
    is_sound = not totals.n_lost and not any(label.n_failed for label in history.labels)
    if is_sound and totals.held_s >= _ENOUGH_CORE_S:
        advice += [_idle_cores(totals) or _spare_memory(totals), _idle_threads(history, totals)]
        advice.append(_spare_time(totals))
    return [sentence for sentence in advice if sentence]


def _tight_memory(totals: Totals) -> str:
    for request, peak in totals.peaks.items():
        if request and peak >= 0.9 * request:
            return (
                f"A worker reached {peak / request:.0%} of its {format_size(request)}: ask for more memory."
            )
    return ""


def _spare_memory(totals: Totals) -> str:
    """Holds only for busy workers: idle slots take no memory."""
    spare = [(request, peak) for request, peak in totals.peaks.items() if peak and request >= 3 * peak]
    request, peak = max(spare, default=(0, 0))
    enough_gb = math.ceil(1.5 * peak / _GB)
    if request < 2 * enough_gb * _GB or not peak:
        return ""
    return f"{enough_gb} GB of memory would do for the jobs that asked for {format_size(request)}."


def _idle_cores(totals: Totals) -> str:
    idle = 1 - totals.used_s / totals.held_s
    if idle < 0.5:
        return ""
    return f"Cores had no call {idle:.0%} of the time: lower max_jobs, cores or idle_timeout."


def _idle_threads(history: History, totals: Totals) -> str:
    seconds = sum(label.seconds for label in history.labels)
    core_s = sum(label.core_s for label in history.labels)
    if not totals.cpu_s or core_s < max(2 * seconds, _ENOUGH_CORE_S) or totals.cpu_s > 0.4 * core_s:
        return ""
    kept, given = totals.cpu_s / seconds, core_s / seconds
    return f"Calls kept {kept:.1f} of their {given:.3g} cores busy: ask for fewer cores per call."


def _spare_time(totals: Totals) -> str:
    walltime_s = min(totals.walltimes_s)
    if totals.longest_wait_s < 60 or totals.longest_job_s > walltime_s / 4:
        return ""
    return (
        f"No job ran over {format_time(totals.longest_job_s)} of its {format_time(walltime_s)}: "
        "a shorter walltime may start sooner."
    )
