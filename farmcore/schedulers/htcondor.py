"""HTCondor: condor_submit, condor_q, condor_history and condor_rm.

The script's `#CONDOR` lines become the submit description. The ticket goes by HTCondor's own file transfer,
so the nodes need not see the run folder.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import msgspec

from farmcore.resources import Shape
from farmcore.schedulers.base import Cause, JobRequest, JobStatus, Unavailable
from farmcore.schedulers.batch import BatchScheduler
from farmcore.schedulers.commands import Outcome
from farmcore.schedulers.files import ticket_path
from farmcore.schedulers.nodes import Node
from farmcore.schedulers.scripts import quote
from farmcore.worker.grant import PRESET_THREAD_COUNTS

_IDLE, _RUNNING, _REMOVED, _COMPLETED, _HELD, _SENDING_OUTPUT, _SUSPENDED = range(1, 8)
_HOLDS: dict[int, Cause] = {34: "memory", 46: "walltime", 47: "walltime"}


class _Ad(msgspec.Struct, rename="pascal"):
    cluster_id: int
    proc_id: int
    job_status: int
    last_job_status: int | None = None
    exit_code: int | None = None
    exit_signal: int | None = None
    hold_reason: str | None = None
    hold_reason_code: int | None = None
    remove_reason: str | None = None
    last_rej_match_reason: str | None = None


_ATTRIBUTES = ("-json", "-attributes", ",".join(_Ad.__struct_encode_fields__))


class HTCondor(BatchScheduler):
    name = "htcondor"
    prefix = "#CONDOR"
    index = "$1"
    first_index = 0
    index_separator = "."
    cancel_command = ("condor_rm",)
    tells_memory = True
    carries_ticket = returns_output = True
    presets = PRESET_THREAD_COUNTS
    unsupported = ("queue",)
    replaceable: ClassVar = {
        "cores": r"(?i:request_?cpus)\s*=",
        "memory_mb": r"(?i:request_?memory)\s*=",
        "gpus": r"(?i:request_?gpus)\s*=",
        "account": r"(?i:accounting_group)\s*=",
        "output": r"(?i:output)\s*=",
        "transfer": r"(?i:should_transfer_files)\s*=",
        "no_requeue": r"(?i:periodic_remove)\s*=",
    }
    reserved = r"^(?i:queue\b|(batch_name|executable|arguments)\s*=)"
    job_id = r"^(?:\d+ job\(s\) submitted to cluster |\s*)(\d+)(?:\.|\.0 - \d+\.\d+)\s*$"
    temporary = (
        r"Can't find address|Failed to connect|Failed to fetch ads|is not running|Couldn't (locate|connect)"
        r"|CEDAR:6001|SECMAN:200[37]|timed out"
    )
    job_limit = r"MAX_JOBS_(PER_OWNER|SUBMITTED)"
    array_limit = r"MAX_JOBS_PER_SUBMISSION"
    already_gone = r"not found|Couldn't find/remove|already (marked|completed)"
    max_array = 20000

    def variables(self, request: JobRequest) -> dict[str, object]:
        name = self.output_name(request)
        return {"transfer": True, "output": f"logs/{name}", "output_per_job": request.count > 1}

    def nodes(self, shape: Shape) -> list[Node]:
        if (
            self.ask("condor_config_val", "FLOCK_TO").strip()
            or "universe" in " ".join(shape.directives).lower()
        ):
            return []  # the job may run outside this pool
        sizes = ("TotalSlotCpus", "TotalSlotMemory", "TotalSlotGPUs ?: 0")
        slots = self.ask(
            "condor_status", "-constraint", "DynamicSlot =!= true", "-af", *map("int({})".format, sizes)
        )
        rows = re.findall(r"(?m)^(\d+) (\d+) (\d+)$", slots)
        return [Node(int(cores), int(megabytes) << 20, int(gpus)) for cores, megabytes, gpus in rows]

    def ticket(self, request: JobRequest) -> str:
        path = ticket_path(self.folder, request.shape.profile)
        return f'"$(ls "$_CONDOR_SCRATCH_DIR/{path.name}" 2>/dev/null || echo {quote(path)})"'

    def run_submit(self, request: JobRequest, name: str, script: Path) -> Outcome:
        lines = re.findall(rf"^{self.prefix} (.*)", script.read_text(errors="surrogateescape"), re.MULTILINE)
        if request.ticket and not re.search(r"(?im)^should_transfer_files\s*=\s*no", "\n".join(lines)):
            ticket = ticket_path(self.folder, request.shape.profile).name
            lines += [
                f"{key}_input_files = $({key}_input_files:), {ticket}" for key in ("transfer", "encrypt")
            ]
        lines += [f"executable = {script.name}", "arguments = $(Process)", f"batch_name = {name}"]
        description = "\n".join([*lines, f"queue {request.count}\n"])
        return self.run(["condor_submit", "-terse", "-"], stdin=description, cwd=self.folder.path)

    def single(self, new_id: str) -> str:
        return self.element(new_id, 0)

    def _ads(self, argv: Sequence[str], timeout_s: float | None = None) -> dict[str, _Ad]:
        output = self.run([*argv, *_ATTRIBUTES], timeout_s=timeout_s).checked()
        try:
            ads = msgspec.json.decode(os.fsencode(output.strip() or "[]"), type=list[_Ad])
        except (msgspec.DecodeError, UnicodeError) as error:
            raise Unavailable(f"{argv[0]} gave no list of jobs ({error}): {output[:500]}") from None
        return {f"{ad.cluster_id}.{ad.proc_id}": ad for ad in ads}

    def listing(self, wholes: Sequence[str]) -> dict[str, JobStatus]:
        ads = self._ads(["condor_q", *wholes])
        for job_id, ad in ads.items():
            if ad.job_status == _HELD:
                self.mark_stuck(job_id)
        return {job_id: _status(ad) for job_id, ad in ads.items()}

    def history(self, wholes: Sequence[str]) -> dict[str, JobStatus]:
        """A busy pool's history is long, so only its newest part is searched."""
        ads = self._ads(["condor_history", *wholes, "-scanlimit", "10000"], timeout_s=15)
        return {job_id: _status(ad) for job_id, ad in ads.items()}

    def named(self, name: str) -> list[str]:
        live = f'JobBatchName == "{name}" && JobStatus != {_REMOVED} && JobStatus != {_COMPLETED}'
        return list(self._ads(["condor_q", "-constraint", live]))


def _status(ad: _Ad) -> JobStatus:
    if ad.job_status == _IDLE:
        return JobStatus("pending", (ad.last_rej_match_reason or "").strip())
    if ad.job_status in (_RUNNING, _SENDING_OUTPUT):
        return JobStatus("running")
    if ad.job_status == _SUSPENDED:
        return JobStatus("suspended")
    if ad.job_status == _HELD:
        return JobStatus(
            "ended", f"held: {ad.hold_reason}", _HOLDS.get(ad.hold_reason_code or 0, "unstartable")
        )
    if ad.job_status == _REMOVED:
        reason = ad.remove_reason or "removed"
        if "PeriodicRemove" not in reason:
            return JobStatus("ended", reason, "cancelled")
        if ad.last_job_status == _IDLE:
            return JobStatus("ended", "evicted", "preempted")
        return JobStatus("ended", "removed at its time limit", "walltime")
    code = ad.exit_code if ad.exit_signal is None else 128 + ad.exit_signal
    return JobStatus("ended", f"exit status {code}", exit_code=code)
