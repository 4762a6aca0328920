"""The `papermill` command, less its races: it picks TCP ports well before it binds them, and waits only 4 s."""

import os
from functools import partialmethod

from papermill.cli import papermill
from papermill.clientwrap import PapermillNotebookClient as Client
from traitlets.config import Config

if __name__ == "__main__":
    sockets = {"transport": "ipc", "ip": f"{os.environ.get('IPYTHONDIR')}/kernel"}
    Client.__init__ = partialmethod(Client.__init__, config=Config(KernelManager=sockets), iopub_timeout=120)
    papermill()
