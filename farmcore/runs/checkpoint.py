"""A run's finished calls, kept in a journal so that the same run can go on after any kill.

Every record is tagged with the hash of the run that wrote it, and the last record says whose checkpoint it
is. The identity records only serve to say what differs, so losing one costs no result.
"""

import contextlib
import hashlib
import itertools
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from farmcore.errors import CheckpointError, FarmWarning
from farmcore.parsers import one_of
from farmcore.runs.fingerprint import Fingerprint
from farmcore.runs.journal import Journal, Record, Scan
from farmcore.runs.pickles import Codec

if TYPE_CHECKING:
    from farmcore.results import Results

type Chunk = tuple[Sequence[int], list[Any], list[int] | None]
"""Indices, values and rounds. Without rounds the values are results; with them, those rounds' inputs."""

_IDENTITY, _DEFINITION, _CHUNK = b"I", b"D", b"C"


class _Identity(msgspec.Struct):
    n_calls: int
    python: str
    digests: dict[str, str]
    parts: dict[str, dict[str, str]]

    def tag(self) -> bytes:
        return hashlib.sha256(msgspec.json.encode([self.n_calls, self.digests], order="sorted")).digest()[:16]

    def changes_since(self, old: _Identity) -> str:
        changes = []
        if old.n_calls != self.n_calls:
            changes.append(f"the number of calls ({old.n_calls:,} then, {self.n_calls:,} now)")
        for name in _differing(old.digests, self.digests):
            parts = _differing(old.parts.get(name, {}), self.parts.get(name, {}))
            listed = ", ".join(parts[:5]) + (f" and {len(parts) - 5} more" if len(parts) > 5 else "")
            changes.append(f"{name} ({listed})" if parts else name)
        if old.python != self.python:
            changes.append(f"Python ({old.python} then, {self.python} now), which compiles the code anew")
        return "; ".join(changes)


def _differing(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [name for name in {**new, **old} if old.get(name) != new.get(name)]


@contextlib.contextmanager
def _explained(doing: str, path: Path, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot {doing} the checkpoint {path}: {error.strerror}. {remedy}") from error


class Checkpoint:
    def __init__(
        self, path: str | os.PathLike[str], n_calls: int, identity: Mapping[str, object], if_changed: str
    ) -> None:
        """Open and lock the checkpoint of the run that the named objects of `identity` describe."""
        one_of("error", "keep", "restart")(if_changed, "if_changed")
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f'checkpoint={path!r} must be the path of a file, such as "run.ckpt"')
        self.path = Path(path).expanduser().resolve()
        prints = {name: _fingerprint(name, subject) for name, subject in identity.items()}
        self._identity = _Identity(
            n_calls,
            "{}.{}".format(*sys.version_info),
            {name: found.digest for name, found in prints.items()},
            {name: found.parts for name, found in prints.items()},
        )
        self._tag = self._identity.tag()
        classes = (item for found in prints.values() for item in found.classes.items())
        self._codec = Codec({name: alike[0] for name, alike in classes if len(alike) == 1})
        with _explained("open", self.path, "Give the path of a file that you can write."):
            self._journal = Journal(self.path)
            try:
                self._take_over(if_changed)
            except BaseException:
                with contextlib.suppress(OSError):
                    self._journal.close()
                raise

    def _take_over(self, if_changed: str) -> None:
        scan = Scan(self.path)
        tag, identities, has_chunks = self._tag, {}, False
        for record in scan:
            tag, has_chunks = record.tag, has_chunks or record.kind == _CHUNK
            if record.kind == _IDENTITY:
                identities[tag] = record.payload
        is_foreign = has_chunks and tag != self._tag
        if is_foreign and if_changed == "error":
            raise self._mismatch(identities.get(tag))
        if is_foreign and if_changed == "restart":
            self._back_up()
            self._journal.start(0)
        else:
            _warn_of_damage(scan)
            self._journal.start(scan.end)
        self._journal.append(Record(_IDENTITY, self._tag, msgspec.json.encode(self._identity)))

    def _mismatch(self, stored: bytes | None) -> CheckpointError:
        changes = "unknown, because that part of the file is damaged"
        if stored:
            changes = self._identity.changes_since(msgspec.json.decode(stored, type=_Identity))
        return CheckpointError(
            f"The checkpoint {self.path} is from a different run. What differs: {changes}.\n"
            'Pass if_changed="keep" to use its results all the same, matched to the inputs by position, or '
            f'if_changed="restart" to start afresh and keep it as {self._backup_path().name}.'
        )

    def _backup_path(self) -> Path:
        numbered = (self.path.with_name(f"{self.path.name}.{n}") for n in itertools.count(1))
        return next(path for path in numbered if not os.path.lexists(path))

    def _back_up(self) -> None:
        backup = self.path.rename(self._backup_path())
        with contextlib.closing(self._journal):
            self._journal = Journal(self.path)
        message = f"The checkpoint {self.path} was from a different run, and is kept as {backup.name}."
        warnings.warn(message, FarmWarning, stacklevel=2)

    def load(self) -> Iterator[Chunk]:
        """What was appended before, in that order."""
        failures = []
        with _explained("read", self.path, "Try again when its file system is well."):
            for record in Scan(self.path):
                try:
                    chunk = _decode(record, self._codec)
                except Exception as error:
                    failures.append(repr(error))
                    continue
                if chunk:
                    yield _below(self._identity.n_calls, chunk)
        if failures:
            message = f"Some results in {self.path} cannot be loaded, so their calls run again: {failures[0]}"
            warnings.warn(message, FarmWarning, stacklevel=2)

    def append(self, indices: Sequence[int], values: list[Any], rounds: list[int] | None = None) -> None:
        """Once this returns, the chunk outlives the process; a few seconds later, the machine too."""
        with self._writing():
            try:
                payload = self._codec.dumps((indices, values, rounds), self._define)
            except OSError, CheckpointError:
                raise
            except Exception as error:
                message = f"A result cannot be pickled for the checkpoint {self.path}: {error!r}"
                raise CheckpointError(message) from error
            self._journal.append(Record(_CHUNK, self._tag, payload))

    def _define(self, definition: bytes) -> None:
        self._journal.append(Record(_DEFINITION, self._tag, definition))

    def close(self) -> None:
        with self._writing():
            self._journal.close()

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return _explained("write", self.path, "What it holds is safe: make room, or move it, and run again.")


def _fingerprint(name: str, subject: object) -> Fingerprint:
    try:
        return Fingerprint(subject)
    except RecursionError:
        raise CheckpointError(
            f"Objects in the {name} are nested too deeply to be compared with a checkpoint. "
            "Flatten them, or raise the limit with sys.setrecursionlimit."
        ) from None


def _decode(record: Record, codec: Codec) -> Chunk | None:
    if record.kind == _DEFINITION:
        codec.learn(record.payload)
    return codec.loads(record.payload) if record.kind == _CHUNK else None


def _below(n_calls: int, chunk: Chunk) -> Chunk:
    """A checkpoint that was kept in spite of a change may hold more calls than the run has."""
    indices, values, rounds = chunk
    if max(indices, default=-1) < n_calls:
        return chunk
    kept = [at for at, index in enumerate(indices) if index < n_calls]
    return [indices[at] for at in kept], [values[at] for at in kept], rounds and [rounds[at] for at in kept]


def _warn_of_damage(scan: Scan) -> None:
    if scan.damaged_bytes:
        warnings.warn(
            f"{scan.damaged_bytes:,} bytes of the checkpoint {scan.path} are damaged or half written. "
            "The rest is used; calls whose results were lost count as not run.",
            FarmWarning,
            stacklevel=3,
        )


def read_checkpoint(path: str | os.PathLike[str]) -> Results:
    """The results in a checkpoint, with `NOT_RUN` for the other calls. A run may be writing to it.

    It holds pickles, so read only checkpoints that you trust.
    """
    from farmcore.results import NOT_RUN, Results
    from farmcore.summary import Summary

    scan, codec = Scan(Path(path).expanduser()), Codec({})
    results: list[Any] = []
    identities, tag = {}, b""
    with _explained("read", scan.path, "Give the path that the run had as `checkpoint`."):
        for record in scan:
            tag = record.tag
            if record.kind == _IDENTITY:
                identities[tag] = msgspec.json.decode(record.payload, type=_Identity)
            indices, values, rounds = _decode_or_explain(record, codec, scan.path) or ((), [], None)
            results += [NOT_RUN] * (max(indices, default=-1) + 1 - len(results))
            for index, value in zip(indices, values, strict=True) if rounds is None else ():
                results[index] = value
    _warn_of_damage(scan)
    n_calls = identities[tag].n_calls if tag in identities else len(results)
    results = results[:n_calls] + [NOT_RUN] * (n_calls - len(results))
    n_not_run = sum(value is NOT_RUN for value in results)
    return Results(results, {}, Summary(n_calls=n_calls, n_not_run=n_not_run))


def _decode_or_explain(record: Record, codec: Codec, path: Path) -> Chunk | None:
    try:
        return _decode(record, codec)
    except Exception as error:
        raise CheckpointError(
            f"The results in {path} cannot be loaded: {error!r}. "
            "Read them where the modules that the run used can be imported."
        ) from error
