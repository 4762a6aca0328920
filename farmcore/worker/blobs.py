"""A worker's one copy of each function and of the common data. Slots map the large ones, read-only."""

import mmap
import os

from farmcore.wire import frames
from farmcore.wire.messages import Blob, Buffer, Message
from farmcore.worker.board import shared_file


class Blobs:
    def __init__(self) -> None:
        self.small: dict[str, Buffer] = {}
        self.files: dict[str, int] = {}

    def allocate(self, size: int, message: Message) -> memoryview:
        """For the link: a large blob is decrypted straight into shared memory."""
        if not isinstance(message, Blob):
            return frames.allocate(size)
        fd = self.files[message.name] = shared_file(size)
        return memoryview(mmap.mmap(fd, size, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)))

    def add(self, name: str, payload: Buffer) -> None:
        if name not in self.files:
            self.small[name] = payload

    def drop(self, name: str) -> None:
        self.small.pop(name, None)
        if name in self.files:
            os.close(self.files.pop(name))

    @property
    def n_bytes(self) -> int:
        return sum(os.fstat(fd).st_size for fd in self.files.values())
