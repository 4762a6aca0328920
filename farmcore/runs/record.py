"""The record of a run. The master's loop feeds it, so only the recorder's own thread waits for the disk."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import msgspec

from farmcore.events import Event, Status
from farmcore.runs.folder import RunFolder
from farmcore.runs.historian import Historian, clip
from farmcore.runs.prune import prune
from farmcore.runs.stored import CANCEL_FILE, HEAD_FILE, HEARTBEAT_S, HISTORY_FILE, Head, Master
from farmcore.runs.usage import describe_usage
from farmcore.settings import Settings

_TICK_S = 1.0
_MOST_WAITING = 256
_BYTES_PER_S = 100_000
"""For each file: the larger it is, the less often it is written to what is likely a shared file system."""
_MAY_HOLD_SECRETS = ("env", "setup")


class Recorder:
    def __init__(self, folder: RunFolder, settings: Settings, scheduler: str, is_queued: bool) -> None:
        self.folder = folder
        self._scheduler = scheduler
        self._settings = {k: v for k, v in settings.given().items() if k not in _MAY_HOLD_SECRETS}
        self._began, self._zero = time.time(), time.monotonic()
        self._lock = threading.Lock()  # over the historian
        self._historian = Historian(is_queued)
        self._finished: deque[tuple[float, int, str, int, int, float, int]] = deque()
        self._status = Status(scheduler=scheduler, folder=str(folder.path))
        self._n_failed = 0
        self._stale = {HEAD_FILE, HISTORY_FILE}
        self._written: dict[str, tuple[float, int]] = {}  # when, and how many bytes
        self._is_cancel_asked = self._is_cancel_taken = self._has_complained = False
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, name="hpcfarm-record", daemon=True)
        self._writer.start()
        threading.Thread(
            target=prune, args=[self.folder.path.parent], name="hpcfarm-prune", daemon=True
        ).start()

    def _now(self) -> float:
        return time.monotonic() - self._zero

    @contextlib.contextmanager
    def _caught_up(self) -> Iterator[Historian]:
        """The historian, locked, once it has heard of every finished call and the time."""
        with self._lock:
            self._tell_finished()
            self._historian.advance(self._now())
            yield self._historian

    def _tell_finished(self) -> None:
        for _ in range(len(self._finished)):
            self._historian.calls(*self._finished.popleft())

    def event(self, event: Event) -> None:
        """Any event but "progress" and "summary"."""
        with self._caught_up() as historian:
            historian.event(self._now(), event)
            self._stale.add(HISTORY_FILE)

    def calls(self, worker: int, label: str, count: int, n_failed: int, seconds: float, cores: int) -> None:
        """`count` calls have just finished, after `seconds` together in one slot of `cores` cores.

        This is on the way of every result, so the sums are left for later.
        """
        self._finished.append((self._now(), worker, label, count, n_failed, seconds, cores))
        if len(self._finished) >= _MOST_WAITING:
            with self._lock:
                self._tell_finished()

    def tally(self, label: str, n_of_label: int, n_of_farm: int) -> None:
        """The front end's counts of failed calls, which lag the master's but miss none."""
        with self._caught_up() as historian:
            historian.tally(label, n_of_label)
            self._n_failed = n_of_farm
            self._stale |= {HEAD_FILE, HISTORY_FILE}

    def status(self, status: Status) -> None:
        """About once a second while there is work or a job, and once at the end."""
        with self._caught_up() as historian:
            historian.status(self._now(), status)
            self._status = status
            self._stale |= {HEAD_FILE, HISTORY_FILE}

    def usage(self) -> str:
        """The text of `Status.usage`, as of now."""
        with self._caught_up() as historian:
            return describe_usage(historian.history)

    def cancel_requested(self) -> bool:
        """Whether `hpcfarm cancel` has asked this run to stop. True once for each request."""
        if not self._is_cancel_asked or self._is_cancel_taken:
            return False
        self._is_cancel_taken = True
        return True

    def close(self) -> None:
        """The farm has ended. This one waits for the disk."""
        self._closing.set()
        self._writer.join(30)

    def _keep_writing(self) -> None:
        master = Master.this_process()
        while True:
            is_last = self._closing.is_set()
            try:
                self._look_for_cancel()
                self._write(master, is_last)
            except (OSError, UnicodeError) as error:
                if not self._has_complained:
                    logging.getLogger("hpcfarm").warning("The run goes on, but cannot be recorded: %s", error)
                self._has_complained = True
            if is_last:
                return
            self._closing.wait(_TICK_S)

    def _look_for_cancel(self) -> None:
        """Taking the request away tells `hpcfarm cancel` that the master has heard it."""
        request = self.folder.path / CANCEL_FILE
        if self._is_cancel_taken:
            request.unlink(missing_ok=True)
            self._is_cancel_asked = False
            self._is_cancel_taken = False
        else:
            self._is_cancel_asked = request.exists()

    def _write(self, master: Master, is_last: bool) -> None:
        if self._take_turn(HISTORY_FILE, is_last):
            with self._caught_up() as historian:
                data = msgspec.msgpack.encode(historian.history)
            self._replace(HISTORY_FILE, data)
        if self._take_turn(HEAD_FILE, is_last):
            head = Head(
                program=clip(_program(), 100),
                scheduler=self._scheduler,
                settings=self._settings,
                master=master,
                began=self._began,
                updated=time.time(),
                has_ended=is_last,
                status=msgspec.structs.replace(
                    self._status,
                    usage=self._status.usage or self.usage(),
                    n_failed=max(self._status.n_failed, self._n_failed),
                ),
            )
            self._replace(HEAD_FILE, msgspec.json.encode(head))

    def _take_turn(self, name: str, is_last: bool) -> bool:
        at, n_bytes = self._written.get(name, (-HEARTBEAT_S, 0))
        waited_s = self._now() - at
        with self._lock:
            is_due = name in self._stale and waited_s >= n_bytes / _BYTES_PER_S
            if is_due or is_last or (name == HEAD_FILE and waited_s >= HEARTBEAT_S):
                self._stale.discard(name)
                return True
        return False

    def _replace(self, name: str, data: bytes) -> None:
        self.folder.write(name, data)
        self._written[name] = (self._now(), len(data))


def _program() -> str:
    """The name of what the user started, without its arguments, which may hold secrets."""
    path = Path(sys.argv[0] if sys.argv else "")
    name = path.parent.name if path.name == "__main__.py" else path.name
    return os.path.basename(sys.executable) if name in ("", "-", "-c") else name
