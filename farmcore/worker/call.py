"""What a running call can learn about itself and say to the front end."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

from farmcore.wire.messages import Buffer, Emitted, Message, Parts, Spec
from farmcore.wire.outcomes import read_error
from farmcore.wire.pickling import Packer, unpack
from farmcore.worker.harvest import Harvest

if TYPE_CHECKING:
    import random

    import numpy


class Line(Protocol):
    """A call's way out. Both methods are safe from any thread."""

    def send(self, message: Message, parts: Parts = ()) -> None: ...

    def ask(self, stream: int, parts: Parts) -> Buffer: ...


@dataclass(slots=True)
class Scene:
    """The chunk that this process runs, or ran last."""

    line: Line
    stream: int
    spec: Spec
    words: memoryview
    deadline: float
    indices: Sequence[int] = ()
    rounds: Sequence[int] | None = None
    last_call: Call | None = None
    harvest: Harvest | None = None
    """In a tight loop, where the board may be behind."""

    def position(self) -> int:
        return self.harvest.position if self.harvest else self.words[0]

    def index_and_round(self) -> tuple[int, int]:
        position = self.position()
        if not 0 <= position < len(self.indices):
            return -1, 0
        return self.indices[position], self.rounds[position] if self.rounds else 0


scene: Scene | None = None


@functools.cache
def _unseeded(make: Callable[[], Any]) -> Any:
    return make()


class Call:
    """One call, as `current_call()` gives it."""

    def __init__(self, within: Scene, index: int, round: int) -> None:
        self._scene = within
        self.index = index
        """Its place in the input of `run` or `map`; -1 in a `slot_setup`."""
        self.round = round
        """How many times `until` has sent it round again."""

    @property
    def cores(self) -> int:
        return self._scene.spec.needs.cores

    @property
    def seconds_left(self) -> float | None:
        """Until the job's time is up; None if it has no known limit."""
        return None if math.isinf(self._scene.deadline) else self._scene.deadline - time.monotonic()

    @functools.cached_property
    def random(self) -> random.Random:
        """A generator of this call's own under `seed=`, and otherwise of its slot's."""
        return self._generator(import_module("random").Random, "random")  # type: ignore[no-any-return]

    @functools.cached_property
    def rng(self) -> numpy.random.Generator:
        """The same for NumPy."""
        return self._generator(import_module("numpy.random").default_rng, "rng")  # type: ignore[no-any-return]

    def _generator(self, make: Callable[..., Any], purpose: str) -> Any:
        if not self._scene.spec.seed:
            return _unseeded(make)
        from farmcore.worker.seeding import entropy

        return make(int.from_bytes(entropy(self._scene.spec.seed, self.index, self.round, purpose)))

    def emit(self, message: object) -> None:
        """Send `message` to `on_message`, which gets it before this call's result."""
        self._scene.line.send(Emitted(self._scene.stream), Packer(homeward=True).pack(message))

    def request(self, message: object) -> Any:
        """Have `on_request` answer `message`, and wait for it. What that raises is raised here."""
        return request(self._scene.line, self._scene.stream, message)


def request(line: Line, stream: int, message: object) -> Any:
    is_error, reply = unpack(line.ask(stream, Packer(homeward=True).pack(message)))
    if is_error:
        raise read_error(reply)
    return reply


def current_call() -> Call:
    """The call that is running in this slot. Works from any of its threads."""
    if scene is None:
        raise RuntimeError("current_call() works only inside a function that a farm runs")
    call, key = scene.last_call, scene.index_and_round()
    if call is None or (call.index, call.round) != key:
        call = scene.last_call = Call(scene, *key)
    return call
