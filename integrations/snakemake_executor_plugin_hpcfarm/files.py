"""Looking for files that another machine has just written."""

import os
from collections.abc import Iterable
from contextlib import suppress

POLL_S = 0.1


def unseen(paths: Iterable[str]) -> list[str]:
    """Those that do not exist, even after a fresh look at their folders.

    NFS remembers for up to a minute that a name was absent. Opening the folder makes it ask the server.
    """
    missing = [path for path in paths if not os.path.exists(path)]
    for folder in {os.path.dirname(os.path.abspath(path)) for path in missing}:
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        with suppress(OSError), os.scandir(folder):
            pass
    return [path for path in missing if not os.path.exists(path)]
