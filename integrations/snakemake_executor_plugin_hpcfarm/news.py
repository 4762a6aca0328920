"""The farm's events, in Snakemake's log."""

import logging
from typing import Any

from farmcore import Event

_REMINDER_S = 60
_TOLD = {"scheduler", "job_submitted", "job_state", "job_ended", "worker_joined"}
_WARNED = {"worker_lost", "worker_disconnected"}


class News(logging.Handler):
    """A subscriber that says what the scheduler is doing, and keeps saying why jobs wait.

    Until it is closed, it also takes the farm's warnings, which would otherwise miss Snakemake's log file.
    """

    def __init__(self, logger: Any) -> None:
        super().__init__()
        logging.getLogger("hpcfarm").addHandler(self)
        self._logger = logger
        self._last_told = 0.0
        self.is_ending = False
        """Then only warnings are told, not the end of each job."""

    def emit(self, record: logging.LogRecord) -> None:
        self._logger.warning(self.format(record))

    def close(self) -> None:
        logging.getLogger("hpcfarm").removeHandler(self)
        super().close()

    def __call__(self, event: Event) -> None:
        if event.kind in _WARNED:
            self._logger.warning(f"hpcfarm: {event.text}")
        elif self.is_ending or event.data.get("state") == "running":  # its worker joins, which says more
            return
        elif event.kind in _TOLD:
            self._logger.info(f"hpcfarm: {event.text}")
            self._last_told = event.time
        elif event.status and event.status.jobs_pending and event.time - self._last_told >= _REMINDER_S:
            self._logger.info(f"hpcfarm: {event.status}")
            self._last_told = event.time
