"""The master's one socket: admitting peers, their handshakes, and a link for each worker.

A connection says its random and gets ours. Its first sealed record is a `Join`; all later ones belong to that
worker's link. A record that does not open spoils its own connection and nothing else.
"""

import hmac
import os
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
import zmq

from farmcore.wire.channel import MAX_RECORD, RANDOM_BYTES, Channel, admission_token
from farmcore.wire.link import HEADER, Link
from farmcore.wire.messages import Buffer, Join, Message, Parts
from farmcore.wire.sockets import EVENTS, NOBLOCK, POLLIN, REFUSED, RESET, SNDMORE, Socket, make_socket, send

_MOST_HANDSHAKES = 8192
_MOST_RECORDS = 256
"""Read in one go, so that a flood holds up nothing else."""


@dataclass(slots=True, eq=False)
class _Session:
    worker: int
    link: Link = field(default_factory=Link)
    connection: tuple[bytes, Channel] | None = None


class Port:
    def __init__(
        self,
        context: zmq.Context[Socket],
        secret: bytes,
        lost_after_s: float,
        *,
        on_join: Callable[[Join], str],
        on_message: Callable[[int, Message, Buffer], None],
        on_cut: Callable[[int], None],
    ) -> None:
        """`on_join` returns why the worker is refused, if it is."""
        self._secret, self._token = secret, admission_token(secret)
        self._on_join, self._on_message, self._on_cut = on_join, on_message, on_cut
        self.gate = context.socket(zmq.REP)
        self.gate.bind("inproc://zeromq.zap.01")
        self.router = make_socket(context, zmq.ROUTER, lost_after_s)
        self.router.plain_server = self.router.router_mandatory = True
        self.router.backlog = 4096
        self._scratch = memoryview(bytearray(MAX_RECORD))
        self._is_quiet = False
        self._handshakes: dict[bytes, Channel] = {}
        self._connected: dict[bytes, _Session] = {}
        self._sessions: dict[int, _Session] = {}
        self._stirred: dict[_Session, None] = {}

    def admit(self) -> None:
        """Answer ZeroMQ's questions about new peers, so that it buffers nothing from strangers."""
        while self.gate.get(EVENTS) & POLLIN:  # type: ignore[operator]
            version, request, *_, password = self.gate.recv_multipart()
            code = b"200" if hmac.compare_digest(password, self._token) else b"400"
            self.gate.send_multipart([version, request, code, b"", b"", b""])

    def stir(self) -> None:
        """The socket's descriptor is readable."""
        self._is_quiet = False

    def has_input(self) -> bool:
        """The descriptor signals only changes, and any use of the socket may swallow one: ask before waiting."""
        self._is_quiet = self._is_quiet or not self.router.get(EVENTS) & POLLIN  # type: ignore[operator]
        return not self._is_quiet

    def receive(self) -> None:
        router = self.router
        for _ in range(_MOST_RECORDS):
            identity, frame = router.recv(NOBLOCK), router.recv(NOBLOCK, copy=False)
            record = frame.buffer
            while frame.more:  # no worker sends that, and what follows may be endless
                frame, record = router.recv(NOBLOCK, copy=False), memoryview(b"")
            session = self._connected.get(identity)
            try:
                if session is None or session.connection is None:
                    self._shake_hands(identity, record)
                    messages = []
                else:
                    messages = session.connection[1].receive(record, session.link)
                    self._stirred[session] = None
            except ValueError:
                messages = []
                self._write(identity, RESET)
                if session:
                    self._cut(session)
            for message, payload in messages:
                assert session
                self._on_message(session.worker, message, payload)
            if not self.has_input():
                return

    def _shake_hands(self, identity: bytes, record: memoryview) -> None:
        channel = self._handshakes.pop(identity, None)
        if channel is None:
            if len(record) != RANDOM_BYTES:
                raise ValueError("not a handshake")
            if len(self._handshakes) >= _MOST_HANDSHAKES:
                del self._handshakes[next(iter(self._handshakes))]
            ours = os.urandom(RANDOM_BYTES)
            self._handshakes[identity] = Channel(self._secret, bytes(record), ours, is_master=True)
            self._write(identity, ours)
            return
        join = msgspec.msgpack.decode(channel.open(record), type=Join)
        if refusal := self._on_join(join):
            self._write(identity, channel.seal(REFUSED * HEADER.size, refusal.encode(), self._scratch))
            return
        session = self._sessions.setdefault(join.worker, _Session(join.worker))
        if session.connection:
            del self._connected[session.connection[0]]
        session.connection, self._connected[identity] = (identity, channel), session
        session.link.rewind()
        self._stirred[session] = None

    def _write(self, identity: bytes, record: Buffer) -> bool:
        self._is_quiet = False
        try:
            send(self.router, identity, SNDMORE | NOBLOCK)
            send(self.router, record, NOBLOCK)
        except zmq.ZMQError:
            return False
        return True

    def _cut(self, session: _Session) -> None:
        if session.connection:
            del self._connected[session.connection[0]]
            session.connection = None
            self._on_cut(session.worker)

    def send(self, worker: int, message: Message, parts: Parts, is_urgent: bool) -> None:
        if session := self._sessions.get(worker):
            session.link.send(message, parts, urgent=is_urgent)
            self._stirred[session] = None

    def flush(self) -> None:
        while self._stirred:
            self._flush(self._stirred.popitem()[0])

    def _flush(self, session: _Session) -> None:
        if session.connection:
            identity, channel = session.connection
            for header, body in session.link.records():
                if not self._write(identity, channel.seal(header, body, self._scratch)):
                    return self._cut(session)

    def ping(self) -> None:
        """Acknowledge what has come. The write fails once ZeroMQ's heartbeats have found a connection dead."""
        for session in self._connected.values():
            session.link.ping()
            self._stirred[session] = None

    def forget(self, worker: int) -> None:
        if session := self._sessions.pop(worker, None):
            session.link.ping()
            self._flush(session)
            if session.connection:
                identity, channel = session.connection
                del self._connected[identity]
                self._write(
                    identity, channel.seal(REFUSED * HEADER.size, b"it has been given up", self._scratch)
                )
                session.connection = None

    def close(self) -> None:
        self.gate.close(0)
        self.router.close(100)
