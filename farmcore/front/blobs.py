"""Which blobs the master has. One is dropped, there and on the workers, once nothing here refers to it."""

import time
import weakref
from collections.abc import Callable

from farmcore.wire.frames import LARGE
from farmcore.wire.messages import Blob, DropBlob, Message, Parts
from farmcore.wire.shipping import Frozen

_LINGER_S = 5.0
"""After its stream, in case the next `run` of a loop wants it again."""


class Blobs:
    """Used under the desk's lock."""

    def __init__(self, send: Callable[[Message, Parts], None]) -> None:
        self._send = send
        self.known: weakref.WeakValueDictionary[str, Frozen] = weakref.WeakValueDictionary()
        self._sent: set[str] = set()
        self._lingering: dict[str, tuple[float, Frozen]] = {}

    def share(self, blobs: list[Frozen]) -> list[Frozen]:
        """See that the master has these. It keeps them for as long as the returned objects live."""
        kept = [self.known.setdefault(blob.name, blob) for blob in blobs]
        if new := [blob for blob in kept if blob.name not in self._sent]:
            if any(blob.size >= LARGE for blob in new) or len(self._lingering) > 100:
                self.sweep(float("inf"))
            for blob in new:
                self._sent.add(blob.name)
                self._send(Blob(blob.name), blob.parts)
        return kept + blobs

    def linger(self, blobs: list[Frozen]) -> None:
        until = time.monotonic() + _LINGER_S
        self._lingering.update((blob.name, (until, self.known[blob.name])) for blob in blobs)

    def sweep(self, now: float) -> None:
        self._lingering = {name: found for name, found in self._lingering.items() if found[0] > now}
        for name in [name for name in self._sent if name not in self.known]:
            self._sent.remove(name)
            self._send(DropBlob(name), ())
