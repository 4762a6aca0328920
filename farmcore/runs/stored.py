"""The record in a run folder, and finding it from another process.

`run.json` is small and says who runs the farm and how it stands. `history.msgpack` holds the `History`. Both
are replaced whole, so a reader never sees half of one, and the format number in the first covers both.
"""

import contextlib
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from farmcore.errors import FarmError
from farmcore.events import Status
from farmcore.runs.folder import RunFolder
from farmcore.runs.history import History
from farmcore.settings import Settings

FORMAT = 1
HEAD_FILE, HISTORY_FILE, CANCEL_FILE, CLEARED_FILE = "run.json", "history.msgpack", "cancel", "cleared"
HEARTBEAT_S = 15.0
_SILENT_S = 8 * HEARTBEAT_S  # leaves room for NFS's caches and for clocks that differ
_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")

type State = Literal["running", "ended", "killed", "silent"]
"""Of the master. A silent one is on another host, and has not written for a while."""


class Master(msgspec.Struct):
    host: str
    pid: int
    pid_space: int
    """Containers can share a host's name and not see each other's processes."""
    born: float

    @classmethod
    def this_process(cls) -> Master:
        space = Path("/proc/self/ns/pid")
        return cls(
            os.uname().nodename, os.getpid(), space.stat().st_ino if space.exists() else 0, birth_of(None)
        )

    def is_alive(self) -> bool | None:
        """None if that cannot be seen from here."""
        here = Master.this_process()
        if (self.host, self.pid_space) != (here.host, here.pid_space):
            return None
        return abs(birth_of(self.pid) - self.born) < 5


def birth_of(pid: int | None) -> float:
    """When a live process began, counted from boot so that setting the clock changes nothing; else -inf."""
    import psutil

    try:
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return process.create_time() - psutil.boot_time()
    except psutil.Error:
        pass
    return float("-inf")


class Head(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    program: str
    scheduler: str
    settings: dict[str, Any]
    master: Master
    began: float
    updated: float
    has_ended: bool = False
    status: Status


class _Versioned(msgspec.Struct):
    format: int


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    head: Head
    state: State

    @classmethod
    def read(cls, path: Path) -> Run:
        try:
            data = (path / HEAD_FILE).read_bytes()
            if (found := msgspec.json.decode(data, type=_Versioned).format) != FORMAT:
                raise FarmError(f"The record in {path} has format {found}: use the hpcfarm that wrote it.")
            head = msgspec.json.decode(data, type=Head)
        except (OSError, msgspec.DecodeError) as error:
            raise FarmError(f"{path} holds no readable record of a run: {error}") from error
        state = _state(head)
        with contextlib.suppress(OSError):  # a master that has just ended wrote that after we looked
            if state == "killed" and (path / HEAD_FILE).read_bytes() != data:
                return cls.read(path)
        return cls(RunFolder(path), head, state)

    @property
    def seconds(self) -> float:
        return max((time.time() if self.state == "running" else self.head.updated) - self.head.began, 0)

    @property
    def may_have_jobs(self) -> bool:
        if self.state in ("running", "ended"):
            return self.state == "running"
        return not (self.folder.path / CLEARED_FILE).exists()

    @property
    def settings(self) -> Settings:
        """Without `env` and `setup`, and with the scheduler that `auto` picked."""
        values: dict[str, Any] = self.head.settings | {"scheduler": self.head.scheduler}
        return Settings(**values)

    def history(self) -> History:
        try:
            return msgspec.msgpack.decode((self.folder.path / HISTORY_FILE).read_bytes(), type=History)
        except (OSError, msgspec.DecodeError) as error:
            raise FarmError(f"The history of run {self.folder.name} cannot be read: {error}") from error


def _state(head: Head) -> State:
    if head.has_ended:
        return "ended"
    if (is_alive := head.master.is_alive()) is not None:
        return "running" if is_alive else "killed"
    return "running" if time.time() - head.updated < _SILENT_S else "silent"


def run_folders(root: Path) -> list[Path]:
    """Newest first."""
    return sorted((path for path in root.glob("*") if _NAME.fullmatch(path.name)), reverse=True)


def list_runs(root: Path) -> list[Run]:
    """Newest first. Folders without a readable record are left out."""
    runs = []
    for path in run_folders(root):
        with contextlib.suppress(FarmError):
            runs.append(Run.read(path))
    return sorted(runs, key=lambda run: -run.head.began)


def find_run(root: Path, name: str | None) -> Run:
    """The run with this path, name or part of a name; without one, the newest."""
    if not name:
        if runs := list_runs(root):
            return runs[0]
        raise FarmError(f"There are no runs in {root}. If the farm had a run_dir, give it as --run-dir.")
    if os.sep in name or (Path(name) / HEAD_FILE).exists():
        return Run.read(Path(name).resolve())
    matches = [path for path in run_folders(root) if name.removeprefix("hpcfarm-") in path.name]
    if not matches:
        raise FarmError(f"No run in {root} has {name!r} in its name. `hpcfarm status` lists them.")
    if len(matches) > 1:
        some = ", ".join(path.name for path in matches[:5])
        raise FarmError(
            f"{len(matches)} runs have {name!r} in their names, such as {some}. Give more of one."
        )
    return Run.read(matches[0])
