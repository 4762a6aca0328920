import os
import random

import pytest

from farmcore.remote.session import Farewell, Session
from farmcore.wire.messages import Blob


class Wire:
    """Two sessions, and the pipes between them."""

    def __init__(self):
        self.near, self.far = Session(), Session(farewell=b"0123456789abcdef")
        self.pipes = []
        self.renew()

    def renew(self):
        self.cut()
        self.pipes = [*os.pipe(), *os.pipe()]
        self.near.attach(self.pipes[0], self.pipes[3])
        self.far.attach(self.pipes[2], self.pipes[1])

    def cut(self):
        self.near.detach()
        self.far.detach()
        for pipe in self.pipes:
            os.close(pipe)


@pytest.fixture
def wire():
    wire = Wire()
    yield wire
    wire.cut()
    wire.near.close()
    wire.far.close()


@pytest.mark.parametrize("seed", range(3))
def test_every_message_arrives_once_and_in_order_however_often_the_pipes_break(wire, seed):
    rng = random.Random(seed)
    sent = [(Blob(str(i)), rng.randbytes(rng.choice([0, 10, 5000, 70_000, 1_500_000]))) for i in range(40)]
    arrived = {wire.near: [], wire.far: []}
    for message, payload in sent:
        for session in arrived:
            session.send(message, [payload])
    while min(map(len, arrived.values())) < len(sent):
        if rng.random() < 0.02:
            wire.renew()
        session = rng.choice(list(arrived))
        arrived[session] += [(message, bytes(payload)) for message, payload in session.step(0)]
    assert arrived[wire.near] == arrived[wire.far] == sent


def test_a_farewell_is_heard_in_the_middle_of_a_record_and_in_pieces(wire):
    wire.near.send(Blob("cut short"), [bytes(1 << 20)])
    wire.near.step(0)
    assert wire.far.step(0) == []
    os.write(wire.pipes[3], b"01234567")
    assert wire.far.step(0) == []
    os.write(wire.pipes[3], b"89abcdef")
    with pytest.raises(Farewell):
        wire.far.step(0)


def test_foreign_output_is_named(wire):
    os.write(wire.pipes[1], b"Broadcast message from root: going down now")
    with pytest.raises(ValueError, match="wrote into the SSH connection"):
        wire.near.step(0)
