"""Start, status, fetch and cancel, on the host that sees the run's folder. Each is safe to repeat."""

import contextlib
import hashlib
import os
import shutil
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import asdict, replace

from farmcore.detached import launch, requests
from farmcore.detached.store import Attempt, Folder, Plan, Record, Report, RunStatus, read, write
from farmcore.errors import CheckpointError, FarmError
from farmcore.parsers import nearest
from farmcore.runs.folder import RunFolder
from farmcore.settings import Settings

_CANCEL_GRACE_S = 20
_LOG_BYTES = 64 * 1024


class Service:
    def __init__(self, settings: Settings, name: str, id: str) -> None:
        self.settings = settings
        self.folder = Folder.named(name, settings.run_dir)
        self.name = name
        self.id = id

    def answer(
        self, request: requests.Request, payload: bytes, environ: Mapping[str, str] | None = None
    ) -> tuple[RunStatus, bytes]:
        if isinstance(request, requests.Start):
            return self._start(request, payload, environ), b""
        if (record := self._record()) is None:
            return self._absent(), b""
        match request:
            case requests.Ask():
                return self._ask(record, request), b""
            case requests.Cancel():
                return self._cancel(request.remove), b""
            case requests.Fetch():
                return self._fetch(record, request.unreduced)
            case requests.Keep():
                self.folder.fetched.unlink(missing_ok=True)
                return self._status(record), b""
            case requests.Locate():
                status, attempt = self._status(record), self.folder.attempt(record)
                _check_outcome(attempt, status)
                return status, os.fsencode(attempt.outcome)

    def _record(self) -> Record | None:
        record = self.folder.record()
        return record if record and self.id in ("", record.id) else None

    def _absent(self) -> RunStatus:
        message = f"There is no such run in {self.folder.path.parent}."
        if self.folder.record():
            message = "It was started afresh since, and its earlier results are gone."
        elif not self.id and (meant := nearest(self.name, self.folder.other_names())):
            message += f" Did you mean {meant}?"
        return RunStatus(name=self.name, state="absent", message=message)

    def _status(self, record: Record, is_locked: bool = False) -> RunStatus:
        """Renew the lease and tell the state. The first to find the master gone clears up after it."""
        attempt = self.folder.attempt(record)
        attempt.lease.touch()
        note = launch.check(attempt) if _report(attempt).is_live else ""
        if note is None and not is_locked:  # perhaps another caller is still launching it
            with self.folder.locked():
                return self._status(record, is_locked=True) if self._is_current(record) else self._absent()
        if note is None:
            _give_up(attempt)
        report = _report(attempt)
        if _is_complete(attempt, report):  # a master that did this could be late, and hit the next attempt
            for path in (attempt.checkpoint, attempt.work, attempt.items):
                path.unlink(missing_ok=True)
        return self._describe(record, replace(report, message=note) if note and report.is_live else report)

    def _is_current(self, record: Record) -> bool:
        return (now := self.folder.record()) is not None and now.id == record.id

    def _describe(self, record: Record, report: Report) -> RunStatus:
        return RunStatus(
            **asdict(report),
            name=self.name,
            id=record.id,
            attempt=record.attempt,
            folder=str(self.folder.path / record.id),
            n_calls=record.n_calls,
            identity=record.identity,
            lease_s=record.lease_s,
        )

    def _ask(self, record: Record, request: requests.Ask) -> RunStatus:
        attempt = self.folder.attempt(record)
        attempt.lease.touch()
        _await_end(attempt, min(request.wait_s, record.lease_s / 4))
        if (latest := self._record()) is None:
            return self._absent()
        status = self._status(latest)
        if request.log_from is not None:
            status.log, status.log_end = _read_log(self.folder.attempt(latest).log, request.log_from)
        return status

    def _fetch(self, record: Record, unreduced: bool) -> tuple[RunStatus, bytes]:
        status, attempt = self._status(record), self.folder.attempt(record)
        path = attempt.results if unreduced else attempt.outcome
        if not unreduced:
            _check_outcome(attempt, status)
        if not status.is_live and path.exists():
            payload = path.read_bytes()
            if status.state == "done":
                self.folder.fetched.touch()
            return status, payload
        if attempt.checkpoint.exists() and (unreduced or not status.is_live):
            from farmcore import dumps, read_checkpoint

            return status, dumps(read_checkpoint(attempt.checkpoint))
        return status, b""

    def _cancel(self, remove: bool) -> RunStatus:
        with self.folder.locked():
            if (record := self._record()) is None:
                return self._absent()
            status = self._stop(record)
            if not remove:
                return status
            # The name is free at once, for a start that waits for the lock.
            removed = self.folder.path.rename(self.folder.path.with_name(f".removed-{record.id}"))
        shutil.rmtree(removed, ignore_errors=True)
        return self._absent()

    def _stop(self, record: Record) -> RunStatus:
        attempt = self.folder.attempt(record)
        if _report(attempt).is_live:
            attempt.cancel.touch()
            if attempt.report.exists():  # a master that has not reported has queued nothing
                _await_end(attempt, _CANCEL_GRACE_S)
            _give_up(attempt)
        return self._status(record, is_locked=True)

    def _start(self, request: requests.Start, work: bytes, environ: Mapping[str, str] | None) -> RunStatus:
        request = replace(request, identity=request.identity | _environment(self.settings, request.profile))
        self.folder.create()
        self.folder.prune_others()
        with self.folder.locked():
            record = self.folder.record()
            if record and record.identity != request.identity:
                self._make_way(record, request)
                record = None
            if record and record.on_error != request.on_error:
                self._stop(record)
            if record:
                status, attempt = self._status(record, is_locked=True), self.folder.attempt(record)
                if status.is_live or _is_complete(attempt, status):
                    _set_deadline(attempt, request.time_limit_s)
                    return status
            record = self._prepare(record, request, work)
            launch.start(self.folder.attempt(record), request.job, self.settings, environ)
            return self._describe(record, Report(state="starting"))

    def _make_way(self, old: Record, request: requests.Start) -> None:
        if not request.restart:
            raise CheckpointError(
                f"A different run has the name {self.name}. What differs: "
                f"{requests.changes(old.identity, request.identity)}. Choose another name, or pass "
                'if_changed="restart" (on the command line, --restart) to cancel that run and drop its results.'
            )
        self._stop(old)
        (self.folder.path / "record.json").unlink()
        shutil.rmtree(self.folder.path / old.id, ignore_errors=True)

    def _prepare(self, earlier: Record | None, request: requests.Start, work: bytes) -> Record:
        """Write all that a new attempt needs. It exists for others once the record names it."""
        id = earlier.id if earlier else os.urandom(6).hex()
        (self.folder.path / id).mkdir(mode=0o700, exist_ok=True)
        attempt = Attempt(RunFolder.create(str(self.folder.path / id)).path)
        write(attempt.work, work)
        if request.items_file and not attempt.items.exists():
            write(attempt.items, Path(request.items_file).read_bytes())
            Folder(Path(request.items_file).parents[2]).fetched.touch()
        attempt.write_plan(Plan(self.settings, request.lease_s))
        _set_deadline(attempt, request.time_limit_s)
        attempt.lease.touch()
        record = Record(
            id=id,
            attempt=earlier.attempt + 1 if earlier else 1,
            attempt_name=attempt.path.name,
            identity=request.identity,
            n_calls=request.n_calls,
            lease_s=request.lease_s,
            on_error=request.on_error,
        )
        self.folder.write_record(record)
        if earlier:
            self.folder.attempt(earlier).results.unlink(missing_ok=True)
            self.folder.attempt(earlier).reduced.unlink(missing_ok=True)
        return record


def _environment(settings: Settings, profile: str) -> dict[str, str]:
    """A hash for each setting that decides what software and files the calls meet."""
    settings = settings.for_profile(profile)
    template = Path(settings.template or "")
    parts = {
        "env": sorted((settings.env or {}).items()),
        "setup": settings.setup,
        "template": template.read_bytes() if template.is_file() else settings.template,
        "python": settings.python or sys.prefix,
        "workdir": os.path.realpath(settings.workdir or "."),
    }
    return {name: hashlib.sha256(repr(part).encode()).hexdigest() for name, part in parts.items()}


def _report(attempt: Attempt) -> Report:
    return read(attempt.report, Report) or Report(state="starting")


def _has_outcome(attempt: Attempt, report: Report) -> bool:
    """A network file system may show the master's last report before the file that it speaks of."""
    with contextlib.suppress(FileNotFoundError):
        os.listdir(attempt.path)  # makes an NFS client look afresh
        return attempt.outcome.stat().st_size == report.n_bytes
    return False


def _is_complete(attempt: Attempt, report: Report) -> bool:
    return report.state == "done" and not report.n_errors and _has_outcome(attempt, report)


def _check_outcome(attempt: Attempt, status: RunStatus) -> None:
    if status.state == "done" and not _has_outcome(attempt, status):
        raise FarmError(
            f"Run {status.name} is done, but its results in {attempt.path} are missing or incomplete. "
            "If that file system was purged, start the run again."
        )


def _set_deadline(attempt: Attempt, time_limit_s: float | None) -> None:
    if time_limit_s is None:
        attempt.deadline.unlink(missing_ok=True)
    else:
        write(attempt.deadline, b"%f" % (time.time() + time_limit_s))


def _await_end(attempt: Attempt, timeout_s: float) -> None:
    """Wait for the master's last report or its death. This asks no scheduler."""
    began = time.monotonic()
    while (waited_s := time.monotonic() - began) < timeout_s:
        if not attempt.path.exists() or not _report(attempt).is_live or launch.has_died_here(attempt):
            return
        time.sleep(min(0.01 + waited_s / 50, 0.5))


def _give_up(attempt: Attempt) -> None:
    """End a master that has not ended by itself, and its jobs, and write its last report for it."""
    if not _report(attempt).is_live:
        return
    was_cancelled = attempt.cancel.exists()
    attempt.cancel.touch()  # in case it is only stalled, on a host that we cannot signal
    evidence = launch.stop(attempt)
    if not (report := _report(attempt)).is_live:
        return
    cleared = launch.cancel_jobs(report)
    message = "It was cancelled on request."
    if not was_cancelled:
        tail, _ = _read_log(attempt.log, 0, limit=2000)
        message = f"Its master ended without a word. {evidence}\n{tail}".strip()
    state = "cancelled" if was_cancelled else "lost"
    attempt.write_report(replace(report, state=state, message=f"{message}\n{cleared}".strip()))


def _read_log(path: Path, offset: int, limit: int = _LOG_BYTES) -> tuple[str, int]:
    """The whole lines after `offset`, or the last of them, and where they end."""
    if not path.exists():
        return "", 0
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        offset = 0 if offset > size else offset
        start = file.seek(max(offset, size - limit))
        data = b"".join(file.read(limit).rpartition(b"\n")[:2])
    skipped = f"({start - offset:,} more bytes are in {path})\n" if start > offset else ""
    return skipped + data.decode(errors="replace"), start + len(data)


def main() -> None:
    envelope, payload = requests.unpack(sys.stdin.buffer.read(), requests.Envelope)
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a scheduler's hook or an unpickled module prints stays out of the reply
    request = envelope.request
    try:
        service = Service(Settings.from_remote(envelope.settings), request.name, request.id)
        status, payload = service.answer(request, payload)
        reply = requests.Reply(status)
    except (FarmError, ValueError) as error:
        reply, payload = requests.Reply(refusal=requests.Refusal(type(error).__name__, str(error))), b""
    with output:
        output.write(requests.pack(reply, payload))


if __name__ == "__main__":
    main()
