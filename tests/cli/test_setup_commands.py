import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from farmcore.cli.main import COMMANDS
from tests.remote.fake_ssh import FakeSsh


def test_help_lists_every_command(hpcfarm):
    assert re.findall(r"^  (\w+)  ", hpcfarm("--help").stdout, re.MULTILINE) == list(COMMANDS)


def test_a_wrong_setting_is_one_line(hpcfarm):
    assert re.fullmatch(
        "Error: memory='4' is not a size.*\n", hpcfarm("script", "--memory", 4, status=1).stderr
    )


def test_init_adds_profiles_that_script_then_uses_and_overwrites_none(hpcfarm, tmp_path, monkeypatch):
    monkeypatch.setenv("LOADEDMODULES", "gcc/13:python/3.12")
    hpcfarm("init", "--scheduler", "slurm", "--memory", "4 GiB", "--env", "A='x \"\u00e9\\'", "--env", "B=2")
    hpcfarm("init", "--scheduler", "slurm", "--profile", "big.v2", "--setup", "one", "--setup", "two")
    text = (tmp_path / "hpcfarm.toml").read_text()
    assert tomllib.loads(text)["profiles"]["slurm"]["env"] == {"A": 'x "\u00e9\\', "B": "2"}
    script = hpcfarm("script").stdout
    assert "#SBATCH --mem=4096M\n" in script and "\nmodule load gcc/13 python/3.12\n" in script
    assert "\none\ntwo\n" in hpcfarm("script", "--profile", "big.v2").stdout
    assert "already has a profile 'slurm'" in hpcfarm("init", "--scheduler", "slurm", status=1).stderr
    assert (tmp_path / "hpcfarm.toml").read_text() == text


@pytest.mark.testbed("slurm")
def test_init_and_script_ask_the_login_node(hpcfarm, tmp_path, monkeypatch):
    ssh = FakeSsh(tmp_path / "login", monkeypatch)
    hpcfarm(
        "init", "--via", "login", "--setup", f"PATH={Path(sys.executable).parent}:$PATH", "--workdir", "~/w"
    )
    text = (tmp_path / "hpcfarm.toml").read_text()
    assert 'scheduler = "slurm"' in text and "Found: main*" in text
    assert f"cd {ssh.folder}/w " in hpcfarm("script").stdout


def test_the_examples_of_the_manual_run(tmp_path):
    page = (Path(__file__).parents[2] / "docs/command.md").read_text()
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HPCFARM_SCHEDULER": "local"}
    output = subprocess.check_output(
        ["bash", "-ec", script], cwd=tmp_path, env=os.environ | variables, text=True
    )
    assert "Ready for work." in output and "#SBATCH --cpus-per-task=8" in output
    assert output.split()[-3:] == ["6", "5", "6"]
