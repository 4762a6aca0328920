"""What tests of detached runs need around them: a bare interpreter, a link that can be cut, and a ledger."""

import contextlib
import functools
import glob
import socket
import subprocess
import sysconfig
import threading
import time
import venv
from pathlib import Path

import psutil

import farmcore


def wait_for(condition, what, seconds=200, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Timed out waiting for {what}"
        time.sleep(pause)
    return value


def python_without_airflow(folder):
    """An interpreter with every installed package but Airflow and the adapters."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "airflow" not in path.name and path.suffix != ".pth" and path.name != "farmcore":
            (packages / path.name).symlink_to(path)
    (packages / "farmcore").symlink_to(Path(farmcore.__file__).parent)
    return str(folder / "bin" / "python")


def jobs_left(run_dir):
    """The Slurm jobs and local workers of the farms and masters that have their folders here."""
    find = functools.partial(glob.glob, root_dir=run_dir)  # `Path.glob` trips over a folder that goes away
    folders = find("2*") + find("detached/*/*/2*")
    names = {f"hpcfarm-{Path(folder).name}{suffix}" for folder in folders for suffix in ("", "-command")}
    left = []
    if names and any(find(f"{folder}/*.sh") for folder in folders):
        left += subprocess.check_output(["squeue", "-ho", "%i", "-n", ",".join(names)], text=True).split()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("FARMCORE_RUN") in names:
                left.append(process.pid)
    return left


def masters(run_dir):
    """The processes of the detached masters that have their folders here."""
    parents = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if "farmcore.detached.master" in (words := process.cmdline()) and words[-1].startswith(
                f"{run_dir}/"
            ):
                parents[process] = process.ppid()
    # A master's child has its command line too, until it has become squeue or a worker.
    return [process for process, parent in parents.items() if parent not in {each.pid for each in parents}]


def wait_until_nothing_is_left(run_dir):
    wait_for(
        lambda: not jobs_left(run_dir) and not masters(run_dir), "an empty queue", seconds=150, pause=0.2
    )


class Link:
    """A relay on loopback in front of the testbed's sshd."""

    def __init__(self, port):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._target, self._open = ("127.0.0.1", port), []
        self.port, self.is_up = self._listener.getsockname()[1], True
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                if not self.is_up:
                    near.close()
                    continue
                far = socket.create_connection(self._target)
                self._open += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    @staticmethod
    def _pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def cut(self):
        self.is_up = False
        for end in self._open:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        for end in (self._listener, *self._open):
            end.close()


def ssh_login(config, host):
    """The testbed's login, as ssh itself reads it."""
    lines = subprocess.check_output(["ssh", "-G", "-F", config, host], text=True).splitlines()
    return dict(line.split(" ", 1) for line in lines)


def ledger(folder):
    """The items whose calls have begun, as often as they have."""
    path = Path(folder) / "ledger"
    return sorted(map(int, path.read_text().split())) if path.exists() else []
