"""No scheduler: the farm waits for workers that the user starts, and says how to start one."""

import shlex
import sys
from collections.abc import Sequence

from farmcore.errors import SubmitError
from farmcore.schedulers.base import JobRequest, JobStatus, Scheduler
from farmcore.schedulers.files import remove_tickets, ticket_path, write_ticket


class Manual(Scheduler):
    """Its one job stands for the wish for a worker, and is pending until the master withdraws it."""

    name = "manual"
    is_queued = False

    def max_jobs(self) -> int:
        return 1

    def _command(self) -> str:
        python = self.settings.python or sys.executable
        return shlex.join([python, "-m", "farmcore.worker", str(ticket_path(self.folder))])

    def script(self, request: JobRequest) -> str:
        return f"#!/bin/bash\nexec {self._command()}\n"

    def submit(self, request: JobRequest) -> list[str]:
        if not request.ticket:
            raise SubmitError("scheduler='manual' cannot run a command as a job")
        write_ticket(self.folder, request)
        return [f"manual-{request.first_job + offset}" for offset in range(request.count)]

    def status(self, ids: Sequence[str]) -> dict[str, JobStatus]:
        return dict.fromkeys(ids, JobStatus("pending", f"start workers with: {self._command()}"))

    def cancel(self, ids: Sequence[str]) -> None:
        """Workers leave when their master does."""

    def find_jobs(self) -> list[str]:
        return []

    def log_tail(self, job_id: str) -> str:
        return "A worker that was started by hand logs to its own standard output."

    def close(self) -> None:
        remove_tickets(self.folder)
