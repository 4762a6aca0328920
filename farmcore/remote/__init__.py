"""`via`: the master on a login node, and the front end elsewhere.

    front end -- client --(ssh)-- gate --(owner-only socket)-- server -- master

The server outlives any one SSH connection. Each connection starts a gate, which hands its standard input and
output to the server, and the session goes on from where it broke off.
"""

from farmcore.settings import Settings
from farmcore.wire.messages import Deliver, MasterLink


def connect(settings: Settings, deliver: Deliver) -> MasterLink:
    """Start a master on `settings.via`. This returns at once; a failure is delivered as `Ended`."""
    from farmcore.remote.client import Client

    return Client(settings, deliver)
