import json
import os
import socket
import sys
import threading

import pytest

from farmcore.errors import StartupError
from farmcore.settings import Settings
from farmcore.ssh import LoginRefused, Unreachable, run_module

UNGREETED = "kex_exchange_identification: Connection closed by remote host\nConnection closed by"


def echo(settings, **changes):
    return json.loads(run_module(Settings(**settings | changes), "json.tool", input=b"[1]"))


@pytest.mark.parametrize("delay_s", [1, pytest.param(20, marks=pytest.mark.soak)])
def test_a_banner_and_a_slow_start_do_no_harm(ssh, delay_s):
    ssh.behave(rf"printf 'Welcome \377\nQuota: 93%%'; echo Maintenance on Friday >&2; sleep {delay_s}")
    assert echo(ssh.settings, setup="echo activating; cat") == [1]


@pytest.mark.parametrize(
    ("said", "kind"),
    [
        ("me@login: Permission denied (publickey).", LoginRefused),
        ("Too many authentication failures; Connection closed by 10.0.0.1", LoginRefused),
        ("Your account has expired", LoginRefused),
        ("Connection closed by 10.0.0.1 port 22", LoginRefused),
        (
            f"Connection closed by 10.0.0.1 port 22\n{UNGREETED} UNKNOWN port 65535",
            LoginRefused,
        ),  # a jump host
        (f"{UNGREETED} 10.0.0.1 port 22", Unreachable),
        ("Connection to login closed by remote host.", StartupError),
        ("ssh: Could not resolve hostname login", Unreachable),
    ],
)
def test_exit_255_fails_at_once_with_what_ssh_said(ssh, said, kind):
    ssh.behave(f"echo '{said}' >&2; exit 255")
    with pytest.raises(kind) as caught:
        echo(ssh.settings)
    assert type(caught.value) is kind and said in str(caught.value)
    assert ssh.logins() == ["login"]


def test_a_start_that_never_ends_names_the_setting(ssh):
    ssh.behave("read -d '' script; read never")
    with pytest.raises(StartupError, match="raise start_timeout"):
        echo(ssh.settings, start_timeout=0.3)


def test_setup_stops_at_its_first_failing_line(ssh):
    (ssh.folder / "activate").write_text("false\ntrue")
    with pytest.raises(StartupError, match=r"(?s)frobnicate: command not found.*at: frobnicate it"):
        echo(ssh.settings, setup=["source ./activate", "frobnicate it", "touch went-on"])
    assert not (ssh.folder / "went-on").exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        ("import sys; sys.version_info = (3, 6)", r"is Python 3\.6, but the calls come from Python 3\.1"),
        ("import sys; sys.modules['farmcore'] = None", "has no hpcfarm. Set python"),
        ("import farmcore; farmcore.__version__ = '0.0.1'", r"has hpcfarm 0\.0\.1, but"),
    ],
)
def test_the_remote_python_and_hpcfarm_are_checked(ssh, spoil, message):
    (ssh.folder / "sitecustomize.py").write_text(spoil)
    with pytest.raises(StartupError, match=message):
        echo(ssh.settings)


def test_the_interpreters_path_stays_a_path(ssh):
    name = "it's $(touch made) `x` 100%"
    with pytest.raises(StartupError, match="There is no "):
        echo(ssh.settings, python=f"~/{name}")
    (ssh.folder / name).write_text(f'#!/bin/sh\nexec {sys.executable} "$@"')
    (ssh.folder / name).chmod(0o755)
    assert echo(ssh.settings, python=f"~/{name}") == [1]
    assert not (ssh.folder / "made").exists()


@pytest.mark.testbed("ssh")
def test_what_real_openssh_says_is_understood(tmp_path):
    def settings(*options):
        options = [*options, "-F", os.environ["HPCFARM_TEST_SSH_CONFIG"]]
        return {"via": "testbed", "ssh_options": options, "python": sys.executable}

    assert echo(settings()) == [1]
    with pytest.raises(LoginRefused, match="Permission denied"):
        echo(settings("-o", "PubkeyAuthentication=no"))
    with pytest.raises(LoginRefused, match="Host key verification failed"):
        echo(settings("-o", f"UserKnownHostsFile={tmp_path}/none"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(Unreachable, match="Connection refused"):
            echo(settings("-p", closed.getsockname()[1]))
    for greeting, kind in [(b"", Unreachable), (b"SSH-2.0-OpenSSH_9.2\r\n", LoginRefused)]:
        with socket.create_server(("127.0.0.1", 0)) as server:
            threading.Thread(target=hang_up, args=(server, greeting)).start()
            with pytest.raises(kind, match=r"Connection closed by 127\.0\.0\.1"):
                echo(settings("-p", server.getsockname()[1]))


def hang_up(server, greeting):
    with server.accept()[0] as connection:
        connection.sendall(greeting)
        connection.shutdown(socket.SHUT_WR)
        while connection.recv(4096):
            pass


@pytest.mark.parametrize("said", ["", "bash: /etc/profile.d/site.sh: Permission denied"])
def test_a_link_that_breaks_after_the_login_is_no_refused_login(ssh, said):
    ssh.behave(f"""echo '{said}' >&2; "$python" -S link.py "${{@: -1}}"; exit 255""")
    with pytest.raises(Unreachable):
        echo(ssh.settings)
