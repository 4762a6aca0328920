"""The memory that a slot shares with its supervisor.

The slot notes the position of the call that it runs, so the supervisor can name one that crashes or hangs. It
passes a gate before each call, so the supervisor can end a chunk early. And it leaves each small result on a
shelf, so finished work outlives the slot at the cost of a copy, not of a message.
"""

import functools
import mmap
import os
import sys
from array import array

from farmcore.wire.messages import MAX_CHUNK

LOADING, UNPACKING, PACKING = -3, -2, -1
"""Positions outside any call: at the function and common data, the arguments, and the results."""

_GATE = 64
_SHELF = _GATE + 4 * MAX_CHUNK
_SIZE = _SHELF + (1 << 21)


def shared_file(size: int) -> int:
    """A descriptor of memory without a name: no other user can open it, and nothing is left after a kill."""
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("hpcfarm")
    else:
        import tempfile

        fd, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(fd, size)
    return fd


@functools.cache
def _open_gate(size: int) -> memoryview:
    return memoryview(array("i", range(size)))


class Board:
    def __init__(self, fd: int = -1) -> None:
        memory = memoryview(mmap.mmap(fd, _SIZE))
        self.words = memory[:_GATE].cast("q")
        """The position; the shelf's counts, in one word so that they change together; the start in ns."""
        self.unsigned = memory[:_GATE].cast("Q")
        self.gate = memory[_GATE:_SHELF].cast("i")
        """Each call's position, or a negative number if it must not start. So one store into `unsigned`
        both notes the position and tests the gate."""
        self._signs = memory[_GATE + 3 * (sys.byteorder == "little") : _SHELF : 4]
        self.shelf = memory[_SHELF:]

    @staticmethod
    def new_file() -> int:
        return shared_file(_SIZE)

    def reset(self, count: int) -> None:
        self.words[0], self.words[1] = LOADING, 0
        self.gate[:count] = _open_gate(1 << (count - 1).bit_length())[:count]

    def close_gate(self, start: int, stop: int) -> None:
        """Only one byte of each number changes, so the slot never reads a half-written one."""
        self._signs[start:stop] = b"\xff" * (stop - start)

    def commit(self, n_done: int, n_failed: int, n_bytes: int) -> None:
        self.words[1] = n_done << 42 | n_failed << 24 | n_bytes

    def committed(self) -> tuple[int, int, int]:
        word = self.words[1]
        return word >> 42, word >> 24 & 0x3FFFF, word & 0xFFFFFF
