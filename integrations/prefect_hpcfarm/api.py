"""The flow process's line to Prefect's API, for its own reports and for the requests of tasks.

Only this side has the server's address and credentials.
"""

import asyncio
import threading
import time
from collections import deque
from contextvars import copy_context
from datetime import datetime
from typing import Any, NamedTuple

import httpx
from prefect import get_client
from prefect.client.base import ServerType
from prefect.events import Event
from prefect.events.clients import get_events_client, get_events_subscriber
from prefect.events.filters import EventFilter

_JSON = {"content-type": "application/json"}
_ABANDONED_S = 30


class Request(NamedTuple):
    method: str
    path: str
    headers: dict[str, str]
    body: bytes


class Response(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class Listen(NamedTuple):
    """Asks for the events that have matched `filter` since the last request with this `id`."""

    id: str
    filter: dict[str, Any]


class Refused(Exception):
    """The server will not take this, however often it is sent."""


class Api:
    def __init__(self) -> None:
        # With settings of its own, the client is not the flow's, which may close first.
        self.client = get_client(sync_client=True, httpx_settings={}).__enter__()
        self._context = copy_context()
        self._subscriptions: dict[str, _Subscription] = {}

    def close(self) -> None:
        for subscription in self._subscriptions.values():
            subscription.wanted_until = 0
        self.client.__exit__(None, None, None)

    def answer(self, request: Request | Listen) -> Response | list[str]:
        if isinstance(request, Listen):
            return self._context.copy().run(self._listen, request)
        return self._context.copy().run(self._relay, request)

    def post_logs(self, logs: list[bytes]) -> None:
        self._post("/logs/", logs)

    def post_events(self, events: list[bytes]) -> None:
        if events and self.client.server_type == ServerType.CLOUD:
            asyncio.run(_stream(events))
        else:
            self._post("/events", events)

    def state_times(self, runs: list[str]) -> dict[str, float]:
        """When each of these task runs entered the state that the server has for it."""
        query = {"task_runs": {"id": {"any_": runs}}}
        rows = self.client.request("POST", "/task_runs/filter", json=query).json()
        return {
            row["id"]: datetime.fromisoformat(row["state"]["timestamp"]).timestamp()
            for row in rows
            if row["state"]
        }

    def _post(self, path: Any, items: list[bytes]) -> None:
        try:
            if items:
                self.client.request("POST", path, content=b"[%b]" % b",".join(items), headers=_JSON)
        except httpx.HTTPStatusError as error:
            if error.response.is_client_error and error.response.status_code not in (408, 429):
                raise Refused(error) from error
            raise

    def _relay(self, request: Request) -> Response:
        send: Any = self.client.request
        try:
            response = send(request.method, request.path, content=request.body, headers=request.headers)
        except httpx.HTTPStatusError as error:
            response = error.response
        headers = {name: response.headers.get(name) for name in ("content-type", "retry-after")}
        return Response(response.status_code, {k: v for k, v in headers.items() if v}, response.content)

    def _listen(self, request: Listen) -> list[str]:
        if request.id not in self._subscriptions:
            self._subscriptions[request.id] = _Subscription(EventFilter.model_validate(request.filter))
        return self._subscriptions[request.id].take()


async def _stream(events: list[bytes]) -> None:
    async with get_events_client() as client:
        for event in events:
            await client.emit(Event.model_validate_json(event))


class _Subscription:
    """Collects events for a task that waits for another run, for as long as the task keeps asking."""

    def __init__(self, filter: EventFilter) -> None:
        self.wanted_until = time.monotonic() + _ABANDONED_S
        self._events: deque[str] = deque()
        self._thread = threading.Thread(
            target=copy_context().run, args=(asyncio.run, self._run(filter)), daemon=True
        )
        self._thread.start()

    def take(self) -> list[str]:
        if not self._thread.is_alive():
            raise ConnectionError("the subscription to Prefect's events has ended")
        self.wanted_until = time.monotonic() + _ABANDONED_S
        return [self._events.popleft() for _ in range(len(self._events))]

    async def _run(self, filter: EventFilter) -> None:
        collecting = asyncio.create_task(self._collect(filter))
        while not collecting.done() and time.monotonic() < self.wanted_until:
            await asyncio.wait([collecting], timeout=1)
        self._events.clear()

    async def _collect(self, filter: EventFilter) -> None:
        async with get_events_subscriber(filter) as subscriber:
            async for event in subscriber:
                self._events.append(event.model_dump_json())
