"""A group's members succeed and fail one by one."""

import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from snakemake.io import flag

from snakemake_executor_plugin_hpcfarm import journal
from snakemake_executor_plugin_hpcfarm.updates import Updates
from tests.snakemake_executor.helper import LOCAL, LOCAL_FARM, files, make, snakemake

CHAIN = """
    rule all:
        input: "last", "outside"
    rule first:
        output: temp("used"), protected("kept"), update("ledger")
        group: "g"
        shell: "echo first | tee -a {output}"
    rule second:
        input: "used"
        output: temp("needed"), "shown"
        group: "g"
        shell: "echo second | tee {output} >> second.runs"
    rule fails:
        input: "needed"
        output: "half"
        group: "g"
        retries: 1
        shell: "cat {input} | tee {output} >> fails.runs; test -e mended"
    rule last:
        input: "half"
        output: "last"
        log: "last.log"
        group: "g"
        shell: "cp {input} {output}"
    rule outside:
        input: "shown"
        output: "outside"
        shell: "cp {input} {output}"
"""


def fail(folder, *arguments):
    make(folder, CHAIN)
    for name in ("ledger", "last"):
        (folder / name).write_text("earlier\n")
    snakemake(folder, *arguments, "--keep-going", returncode=1)
    return files(folder)


@pytest.mark.parametrize("path", ["fork", pytest.param("plain", marks=pytest.mark.soak)])
def test_a_failed_member_costs_the_others_nothing(tmp_path, path):
    folder, farm = tmp_path / "farm", (*LOCAL_FARM, "--hpcfarm-path", path)
    found = fail(folder, *farm)
    assert found == fail(tmp_path / "local", *LOCAL)
    assert {"kept", "needed", "outside"} <= found.keys() and "half" not in found
    assert found["last"][1] == "earlier\n" and found["fails.runs"][1] == "second\n" * 2
    (folder / "mended").touch()
    log = snakemake(folder, *LOCAL, "--rerun-incomplete")
    assert set(re.findall(r"Rule: (\w+)", log)) == {"fails", "last", "all"}
    assert (folder / "last").read_text() == (folder / "second.runs").read_text() == "second\n"
    assert (folder / "ledger").read_text() == "earlier\nfirst\n"
    assert not [*folder.glob(".snakemake/*.group"), *folder.glob(".snakemake/*.update")]


@pytest.mark.soak
def test_the_retry_of_a_killed_group_runs_only_the_unfinished(tmp_path):
    # The shell's parents are the job's Snakemake, the parser and the slot.
    kill = "test -e mended || {{ touch mended; python kill.py; }}"
    folder = make(tmp_path / "run", CHAIN.replace("test -e mended", kill + "; true"))
    (folder / "kill.py").write_text("import psutil\nfor p in psutil.Process().parents()[3::-1]: p.kill()")
    assert "CallCrashed" in snakemake(folder, *LOCAL_FARM)
    assert (folder / "last").read_text() == (folder / "second.runs").read_text() == "second\n"
    assert (folder / "ledger").read_text() == "first\n" and not (folder / "needed").exists()


class File(str):
    flags = property(lambda _: {})


def test_an_update_through_a_link_is_undone_at_its_target(tmp_path):
    (tmp_path / "shelf").write_text("earlier")
    (link := tmp_path / "link").symlink_to("shelf")
    persistence = SimpleNamespace(path=tmp_path, cleanup_backup=lambda _: None)
    updates = Updates([SimpleNamespace(output=[flag(str(link), "update")])], persistence)
    link.write_text("spoilt")
    updates.restore()
    assert link.readlink() == Path("shelf") and link.read_text() == "earlier"


def test_a_lost_node_vouches_only_for_whole_notes_and_whole_outputs(tmp_path):
    path = str(tmp_path / "journal")
    jobs = done, running, waiting = [
        SimpleNamespace(rule=SimpleNamespace(name="a"), wildcards_dict={"n": n}, output=[File(tmp_path / n)])
        for n in "123"
    ]
    (tmp_path / "1").write_text("whole")
    journal.note_start(path, [done, running])
    journal.note_finish(path, [done])
    text = journal.take(path)
    assert journal.progress(text, jobs, is_whole=True) == ([done], [waiting])
    assert journal.progress(text, jobs, is_whole=False) == ([done], [])
    assert journal.progress(text[:-3], jobs, is_whole=False) == ([], [])
    assert journal.progress("", jobs, is_whole=True) == ([], [])
    os.truncate(tmp_path / "1", 2)
    assert journal.progress(text, jobs, is_whole=False) == ([], [])
