"""Which scheduler a name, or `auto`, gives."""

import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from farmcore import Settings
from farmcore.cli import init
from farmcore.cli.findings import check_login_node
from farmcore.schedulers import names, resolve_name
from tests.schedulers.sites import QUEUEING, on


def only(site, monkeypatch, *commands):
    for name in commands:
        site.command(name, "exit 1")
    monkeypatch.setenv("PATH", str(site.path / "bin"))
    monkeypatch.delenv("SGE_ROOT", raising=False)


@pytest.mark.parametrize(
    ("commands", "name"),
    [("", "local"), ("sbatch qsub bsub", "slurm"), ("bsub", "lsf"), ("condor_submit", "htcondor")],
)
def test_auto_goes_by_the_commands_even_if_they_fail(site, monkeypatch, commands, name):
    only(site, monkeypatch, *commands.split())
    assert resolve_name(Settings()) == name
    assert resolve_name(Settings(hosts="a b")) == "ssh"


@on("sge", "pbs", "torque")
def test_auto_tells_the_kinds_of_qsub_apart(site, monkeypatch):
    if site.name == "sge":
        site.command("qsub", f'PATH=/usr/bin:/bin exec {shutil.which("qsub")} "$@"')
    with monkeypatch.context() as patch:
        only(site, patch)
        assert resolve_name(Settings()) == site.name
        assert check_login_node(Settings(scheduler=site.name)).scheduler == site.name
        with pytest.raises(ValueError, match=f"qsub belongs to {site.name}"):
            check_login_node(Settings(scheduler="pbs" if site.name == "sge" else "sge"))
        with pytest.raises(ValueError, match="needs bsub, which is not on PATH"):
            check_login_node(Settings(scheduler="lsf"))


def test_auto_does_not_guess(site, monkeypatch):
    only(site, monkeypatch)
    with pytest.raises(ValueError, match="queue can only be meant for a cluster"):
        resolve_name(Settings(queue="long"))
    only(site, monkeypatch, "qsub")
    with pytest.raises(ValueError, match="Set scheduler to 'sge', 'pbs' or 'torque'"):
        resolve_name(Settings())


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(ValueError, match=r"no scheduler 'SLRUM'\. Did you mean 'slurm'"):
        resolve_name(Settings(scheduler="SLRUM"))


def test_a_plug_in_must_be_a_scheduler(site, monkeypatch):
    (site.path / "wrong-1.dist-info").mkdir()
    (site.path / "wrong-1.dist-info/METADATA").write_text("Name: wrong\n")
    (site.path / "wrong-1.dist-info/entry_points.txt").write_text("[hpcfarm.schedulers]\nwrong = os:getpid\n")
    monkeypatch.syspath_prepend(site.path)
    assert "wrong" in names()
    with pytest.raises(TypeError, match="not a subclass"):
        site.scheduler(scheduler="wrong")


def test_local_loads_no_template_engine(tmp_path):
    code = f"""
import sys
from farmcore.runs.folder import RunFolder
from farmcore.schedulers import create_scheduler
from farmcore.settings import Settings
create_scheduler(Settings(scheduler="local"), RunFolder.create({str(tmp_path)!r}))
print({{"jinja2", "tenacity", "psutil"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@on(*QUEUEING)
def test_init_shows_the_sites_queues_and_offers_only_what_the_scheduler_takes(site, monkeypatch):
    monkeypatch.setenv("HPCFARM_SCHEDULER", site.name)
    done = CliRunner().invoke(init.command, ["--print"], catch_exceptions=False)
    assert f'scheduler = "{site.name}"' in done.output
    queues = {"slurm": "Found: main* (", "sge": "Found: all.q.", "htcondor": None}.get(
        site.name, "Found: main; short."
    )
    assert queues in done.output if queues else "queue =" not in done.output
