"""Events and log lines on their way to the server, encoded once, where they are made."""

import json
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple
from uuid import uuid4

from prefect.client.schemas import FlowRun, State
from prefect.events import Event
from pydantic_core import to_json

_TASK_RUN = "prefect.task-run."
_ENDS = {"COMPLETED", "FAILED", "CRASHED", "CANCELLED"}
TICK_S = 1e-4
"""What separates two states of a run when the clocks do not: the server keeps the one with the later time."""


class Report(NamedTuple):
    kind: Literal["log", "event"]
    body: bytes
    """JSON, as the REST API takes it."""
    run: str = ""
    """The id of the task run that enters a state. It and the rest are empty in other reports."""
    time: float = 0
    type: str = ""
    name: str = ""

    @property
    def ends_run(self) -> bool:
        return self.type in _ENDS or self.name == "NotReady"


def from_event(event: Event) -> Report:
    body, resource = event.model_dump_json().encode(), event.resource
    if not event.event.startswith(_TASK_RUN) or resource.get("prefect.orchestration") != "client":
        return Report("event", body)
    run, time = resource.id.removeprefix(_TASK_RUN), event.occurred.timestamp()
    return Report("event", body, run, time, resource["prefect.state-type"], resource["prefect.state-name"])


def edited(report: Report, *, time: float | None = None, **fields: Any) -> Report:
    """The same event at another time, or with other fields."""
    time = time or report.time
    event = json.loads(report.body) | fields | {"occurred": datetime.fromtimestamp(time, UTC)}
    return report._replace(body=to_json(event), time=time)


def first(run: str, task_run: dict[str, Any], flow_run: FlowRun | None, state: State[Any]) -> Report:
    """The first event of a task run that no engine has started."""
    resource = {
        "prefect.resource.id": _TASK_RUN + run,
        "prefect.resource.name": task_run["name"],
        "prefect.run-count": "0",
        "prefect.orchestration": "client",
    }
    roles: list[tuple[str, object, dict[str, str]]] = [("tag", tag, {}) for tag in task_run["tags"]]
    if flow_run:
        roles += [("flow-run", flow_run.id, {"prefect.resource.name": flow_run.name})]
        roles += [("flow", flow_run.flow_id, {})]
        roles += [("deployment", flow_run.deployment_id, {})] if flow_run.deployment_id else []
    related = [
        {"prefect.resource.id": f"prefect.{role}.{id}", "prefect.resource.role": role, **labels}
        for role, id, labels in roles
    ]
    payload = {"task_run": task_run | {"expected_start_time": state.timestamp}}
    return _entering({"resource": resource, "related": related, "payload": payload}, state, state.timestamp)


def following(last: Report, state: State[Any]) -> Report:
    """The event that takes a task run from the state of `last` to `state`, where its engine cannot."""
    event = json.loads(last.body)
    time = datetime.fromtimestamp(max(state.timestamp.timestamp(), last.time + TICK_S), UTC)
    task_run = event["payload"]["task_run"]
    if "start_time" in task_run and "end_time" not in task_run:
        task_run.update(end_time=time, total_run_time=time - datetime.fromisoformat(task_run["start_time"]))
    return _entering(event, state, time)


def _entering(event: dict[str, Any], state: State[Any], time: datetime) -> Report:
    before = event["payload"].get("validated_state")
    event["payload"].update(
        intended={"from": before and before["type"], "to": state.type.value},
        initial_state=before,
        validated_state={"type": state.type.value, "name": state.name, "message": state.message},
    )
    event["resource"] |= {
        "prefect.state-message": state.message or "",
        "prefect.state-name": state.name,
        "prefect.state-timestamp": time.isoformat(),
        "prefect.state-type": state.type.value,
    }
    event.update(id=uuid4(), follows=event.get("id"), occurred=time, event=f"{_TASK_RUN}{state.name}")
    return from_event(Event.model_validate(event))
