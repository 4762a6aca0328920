"""The folder of a detached run.

    NAME/record.json   which run has the name now, and its latest attempt
    NAME/lease         touched whenever somebody asks after the run
    NAME/fetched       touched when the outcome is read; only such folders are pruned
    NAME/ID/           one run: its work and checkpoint
    NAME/ID/ATTEMPT/   one master: its settings, report, log, results, reduced value and the request to cancel

A master that was given up for lost may wake. It cannot touch a later run, or a later attempt's results.
"""

import contextlib
import errno
import fcntl
import os
import pickle
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, NamedTuple

import msgspec

from farmcore.errors import FarmError
from farmcore.events import Status
from farmcore.runs.folder import replace_file, runs_root
from farmcore.settings import Settings

VERSION = 1
_DAY_S = 86400
_KEEP_FETCHED_S = 30 * _DAY_S

type State = Literal["absent", "starting", "running", "done", "failed", "cancelled", "lost", "unreachable"]


class Report(msgspec.Struct, kw_only=True):
    """What a master says of itself. The file's time is its heartbeat."""

    state: State
    message: str = ""
    """Why the run waits, or how it ended."""
    farm: Status | None = None
    """Counts only the calls of this attempt."""
    farm_folder: str = ""
    """The run folder of this attempt's farm, for `hpcfarm status`, `logs` and `report`."""
    summary: str = ""
    n_errors: int = 0
    failed: list[int] = []
    """The first indices of failed calls."""
    n_bytes: int = 0
    """The size of what `fetch` would transfer."""

    @property
    def is_live(self) -> bool:
        return self.state in ("starting", "running", "unreachable")


class RunStatus(Report, kw_only=True):
    """A detached run at one moment."""

    name: str
    id: str = ""
    """Stays the same when the run is resumed, and changes when it starts afresh."""
    attempt: int = 0
    folder: str = ""
    n_calls: int = 0
    identity: dict[str, str] = {}
    lease_s: float = 0
    log: str = ""
    """What the master has logged since `log_from`, or the end of it."""
    log_end: int = 0

    def __str__(self) -> str:
        detail = self.message or (str(self.farm) if self.farm else "")
        return f"Run {self.name}: {self.state}{'. ' * bool(detail)}{detail}"


class Record(msgspec.Struct, kw_only=True):
    version: int = VERSION
    id: str
    attempt: int
    attempt_name: str
    identity: dict[str, str]
    n_calls: int
    lease_s: float
    on_error: str


class Plan(NamedTuple):
    """What a master needs beside its work. It is pickled, since `Settings` carry more than their fields."""

    settings: Settings
    lease_s: float


class _Versioned(msgspec.Struct):
    version: int


def write(path: Path, content: bytes) -> None:
    replace_file(path, content, sync=True)


def read[T](path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except FileNotFoundError:
        return None


class Attempt:
    """The files of one master, and those of its run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.plan = path / "plan.pickle"
        self.launch = path / "launch.json"
        self.report = path / "report.json"
        self.log = path / "master.log"
        self.cancel = path / "cancel"
        self.deadline = path / "deadline.json"
        """Seconds since the epoch. A caller that attaches replaces it."""
        self.results = path / "results.pickle"
        self.reduced = path / "reduced.pickle"
        self.work = path.parent / "work.pickle"
        self.items = path.parent / "items.pickle"
        """A copy of the outcome of an earlier run, if that is the input."""
        self.checkpoint = path.parent / "checkpoint"
        self.lease = path.parent.parent / "lease"

    @property
    def outcome(self) -> Path:
        return self.reduced if self.reduced.exists() else self.results

    def write_plan(self, plan: Plan) -> None:
        write(self.plan, pickle.dumps(plan))

    def read_plan(self) -> Plan:
        return Plan(*pickle.loads(self.plan.read_bytes()))

    def write_report(self, report: Report) -> None:
        write(self.report, msgspec.json.encode(report))

    def silence_s(self) -> float:
        """How much longer ago the master last wrote than somebody asked; negative if it wrote last.

        Both times are the file server's, so the hosts' clocks need not agree.
        """
        written = self.report if self.report.exists() else self.plan
        return self.lease.stat().st_mtime - written.stat().st_mtime


@dataclass(frozen=True)
class Folder:
    path: Path

    @classmethod
    def named(cls, name: str, run_dir: str | None) -> Folder:
        return cls(runs_root(run_dir) / "detached" / name)

    def create(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)

    def record(self) -> Record | None:
        path = self.path / "record.json"
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_uid != os.geteuid():  # its pickles would run as our code
                raise FarmError(f"The run in {self.path} belongs to another user: use a run_dir of your own")
        if (found := read(path, _Versioned)) and found.version != VERSION:
            raise FarmError(
                f"{path} has format {found.version}, but this hpcfarm reads format {VERSION}: "
                "use the hpcfarm that started the run, or another name"
            )
        return read(path, Record)

    def other_names(self) -> list[str]:
        return [record.parent.name for record in self.path.parent.glob("[!.]*/record.json")]

    def write_record(self, record: Record) -> None:
        write(self.path / "record.json", msgspec.json.encode(record))
        self.fetched.unlink(missing_ok=True)

    def attempt(self, record: Record) -> Attempt:
        return Attempt(self.path / record.id / record.attempt_name)

    @property
    def fetched(self) -> Path:
        return self.path / "fetched"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other callers out. Masters never take this lock, so its holder may wait for one."""
        while (file := self._lock()) is None:
            pass
        with file:
            yield

    def _lock(self) -> IO[bytes] | None:
        """None if the folder was removed meanwhile, and its lock with it."""
        path = self.path / "lock"
        self.create()
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
            file = stack.enter_context(open(path, "ab"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError as error:  # Lustre may be mounted without locks
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                stack.pop_all()
                return file
        return None

    def prune_others(self) -> None:
        """At most once a day, remove the runs that were last fetched over 30 days ago."""
        stamp = self.path.parent / ".pruned"
        if stamp.exists() and time.time() - stamp.stat().st_mtime < _DAY_S:
            return
        stamp.touch()
        for mark in list(self.path.parent.glob("*/fetched")):
            with contextlib.suppress(FileNotFoundError):
                if mark != self.fetched and time.time() - mark.stat().st_mtime > _KEEP_FETCHED_S:
                    shutil.rmtree(mark.parent, ignore_errors=True)
