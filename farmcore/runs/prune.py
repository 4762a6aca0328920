"""Removing old run folders.

A folder goes when nothing was recorded in it for 30 days, or when its run ended over a day ago and 200 newer
ones exist. One whose master is alive, or that holds a checkpoint, stays. Nothing else under the root is
looked at, so the results of detached runs are safe.
"""

import contextlib
import shutil
import time
from pathlib import Path

from farmcore.errors import FarmError
from farmcore.runs.journal import FIRST_LINE
from farmcore.runs.stored import HEAD_FILE, Run, run_folders

KEEP_DAYS = 30
KEEP_NEWEST = 200


def prune(root: Path) -> None:
    for rank, path in enumerate(run_folders(root)):
        with contextlib.suppress(OSError, FarmError):  # another farm may be pruning too
            if _is_due(path, rank) and not any(map(_is_checkpoint, path.rglob("*"))):
                shutil.rmtree(path)


def _is_due(path: Path, rank: int) -> bool:
    has_record = (path / HEAD_FILE).exists()
    days = (time.time() - (path / (HEAD_FILE if has_record else "logs")).stat().st_mtime) / 86400
    if days > KEEP_DAYS:
        return not has_record or Run.read(path).state != "running"
    return days > 1 and rank >= KEEP_NEWEST and has_record and Run.read(path).state == "ended"


def _is_checkpoint(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(FIRST_LINE)).startswith(FIRST_LINE.rstrip(b"0123456789\n"))
