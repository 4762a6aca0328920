import pytest

from farmcore.resources import Shape
from farmcore.wire.messages import Run, Spec
from farmcore.wire.outcomes import read_outcomes
from farmcore.wire.shipping import ChunkPacker, freeze
from farmcore.worker import call
from farmcore.worker.board import Board
from farmcore.worker.runner import Runner


class Line(list):
    def send(self, message, parts=()):
        self.append((message, b"".join(parts)))


@pytest.mark.parametrize("count", [200, 1000], ids=["careful", "tight"])
def test_a_chunk_ends_at_the_first_closed_place_of_a_half_closed_gate(count, monkeypatch):
    monkeypatch.setattr(call, "scene", None)
    board, line = Board(), Line()
    runner = Runner(board, line, is_slot=False)
    runner.specs[1] = Spec(label="abs", needs=Shape(), job=Shape(), function="abs")
    runner.blobs["abs"] = freeze(abs, {}).whole
    board.reset(count)
    board.close_gate(100, 150)
    runner.run(
        Run(1, 1, 1, count, 0, -1, None, 0), b"".join(ChunkPacker().pack((range(count), None, range(count))))
    )
    assert line[-1][0].stop == 100
    assert read_outcomes(b"".join(payload for _, payload in line), 0, count).values == list(range(100))
