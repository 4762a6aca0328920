"""What each SSH connection runs on the login node: it starts or finds the server, and hands itself over."""

import os
import shutil
import socket
import sys
import tempfile
import threading
import traceback
import warnings
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec

from farmcore.errors import FarmWarning, StartupError
from farmcore.remote.handshake import GATE, Answer, Place, Request, from_line, to_line
from farmcore.settings import Settings
from farmcore.ssh import RemoteModule

_LOG = "server.log"


def main() -> None:
    # Unbuffered, since whatever follows the request is the server's to read.
    with open(0, "rb", 0, closefd=False) as stdin, open(1, "wb", 0, closefd=False) as stdout:
        request = from_line(stdin.readline(), Request)
        try:
            place = request.place or _start(request)
        except (ValueError, OSError) as error:
            stdout.write(to_line(Answer("failed", text=str(error))))
            return
        if place.host == os.uname()[1]:
            _hand_over(place, stdout)
        else:
            _hop(place, request, stdin, stdout)


def _start(request: Request) -> Place:
    with warnings.catch_warnings(record=True, action="always", category=FarmWarning) as caught:
        settings = Settings.from_remote(request.settings)
    # Not under TMPDIR, which may be too long for a socket's name, or be removed when this login ends.
    folder = Path(tempfile.mkdtemp(prefix="hpcfarm-via-", dir="/tmp"))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen()
        if os.fork() == 0:
            _serve(folder, listener, settings, request.farewell, [str(item.message) for item in caught])
    return Place(os.uname()[1], str(folder / "socket"))


def _serve(
    folder: Path, listener: socket.socket, settings: Settings, farewell: bytes, notes: list[str]
) -> None:
    """In the child: leave sshd's session, and never return. The log is kept only after a crash."""
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(folder / _LOG, os.O_WRONLY | os.O_CREAT, 0o600), 1)
        os.dup2(1, 2)
        from farmcore.remote.server import Server

        Server(listener, settings, farewell, notes).serve()
        shutil.rmtree(folder)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(0)


def _hand_over(place: Place, stdout: IO[bytes]) -> None:
    """Pass both pipes to the server, and keep the login open for as long as it uses them."""
    with socket.socket(socket.AF_UNIX) as server:
        try:
            if os.stat(place.socket).st_uid != os.geteuid():
                raise FileNotFoundError(place.socket)
            server.connect(place.socket)
        except FileNotFoundError, ConnectionRefusedError, PermissionError:
            stdout.write(to_line(Answer("gone", text=_last_words(Path(place.socket).parent))))
            return
        stdout.write(to_line(Answer("attached", place)))
        with suppress(OSError):
            socket.send_fds(server, [b"."], [0, 1])
            server.recv(1)


def _last_words(folder: Path) -> str:
    try:
        words = (folder / _LOG).read_text(errors="replace")[-4000:]
    except OSError:
        return ""
    shutil.rmtree(folder, ignore_errors=True)
    return words


def _hop(place: Place, request: Request, stdin: IO[bytes], stdout: IO[bytes]) -> None:
    """The alias has led to another login node than last time, so log in to the right one from here."""
    chosen = request.settings["settings"]
    try:
        if not request.may_hop:
            raise StartupError
        onward = Settings(
            via=place.host,
            ssh_options=("-o", "BatchMode=yes"),
            setup=chosen.get("setup"),
            python=chosen.get("python"),
        )
        remote = RemoteModule(onward, GATE)
    except StartupError as error:
        stdout.write(to_line(Answer("elsewhere", text=str(error))))
        return

    def upward() -> None:
        with suppress(OSError, ValueError), remote.stdin:
            remote.stdin.write(to_line(msgspec.structs.replace(request, may_hop=False)))
            shutil.copyfileobj(stdin, remote.stdin)

    with remote:
        threading.Thread(target=upward, daemon=True).start()
        # Once nobody reads any more, a farewell may still be on its way up, so keep draining.
        while data := remote.stdout.read(1 << 16):
            with suppress(BrokenPipeError):
                stdout.write(data)


if __name__ == "__main__":
    main()
