import gc

import pytest

from farmcore import current_call
from farmcore.resources import Shape
from farmcore.wire.messages import STRIDE, Run, Spec
from farmcore.wire.outcomes import read_outcomes
from farmcore.wire.shipping import ChunkPacker, freeze
from farmcore.worker import call
from farmcore.worker.board import Board
from farmcore.worker.harvest import Harvest
from farmcore.worker.runner import Runner


class Line(list):
    def send(self, message, parts=()):
        self.append((message, b"".join(parts)))


def run_chunk(fn, count, board, is_rough):
    """The values that come back."""
    line = Line()
    runner = Runner(board, line, is_slot=False)
    runner.specs[1] = Spec(label="fn", needs=Shape(), job=Shape(), function="fn")
    runner.blobs["fn"] = freeze(fn, {}).whole
    payload = b"".join(ChunkPacker().pack((range(count), None, range(count))))
    runner.run(Run(1, 1, 1, count, 600, -1, None, 0, is_rough), payload)
    values = read_outcomes(b"".join(payload for _, payload in line), 0, count).values
    assert line[-1][0].stop == len(values)
    return values


@pytest.fixture
def board(monkeypatch):
    monkeypatch.setattr(call, "scene", None)
    board = Board()
    board.reset()
    return board


@pytest.mark.parametrize("is_rough", [False, True])
def test_a_chunk_ends_at_the_first_closed_place_of_a_half_closed_gate(board, is_rough):
    board.gate[10:] = bytes(STRIDE - 10)
    assert run_chunk(abs, 1000, board, is_rough) == list(range(1 + 10))


@pytest.mark.parametrize(("count", "is_rough"), [(200, False), (1000, False), (1000, True)])
def test_a_call_knows_its_index_and_the_board_is_at_most_a_stride_behind(board, count, is_rough):
    seen = run_chunk(lambda _: (current_call().index, call.scene.words[0]), count, board, is_rough)
    assert [index for index, _ in seen] == list(range(count))
    assert max(index - noted for index, noted in seen) == (STRIDE - 1 if is_rough else 0)


def test_a_chunks_results_are_freed_without_the_collector(board):
    def count():
        return sum(type(each) is Harvest for each in gc.get_objects())

    gc.disable()
    try:
        before = count()
        assert run_chunk(lambda i: [i], 1000, board, False) == [[i] for i in range(1000)]
        assert count() <= before
    finally:
        gc.enable()
