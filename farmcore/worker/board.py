"""The memory that a slot shares with its supervisor.

The slot notes the position of the call that it runs, so the supervisor can name one that crashes or hangs. It
passes a gate before each call, so the supervisor can end a chunk early. And it leaves each small result on a
shelf, so finished work outlives the slot at the cost of a copy, not of a message.
"""

import mmap
import os
from collections.abc import Iterator, Sequence, Sized
from itertools import compress

from farmcore.wire.messages import STRIDE

LOADING, UNPACKING, PACKING = -3, -2, -1
"""Positions outside any call: at the function and common data, the arguments, and the results."""

_CLOSE_ON_EXEC = 1
_GATE = 64
_SHELF = _GATE + STRIDE
_SIZE = _SHELF + (1 << 21)
_OPEN = b"\1" * STRIDE


def shared_file(size: int) -> int:
    """A descriptor of memory without a name: no other user can open it, and nothing is left after a kill."""
    import ctypes  # conda's Python has no `os.memfd_create`

    if create := getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None):
        if (fd := int(create(b"hpcfarm", _CLOSE_ON_EXEC))) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    else:
        import tempfile

        fd, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(fd, size)
    return fd


def _noting[T](items: Iterator[T], start: int, words: memoryview) -> Iterator[T]:
    for words[0], item in enumerate(items, start):
        yield item


class Board:
    def __init__(self, fd: int = -1) -> None:
        memory = memoryview(mmap.mmap(fd, _SIZE))
        self.words = memory[:_GATE].cast("q")
        """The position; the shelf's counts, in one word so that they change together; the start in ns."""
        self.gate = memory[_GATE:_SHELF]
        """A byte for each call of a stride, so that `compress` can test it. Zero means that it must not start."""
        self.shelf = memory[_SHELF:]

    @staticmethod
    def new_file() -> int:
        return shared_file(_SIZE)

    def reset(self) -> None:
        self.words[0], self.words[1] = LOADING, 0
        self.gate[:] = _OPEN

    def close_gate(self) -> None:
        """From the end, so that the slot never finds an open place after a closed one."""
        for place in reversed(range(STRIDE)):
            self.gate[place] = 0

    def strides[T](
        self, items: Sequence[T], first: int, results: Sized, *, is_rough: bool
    ) -> Iterator[Iterator[T]]:
        """The items from `first` on, until the gate closes. The caller adds to `results` for each."""
        for start in range(first, len(items), STRIDE):
            if first + len(results) < start:
                return
            self.words[0] = start
            admitted = compress(items[start : start + STRIDE], self.gate)
            yield admitted if is_rough else _noting(admitted, start, self.words)

    def commit(self, n_done: int, n_failed: int, n_bytes: int) -> None:
        self.words[1] = n_done << 42 | n_failed << 24 | n_bytes

    def committed(self) -> tuple[int, int, int]:
        word = self.words[1]
        return word >> 42, word >> 24 & 0x3FFFF, word & 0xFFFFFF
