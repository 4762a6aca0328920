"""A job's files in the run folder: its log, and the ticket that lets its worker in."""

import os
from pathlib import Path

from farmcore.runs.folder import RunFolder
from farmcore.wire.ticket import Ticket

_TAIL_BYTES = 4000
_TAIL_LINES = 25


def log_path(folder: RunFolder, job: int) -> Path:
    return folder.logs / f"job-{job}.log"


def ticket_path(folder: RunFolder) -> Path:
    return folder.path / "ticket"


def write_ticket(folder: RunFolder, ticket: Ticket) -> None:
    """Jobs may be reading the file, so it is replaced whole, and only if it differs."""
    path = ticket_path(folder)
    if not path.exists() or path.read_bytes() != ticket.encode():
        folder.write("ticket.new", ticket.encode()).replace(path)


def last_lines(path: Path) -> str:
    """Raises `OSError` if the file is not there."""
    os.listdir(path.parent)  # makes an NFS client forget that the file was missing
    with open(path, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:])


def describe_log(path: Path) -> str:
    try:
        lines = last_lines(path)
    except OSError:
        return (
            f"The log {path} is not visible yet. If it never appears, the job did not start, or its node "
            "cannot write there: set run_dir to a folder that the nodes share."
        )
    return f"The log {path} ends:\n{lines}" if lines else f"The log {path} is empty so far."
