"""An append-only file of checksummed records, with one writer at a time.

The file is a line that names the format, then records. Each has a fixed head (marker, kind, tag, length and
two CRC-32s) and a payload. After damage a reader looks for the next marker, so only the records that were hit
are lost. The head's checksum covers its offset, so a journal inside a payload is never taken for records.
"""

import contextlib
import errno
import fcntl
import os
import re
import struct
import threading
import warnings
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from farmcore.errors import CheckpointError, FarmWarning

FIRST_LINE = b"hpcfarm checkpoint 1\n"
_MARKER = b"\xf7HF1"
_HEAD = struct.Struct("<4sc16sQI")  # marker, kind, tag, length, the payload's checksum
_HEAD_BYTES = _HEAD.size + 4
_BLOCK_BYTES = 1 << 20
_SYNC_S = 2.0


class Record(NamedTuple):
    kind: bytes
    tag: bytes
    payload: bytes


def _head_checksum(head: bytes, offset: int) -> bytes:
    return zlib.crc32(head + offset.to_bytes(8)).to_bytes(4)


class Scan:
    """The whole records of a journal, in order. The attributes are set once all have been read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.end = 0
        """Where the last whole record ends."""
        self.damaged_bytes = 0

    def __iter__(self) -> Iterator[Record]:
        with open(self.path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            start = file.read(len(FIRST_LINE))
            self._check_version(start)
            at = good_bytes = len(start)
            while at < size:
                if record := self._record(file, at, size):
                    self.end = at = file.tell()
                    good_bytes += _HEAD_BYTES + len(record.payload)
                    yield record
                else:
                    at = self._next_marker(file, at + 1, size)
            self.damaged_bytes = size - good_bytes
            if not self.end and not FIRST_LINE.startswith(start):
                self._check_blank(file)

    def _check_version(self, start: bytes) -> None:
        if start != FIRST_LINE and (other := re.fullmatch(rb"hpcfarm checkpoint (\d[\d\n])", start)):
            raise CheckpointError(
                f"The checkpoint {self.path} has format {int(other[1])}, and this hpcfarm reads format 1. "
                "Use the version that wrote it, or give another path."
            )

    def _check_blank(self, file: BinaryIO) -> None:
        """A crash can leave a new file as nothing but zeros. Anything else is somebody's data."""
        file.seek(0)
        while block := file.read(_BLOCK_BYTES):
            if block.strip(b"\0"):
                raise CheckpointError(
                    f"{self.path} is not an hpcfarm checkpoint, and was left as it is. Give another path."
                )

    @staticmethod
    def _record(file: BinaryIO, at: int, size: int) -> Record | None:
        file.seek(at)
        head = file.read(_HEAD.size)
        if file.read(4) != _head_checksum(head, at):
            return None
        _, kind, tag, length, checksum = _HEAD.unpack(head)
        if at + _HEAD_BYTES + length > size:
            return None
        payload = file.read(length)
        return Record(kind, tag, payload) if zlib.crc32(payload) == checksum else None

    @staticmethod
    def _next_marker(file: BinaryIO, at: int, size: int) -> int:
        for start in range(at, size, 4096):
            file.seek(start)
            if (found := file.read(4096 + len(_MARKER)).find(_MARKER)) >= 0:
                return start + found
        return size


class Journal:
    """The writer. Making one takes the lock and changes nothing; `start` readies the file for appends.

    The lock is the kernel's, on the file itself: NFS hands it to the server, and it ends with its owner.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._end = 0
        self._synced = 0
        self._sync_error: OSError | None = None
        self._closing = threading.Event()
        self._syncer = threading.Thread(target=self._sync_often, name="hpcfarm-checkpoint", daemon=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)  # noqa: SIM115
        _writers.add(self)
        try:
            self._lock()
        except BaseException:
            self._file.close()
            raise

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._in_use() from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            message = f"The file system of {self.path} has no locks: do not start two runs on it at once."
            warnings.warn(message, FarmWarning, stacklevel=2)
        if not os.path.samestat(os.fstat(self._file.fileno()), self.path.stat()):
            raise self._in_use()  # its owner has just made it a backup

    def _in_use(self) -> CheckpointError:
        return CheckpointError(
            f"Another run is using the checkpoint {self.path}. Let it finish, stop it, or give another path."
        )

    def start(self, end: int) -> None:
        """Append from `end`, which a `Scan` found: nothing after it can be read."""
        self._file.truncate(end)
        self._end = end
        if not end:
            self._write(FIRST_LINE)
        self._syncer.start()

    def append(self, record: Record) -> None:
        """Hand a record to the operating system. After an `OSError`, the file is as it was."""
        if self._sync_error:
            raise self._sync_error
        if os.fstat(self._file.fileno()).st_size != self._end:  # for mounts whose locks stop at the host
            raise self._in_use()
        head = _HEAD.pack(_MARKER, record.kind, record.tag, len(record.payload), zlib.crc32(record.payload))
        self._write(head + _head_checksum(head, self._end), record.payload)

    def _write(self, *pieces: bytes) -> None:
        at = self._end
        try:
            for whole in pieces:
                piece = memoryview(whole)
                while piece:
                    written = os.pwrite(self._file.fileno(), piece, at)
                    piece, at = piece[written:], at + written
            self._end = at
        except BaseException:
            with contextlib.suppress(OSError):
                self._file.truncate(self._end)
            raise

    def _sync_often(self) -> None:
        while not self._closing.wait(_SYNC_S):
            self._sync()
        self._sync()

    def _sync(self) -> None:
        if self._synced != self._end:
            self._synced = self._end
            try:
                os.fsync(self._file.fileno())
            except OSError as error:  # NFS tells of a full disk or quota only here
                self._sync_error = error

    def close(self) -> None:
        """Flush to the disk and give up the lock."""
        self._closing.set()
        with self._file:
            if self._syncer.is_alive():
                self._syncer.join()
        error, self._sync_error = self._sync_error, None
        if error:
            raise error


_writers: weakref.WeakSet[Journal] = weakref.WeakSet()


def _disown() -> None:
    """A forked child shares its parent's lock, and would hold it after the parent was killed."""
    for writer in _writers:
        writer._file.close()


os.register_at_fork(after_in_child=_disown)
