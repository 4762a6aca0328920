"""All that a worker needs to find its master and be let in. It holds the secret, so it is kept private."""

import msgspec


class Ticket(msgspec.Struct, frozen=True, kw_only=True):
    addresses: tuple[str, ...]
    """Host names or addresses to try, in order."""
    port: int
    secret: bytes
    lost_after_s: float
    env: dict[str, str] = {}
    """The `env` setting. It travels here so that it stands in no script."""

    def encode(self) -> bytes:
        """One line, for an owner-only file or a worker's standard input."""
        return msgspec.json.encode(self) + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> Ticket:
        return msgspec.json.decode(line, type=cls)

    def __repr__(self) -> str:
        return f"Ticket(addresses={self.addresses}, port={self.port})"
