"""Messages and their payloads on a stream of bytes. Large buffers are never copied on the way out."""

import mmap
import socket
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from farmcore.wire.messages import Buffer, Message, Parts, decode, encode

_SIZES = struct.Struct("<IQ")
LARGE = 1 << 16
MAX_HEADER = 1 << 26
KEPT_BYTES = 16 << 20
type Allocate = Callable[[int, Message], memoryview]


def size_of(parts: Parts) -> int:
    return sum(map(len, parts))


def frame(message: Message, parts: Parts = ()) -> list[Buffer]:
    """The buffers to write for a message: just one, unless the payload is large."""
    header, size = encode(message), size_of(parts)
    head = _SIZES.pack(len(header), size) + header
    return [b"".join((head, *parts))] if size < LARGE else [head, *filter(len, parts)]


def allocate(size: int, message: Message | None = None) -> memoryview:
    """Room for a large payload. Huge pages make filling it several times quicker."""
    if size < 1 << 22:
        return memoryview(bytearray(size))
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Linux alone has them, and not always
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def keep_freed_buffers() -> None:
    """Freeing one large block makes glibc reuse smaller ones, in place of mapping and faulting in each anew."""
    bytes(KEPT_BYTES)


class Outbox:
    """Bytes waiting to be written."""

    def __init__(self) -> None:
        self._buffers: deque[Buffer] = deque()
        self.n_bytes = 0

    def put(self, message: Message, parts: Parts = ()) -> None:
        for buffer in frame(message, parts):
            self._buffers.append(buffer)
            self.n_bytes += len(buffer)

    def take(self, limit: int) -> Buffer:
        """The next bytes: small buffers joined, or a slice of a large one. `limit` is at least 128 kB."""
        buffers = self._buffers
        piece = buffers.popleft()
        if len(piece) > limit:
            view = memoryview(piece)
            buffers.appendleft(view[limit:])
            piece = view[:limit]
        elif buffers and len(piece) < LARGE:
            pieces, size = [piece], len(piece)
            while buffers and size < LARGE > len(buffers[0]):
                size += len(buffers[0])
                pieces.append(buffers.popleft())
            piece = b"".join(pieces)
        self.n_bytes -= len(piece)
        return piece

    def put_back(self, rest: Buffer) -> None:
        """Return what a short write left of the last `take`."""
        self._buffers.appendleft(rest)
        self.n_bytes += len(rest)


class Inbox:
    """Turns bytes back into messages. Raises `ValueError` on bytes that `frame` did not make."""

    def __init__(self, allocate: Allocate = allocate) -> None:
        self._allocate = allocate
        self._start = bytearray()  # of a message, too little to act on
        self._large: tuple[Message, memoryview] | None = None
        self.space = memoryview(b"")
        """The unfilled part of a large payload. Reading straight into it, then `filled`, saves a copy."""

    def filled(self, n_bytes: int) -> list[tuple[Message, Buffer]]:
        self.space = self.space[n_bytes:]
        if self.space or self._large is None:
            return []
        whole, self._large, self.space = self._large, None, memoryview(b"")
        return [whole]

    def read(self, source: socket.socket) -> list[tuple[Message, Buffer]] | None:
        """The messages that one read completes; None at the end of the stream."""
        if self.space:
            n_bytes = source.recv_into(self.space)
            return self.filled(n_bytes) if n_bytes else None
        data = source.recv(1 << 16)
        return self.feed(data) if data else None

    def feed(self, data: Buffer) -> list[tuple[Message, Buffer]]:
        """The messages that these bytes complete."""
        if self._start:
            data, self._start = self._start + data, bytearray()
        view = memoryview(data)
        messages: list[tuple[Message, Buffer]] = []
        while view:
            if self.space:
                n_bytes = min(len(view), len(self.space))
                self.space[:n_bytes] = view[:n_bytes]
                messages += self.filled(n_bytes)
            elif not (n_bytes := self._parse(view, messages)):
                self._start += view
                break
            view = view[n_bytes:]
        return messages

    def _parse(self, view: memoryview, messages: list[tuple[Message, Buffer]]) -> int:
        """Take one message, or the header of a large one. Returns the bytes used: 0 if more are needed."""
        if len(view) < _SIZES.size:
            return 0
        header_size, size = _SIZES.unpack_from(view)
        if header_size > MAX_HEADER:
            raise ValueError(f"a message header of {header_size} bytes: this is not hpcfarm's protocol")
        start: int = _SIZES.size + header_size
        stop: int = start + size if size < LARGE else start
        if len(view) < stop:
            return 0
        message = decode(view[_SIZES.size : start])
        if size < LARGE:
            messages.append((message, bytes(view[start:stop])))
        else:
            self.space = self._allocate(size, message)
            self._large = message, self.space
        return stop
