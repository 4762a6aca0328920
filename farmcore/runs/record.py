"""The record of a run. The master's loop feeds it, so no method here may wait for the disk."""

from farmcore.events import Event, Status
from farmcore.runs.folder import RunFolder
from farmcore.settings import Settings


class Recorder:
    def __init__(self, folder: RunFolder, settings: Settings, scheduler: str) -> None:
        self.folder = folder

    def event(self, event: Event) -> None:
        """Any event but "progress" and "summary"."""

    def calls(self, worker: int, label: str, count: int, n_failed: int, seconds: float, cores: int) -> None:
        """`count` calls have just finished, after `seconds` together in one slot of `cores` cores."""

    def status(self, status: Status) -> None:
        """About once a second while there is work or a job, and once at the end."""

    def usage(self) -> str:
        """The text of `Status.usage`, as of now."""
        return ""

    def cancel_requested(self) -> bool:
        """Whether `hpcfarm cancel` has asked this run to stop. Asked about once a second."""
        return False

    def close(self) -> None:
        """The farm has ended. This one may wait for the disk."""
