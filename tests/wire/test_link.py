import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farmcore.wire.channel import MAX_RECORD, NO_HEADER, Channel, admission_token
from farmcore.wire.frames import LARGE, Inbox, frame
from farmcore.wire.link import PIECE, WINDOW_BYTES, Link
from farmcore.wire.messages import Blob, Leave, decode, encode

SECRET = b"s" * 32
SIZES = st.sampled_from([0, 1, 500, LARGE - 1, LARGE, PIECE + 1, 3 * PIECE])
SCRATCH = memoryview(bytearray(MAX_RECORD))


def channels(seed=b"w", secret=SECRET):
    return [Channel(secret, seed * 32, b"m" * 32, is_master=is_master) for is_master in (False, True)]


def seal(channel, body=b"body", header=NO_HEADER):
    return memoryview(bytes(channel.seal(header, body, SCRATCH)))


@settings(max_examples=40)
@given(st.lists(SIZES, max_size=5), st.randoms(use_true_random=True))
def test_messages_come_back_however_the_bytes_are_cut(sizes, rng):
    sent = [(Blob(str(i)), bytes([i]) * size) for i, size in enumerate(sizes)]
    data = b"".join(part for message, payload in sent for part in frame(message, [payload[:3], payload[3:]]))
    inbox, got, at = Inbox(), [], 0
    while at < len(data):
        step = rng.choice([1, 5, 1000, 300_000])
        got += inbox.feed(data[at : at + step])
        at += step
    assert [(message, bytes(payload)) for message, payload in got] == sent


@given(st.binary(max_size=60), st.integers(0, 20), st.integers(0, 255))
def test_the_readers_refuse_garbage_with_a_value_error(garbage, place, byte):
    damaged = bytearray(encode(Leave("a reason that is long enough")))
    damaged[place] = byte
    for read, data in ((decode, garbage), (decode, damaged), (Inbox().feed, garbage)):
        try:
            found = read(data)
        except ValueError:
            continue
        assert found == [] or isinstance(found, Leave)


@settings(max_examples=40)
@given(st.lists(SIZES, min_size=1, max_size=6), st.integers(0, 10**6))
def test_every_message_arrives_once_and_in_order_whenever_connections_drop(sizes, seed):
    rng, links = random.Random(seed), [Link(), Link()]
    sent = [(Blob(str(i)), bytes([i]) * size) for i, size in enumerate(sizes)]
    todo, got, flying, ends = [sent[:], sent[:]], [[], []], [[], []], channels()
    while [len(each) for each in got] != [len(sent)] * 2 or any(link.backlog_bytes for link in links):
        side, luck = rng.randrange(2), rng.random()
        if luck < 0.05:
            flying, ends = [[], []], channels(rng.randbytes(1))
            for link in links:
                link.rewind()
        elif luck < 0.3 and todo[side]:
            message, payload = todo[side].pop(0)
            links[side].send(message, [payload])
        elif luck < 0.5:
            links[side].acknowledge()
            flying[side] += [seal(ends[side], body, header) for header, body in links[side].records()]
        elif flying[side]:
            got[side] += ends[1 - side].receive(flying[side].pop(0), links[1 - side])
    assert [[(message, bytes(payload)) for message, payload in each] for each in got] == [sent, sent]


def test_a_large_payload_goes_in_pieces_within_a_window_behind_urgent_messages():
    sender, receiver = Link(), Link()
    sender.send(Blob("large"), [bytes(50 * PIECE)])
    records = list(sender.records())
    assert max(len(body) for _, body in records) == PIECE
    assert sum(len(body) for _, body in records) <= WINDOW_BYTES + PIECE and not list(sender.records())
    sender.send(Leave("now"), urgent=True)
    assert [m for record in records + list(sender.records()) for m, _ in receiver.receive(*record)] == [
        Leave("now")
    ]


@pytest.mark.parametrize("size", [4, PIECE])
def test_a_record_is_encrypted_and_opens(size):
    worker, master = channels()
    record = seal(worker, b"body" * (size // 4))
    assert b"body" not in bytes(record[:1000]) and master.open(record) == b"body" * (size // 4)
    assert SECRET.hex().encode() not in admission_token(SECRET)


@given(st.integers(0, 36), st.integers(1, 255))
def test_a_changed_record_does_not_open(place, flip):
    worker, master = channels()
    record = bytearray(seal(worker))
    record[place] ^= flip
    with pytest.raises(ValueError, match="authentication"):
        master.open(memoryview(record))


@pytest.mark.parametrize(
    "trick", ["replayed", "reordered", "reflected", "other connection", "other secret", "cut"]
)
def test_a_record_out_of_its_place_does_not_open(trick):
    worker, master = channels()
    first, second = seal(worker), seal(worker)
    if trick == "replayed":
        master.open(first)
    record = {
        "replayed": first,
        "reordered": second,
        "reflected": seal(master),
        "other connection": seal(channels(b"x")[0]),
        "other secret": seal(channels(secret=b"t" * 32)[0]),
        "cut": first[:20],
    }[trick]
    with pytest.raises(ValueError, match="authentication"):
        master.open(record)
