"""The artifact that a flow run gets at its end."""

from collections import Counter

from farmcore import Status

KEY = "hpcfarm-summary"


def markdown(counts: Counter[tuple[str, str]], status: Status) -> str:
    rows = [f"| {_text(task)} | {_text(state)} | {n:,} |" for (task, state), n in sorted(counts.items())]
    facts = [f"Scheduler: {status.scheduler}", *status.usage.splitlines()]
    if status.folder:
        facts.append(f"Job scripts and logs: {status.folder}")
    table = ["| Task | State | Runs |", "|---|---|---:|", *rows]
    return "\n".join(["# hpcfarm", "", *table, "", *(f"- {_text(fact)}" for fact in facts), ""])


def _text(text: str) -> str:
    return "".join("\\" + c if c in "\\`*_[]<>|&~" else c for c in " ".join(text.split()))
