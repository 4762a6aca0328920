"""Helpers for tests that run real farms."""

import os
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def watch_children(name):
    """Returns a function that lists the children of this name, less those that earlier tests have left."""
    earlier = psutil.Process().children()

    def children():
        found = []
        for child in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):
                if child not in earlier and child.name() == name:
                    found.append(child)
        return found

    return children


def reserve_port():
    """A socket whose port the kernel gives to nobody else, but on which a server may still ask to listen."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def lines_of(path):
    return Path(path).read_text().splitlines() if os.path.exists(path) else []


def record_events(farm):
    events = []
    farm.subscribe(events.append)
    return events


def of_kind(events, kind):
    return [event for event in events if event.kind == kind]


def write_files(folder, files):
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))


def start_script(folder, text, **popen):
    """Start a user's script in `folder`, with its output in one pipe."""
    write_files(folder, {"script.py": text})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, "script.py"], cwd=folder, **pipes, **popen)


def run_script(folder, text, **popen):
    with start_script(folder, text, **popen) as process:
        output = process.communicate(timeout=120)[0]
    assert process.returncode == 0, output
    return output


def run_notebook(folder, cells):
    """Returns each cell's outputs. Not over TCP, where Jupyter picks its ports well before it binds them."""
    import nbformat
    from jupyter_client import AsyncKernelManager
    from nbclient import NotebookClient

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    with tempfile.TemporaryDirectory() as sockets:  # whose names must be short
        kernel = AsyncKernelManager(transport="ipc", ip=f"{sockets}/kernel")
        client = NotebookClient(notebook, kernel, timeout=120, iopub_timeout=120)
        client.execute(cwd=str(folder), cleanup_kc=True)
    return [cell.outputs for cell in notebook.cells]
