"""The sealed channel: records are authenticated and encrypted the way TLS 1.3 does it.

Both sides hold the farm's secret and give a fresh random to each connection. HKDF turns the three into one
AES-GCM key for each direction, and the nonce counts the records, so a record that is forged, replayed,
reordered, reflected or taken from another connection fails to open.
"""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from farmcore.wire.frames import LARGE
from farmcore.wire.link import HEADER, PIECE, Link
from farmcore.wire.messages import Buffer, Message

RANDOM_BYTES = 32
_TAG_BYTES = 16
MAX_RECORD = HEADER.size + PIECE + _TAG_BYTES
NO_HEADER = bytes(HEADER.size)
"""For the one record that comes before the link: the worker's `Join`."""


def _derive(secret: bytes, salt: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), 32, salt, b"hpcfarm " + purpose).derive(secret)


def admission_token(secret: bytes) -> bytes:
    """Lets a peer past ZeroMQ's own check. It travels in the clear, and tells nothing of the secret."""
    return _derive(secret, b"", b"admission").hex().encode()


class Channel:
    """One side of one connection. After a `ValueError` the connection must be given up."""

    def __init__(self, secret: bytes, worker_random: bytes, master_random: bytes, *, is_master: bool) -> None:
        up, down = (AESGCM(_derive(secret, worker_random + master_random, way)) for way in (b"up", b"down"))
        self._out, self._in = (down, up) if is_master else (up, down)
        self._n_out = self._n_in = 0

    def seal(self, header: bytes, body: Buffer, scratch: memoryview) -> Buffer:
        """The record to send. A large one lies in `scratch`, of `MAX_RECORD` bytes, until the next call."""
        self._n_out += 1
        nonce = self._n_out.to_bytes(12)
        if len(body) < LARGE:
            return header + self._out.encrypt(nonce, body, header)
        record = scratch[: HEADER.size + len(body) + _TAG_BYTES]
        record[: HEADER.size] = header
        self._out.encrypt_into(nonce, body, header, record[HEADER.size :])
        return record

    def open(self, record: memoryview, into: memoryview | None = None) -> Buffer:
        self._n_in += 1
        nonce, header, sealed = self._n_in.to_bytes(12), record[: HEADER.size], record[HEADER.size :]
        try:
            if into is None:
                return self._in.decrypt(nonce, sealed, header)
            self._in.decrypt_into(nonce, sealed, header, into)
            return into
        except InvalidTag:
            raise ValueError("a record failed authentication") from None

    def receive(self, record: memoryview, link: Link) -> list[tuple[Message, Buffer]]:
        """Open a record and pass it to the link."""
        header = record[: HEADER.size]
        into = link.space(header, len(record) - HEADER.size - _TAG_BYTES)
        return link.receive(header, self.open(record, into), in_place=into is not None)
