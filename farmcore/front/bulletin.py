"""What a farm tells its user: events, its status, and what the calls print and log."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from farmcore.allowance import Allowance
from farmcore.events import Event, Status
from farmcore.summary import message_of, traceback_of
from farmcore.wire.messages import Buffer, Logged, Message, Note, Printed, Tally

logger = logging.getLogger("hpcfarm")
_MOST_FAILURES = 200


class Bulletin:
    def __init__(self, send: Callable[[Message], None], post: Callable[[Callable[[], None]], None]) -> None:
        self._send, self._post = send, post
        self._subscribers: tuple[Callable[[Event], object], ...] = ()
        self._status = Status()
        self._hosts: dict[int | None, str] = {}
        self._shows_work = False
        self.n_open = self.n_done = self.n_failed = 0
        self._before = [0, 0]  # those two counts when the farm was last idle
        self._failures: dict[tuple[str, str, str], int] = {}
        self._unrecorded: set[tuple[str, str, str]] = set()
        self._output = Allowance(burst=1 << 20, per_s=1 << 14)
        self._failed_labels = Counter[str]()
        self._unrecorded_labels: set[str] = set()
        self._kinds = Allowance(burst=_MOST_FAILURES, per_s=0.5)
        self._warnings = Allowance(burst=20, per_s=0.1)

    def subscribe(self, callback: Callable[[Event], object]) -> Callable[[], None]:
        self._subscribers += (callback,)

        def unsubscribe() -> None:
            self._subscribers = tuple(each for each in self._subscribers if each is not callback)

        return unsubscribe

    def status(self) -> Status:
        """The master's last word on jobs and workers, with the counts of calls as of now."""
        n_running = min(self._status.n_running, self.n_open)
        return replace(
            self._status,
            n_done=self.n_done,
            n_failed=self.n_failed,
            n_running=n_running,
            n_waiting=self.n_open - n_running,
        )

    def hosts(self) -> list[str]:
        """Where there are workers now."""
        return list(self._hosts.values())

    def publish(self, event: Event) -> None:
        if event.kind == "scheduler":
            self._status = Status(scheduler=event.data["name"], folder=event.data["folder"])
        elif event.kind == "worker_joined":
            self._hosts[event.worker] = event.data["host"]
        elif event.kind in ("worker_left", "worker_lost"):
            self._hosts.pop(event.worker, None)
        elif event.kind == "warning" and self._warnings.take(1):
            logger.warning("hpcfarm: %s", event.text)
        elif event.status:
            self._status = event.status
            event.status = self.status()
            self._shows_work = bool(self.n_open)
            if event.kind == "progress":
                event.text, event.data = str(event.status), {"before": self._before}
        for callback in self._subscribers:
            try:
                callback(event)
            except Exception:
                logger.exception("A subscriber to the farm's events failed")

    def all_done(self) -> None:
        """So that a progress bar is gone before the caller goes on."""
        if self._shows_work:
            self.publish(Event(kind="progress", text="", time=time.time(), status=self._status))
        self._before = [self.n_done, self.n_failed]

    def _report(self, event: Event) -> None:
        event.time = time.time()
        self._send(Note(event))
        self.publish(event)

    def warn(self, text: str) -> None:
        """From any thread."""
        self._post(lambda: self._report(Event(kind="warning", text=text)))

    def failure(self, label: str, index: int, error: BaseException) -> None:
        kind, message = type(error).__name__, message_of(error).encode(errors="replace").decode()
        key = label, kind, message
        self._failed_labels[label] += 1
        self._unrecorded_labels.add(label)
        if key not in self._failures:
            if self._failed_labels[label] > 1 and not self._kinds.take(1):
                return
            if len(self._failures) >= 10 * _MOST_FAILURES:
                self.record_failures()
                del self._failures[next(iter(self._failures))]
            self._failures[key] = 0
            traceback = traceback_of(error).encode(errors="replace").decode()
            data = {"label": label, "index": index, "type": kind, "message": message, "traceback": traceback}
            self._report(
                Event(
                    kind="call_failed", text=f"Call {index} of {label} failed: {kind}: {message}", data=data
                )
            )
        self._failures[key] += 1
        self._unrecorded.add(key)

    def record_failures(self) -> None:
        while self._unrecorded_labels:
            label = self._unrecorded_labels.pop()
            self._send(Tally(label, self._failed_labels[label], self.n_failed))
        while self._unrecorded:
            label, kind, message = key = self._unrecorded.pop()
            data = {"label": label, "type": kind, "message": message, "count": self._failures[key]}
            self._report(
                Event(kind="failures", text=f"{data['count']} calls of {label} failed with {kind}", data=data)
            )

    def relay(self, message: Printed | Logged, payload: Buffer) -> None:
        if not self._output.take(len(message.text if isinstance(message, Logged) else payload)):
            if self._output.n_refused == 1:
                logger.warning(
                    "hpcfarm: the calls print too much to show. The whole is in %s/logs", self._status.folder
                )
        elif isinstance(message, Logged):
            logging.getLogger(message.logger).log(message.level, "%s", message.text)
        else:
            with suppress(Exception):  # closed, absent, or unable to encode it
                file = sys.stderr if message.is_stderr else sys.stdout
                file.write(bytes(payload).decode(errors="replace"))
                file.flush()
