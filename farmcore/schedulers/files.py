"""A job's files in the run folder: its log, and the ticket that lets its worker in."""

import os
import re
from contextlib import suppress
from pathlib import Path

from farmcore.runs.folder import RunFolder
from farmcore.schedulers.base import JobRequest

_TAIL_BYTES = 4000
_TAIL_LINES = 25


def log_path(folder: RunFolder, job: int) -> Path:
    return folder.logs / f"job-{job}.log"


def ticket_path(folder: RunFolder, profile: str = "") -> Path:
    """Each profile has its own, as its `env` travels in it."""
    return folder.path / (f"ticket-{profile.encode().hex()}" if profile else "ticket")


def write_ticket(folder: RunFolder, request: JobRequest) -> None:
    """Jobs may be reading the file, so it is replaced only if it differs."""
    path = ticket_path(folder, request.shape.profile)
    if request.ticket and not (path.exists() and path.read_bytes() == request.ticket.encode()):
        folder.write(path.name, request.ticket.encode())


def remove_tickets(folder: RunFolder) -> None:
    for path in folder.path.glob("ticket*"):
        path.unlink(missing_ok=True)


def logged_exit_code(path: Path) -> int | None:
    """The status of a script that ended before it became a worker."""
    with suppress(OSError):
        if said := re.search(r"hpcfarm: the script ended with status (\d+)$", last_lines(path)):
            return int(said[1])
    return None


def last_lines(path: Path) -> str:
    """Raises `OSError` if the file is not there."""
    with open(path, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:])


def describe_log(path: Path, if_missing: str = "") -> str:
    try:
        os.listdir(path.parent)  # makes an NFS client forget that the file was missing
        lines = last_lines(path)
    except OSError:
        return f"The log {path} is not visible yet. {if_missing}".strip()
    return f"The log {path} ends:\n{lines}" if lines else f"The log {path} is empty so far."
