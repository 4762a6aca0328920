"""Every message between front end, master, supervisor and slot.

A message is a small typed header; pickles travel beside it as its payload, which the master never opens.
A *stream* is a numbered sequence of calls that share a `Spec`: one `run` or `map`, or the submits of one
function. A *position* counts from the start of a chunk, a *number* from the start of a stream.
"""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

import msgspec

from farmcore.events import Event
from farmcore.resources import Shape

PROTOCOL = 1
MAX_CHUNK = 1 << 16
"""Most calls in a chunk."""
CHUNK_BYTES = 1 << 20
"""What the arguments of a chunk, and its results, should stay under."""
CAREFUL_CHUNK = 256
"""In a chunk of at most so many calls, each result leaves the slot before the next call starts."""

STRIDE = CAREFUL_CHUNK
"""In a rough chunk, the slot notes its position only once in so many calls."""

type Buffer = bytes | bytearray | memoryview
type Parts = Sequence[Buffer]
"""A payload on its way out. It arrives as one buffer."""


class Spec(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the calls of a stream share."""

    label: str
    needs: Shape
    job: Shape
    """The job to ask for."""
    is_special: bool = False
    """The job is not the ordinary one, so other calls must not keep it alive."""
    is_declared: bool = False
    """The user gave `needs`, so a call sees no GPU but its own."""
    watch_memory: bool = False
    style: Literal["columns", "rows", "submit"] = "columns"
    """An item has `n_positional` arguments, then one for each of `keywords`, then under "rows" a dict of more."""
    n_positional: int = 1
    keywords: tuple[str, ...] = ()
    code: str = ""
    """Names a blob, as do the next three."""
    function: str = ""
    common: str = ""
    slot_setup: str = ""
    epoch: int = 0
    """Rises when a shipped module changes. A slot serves one epoch."""
    retries: int = 2
    call_timeout_s: float = 0
    chunk_size: int = 0
    priority: float = 0
    seed: str = ""
    stop_on_error: bool = False
    max_calls_per_slot: int = 0
    folder: str = ""
    """Set once the user's program has changed its working folder."""
    log_levels: dict[str, int] = {}

    @property
    def may_hurry(self) -> bool:
        """Whether the results of a large chunk may leave the slot together, and so be lost together."""
        return self.style != "submit" and self.retries > 0

    @property
    def blobs(self) -> list[str]:
        return [name for name in (self.code, self.function, self.common, self.slot_setup) if name]


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


# Downward, from the front end to as far as a slot.


class Blob(Message):
    """Payload: a function, common data or source code, named by its hash."""

    name: str


class DropBlob(Message):
    name: str


class Open(Message):
    stream: int
    spec: Spec


class Close(Message):
    """Start no more of the stream, and forget it once its running calls have ended."""

    stream: int
    kill: bool = False


class Reply(Message):
    """Payload: the answer to an `Asked`."""

    worker: int
    slot: int
    request: int


# Front end to master.


class Offer(Message):
    """The stream now has the calls before `stop`. Payload, if any: the last of them, cut ahead of need."""

    stream: int
    stop: int


class Filled(Message):
    """Answers `Cut`. Payload: its first `count` calls; none if the front end has settled those itself."""

    chunk: int
    count: int


class Kill(Message):
    stream: int
    number: int


class Release(Message):
    """Cancel every job that has no work."""


class Away(Message):
    """While the front end is out of reach, running calls finish and nothing else keeps a job."""

    is_away: bool


class Check(Message):
    """Asks whether the scheduler could ever start such a job."""

    number: int
    shape: Shape
    least: Shape


class Tally(Message):
    """Failed calls, for the record. Only the front end sees a result that misfits `dtype` or will not load."""

    label: str
    n_of_label: int
    n_of_farm: int


class Quit(Message):
    """Cancel every job and end."""


# Master to front end.


class Ready(Message):
    scheduler: str
    folder: str
    ordinary: Shape
    largest: Shape
    is_queued: bool
    hosts: tuple[str, ...]


class Checked(Message):
    number: int
    problem: str


class Cut(Message):
    """Asks for calls `start` to `stop` of the stream, for a slot that is ready for them."""

    chunk: int
    stream: int
    start: int
    stop: int


class Settled(Message):
    """Payload: the outcomes of calls `start` to `stop`, with positions that count from `base`."""

    stream: int
    base: int
    start: int
    stop: int


class Failed(Message):
    """Calls that have no outcome and never will. `error` names a class of `farmcore.errors`."""

    stream: int
    start: int
    stop: int
    error: str
    text: str


class Returned(Message):
    """Submits that were cut are waiting again, so they can be cancelled."""

    stream: int
    start: int
    stop: int


class Broken(Message):
    """No further call of the stream can run. Payload, if any: the exception that loading it raised."""

    stream: int
    error: str
    text: str


class Closed(Message):
    stream: int


class Cancelled(Message):
    """Somebody else has asked for all the farm's work to be cancelled."""

    reason: str


class Note(Message):
    """Travels both ways: the front end's events go into the record too."""

    event: Event


class Ended(Message):
    """The master's last message; `error` is set unless it was told to quit."""

    error: str = ""
    text: str = ""


# Master to worker.


class Join(msgspec.Struct, kw_only=True):
    """Opens every connection. It is a map, so that any version can read enough of it to refuse it."""

    protocol: int
    python: tuple[int, int]
    executable: str
    worker: int
    job: int | None = None
    is_back: bool = False
    address: str = ""
    """The one by which it reached the master."""
    host: str = ""
    cores: int = 0
    memory_bytes: int = 0
    gpus: int = 0
    age_s: float = 0


class Run(Message):
    """Payload: the chunk. Chunks of one lane run in turn, on the resources of one slot."""

    chunk: int
    stream: int
    lane: int
    count: int
    patience_s: float
    """After so long the unstarted calls are handed back; 0 for never."""
    gpus: int
    """-1 leaves the job's GPUs as they are."""
    seconds_left: float | None
    memory_limit_bytes: int
    """The whole job's, to be watched; 0 for none."""
    is_rough: bool = False
    """The calls are so short that noting each one's position would slow them by a third."""


class Recall(Message):
    """Hand back the unstarted calls, and kill the running one if it is among positions `start` to `stop`."""

    chunk: int
    start: int = 0
    stop: int = 0


class Leave(Message):
    reason: str


# Upward, from a slot or a supervisor.


class Done(Message):
    """Payload: the outcomes of positions `start` to `stop`. If `is_last`, the rest did not start."""

    chunk: int
    start: int
    stop: int
    n_failed: int
    seconds: float
    is_last: bool


class Shortened(Message):
    """The chunk still runs, but nothing from position `stop` on will start."""

    chunk: int
    stop: int


type Cause = Literal[
    "crash",
    "timeout",
    "killed",
    "interrupted",
    "arguments",
    "arguments_crash",
    "results",
    "load",
    "load_crash",
]


class Aborted(Message):
    """The chunk ended in the call at `position`, or in none (-1). Payload, for "load": the exception."""

    chunk: int
    position: int
    cause: Cause
    text: str
    seconds: float = 0


class Emitted(Message):
    """Payload: what a call emitted."""

    stream: int


class Asked(Message):
    """Payload: what a call requests."""

    stream: int
    worker: int
    slot: int
    request: int


class Printed(Message):
    """Payload: a piece of a slot's output."""

    is_stderr: bool


class Logged(Message):
    logger: str
    level: int
    text: str


class Usage(Message):
    cpu_s: float
    peak_memory_bytes: int


class Leaving(Message):
    reason: str


class Left(Message):
    """The worker's last message. Every call that it has not reported on did not start."""

    reason: str


type Deliver = Callable[[Message, Buffer], None]


class MasterLink(Protocol):
    """The front end's way to a master, wherever that runs."""

    def send(self, message: Message, parts: Parts = ()) -> None:
        """Safe from any thread."""

    def join(self) -> None:
        """Wait until the master has ended."""


def _any_message() -> object:
    union, *others = Message.__subclasses__()
    for kind in others:
        union |= kind  # type: ignore[assignment]
    return union


encode: Callable[[object], bytes] = msgspec.msgpack.Encoder().encode
decode: Callable[[Buffer], Message] = msgspec.msgpack.Decoder(_any_message()).decode
