import contextlib
import errno
import os
import resource
import subprocess
import sys
import threading

import pytest

import farmcore
from farmcore import CheckpointError, FarmWarning
from farmcore.runs.checkpoint import Checkpoint

pytestmark = pytest.mark.filterwarnings("error::farmcore.FarmWarning")
IDENTITY = {"code": abs, "inputs": [range(6)], "common data": {"model": 1, "k": 2}, "seed": None}
OTHER = {**IDENTITY, "common data": {"model": 5, "k": 2}, "seed": 3}
CHUNKS = [(range(2), ["a", "b"], None), ([5, 2], ["f", "c"], None), ([3], ["half"], [4])]


def opened(path, identity=IDENTITY, if_changed="error", n_calls=6):
    return contextlib.closing(Checkpoint(path, n_calls, identity, if_changed))


def loaded(path, *args, **kwargs):
    with opened(path, *args, **kwargs) as checkpoint:
        return list(checkpoint.load())


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "new folder" / "run.ckpt"
    with opened(path) as checkpoint:
        for chunk in CHUNKS:
            checkpoint.append(*chunk)
    return path


def test_chunks_come_back_in_order(path):
    assert loaded(path) == CHUNKS
    assert path.stat().st_mode & 0o077 == 0


def test_a_checkpoint_that_is_no_path_is_refused():
    with pytest.raises(TypeError, match="checkpoint=True must be the path"):
        opened(True)


def test_it_can_be_read_while_a_run_holds_it(path):
    with opened(path):
        results = farmcore.read_checkpoint(path)
    assert list(results) == ["a", "b", "c", farmcore.NOT_RUN, farmcore.NOT_RUN, "f"]
    assert (results.summary.n_calls, results.summary.n_not_run) == (6, 2)


def test_a_different_run_is_told_what_differs_and_changes_nothing(path):
    before = path.read_bytes()
    with pytest.raises(CheckpointError) as caught:
        loaded(path, OTHER, n_calls=7)
    assert "the number of calls (6 then, 7 now); common data (model); seed." in str(caught.value)
    assert 'if_changed="keep"' in str(caught.value) and "run.ckpt.1" in str(caught.value)
    assert path.read_bytes() == before


def test_keep_adopts_the_results_that_fit(path):
    kept = [CHUNKS[0], ([2], ["c"], None), CHUNKS[2]]
    assert loaded(path, OTHER, "keep", n_calls=4) == kept
    assert loaded(path, OTHER, n_calls=4) == kept
    assert len(farmcore.read_checkpoint(path)) == 4
    with pytest.raises(CheckpointError, match="different run"):
        loaded(path)


def test_restart_makes_numbered_backups_only_of_a_different_run(path):
    assert loaded(path, IDENTITY, "restart") == CHUNKS
    path.with_name("run.ckpt.1").write_text("earlier")
    with pytest.warns(FarmWarning, match="kept as run.ckpt.2"):
        assert loaded(path, OTHER, "restart") == []
    assert path.with_name("run.ckpt.1").read_text() == "earlier"
    assert loaded(path.with_name("run.ckpt.2")) == CHUNKS


def test_a_checkpoint_without_results_suits_any_run(tmp_path):
    assert loaded(tmp_path / "c") == loaded(tmp_path / "c", OTHER) == []


def test_a_torn_end_is_reported_once(path):
    os.truncate(path, path.stat().st_size - 3)
    with pytest.warns(FarmWarning, match="damaged"):
        assert loaded(path) == CHUNKS[:2]
    assert loaded(path) == CHUNKS[:2]


def test_a_zeroed_start_loses_no_result_and_lets_no_other_run_in(path):
    with open(path, "r+b") as file:
        file.write(bytes(100))
    with pytest.raises(CheckpointError, match="different run"):
        loaded(path, OTHER)
    with pytest.warns(FarmWarning, match="damaged"):
        assert loaded(path) == CHUNKS


@pytest.mark.parametrize("if_changed", ["error", "keep", "restart"])
@pytest.mark.parametrize("content", [b"a,b\n1,2\n", bytes(99) + b"data"])
def test_another_kind_of_file_is_left_alone(tmp_path, content, if_changed):
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(CheckpointError, match="not an hpcfarm checkpoint"):
        loaded(tmp_path / "data", IDENTITY, if_changed)
    assert (tmp_path / "data").read_bytes() == content


def test_bad_arguments_are_explained(tmp_path):
    with pytest.raises(CheckpointError, match="Is a directory"):
        loaded(tmp_path)
    with pytest.raises(CheckpointError, match="No such file"):
        farmcore.read_checkpoint(tmp_path / "absent")
    with pytest.raises(ValueError, match="if_changed='yes'"):
        loaded(tmp_path / "c", IDENTITY, "yes")


def test_a_full_disk_or_an_unpicklable_result_damages_nothing(path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with opened(path) as checkpoint:
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
        try:
            with pytest.raises(CheckpointError, match=r"Cannot write .* make room"):
                checkpoint.append([4], [bytes(2 * 10**6)])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        with pytest.raises(CheckpointError, match="cannot be pickled"):
            checkpoint.append([4], [threading.Lock()])
        checkpoint.append([4], ["e"])
    assert loaded(path) == [*CHUNKS, ([4], ["e"], None)]


def test_a_quota_that_shows_only_on_flushing_is_reported(path, monkeypatch):
    def refuse(fd):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="quota"):
        patch.setattr(os, "fsync", refuse)
        loaded(path)
    assert loaded(path) == CHUNKS


HOLDER = """
import os, sys
from farmcore.runs.checkpoint import Checkpoint
checkpoint = Checkpoint(sys.argv[1], 6, {}, "error")
checkpoint.append([0], ["kept"])
if os.fork() == 0:
    print("ready", flush=True)
sys.stdin.read()
"""


def test_the_lock_holds_until_its_owner_is_killed_even_if_a_fork_lives_on(tmp_path):
    path = tmp_path / "c"
    command = [sys.executable, "-c", HOLDER, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n"
        with pytest.raises(CheckpointError, match="Another run is using"):
            loaded(path, OTHER, "restart")
        holder.kill()
        holder.wait()
        with opened(path, {}) as checkpoint:
            assert list(checkpoint.load()) == [([0], ["kept"], None)]
            with pytest.raises(CheckpointError, match="Another run is using"):
                loaded(path, {})


CLASSES = """
import dataclasses, enum, sys
from farmcore.runs.checkpoint import Checkpoint

class Kind(enum.Enum):
    GOOD = 1

@dataclasses.dataclass
class Fit:
    x: int
    kind: Kind = Kind.GOOD
    def double(self): return 2 * self.x

def main():
    @dataclasses.dataclass
    class Local:
        x: int
    def fit(x): return Fit(x), Local(x)
    checkpoint = Checkpoint(sys.argv[1], 2, {"code": fit}, "error")
    print([values == [fit(indices[0])] for indices, values, _ in checkpoint.load()])
    checkpoint.append([int(sys.argv[2])], [fit(int(sys.argv[2]))])
main()
"""


def test_classes_of_a_script_are_its_own_on_resuming_and_readable_without_it(tmp_path):
    command = [sys.executable, "-c", CLASSES, tmp_path / "c"]
    assert [subprocess.check_output([*command, n]) for n in "01"] == [b"[]\n", b"[True]\n"]
    (first, _), (second, local) = farmcore.read_checkpoint(tmp_path / "c")
    assert (second.double(), second.kind.name, local.x) == (2, "GOOD", 1)
    assert type(first) is type(second)


def test_results_whose_module_is_gone_are_run_again_or_explained(path, monkeypatch):
    module = type(sys)("vanishing")
    exec("class Result: pass", vars(module))
    with monkeypatch.context() as patch, opened(path) as checkpoint:
        patch.setitem(sys.modules, "vanishing", module)
        checkpoint.append([4], [module.Result()])
    with pytest.warns(FarmWarning, match="run again.*vanishing"):
        assert loaded(path) == CHUNKS
    with pytest.raises(CheckpointError, match="vanishing"):
        farmcore.read_checkpoint(path)
