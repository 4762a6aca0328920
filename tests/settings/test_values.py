import subprocess
import sys
from dataclasses import fields
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from farmcore.settings import Settings

OWN_SCRIPT = {"setup", "directives"}


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("cores", " 8", 8),
        ("account", 12345, "12345"),
        ("progress", "Off", False),
        ("idle_timeout", "5m", 300),
        ("lost_after", timedelta(minutes=1), 60),
        ("ports", range(5000, 5003), "5000-5002"),
        ("ports", "5000 : 5002", "5000-5002"),
        ("ports", 5000, "5000"),
        ("address", "login-ib, 10.0.0.1 ::1", ("login-ib", "10.0.0.1", "::1")),
        ("env", "A=1 B='x y' C='a=1,b=2'", {"A": "1", "B": "x y", "C": "a=1,b=2"}),
        ("env", ["A=x y", "B="], {"A": "x y", "B": ""}),
        ("env", {"A": 1, "B": Path("/x")}, {"A": "1", "B": "/x"}),
        ("ssh_options", "-F '/my dir/config' -p 22", ("-F", "/my dir/config", "-p", "22")),
        ("ssh_options", ["-p", 22, "-i", Path("/key")], ("-p", "22", "-i", "/key")),
        ("setup", "module load a\r\nmodule load b", ("module load a", "module load b")),
        ("hosts", {"a": {"cores": 8, "load": 1.5}, "b": {}}, ("a:cores=8:load=1.5", "b")),
        ("via", "ssh://me@[::1]:2222", "ssh://me@[::1]:2222"),
        ("workdir", Path("~/x y"), str(Path.home() / "x y")),
    ],
)
def test_values_and_their_text(name, value, expected):
    settings = Settings(**{name: value})
    assert getattr(settings, name) == expected
    assert Settings(**settings.given()) == settings


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("cores", 0, "at least 1"),
        ("cores", 2.5, "whole number"),
        ("memory", 4000, "with its unit"),
        ("walltime", "1:30", "02:00:00"),
        ("progress", "maybe", "true or false"),
        ("lost_after", 0, "above zero"),
        ("ports", "6000-5000", "range such as"),
        ("ports", 70000, "65535"),
        ("address", "host:5555", "without a port"),
        ("via", "-oProxyCommand=x", "host as ssh takes it"),
        ("via", "me@login:2222", "ssh://me@login:2222"),
        ("env", "A=1,B=2", "between spaces"),
        ("env", {"A-B": "1"}, "not a variable's name"),
        ("env", {"A": None}, "must be text"),
        ("ssh_options", "-F 'open", "cannot be split"),
        ("memory_scope", "node", "'job' or 'core'"),
        ("python", 3.11, "must be text"),
    ],
)
def test_a_wrong_value_is_refused_by_name(name, value, message):
    with pytest.raises((ValueError, TypeError), match=f"(?s){name}.*{message}"):
        Settings(**{name: value})


@pytest.mark.parametrize("name", sorted({item.name for item in fields(Settings)} - OWN_SCRIPT))
def test_no_value_can_hold_a_second_line(name):
    try:
        value = getattr(Settings(**{name: "1\n#SBATCH --exclusive"}), name)
    except ValueError, TypeError:
        return
    assert isinstance(value, tuple)
    assert not any("\n" in word for word in value)


@given(st.sampled_from(fields(Settings)), st.text("aG1 0:-=,'\n.m~", max_size=8) | st.integers(-2, 70000))
def test_a_parser_refuses_cleanly_or_accepts_its_own_result(item, value):
    parse = item.metadata["parse"]
    try:
        parsed = parse(value, item.name)
    except (ValueError, TypeError) as error:
        assert item.name in str(error)
    else:
        assert parse(parsed, item.name) == parsed


def test_the_values_of_env_are_never_shown():
    assert repr(Settings(cores=2, env={"TOKEN": "secret"})) == "Settings(cores=2, env=...)"


def test_a_home_folder_is_the_login_nodes_under_via():
    assert Settings(via="login", python="~/venv/bin/python").python == "~/venv/bin/python"


def test_importing_the_settings_imports_no_library():
    code = "import sys; old = set(sys.modules); import farmcore.settings; print(*set(sys.modules) - old)"
    imported = {name.split(".")[0] for name in subprocess.getoutput(f"{sys.executable} -c '{code}'").split()}
    assert imported - sys.stdlib_module_names == {"farmcore"}
    assert "tomllib" not in imported


def test_an_option_of_calls_is_sent_where_it_belongs():
    with pytest.raises(TypeError, match="give it to its run, map or options"):
        Settings.load(retries=3)
