"""Where the master listens, and the addresses by which workers may reach it."""

import ipaddress
import random
import socket

import zmq

from farmcore.errors import StartupError
from farmcore.settings import Settings
from farmcore.wire.sockets import Socket

LOOPBACK = "127.0.0.1"


def candidates(settings: Settings, *, is_local: bool) -> tuple[str, ...]:
    """Nodes and login hosts name their networks differently, so a worker tries each in turn."""
    if settings.address or is_local:
        return settings.address or (LOOPBACK,)
    import psutil

    stats = psutil.net_if_stats()
    found = [
        (name, ipaddress.ip_address(entry.address))
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and name in stats and stats[name].isup
    ]
    # Private networks are the cluster's own; bridges of containers lead nowhere; loopback serves a one-node cluster.
    found.sort(
        key=lambda item: (
            item[1].is_loopback,
            item[0].startswith(("docker", "virbr")),
            not item[1].is_private,
        )
    )
    addresses = [str(address) for _, address in found if not address.is_link_local]
    return tuple(dict.fromkeys([*addresses[:1], socket.gethostname(), *addresses[1:]]))


def _is_loopback(address: str) -> bool:
    return address == "localhost" or address.startswith("127.")


def bind(router: Socket, addresses: tuple[str, ...], ports: range) -> int:
    """Listen on loopback alone where no worker needs more. Returns the port."""
    host = "*"
    if all(map(_is_loopback, addresses)):
        host = LOOPBACK if len(addresses) > 1 or addresses[0] == "localhost" else addresses[0]
    router.ipv6 = any(":" in address for address in addresses)
    problem = ""
    for port in random.SystemRandom().sample(ports, len(ports)) if ports else ["*"]:
        try:
            router.bind(f"tcp://{host}:{port}")
        except zmq.ZMQError as error:
            problem = error.strerror or ""
        else:
            return int(router.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
    which = f"any of the ports {ports[0]}-{ports[-1]}" if ports else "any port"
    raise StartupError(
        f"The master cannot listen on {which}: {problem}. Free one, or widen the ports setting"
    )
