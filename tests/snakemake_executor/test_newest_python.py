"""Forked jobs of Snakefiles that use what recent Pythons have added or changed."""

import os
import sys

import pytest


@pytest.mark.parametrize(
    ("top", "expected"),
    [
        ("X = len(list(Path().glob('said/*')))", ["0", "1", "2"]),
        ("class Disk:\n    look = os.access\nX = Disk().look('said/1', 0)", ["False", "False", "True"]),
        (
            "from concurrent import interpreters\nother = interpreters.create()\n"
            "X = other.call(os.path.exists, 'said/1')\nother.close()",
            ["False", "False", "True"],
        ),
    ],
)
def test_what_the_top_level_reads_is_current(run_jobs, top, expected):
    assert run_jobs(top, "X")[0] == expected


def test_an_import_and_its_use_on_one_line_are_seen(run_jobs):
    said, _ = run_jobs("def name():\n    import uuid as u; return u.uuid7()\nNAME = name()", "NAME")
    assert len(set(said)) == 3


def test_a_job_ends_as_python_would(run_jobs, tmp_path):
    """It waits for its processes, removes its fork server's folder, and can log any file's name."""
    (tmp_path / "own.py").write_text("import os, time\ndef late(path): time.sleep(0.2); os.mkdir(path)")
    top = "import multiprocessing.util, own"
    said = "print('\\udcff', file=sys.stderr) or multiprocessing.Process(target=own.late, args=[output[0] + '.late'])"
    folders, _ = run_jobs(top, f"{said}.start() or multiprocessing.util.get_temp_dir()")
    assert len(list(tmp_path.glob("said/*.late"))) == 3
    assert not any(map(os.path.exists, folders))


@pytest.mark.skipif(sys.version_info < (3, 15), reason="new in Python 3.15")
@pytest.mark.parametrize(
    ("top", "said", "n_parses"),
    [
        ("lazy import own, h5py\ndef read(): return own.NOTE\ndef other(): return h5py", "read()", 1),
        ("lazy from own import NOTE\nX = NOTE", "X", 3),
    ],
)
def test_a_lazy_import_happens_in_each_job_or_is_watched(run_jobs, tmp_path, top, said, n_parses):
    (tmp_path / "own.py").write_text("NOTE = open('note').read()")
    (note := tmp_path / "note").touch()
    assert run_jobs(top, said, lambda: note.write_text(note.read_text() + "+")) == (["", "+", "++"], n_parses)
