"""`via`: the master on a login node, and the front end elsewhere.

    front end -- client --(ssh)-- gate --(owner-only socket)-- server -- master

The server outlives any one SSH connection. Each connection starts a gate, which hands its standard input and
output to the server, and the session goes on from where it broke off.
"""

import msgspec

from farmcore.settings import Settings
from farmcore.wire.messages import Buffer, Deliver, MasterLink


def connect(settings: Settings, deliver: Deliver) -> MasterLink:
    """Start a master on `settings.via`. This returns at once; a failure is delivered as `Ended`."""
    from farmcore.remote.client import Client

    return Client(settings, deliver)


def settings_there(payload: Buffer) -> Settings:
    """The payload of a remote master's `Ready`: its settings, with what the login node's files added."""
    return Settings.restore(msgspec.msgpack.decode(payload))
