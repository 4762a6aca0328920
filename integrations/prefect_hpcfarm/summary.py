"""The artifact that a flow run gets at its end."""

from collections import Counter
from uuid import UUID

from prefect.client.schemas.actions import ArtifactCreate

from farmcore import Status


def artifact(counts: Counter[tuple[str, str]], status: Status, flow_run: UUID) -> ArtifactCreate:
    rows = [f"| {_text(task)} | {_text(state)} | {n:,} |" for (task, state), n in sorted(counts.items())]
    facts = [f"Scheduler: {status.scheduler}", *status.usage.splitlines()]
    if status.folder:
        facts.append(f"Job scripts and logs: {status.folder}")
    table = ["| Task | State | Runs |", "|---|---|---:|", *rows]
    text = "\n".join(["# hpcfarm", "", *table, "", *(f"- {_text(fact)}" for fact in facts), ""])
    return ArtifactCreate(key="hpcfarm-summary", type="markdown", data=text, flow_run_id=flow_run)


def _text(text: str) -> str:
    return "".join("\\" + c if c in "\\`*_[]<>|&~" else c for c in " ".join(text.split()))
