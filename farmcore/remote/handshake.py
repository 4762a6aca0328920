"""The one line each way that opens an SSH connection, before the session's records."""

import base64
from typing import Any, Literal

import msgspec

GATE = "farmcore.remote.gate"


class Place(msgspec.Struct, frozen=True):
    """Where a server waits."""

    host: str
    socket: str


class Request(msgspec.Struct, frozen=True, kw_only=True):
    settings: dict[str, Any]
    farewell: bytes
    """Sent last when the front end has gone for good, which a broken link alone does not tell."""
    place: Place | None = None
    """Unset: start a server."""
    may_hop: bool = True
    """A gate on another host than the server's may log in to that one."""


class Answer(msgspec.Struct, frozen=True):
    outcome: Literal["attached", "failed", "gone", "elsewhere"]
    place: Place | None = None
    text: str = ""


def to_line(value: Request | Answer) -> bytes:
    return base64.b64encode(msgspec.msgpack.encode(value)) + b"\n"


def from_line[T](line: bytes, kind: type[T]) -> T:
    return msgspec.msgpack.decode(base64.b64decode(line), type=kind)
