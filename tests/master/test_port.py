"""Bad clients on the port of a farm that the test itself has started."""

import os
import pickle
import selectors
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import zmq
from msgspec.structs import replace

from farmcore import Farm
from farmcore.wire.channel import MAX_RECORD, NO_HEADER, Channel, admission_token
from farmcore.wire.link import Link
from farmcore.wire.messages import PROTOCOL, Emitted, Join, Usage, encode
from farmcore.wire.sockets import RESET
from farmcore.wire.ticket import Ticket
from farmcore.worker.connection import Connection
from tests.support import of_kind, record_events, wait_until

SCRATCH = memoryview(bytearray(MAX_RECORD))


class Client:
    def __init__(self, ticket, password=None):
        self.ticket = ticket
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.plain_username = b"worker"
        self.socket.plain_password = password or admission_token(ticket.secret)
        self.socket.linger, self.socket.rcvtimeo, self.socket.sndtimeo = 0, 30_000, 30_000
        self.socket.reconnect_ivl = -1
        self.monitor = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self.socket.connect(f"tcp://127.0.0.1:{ticket.port}")

    def greet(self, secret=None):
        self.socket.send(ours := os.urandom(32))
        self.channel = Channel(secret or self.ticket.secret, ours, self.socket.recv(), is_master=False)
        join = Join(
            protocol=PROTOCOL, python=sys.version_info[:2], executable="", worker=os.getpid() + id(self)
        )
        self.socket.send(record := self.seal(NO_HEADER, encode(join)))
        return ours, record

    def seal(self, header, body):
        return bytes(self.channel.seal(header, body, SCRATCH))

    def is_reset(self):
        return any(self.socket.recv() == RESET for _ in range(1000))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.disable_monitor()
        self.monitor.close(0)
        self.socket.close(0)


@pytest.fixture
def running(tmp_path):
    """A farm in the middle of a call, which must come through unharmed."""
    with Farm(scheduler="local", cores=1, progress=False) as farm:
        events = record_events(farm)
        future = farm.shell(f"until [ -e {tmp_path}/go ]; do sleep 0.05; done")
        wait_until(future.running)
        yield Ticket.decode(Path(farm.status().folder, "ticket").read_bytes()), events
        (tmp_path / "go").touch()
        assert future.result().ok
        assert not [event for event in of_kind(events, "worker_disconnected") if event.job > 0]


def test_a_local_master_listens_on_loopback_alone(running):
    ticket, _ = running
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == ticket.port] == ["127.0.0.1"]


def test_a_peer_without_the_token_is_not_admitted(running):
    ticket, events = running
    with Client(ticket, password=b"guess") as client:
        assert client.monitor.poll(30_000) and not client.socket.poll(0)
    with socket.create_connection(("127.0.0.1", ticket.port)) as raw:
        raw.sendall(os.urandom(1000))
    assert len(of_kind(events, "worker_joined")) == 1


def test_a_peer_with_the_token_but_the_wrong_key_gets_nothing_and_has_nothing_unpickled(running, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    ticket, events = running
    with Client(ticket) as client:
        client.greet(secret=b"wrong" * 6)
        link = Link()
        link.send(Emitted(1), [pickle.dumps(Marker())])
        client.socket.send(client.seal(*next(link.records())))
        client.socket.send(pickle.dumps(Marker()))
        assert [client.socket.recv() for _ in range(3)] == [RESET] * 3
    assert len(of_kind(events, "worker_joined")) == 1 and not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("trick", ["replayed", "reordered", "garbage", "in parts"])
def test_a_bad_record_spoils_only_its_own_connection(running, trick):
    ticket, events = running
    with Client(ticket) as client:
        client.greet()
        link, records = Link(), []
        for _ in range(2):
            link.send(Usage(1, 1))
            records += [client.seal(*record) for record in link.records()]
        if trick == "in parts":
            client.socket.send_multipart(records)
        for record in {"replayed": records[:1] * 2, "reordered": records[::-1], "garbage": [b"x" * 99]}.get(
            trick, []
        ):
            client.socket.send(record)
        assert client.is_reset()
    wait_until(lambda: of_kind(events, "worker_disconnected"))


def test_a_recorded_handshake_cannot_be_played_again(running):
    ticket, events = running
    with Client(ticket) as first, Client(ticket) as second:
        for record in first.greet():
            second.socket.send(record)
        assert second.is_reset()
        wait_until(lambda: len(of_kind(events, "worker_joined")) == 2)


def test_oversized_messages_and_a_flood_leave_memory_bounded(running):
    ticket, _ = running
    with Client(ticket) as client:
        client.socket.send(bytes(2 * MAX_RECORD))
        assert client.monitor.poll(30_000)
    before = most = psutil.Process().memory_info().rss
    with Client(ticket) as client:
        junk = bytes(1 << 20)
        for _ in range(600):
            client.socket.send(junk, copy=False)
            most = max(most, psutil.Process().memory_info().rss)
        for _ in range(600):
            assert client.socket.recv() == RESET
            most = max(most, psutil.Process().memory_info().rss)
    assert most - before < 250 << 20


def test_a_worker_that_is_suspended_in_mid_turn_has_a_whole_lease_when_it_resumes(running):
    ticket, _ = running
    join, link = Join(protocol=PROTOCOL, python=sys.version_info[:2], executable="", worker=1), Link()

    def is_up(connection, suspended_s=0):
        connection.stir()
        connection.exchange(time.monotonic() - suspended_s)
        return connection.is_up

    with zmq.Context() as context, selectors.DefaultSelector() as selector:

        def connect(link):
            return closing(Connection(context, ticket, join, link, selector, print, time.monotonic()))

        with connect(link) as worker:
            wait_until(lambda: is_up(worker))
            with connect(Link()) as other:  # takes its place, so the master resets the first connection
                wait_until(lambda: is_up(other))
            link.ping()
            wait_until(lambda: not is_up(worker, suspended_s=2 * ticket.lost_after_s))
            wait_until(lambda: is_up(worker))


def start_worker(ticket):
    command = [sys.executable, "-m", "farmcore.worker", "-"]
    worker = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    worker.stdin.write(ticket.encode())
    worker.stdin.flush()
    return worker


def test_a_worker_joins_by_its_second_address(running):
    ticket, events = running
    with start_worker(replace(ticket, addresses=("127.0.0.2", "127.0.0.1"))) as worker:
        wait_until(lambda: len(of_kind(events, "worker_joined")) == 2)
        worker.terminate()
        assert b"tried the master at 127.0.0.2" in worker.communicate()[0] and worker.returncode == 0


def test_a_worker_with_the_wrong_secret_or_no_master_leaves_and_lists_what_it_tried(running):
    ticket, events = running
    wrong = replace(ticket, addresses=("127.0.0.2", "127.0.0.1"), secret=b"wrong" * 6, lost_after_s=1)
    with start_worker(wrong) as worker:
        output = worker.communicate()[0].decode()
    assert worker.returncode == 1 and "Tried 127.0.0.2: no connection; 127.0.0.1: " in output
    assert len(of_kind(events, "worker_joined")) == 1
