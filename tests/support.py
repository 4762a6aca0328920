"""Helpers for tests that run real farms."""

import os
import subprocess
import sys
import textwrap
import time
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
