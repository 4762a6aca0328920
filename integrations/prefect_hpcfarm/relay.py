"""What a slot's tasks take for Prefect's API: a listener on loopback that hands all to the flow's process.

Nodes are shared, so it answers only those who know its random password.
"""

import asyncio
import base64
import os
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from uuid import uuid4

import uvicorn
from prefect.events import Event
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse
from starlette.responses import Response as HttpResponse
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from prefect_hpcfarm.api import Listen, Request

_POLL_S = 0.5


class Relay:
    def __init__(self, ask: Callable[[Request | Listen], Any], on_event: Callable[[Event], None]) -> None:
        self._ask, self._on_event = ask, on_event
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        self.password = f"hpcfarm:{secrets.token_urlsafe()}"
        config = uvicorn.Config(
            self, lifespan="off", log_config=None, access_log=False, timeout_keep_alive=60, loop="asyncio"
        )
        config.load()  # its imports, here: a task that forks in the middle of one would inherit its lock
        server = uvicorn.Server(config)
        threading.Thread(target=server.run, args=([listener],), name="hpcfarm-relay", daemon=True).start()

    def export(self) -> None:
        """Lead the processes that tasks start here too, and past any proxy."""
        os.environ.update(PREFECT_API_URL=self.url, PREFECT_API_AUTH_STRING=self.password)
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        if direct != "*":
            os.environ["no_proxy"] = ",".join(filter(None, [direct, "127.0.0.1"]))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            response = await self._forward(HttpRequest(scope, receive))
            await response(scope, receive, send)
        else:
            with suppress(WebSocketDisconnect):
                await self._converse(WebSocket(scope, receive, send))

    async def _forward(self, request: HttpRequest) -> HttpResponse:
        expected = b"Basic " + base64.b64encode(self.password.encode())
        if not secrets.compare_digest(request.headers.get("authorization", "").encode(), expected):
            return JSONResponse({"detail": "Unauthorized"}, 401)
        path = "/" + request.scope["raw_path"].decode().removeprefix("/api").lstrip("/")
        query = request.scope["query_string"].decode()
        headers = {k: v for k, v in request.headers.items() if k.startswith(("content-type", "x-prefect-"))}
        message = Request(request.method, f"{path}?{query}" if query else path, headers, await request.body())
        try:
            status, headers, body = await asyncio.to_thread(self._ask, message)
        except Exception as error:
            return JSONResponse({"detail": f"hpcfarm could not pass this request on: {error!r}"}, 502)
        return HttpResponse(body, status, headers)

    async def _converse(self, socket: WebSocket) -> None:
        await socket.accept(subprotocol="prefect")
        token = (await socket.receive_json()).get("token")
        if not secrets.compare_digest(str(token).encode(), self.password.encode()):
            await socket.close(1008, "Invalid token")
            return
        await socket.send_json({"type": "auth_success"})
        if socket.url.path.endswith("/events/in"):
            async for text in socket.iter_text():
                self._on_event(Event.model_validate_json(text))
        elif socket.url.path.endswith("/events/out"):
            await self._pass_events_on(socket)
        else:
            await socket.close(1008, "hpcfarm relays no websocket but those of events")

    async def _pass_events_on(self, socket: WebSocket) -> None:
        request = Listen(uuid4().hex, (await socket.receive_json())["filter"])
        leaving = asyncio.ensure_future(socket.receive())
        while not leaving.done():
            try:
                events = await asyncio.to_thread(self._ask, request)
            except ConnectionError:
                await socket.close(1012)  # the subscriber connects again, and asks for what it missed
                return
            for event in events:
                await socket.send_text(f'{{"type": "event", "event": {event}}}')
            await asyncio.wait([leaving], timeout=_POLL_S)
