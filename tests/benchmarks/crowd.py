"""Many workers in one process. They speak the real protocol, and sleep in place of running calls."""

import heapq
import itertools
import os
import pickle
import selectors
import sys
import time
from collections import deque
from pathlib import Path

import zmq

from farmcore.wire import messages as m
from farmcore.wire.link import Link
from farmcore.wire.outcomes import ENTRY, VALUES
from farmcore.wire.pickling import unpack
from farmcore.wire.ticket import Ticket
from farmcore.worker.connection import Connection, CutOff


class Sleeper:
    """One slot. Each call's argument is its length in seconds, and it returns when it began and ended."""

    def __init__(self, context, ticket, selector, alarms):
        self.link, self.alarms, self.chunks = Link(), alarms, deque()
        worker = int.from_bytes(os.urandom(7))
        join = m.Join(protocol=m.PROTOCOL, python=sys.version_info[:2], executable="", worker=worker, cores=1)
        self.connection = Connection(
            context, ticket, join, self.link, selector, lambda _: None, time.monotonic()
        )

    def exchange(self):
        while messages := self.connection.exchange(time.monotonic()):
            for message, payload in messages:
                if isinstance(message, m.Run):
                    self.chunks.append((message, unpack(payload)[1][2]))
                    if len(self.chunks) == 1:
                        self.begin()
                elif isinstance(message, m.Leave):
                    self.link.send(m.Left(message.reason))
            self.link.acknowledge()

    def begin(self):
        began = time.monotonic()
        heapq.heappush(self.alarms, (began + sum(self.chunks[0][1]), id(self), self, began))

    def finish(self, began):
        order, naps = self.chunks.popleft()
        data = pickle.dumps(list(itertools.pairwise(itertools.accumulate(naps, initial=began))))
        self.link.send(
            m.Done(order.chunk, 0, len(naps), 0, sum(naps), True), [ENTRY.pack(VALUES, 0, len(data)), data]
        )
        if self.chunks:
            self.begin()
        self.exchange()


def main(ticket_path, n_workers):
    context, selector, alarms = zmq.Context(), selectors.DefaultSelector(), []
    context.max_sockets = 4 * n_workers + 10
    ticket = Ticket.decode(Path(ticket_path).read_bytes())
    sleepers = [Sleeper(context, ticket, selector, alarms) for _ in range(n_workers)]
    owners = {sleeper.connection: sleeper for sleeper in sleepers}
    try:
        while True:
            for sleeper in sleepers:
                if time.monotonic() >= sleeper.connection.due:
                    sleeper.exchange()
            for key, _ in selector.select(min(0.05, alarms[0][0] - time.monotonic()) if alarms else 0.05):
                key.data()
                owners[key.data.__self__].exchange()
            while alarms and alarms[0][0] <= time.monotonic():
                *_, sleeper, began = heapq.heappop(alarms)
                sleeper.finish(began)
    except CutOff:
        os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
