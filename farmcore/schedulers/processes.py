"""Schedulers whose jobs are child processes of the master: a worker, an MPI launcher or an ssh client."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from farmcore.errors import SubmitError
from farmcore.runs.folder import RunFolder
from farmcore.schedulers.base import JobRequest, JobStatus, Scheduler, Unavailable
from farmcore.schedulers.commands import signal_group
from farmcore.schedulers.files import describe_log, log_path, remove_tickets
from farmcore.settings import Settings


@dataclass
class Child:
    job: int
    process: subprocess.Popen[bytes]
    outlives_us: bool

    def has_ended(self) -> bool:
        """Once it has, it is reaped and whatever it left in its process group is killed."""
        if self.process.returncode is None and self.process.poll() is not None:
            signal_group(self.process.pid, signal.SIGKILL)
            assert self.process.stdin
            self.process.stdin.close()
        return self.process.returncode is not None

    def status(self) -> JobStatus:
        if not self.has_ended():
            return JobStatus("running")
        if (code := self.process.returncode) < 0:
            return JobStatus("ended", f"signal {-code} ({signal.strsignal(-code)})", exit_code=128 - code)
        return JobStatus("ended", f"exit status {code}", exit_code=code)

    def tell(self, data: bytes) -> None:
        """Write to its standard input. If it has already ended, its status will say why."""
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.write(data)


class ProcessScheduler(Scheduler):
    """A job's id is its process id, unless a subclass files its children under other names."""

    is_queued = False
    poll_s = (0.2, 2)

    grace_s: ClassVar[float] = 3
    """From asking a job to end until it is killed."""

    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        super().__init__(settings, folder)
        self.children: dict[str, Child] = {}

    def start(
        self,
        request: JobRequest,
        job: int,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: str | None = None,
    ) -> Child:
        try:
            with open(log_path(self.folder, job), "ab") as log:
                process = subprocess.Popen(
                    argv,
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    env={**env, "FARMCORE_RUN": self.job_name},
                    cwd=cwd,
                    start_new_session=True,
                )
        except BlockingIOError as error:
            raise Unavailable(f"Cannot start {argv[0]}, as this user has too many processes") from error
        except OSError as error:
            raise SubmitError(
                f"Cannot start {argv[0]} for a job of scheduler {self.name!r}: {error}"
            ) from error
        return Child(job, process, outlives_us=bool(request.command))

    def status(self, ids: Sequence[str]) -> dict[str, JobStatus]:
        others = self.find_jobs() if set(ids) - self.children.keys() else []
        return {
            job_id: self.children[job_id].status()
            if job_id in self.children
            else JobStatus("running" if job_id in others else "ended")
            for job_id in ids
        }

    def cancel(self, ids: Sequence[str]) -> None:
        def live() -> list[str]:
            return [job_id for job_id, status in self.status(ids).items() if status.state != "ended"]

        for numbers in ([signal.SIGTERM, signal.SIGCONT], [signal.SIGKILL]):
            for job_id in live():
                for number in numbers:
                    signal_group(int(job_id), number)
            wait_until(lambda: not live(), self.grace_s)

    def find_jobs(self) -> list[str]:
        import psutil

        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                leads = os.getsid(process.pid) == process.pid
                if leads and process.environ().get("FARMCORE_RUN") == self.job_name:
                    found.append(str(process.pid))
        return found

    def log_tail(self, job_id: str) -> str:
        if job_id not in self.children:
            return f"The log of job {job_id} is in {self.folder.logs}."
        return describe_log(log_path(self.folder, self.children[job_id].job))

    def close(self) -> None:
        remove_tickets(self.folder)
        self.cancel([job_id for job_id, child in self.children.items() if not child.outlives_us])


def wait_until(condition: Callable[[], bool], timeout_s: float) -> None:
    start = time.monotonic()
    while not condition() and (waited := time.monotonic() - start) < timeout_s:
        time.sleep(0.001 + waited / 10)
