import errno
import fcntl
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from farmcore import CheckpointError, FarmWarning
from farmcore.runs.journal import FIRST_LINE, Journal, Record, Scan

TAG = bytes(16)
payloads = st.lists(st.binary(max_size=60) | st.just(b"\xf7HF1" * 3) | st.just(b"x" * 5000), min_size=1)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda fd: None)
        yield tmp_path_factory.mktemp("journal") / "file"


def write(path, items, end=0):
    """Returns where each record starts and ends."""
    journal, spans = Journal(path), []
    journal.start(end)
    for item in items:
        start = path.stat().st_size
        journal.append(Record(b"C", TAG, item))
        spans.append((start, path.stat().st_size))
    journal.close()
    return spans


def read(path):
    return [record.payload for record in Scan(path)]


@given(payloads, st.data())
def test_a_cut_file_keeps_its_whole_records_and_takes_more(path, items, data):
    spans = write(path, items)
    cut = data.draw(st.integers(0, spans[-1][1]))
    os.truncate(path, cut)
    whole = [item for item, (_, end) in zip(items, spans, strict=True) if end <= cut]
    scan = Scan(path)
    assert [record.payload for record in scan] == whole
    write(path, [b"more"], scan.end)
    scan = Scan(path)
    assert [record.payload for record in scan] == [*whole, b"more"]
    assert scan.damaged_bytes == 0


@given(payloads, st.binary(min_size=1) | st.integers(1, 9000).map(bytes), st.data())
def test_damage_costs_exactly_the_records_that_it_hits(path, items, junk, data):
    spans = write(path, items)
    before = path.read_bytes()
    at = data.draw(st.integers(len(FIRST_LINE), len(before) - 1))
    after = (before[:at] + junk + before[at + len(junk) :])[: len(before)]
    path.write_bytes(after)
    hit = [(a, b) for a, b in spans if before[a:b] != after[a:b]]
    scan = Scan(path)
    assert [r.payload for r in scan] == [i for i, span in zip(items, spans, strict=True) if span not in hit]
    assert scan.damaged_bytes == sum(b - a for a, b in hit)


@given(st.binary())
def test_garbage_is_never_a_record(path, junk):
    path.write_bytes(FIRST_LINE + junk)
    assert read(path) == []


def test_a_journal_inside_a_damaged_record_is_not_read(path):
    write(path, [b"inner"])
    spans = write(path, [path.read_bytes(), b"outer"])
    with open(path, "r+b") as file:
        file.write(bytes(spans[0][0] + 8))
    assert read(path) == [b"outer"]


def test_another_format_is_named(path):
    path.write_bytes(b"hpcfarm checkpoint 2\nanything")
    with pytest.raises(CheckpointError, match="has format 2"):
        read(path)


def test_without_locks_a_second_writer_stops_the_first(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "not implemented")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.warns(FarmWarning, match="has no locks"):
        first = Journal(tmp_path / "file")
        first.start(0)
        write(first.path, [b"second"])
    with pytest.raises(CheckpointError, match="Another run"):
        first.append(Record(b"C", TAG, b"first"))
    first.close()
    assert read(first.path) == [b"second"]
