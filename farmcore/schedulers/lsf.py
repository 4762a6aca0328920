"""IBM Spectrum LSF 10.1: bsub, bjobs and bkill. Sizes carry their unit, since a site may set any default."""

import json
import math
import re
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path
from typing import ClassVar

from farmcore.resources import Shape
from farmcore.schedulers.base import Cause, JobRequest, JobStatus, Unavailable
from farmcore.schedulers.batch import BatchScheduler
from farmcore.schedulers.commands import Outcome, listed_size
from farmcore.schedulers.nodes import Node

_FIELDS = "jobid jobindex stat exit_code time_left exit_reason pend_reason"
_NONE_FOUND = r"is not found|No (unfinished |matching )?job found"
_CAUSES: dict[Cause, str] = {
    "walltime": r"TERM_RUNLIMIT|run time limit",
    "memory": r"TERM_(MEMLIMIT|SWAP)|memory usage limit",
    "preempted": r"TERM_PREEMPT|preemption",
    "cancelled": r"TERM_(FORCE_)?(OWNER|ADMIN)|killed by (owner|root)",
    "node": r"TERM_ZOMBIE|LSF is not available",
}


class Lsf(BatchScheduler):
    name = "lsf"
    prefix = "#BSUB"
    index = "LSB_JOBINDEX"
    index_separator = "["
    forwards_environment = True
    cancel_command = ("bkill",)
    replaceable: ClassVar = {
        "cores": r"-n\s",
        "one_host": r"span\[",
        "memory_mb": r"-M\s|rusage\[[^]]*mem=",
        "gpus": r"-gpu\s",
        "walltime": r"-W\s",
        "queue": r"-q\s",
        "account": r"-P\s",
        "output": r"-oo?\s",
        "no_requeue": r"-rn?(\s|$)",
    }
    reserved = r"-J\s"
    job_id = r"Job <(\d+)> is submitted"
    temporary = (
        r"Cannot connect to LSF|LSF is down|not responding|LSF is processing your request|Please wait"
        r"|Failed in an LSF library call|Queue has been closed|try later|Communication timeout"
        r"|Timeout on connect call|Connection refused by server|No job Id can be used now|daemon cannot fork"
    )
    job_limit = r"Pending job (slots? )?threshold reached|queue has reached its job limit"
    array_limit = r"Job array index too large"
    already_gone = r"already finished|No matching job found|is not found|Operation is in progress"

    def environment(self) -> dict[str, str]:
        """LSF's commands would otherwise try for ever."""
        return super().environment() | {"LSB_NTRIES": "1"}

    def _table(self, *argv: str) -> list[dict[str, str]]:
        """A command's wide listing, by the names in its heading."""
        rows = [line.split() for line in self.ask(*argv, "-w").splitlines()]
        rows = list(dropwhile(lambda row: row[:1] not in (["HOST_NAME"], ["QUEUE_NAME"]), rows))
        return [dict(zip(rows[0], row, strict=False)) for row in rows[1:] if row]

    def queues(self) -> list[str]:
        return [row["QUEUE_NAME"] for row in self._table("bqueues")]

    def nodes(self, shape: Shape) -> list[Node]:
        """bsub itself refuses what is over a queue's limits."""
        slots = {row["HOST_NAME"]: row.get("MAX", "") for row in self._table("bhosts", "-X")}
        gpus = self._gpus() if shape.gpus else {}
        nodes = []
        for row in self._table("lshosts"):
            if memory_bytes := listed_size(row.get("maxmem", "")):
                most = slots.get(host := row["HOST_NAME"], "")
                cores = int(most) if most.isdecimal() else math.inf
                nodes.append(Node(cores, memory_bytes, gpus.get(host, 0) if gpus else math.inf))
        return nodes

    def _gpus(self) -> dict[str, int]:
        """By host. It is empty where LSF is too old to count them, or is not set up to."""
        listing = self.ask("bhosts", "-X", "-o", "host_name ngpus")
        return {host: int(count) for host, count in re.findall(r"(?m)^(\S+) +(\d+) *$", listing)}

    def script_leak(self) -> str:
        return "shows a job's script and variables to other users, and promises no file mode for `bsub -f`"

    def _reserves_per_core(self) -> bool:
        return bool(re.search(r"(?i)RESOURCE_RESERVE_PER_(TASK|SLOT)\s*=\s*Y", self.ask("bparams", "-a")))

    def variables(self, request: JobRequest) -> dict[str, object]:
        shape, scope = request.shape, request.settings.memory_scope
        if not scope and shape.memory_bytes and shape.cores > 1 and self._reserves_per_core():
            scope = "core"
        return {"one_host": shape.cores > 1, "memory_scope": scope or "job"}

    def run_submit(self, request: JobRequest, name: str, script: Path) -> Outcome:
        """bsub reads directives only from a script on its standard input."""
        array = f"[1-{request.count}]" if request.count > 1 else ""
        return self.run(["bsub", "-J", name + array], stdin=script.read_text(errors="surrogateescape"))

    def element(self, array_id: str, index: int) -> str:
        return f"{array_id}[{index}]"

    def _bjobs(self, *arguments: str) -> dict[str, JobStatus]:
        """Its exit status depends on the site's settings, so only what it says is believed."""
        outcome = self.run(["bjobs", "-json", "-o", _FIELDS, *arguments])
        try:
            records = json.JSONDecoder(strict=False).raw_decode(outcome.out, outcome.out.index("{"))[0][
                "RECORDS"
            ]
        except ValueError, KeyError:
            if self.is_temporary(outcome) or not re.search(_NONE_FOUND, outcome.text):
                raise Unavailable(str(outcome)) from None
            return {}
        if not records and "-a" in arguments and not re.search(_NONE_FOUND, outcome.text):
            raise Unavailable(f"bjobs neither listed the jobs nor said that they are gone. {outcome}")
        if not all(record.get("STAT") or re.search(_NONE_FOUND, str(record)) for record in records):
            raise Unavailable(str(outcome))
        return {_id(record): _status(record) for record in records if record.get("STAT")}

    def listing(self, wholes: Sequence[str]) -> dict[str, JobStatus]:
        return self._bjobs("-a", *wholes)

    def named(self, name: str) -> list[str]:
        return list(self._bjobs("-J", name))

    def cancel_argvs(self, ids: Sequence[str]) -> list[list[str]]:
        """To bkill, job 0 means all of the user's jobs."""
        ids = [job_id for job_id in ids if self.whole(job_id).strip("0")]
        return super().cancel_argvs(ids) if ids else []


def _id(record: dict[str, str]) -> str:
    index = record.get("JOBINDEX", "")
    return f"{record['JOBID']}[{index}]" if index.strip("0") else record["JOBID"]


def _status(record: dict[str, str]) -> JobStatus:
    state = record["STAT"]
    if state in ("DONE", "EXIT", "ZOMBI"):
        reason, code = record.get("EXIT_REASON", ""), record.get("EXIT_CODE", "")
        cause: Cause = next((cause for cause, pattern in _CAUSES.items() if re.search(pattern, reason)), "")
        exit_code = int(code) if code.isdecimal() else 0 if state == "DONE" else None
        return JobStatus(
            "ended", f"{state} {reason}".strip(), "node" if state == "ZOMBI" else cause, exit_code
        )
    if state in ("USUSP", "SSUSP"):
        return JobStatus("suspended", state)
    if state in ("RUN", "UNKWN"):  # the second means that LSF has lost touch with the host for now
        left = re.match(r"(\d+):(\d+)(:\d+)? L", record.get("TIME_LEFT", ""))
        return JobStatus("running", seconds_left=int(left[1]) * 3600 + int(left[2]) * 60 if left else None)
    reason = " ".join(record.get("PEND_REASON", "").split())
    if state == "PSUSP":
        return JobStatus("ended", f"PSUSP {reason}".strip(), "unstartable")
    return JobStatus("pending", reason)
