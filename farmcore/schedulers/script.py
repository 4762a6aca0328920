"""Any queue, through the user's own commands to submit, list and cancel."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from farmcore.resources import Shape
from farmcore.runs.folder import RunFolder
from farmcore.schedulers.base import JobRequest, JobStatus
from farmcore.schedulers.batch import BatchScheduler
from farmcore.schedulers.commands import Outcome
from farmcore.schedulers.files import log_path
from farmcore.settings import Settings

_COMMANDS = ("submit_command", "status_command", "cancel_command")
_WAITING = re.compile(r"pd|pend(ing)?|q|qw|queued|waiting|idle", re.IGNORECASE)
_SUSPENDED = re.compile(r"s|[us]?susp(ended)?", re.IGNORECASE)


class Script(BatchScheduler):
    name = "script"
    prefix = ""
    job_id = r"^(?:Submitted batch job |\s*)(?=\S*\d)(\w[\w.:@/\[\]-]*)(?:;\S+| on cluster \S+)?\s*$"
    max_array = 1
    late_s = 10
    tells_memory = True

    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        if missing := [name for name in _COMMANDS if not getattr(settings, name)]:
            raise ValueError(
                f"scheduler='script' needs {' and '.join(missing)}. "
                "To start the workers yourself, use scheduler='manual'"
            )
        super().__init__(settings, folder)
        self._ids_file = folder.path / "job-ids"

    def directives(self, shape: Shape) -> list[str]:
        """They keep their own prefix, since only the user knows it."""
        if bare := [line for line in shape.directives if not line.startswith("#")]:
            raise ValueError(
                f"Under scheduler='script', the directive {bare[0]!r} needs its prefix, such as #SBATCH"
            )
        return list(shape.directives)

    def environment(self) -> dict[str, str]:
        return super().environment() | {"FARMCORE_JOB_NAME": self.job_name}

    def script_leak(self) -> str:
        """Only the user knows where the command takes a script, and vouches for that with shared_run_dir."""
        return ""

    def run_submit(self, request: JobRequest, name: str, script: Path) -> Outcome:
        shape = request.shape
        wanted = {
            "CORES": shape.cores,
            "MEMORY_MB": -(-shape.memory_bytes // 2**20),
            "GPUS": shape.gpus,
            "WALLTIME_S": round(shape.walltime_s),
            "QUEUE": shape.queue,
            "ACCOUNT": shape.account,
        }
        env = self.environment() | {f"FARMCORE_JOB_{key}": str(value or "") for key, value in wanted.items()}
        outcome = self.run([*request.settings.submit_command, str(script)], env=env)
        if outcome.code == 0:
            with open(self._ids_file, "a") as file:
                for job_id in re.findall(self.job_id, outcome.out, re.MULTILINE)[-1:]:
                    print(job_id, request.first_job, file=file)
        return outcome

    def is_temporary(self, outcome: Outcome) -> bool:
        return outcome.code == os.EX_TEMPFAIL

    def _submitted(self) -> dict[str, int]:
        lines = self._ids_file.read_text().splitlines() if self._ids_file.exists() else []
        return {job_id: int(number) for job_id, number in map(str.split, lines)}

    def listing(self, wholes: Sequence[str]) -> dict[str, JobStatus]:
        numbers, found = self._submitted(), {}
        for line in self.run(self.settings.status_command).checked().splitlines():
            job_id, state, reason = [*line.split(None, 2), "", "", ""][:3]
            if job_id not in numbers:
                continue
            # Where the command tells no state, a job's log shows that it has started.
            if _WAITING.fullmatch(state) or not (state or log_path(self.folder, numbers[job_id]).exists()):
                found[job_id] = JobStatus("pending", reason.strip())
            else:
                found[job_id] = JobStatus("suspended" if _SUSPENDED.fullmatch(state) else "running")
        return found

    def named(self, name: str) -> list[str]:
        return list(self.listing([])) if name == self.job_name else []

    def cancel_argvs(self, ids: Sequence[str]) -> list[list[str]]:
        return [[*self.settings.cancel_command, *ids]]

    def cancel_failed(self, outcome: Outcome, ids: Sequence[str]) -> bool:
        """The command may well fail for a job that has ended."""
        return bool(outcome.code) and not self.listing(ids).keys().isdisjoint(ids)
