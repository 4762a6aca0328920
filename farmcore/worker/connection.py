"""A worker's connection to its master: finding it, keeping the link through drops, and the lease."""

import math
import os
import selectors
import time
from collections.abc import Callable
from contextlib import suppress

import zmq

from farmcore.wire.channel import MAX_RECORD, NO_HEADER, RANDOM_BYTES, Channel, admission_token
from farmcore.wire.link import Link
from farmcore.wire.messages import Buffer, Join, Message, encode
from farmcore.wire.sockets import EVENTS, NOBLOCK, POLLIN, REFUSED, Socket, make_socket, send
from farmcore.wire.ticket import Ticket

_FAILURES = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_CONNECT_MS = 3000
_HANDSHAKE_S = 30
_FIRST_JOIN_S = 60


class CutOff(Exception):
    """The master is out of reach for good, or will not have this worker."""


class Connection:
    """It registers its descriptors with its owner's selector, each with a function to call when it is ready."""

    def __init__(
        self,
        context: zmq.Context[Socket],
        ticket: Ticket,
        join: Join,
        link: Link,
        selector: selectors.BaseSelector,
        log: Callable[[str], None],
        now: float,
    ) -> None:
        self._context, self._ticket, self._join, self._link = context, ticket, join, link
        self._selector, self._log = selector, log
        self._is_quiet = self._is_monitor_quiet = False  # as each descriptor last told
        self._scratch = memoryview(bytearray(MAX_RECORD))
        self._sockets: tuple[Socket, Socket] | None = None  # the connection, and its monitor
        self._channel: Channel | None = None
        self._random = b""
        self._is_up = False
        self._n_failures = self._place = 0
        self._tried: dict[str, str] = {}
        self._lease_ends = (
            now + min(ticket.lost_after_s, _FIRST_JOIN_S) + len(ticket.addresses) * _CONNECT_MS / 1000
        )
        self.due = now
        """When `exchange` wants to be called at the latest."""

    @property
    def is_up(self) -> bool:
        return self._is_up

    def stir(self) -> None:
        self._is_quiet = False

    def stir_monitor(self) -> None:
        self._is_monitor_quiet = False

    def exchange(self, now: float) -> list[tuple[Message, Buffer]]:
        """Send what the link holds, and return what has come. Call it again until nothing has."""
        if self._sockets is None and now >= self.due:
            self._connect(now)
        messages: list[tuple[Message, Buffer]] = []
        if self._sockets:
            try:
                self._transfer(self._sockets[0], messages)
                if not messages:
                    self._check(self._sockets[1], now)
            except (ValueError, zmq.Again) as error:
                self._drop(str(error), now)
        if not self._is_up and now > self._lease_ends:
            tried = "; ".join(f"{address}: {problem}" for address, problem in self._tried.items())
            raise CutOff(f"cannot reach the master on port {self._ticket.port}. Tried {tried}")
        return messages

    def _connect(self, now: float) -> None:
        address = self._join.address = self._ticket.addresses[self._place]
        socket = make_socket(self._context, zmq.DEALER, self._ticket.lost_after_s)
        socket.plain_username, socket.plain_password = b"worker", admission_token(self._ticket.secret)
        socket.reconnect_ivl, socket.connect_timeout, socket.ipv6 = -1, _CONNECT_MS, ":" in address
        monitor = socket.get_monitor_socket(_FAILURES, f"inproc://monitor-{os.urandom(8).hex()}")
        self._sockets, self._channel, self._random = (socket, monitor), None, os.urandom(RANDOM_BYTES)
        self._selector.register(socket.fileno(), selectors.EVENT_READ, self.stir)
        self._selector.register(monitor.fileno(), selectors.EVENT_READ, self.stir_monitor)
        self._is_quiet = self._is_monitor_quiet = False
        self.due = min(now + _HANDSHAKE_S, self._lease_ends)
        self._tried.setdefault(address, "no answer")
        with suppress(zmq.ZMQError):  # the monitor or the deadline will tell
            socket.connect(f"tcp://{f'[{address}]' if ':' in address else address}:{self._ticket.port}")
            socket.send(self._random, NOBLOCK)

    def _transfer(self, socket: Socket, messages: list[tuple[Message, Buffer]]) -> None:
        while True:
            if self._is_up and self._channel:
                for header, body in self._link.records():
                    self._is_quiet = False  # any use of the socket may swallow its descriptor's signal
                    send(socket, self._channel.seal(header, body, self._scratch), NOBLOCK)
            if messages or self._is_quiet:
                return
            if not socket.get(EVENTS) & POLLIN:  # type: ignore[operator]
                self._is_quiet = True
                return
            record = socket.recv(NOBLOCK, copy=False).buffer
            if self._channel is None:
                self._introduce(socket, bytes(record))
            elif record[:1] == REFUSED:
                raise CutOff(f"the master refused this worker: {bytes(self._channel.open(record)).decode()}")
            else:
                messages += self._channel.receive(record, self._link)
                if not self._is_up:
                    self._log(f"connected to the master at {self._join.address}:{self._ticket.port}")
                    self._is_up = self._join.is_back = True
                    self._n_failures, self._tried, self.due = 0, {}, math.inf
                    self._link.rewind()

    def _introduce(self, socket: Socket, master_random: bytes) -> None:
        self._channel = Channel(self._ticket.secret, self._random, master_random, is_master=False)
        socket.send(self._channel.seal(NO_HEADER, encode(self._join), self._scratch), NOBLOCK)

    def _check(self, monitor: Socket, now: float) -> None:
        self._is_monitor_quiet = self._is_monitor_quiet or not monitor.get(EVENTS) & POLLIN  # type: ignore[operator]
        if not self._is_monitor_quiet:
            event = int.from_bytes(monitor.recv_multipart()[0][:2], "little")
            problems = {
                zmq.EVENT_CLOSED: "no connection",
                zmq.EVENT_DISCONNECTED: "the connection was closed",
            }
            self._drop(problems.get(event, "not admitted: this is another farm's port"), now)  # type: ignore[call-overload]
        elif self.due < now <= self._lease_ends:
            self._drop("no answer", now)

    def _drop(self, problem: str, now: float) -> None:
        """Give up this socket. A dropped address is tried again first, a failed one last."""
        self.close()
        self._tried[self._join.address] = problem
        if self._is_up:
            self._log(f"lost the master ({problem}); trying again for {self._ticket.lost_after_s:g} s")
            self._is_up, self.due = False, now
            # Not from `now`: the job may have been suspended since that was read.
            self._lease_ends = time.monotonic() + self._ticket.lost_after_s
            return
        n_addresses = len(self._ticket.addresses)
        self._n_failures += 1
        self._place = (self._place + 1) % n_addresses
        if self._n_failures <= n_addresses:
            self._log(f"tried the master at {self._join.address}:{self._ticket.port}: {problem}")
        n_rounds, rest = divmod(self._n_failures, n_addresses)
        pause = 0 if rest else min(0.05 * 2 ** min(n_rounds, 7), self._ticket.lost_after_s / 10)
        self.due = now + pause

    def close(self) -> None:
        if self._sockets:
            for socket in self._sockets:
                self._selector.unregister(socket.fileno())
            self._sockets[0].disable_monitor()
            for socket in self._sockets:
                socket.close(0)
            self._sockets = None
