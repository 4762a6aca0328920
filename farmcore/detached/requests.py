"""What a caller asks of the service. A request or reply travels as a line of JSON and then raw bytes."""

from typing import Any

import msgspec

from farmcore.detached.store import RunStatus
from farmcore.resources import Shape


class _Request(msgspec.Struct, tag=True, kw_only=True):
    name: str
    id: str = ""
    """If given, any other run of this name counts as absent."""


class Start(_Request, kw_only=True):
    """Comes with the pickled work."""

    identity: dict[str, str]
    """Of the work. The service adds that of the settings, which only its host knows in full."""
    n_calls: int
    lease_s: float
    time_limit_s: float | None
    restart: bool
    on_error: str
    profile: str
    """The one that the calls' `needs` name."""
    job: Shape | None
    """The master's own job; None for a process."""
    items_file: str = ""


class Ask(_Request, kw_only=True):
    wait_s: float = 0
    log_from: int | None = None


class Fetch(_Request, kw_only=True):
    unreduced: bool = False


class Locate(_Request):
    """Is answered with the path of the outcome, for a later run to read."""


class Keep(_Request):
    """Counts the outcome as not fetched."""


class Cancel(_Request, kw_only=True):
    remove: bool = False


type Request = Start | Ask | Fetch | Locate | Keep | Cancel


class Envelope(msgspec.Struct):
    settings: dict[str, Any]
    request: Request


class Refusal(msgspec.Struct):
    kind: str
    """The name of a class in `farmcore.errors`, or ValueError."""
    message: str


class Reply(msgspec.Struct):
    status: RunStatus | None = None
    refusal: Refusal | None = None


def pack(head: Envelope | Reply, payload: bytes) -> bytes:
    return b"\n".join([msgspec.json.encode(head), payload])


def unpack[T](data: bytes, kind: type[T]) -> tuple[T, bytes]:
    head, _, payload = data.partition(b"\n")
    return msgspec.json.decode(head, type=kind), payload


def changes(old: dict[str, str], new: dict[str, str]) -> str:
    """The names of the parts of a run's identity that differ."""
    return ", ".join(name for name in old | new if old.get(name) != new.get(name))
