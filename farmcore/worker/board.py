"""The memory that a slot shares with its supervisor.

The slot notes the position of the call that it runs, so the supervisor can name one that crashes or hangs. It
passes a gate before each call, so the supervisor can end a chunk early. And it leaves each small result on a
shelf, so finished work outlives the slot at the cost of a copy, not of a message.
"""

import mmap
import os
import tempfile

from farmcore.wire.messages import MAX_CHUNK

LOADING, UNPACKING, PACKING = -3, -2, -1
"""Positions outside any call: at the function and common data, the arguments, and the results."""

_GATE = 64
_SHELF = _GATE + MAX_CHUNK
_SIZE = _SHELF + (1 << 21)


def shared_file(size: int) -> int:
    """A descriptor of memory without a name: no other user can open it, and nothing is left after a kill."""
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("hpcfarm")
    else:
        fd, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(fd, size)
    return fd


class Board:
    def __init__(self, fd: int = -1) -> None:
        memory = memoryview(mmap.mmap(fd, _SIZE))
        self.words = memory[:_GATE].cast("q")
        """The position; the shelf's counts, in one word so that they change together; the start in ns."""
        self.gate = memory[_GATE:_SHELF]
        self.shelf = memory[_SHELF:]

    @staticmethod
    def new_file() -> int:
        return shared_file(_SIZE)

    def reset(self, count: int, n_allowed: int) -> None:
        self.words[0], self.words[1] = LOADING, 0
        self.gate[:count] = b"\1" * n_allowed + bytes(count - n_allowed)

    def close_gate(self, count: int) -> None:
        self.gate[:count] = bytes(count)

    def commit(self, n_done: int, n_failed: int, n_bytes: int) -> None:
        self.words[1] = n_done << 42 | n_failed << 24 | n_bytes

    def committed(self) -> tuple[int, int, int]:
        word = self.words[1]
        return word >> 42, word >> 24 & 0x3FFFF, word & 0xFFFFFF
