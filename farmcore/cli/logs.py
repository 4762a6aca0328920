"""`hpcfarm logs`: what a run's jobs have printed."""

import os
import re
import time
from pathlib import Path
from typing import BinaryIO

import click

from farmcore.cli.runs import root_option
from farmcore.errors import FarmError
from farmcore.runs.stored import Run, find_run
from farmcore.schedulers import create_scheduler

_BLOCK_BYTES = 1 << 16
_LINES = 20


@click.command()
@click.argument("run", required=False)
@click.option("--job", help="Only this job, by the id that `hpcfarm status` shows, and all of its log.")
@click.option("-n", "--lines", type=click.IntRange(0), help=f"Last lines of each log. Unset: {_LINES}.")
@click.option("-f", "--follow", is_flag=True, help="Go on printing, until the run ends or Ctrl-C.")
@root_option
def command(run: str | None, job: str | None, lines: int | None, follow: bool, root: Path) -> None:
    """Print the logs of the jobs of RUN, or of the newest run."""
    found = find_run(root, run)
    number = _job_number(found, job) if job else None
    printer = _Printer(_LINES if lines is None and not job else lines)
    while True:
        is_live = Run.read(found.folder.path).state == "running"
        for path in _logs(found, number):
            printer.print_news(path)
        if not (follow and is_live):
            break
        printer.lines = None
        time.sleep(1)
    if not printer.last:
        click.echo(f"No log in {found.folder.logs} has anything to show yet.", err=True)


def _job_number(run: Run, job_id: str) -> int:
    numbers = {job.id: number for number, job in run.history().jobs.items() if job.id}
    if job_id not in numbers:
        some = ", ".join(list(numbers)[-10:]) or "none"
        raise FarmError(f"Run {run.folder.name} has no job {job_id!r}. Its latest jobs: {some}.")
    return numbers[job_id]


def _logs(run: Run, job: int | None) -> list[Path]:
    """Job N writes `job-N.log`, and its scheduler `scheduler-N` or, in an array, `scheduler-FIRST-INDEX`."""
    first_index = getattr(create_scheduler(run.settings, run.folder), "first_index", 0)

    def job_of(path: Path) -> int:
        if array := re.fullmatch(r"scheduler-(\d+)-(\d+)", path.name):
            return int(array[1]) + int(array[2]) - first_index
        return int(number[0]) if (number := re.search(r"\d+", path.name)) else 0

    paths = sorted((job_of(path), path) for path in run.folder.logs.glob("*") if path.is_file())
    return [path for number, path in paths if job in (None, number)]


class _Printer:
    def __init__(self, lines: int | None) -> None:
        self.lines = lines
        """How much to show of a log when it is first seen; None is all."""
        self.last: Path | None = None
        self._read: dict[Path, int] = {}

    def print_news(self, path: Path) -> None:
        with open(path, "rb") as file:
            if path not in self._read:
                self._read[path] = 0 if self.lines is None else _start_of_last(file, self.lines)
            file.seek(self._read[path])
            while block := file.read(_BLOCK_BYTES):
                if path != self.last:
                    click.echo("\n" * bool(self.last) + f"==> {path} <==")
                    self.last = path
                click.echo(block, nl=False)
            self._read[path] = file.tell()


def _start_of_last(file: BinaryIO, lines: int) -> int:
    size = file.seek(0, os.SEEK_END)
    end = size - 1  # a final line break starts no line
    while lines and end > 0:
        start = file.seek(max(end - _BLOCK_BYTES, 0))
        before, *pieces = file.read(end - start).rsplit(b"\n", lines)
        if len(pieces) == lines:
            return start + len(before) + 1
        lines, end = lines - len(pieces), start
    return 0 if lines else size
