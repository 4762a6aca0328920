"""The errors that a farm raises. A call's own exception is raised as it is."""

from typing import Any


class FarmError(Exception):
    """Base of hpcfarm's errors."""

    results: Any = None
    """When `Farm.run` raised this: the `Results` of all that had finished."""


class CallsFailed(FarmError):
    """A call failed, so `Farm.run` stopped."""


class CallCrashed(FarmError):
    """A call ended its own process, or was killed for its memory, on every attempt."""


class CallTimeout(FarmError):
    """A call ran past `call_timeout`."""


class CallKilled(FarmError):
    """A call was stopped on request."""


class WorkerLost(FarmError):
    """The worker that held a call went away, and the call may not run again."""


class TransferError(FarmError):
    """A call's arguments, result or exception could not travel between processes."""


class SubmitError(FarmError):
    """The scheduler refused a job."""


class StartupError(FarmError):
    """The master could not start, or jobs start but no worker comes of them."""


class CheckpointError(FarmError):
    """A checkpoint cannot be used or written."""


class FarmWarning(UserWarning):
    """Something that did not stop the work but deserves a look."""


class RemoteTraceback(Exception):
    """The text of a worker's traceback, attached to a call's exception as its `__cause__`."""
