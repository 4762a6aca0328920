"""A group's members succeed and fail one by one."""

import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from snakemake.io import flag

from snakemake_executor_plugin_hpcfarm import journal
from snakemake_executor_plugin_hpcfarm.updates import Updates
from tests.snakemake_executor.helper import LOCAL, LOCAL_FARM, files, make, snakemake, ways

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
# The slot leads the process group of its job.
KILL_SLOT = "import os; os.killpg(0, 9)"


def fail(folder, *arguments, snakefile=CHAIN):
    make(folder, snakefile)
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


def test_a_killed_group_keeps_finished_and_old_outputs(tmp_path):
    folder = make(tmp_path / "run", CHAIN.replace("test -e mended", "test -e mended || python kill.py"))
    (folder / "kill.py").write_text(KILL_SLOT)
    (folder / "last").write_text("earlier\n")
    assert snakemake(folder, *LOCAL_FARM, "--keep-going", returncode=1).count("CallCrashed") >= 2
    assert (folder / "last").read_text() == "earlier\n" and not (folder / "half").exists()
    assert (folder / "needed").read_text() == (folder / "second.runs").read_text() == "second\n"
    assert (folder / "ledger").read_text() == "first\n" and (folder / "outside").exists()


def test_a_retry_makes_files_on_the_node_again_and_loses_no_others(tmp_path):
    on_node = f'temp("{tmp_path}/needed", group_jobs=True)'
    chain = CHAIN.replace('temp("needed")', on_node).replace('"needed"', f'"{tmp_path}/needed"')
    # The file goes with the attempt, as it would with its node.
    found = fail(tmp_path / "farm", *LOCAL_FARM, snakefile=chain.replace("test -e", "rm {input}; test -e"))
    assert found["second.runs"][1] == found["fails.runs"][1] == "second\n" * 2
    assert found["ledger"][1] == "earlier\nfirst\n" and found["last"][1] == "earlier\n"
    assert {"kept", "shown", "outside"} <= found.keys() and "half" not in found


def test_an_unknown_snakemake_gets_the_plain_path_and_its_groups_lose_nothing(tmp_path):
    folder, unknown = tmp_path / "farm", "    import snakemake; snakemake.__version__ = '99.0'"
    found = fail(folder, *LOCAL_FARM, snakefile=unknown + CHAIN.replace("retries: 1", ""))
    log = folder.with_suffix(".log").read_text()
    assert "not been tested with Snakemake 99.0" in log and set(ways(log).values()) == {"plain"}
    assert {"kept", "needed", "shown"} <= found.keys() and "half" not in found
    assert found["last"][1] == found["ledger"][1] == "earlier\n"
    (folder / "mended").touch()
    snakemake(folder, *LOCAL, "--rerun-incomplete")
    assert (folder / "last").read_text() == "second\n"


@pytest.mark.parametrize(
    "end", ["false", pytest.param("{sys.executable} {config[kill]}", marks=pytest.mark.soak)]
)
def test_nodes_that_share_no_files_leave_finished_outputs_in_storage(tmp_path, end):
    chain = CHAIN.replace(', protected("kept"), update("ledger")', ', "kept"').replace("retries: 1", "")
    folder, shelf = (
        make(tmp_path / "run", chain.replace("test -e mended", f"pwd > {tmp_path}/cwd; {end}")),
        tmp_path / "shelf",
    )
    shelf.mkdir()
    (shelf / "last").write_text("earlier\n")
    (tmp_path / "kill.py").write_text(KILL_SLOT)
    storage = "--default-storage-provider", "fs", "--default-storage-prefix", str(shelf)
    unshared = "--shared-fs-usage", "none", "--job-deploy-sources", "--config", f"kill={tmp_path}/kill.py"
    snakemake(folder, *LOCAL_FARM, *storage, *unshared, "--keep-going", returncode=1)
    found = {path.name for path in shelf.iterdir()} - {"last.log"}
    assert found == {"kept", "shown", "last"} | ({"needed", "outside"} if end == "false" else set())
    assert (shelf / "last").read_text() == "earlier\n"
    assert folder not in Path((tmp_path / "cwd").read_text().strip(), "x").parents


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
    assert journal.progress(text, jobs, is_whole=False) == ([done], [waiting])
    assert journal.progress(text[:-3], jobs, is_whole=False) == ([], [waiting])
    assert journal.progress("", jobs, is_whole=False) == ([], jobs)
    os.truncate(tmp_path / "1", 2)
    assert journal.progress(text, jobs, is_whole=False) == ([], [done, waiting])
