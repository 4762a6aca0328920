"""A session that outlives its connections: every message arrives once and in order, without I/O of its own.

Each side cuts its outgoing bytes into numbered records of at most `PIECE` bytes, and keeps them until the other
side acknowledges them. After a reconnect, `rewind` sends all that are unacknowledged again, and the receiver
drops those it has. A window bounds what is in flight, so an urgent message waits for no large payload.
"""

import struct
from collections import deque
from collections.abc import Iterator

from farmcore.wire.frames import Allocate, Inbox, Outbox, allocate, frame
from farmcore.wire.messages import Buffer, Message, Parts

PIECE = 1 << 20
WINDOW_BYTES = 8 * PIECE
WINDOW_RECORDS = 64
HEADER = struct.Struct("<BQQ")
"""Kind, the record's number, and how many records its sender has received."""
_ACK, _DATA, _URGENT = range(3)


class Link:
    def __init__(self, allocate: Allocate = allocate) -> None:
        self._outbox = Outbox()
        self._urgent: deque[Buffer] = deque()
        self._kept: deque[tuple[int, Buffer]] = deque()
        self._kept_bytes = 0
        self._n_acknowledged = 0
        self._n_sent = 0
        self._inbox = Inbox(allocate)
        self._n_received = 0
        self._owed = 0.0  # what has arrived since our last record, as a share of the window

    @property
    def backlog_bytes(self) -> int:
        """Sent here, and not yet known to have arrived."""
        return self._outbox.n_bytes + self._kept_bytes

    def send(self, message: Message, parts: Parts = (), *, urgent: bool = False) -> None:
        """An urgent message that overtakes others also arrives a second time, in its turn."""
        if urgent and self._outbox.n_bytes:
            self._urgent.extend(frame(message))
        self._outbox.put(message, parts)

    def rewind(self) -> None:
        """A new connection is up."""
        self._n_sent = self._n_acknowledged
        self.ping()

    def ping(self) -> None:
        """Make `records` yield at least an acknowledgement."""
        self._owed = 1

    def acknowledge(self) -> None:
        """Make `records` acknowledge whatever has arrived, however little."""
        if self._owed:
            self.ping()

    def records(self) -> Iterator[tuple[bytes, Buffer]]:
        """Header and body of each record that may be written now."""
        kept = self._kept
        while (place := self._n_sent - self._n_acknowledged) < len(kept) or (
            self._outbox.n_bytes and self._cut()
        ):
            kind, body = kept[place]
            self._n_sent += 1
            self._owed = 0
            yield HEADER.pack(kind, self._n_sent, self._n_received), body
        if self._owed >= 0.25:
            self._owed = 0
            yield HEADER.pack(_ACK, 0, self._n_received), b""

    def _cut(self) -> bool:
        """An urgent message is in the outbox as well, so that is never empty before it has been cut."""
        if self._urgent and len(self._kept) < WINDOW_RECORDS + 16:
            record = _URGENT, self._urgent.popleft()
        elif len(self._kept) < WINDOW_RECORDS and self._kept_bytes < WINDOW_BYTES:
            record = _DATA, self._outbox.take(PIECE)
        else:
            return False
        self._kept.append(record)
        self._kept_bytes += len(record[1])
        return True

    def space(self, header: Buffer, size: int) -> memoryview | None:
        """Where this record's body belongs, if it can be put there directly; then pass that to `receive`."""
        if 0 < size <= len(self._inbox.space) and HEADER.unpack(header)[:2] == (_DATA, self._n_received + 1):
            return self._inbox.space[:size]
        return None

    def receive(
        self, header: Buffer, body: Buffer, *, in_place: bool = False
    ) -> list[tuple[Message, Buffer]]:
        """The messages that this record completes. Raises `ValueError` if the record breaks the rules."""
        kind, number, n_acknowledged = HEADER.unpack(header)
        if number > self._n_received + 1 or n_acknowledged > self._n_acknowledged + len(self._kept):
            raise ValueError(f"record {number} arrived after record {self._n_received}")
        while self._n_acknowledged < n_acknowledged:
            self._n_acknowledged += 1
            self._kept_bytes -= len(self._kept.popleft()[1])
        self._n_sent = max(self._n_sent, self._n_acknowledged)
        if number <= self._n_received:
            return []
        self._n_received = number
        self._owed += max(1 / WINDOW_RECORDS, len(body) / WINDOW_BYTES)
        if kind == _URGENT:
            return Inbox().feed(body)
        return self._inbox.filled(len(body)) if in_place else self._inbox.feed(body)
