"""PBS Pro and OpenPBS: qsub, qstat, qselect and qdel.

qstat's plain long form is read, not its JSON, which is invalid when a job's variables hold odd characters.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import ClassVar

from farmcore.resources import Shape
from farmcore.schedulers.base import Cause, JobRequest, JobStatus, Unavailable
from farmcore.schedulers.batch import BatchScheduler
from farmcore.schedulers.commands import Outcome, clock_seconds, listed_size, user_name
from farmcore.schedulers.nodes import Node


class PbsPro(BatchScheduler):
    name = "pbs"
    prefix = "#PBS"
    index = "PBS_ARRAY_INDEX"
    returns_output = True
    cancel_command = ("qdel",)
    presets: ClassVar[tuple[str, ...]] = ("OMP_NUM_THREADS",)
    unsupported: ClassVar[tuple[str, ...]] = ("gpu_model",)
    replaceable: ClassVar[dict[str, str]] = {
        # PBS Pro does not let these be mixed with a select statement, so any of them replaces all of it.
        **dict.fromkeys(["cores", "memory_mb", "gpus"], r"(-l)?(select|nodes|ncpus|mem|ngpus)="),
        "walltime": r"(-l)?walltime=",
        "queue": r"-q",
        "account": r"-A",
        "output": r"-[oj]",
        "no_requeue": r"-r",
        "shell": r"-S",
    }
    reserved = r"-[NJ]"
    job_id = r"^\s*(\d+(?:\[\])?(?:\.[A-Za-z][\w.-]*)?)\s*$"
    temporary = (
        r"(cannot|could ?n[o']t) connect to|Connection (refused|timed out)|End of (File|message)"
        r"|Invalid credential|Queue is not enabled|too busy|Server shutting down|Communication failure"
        r"|No free connections|connection table full|Expired credential"
    )
    job_limit = r"would exceed .*limit|Maximum number of jobs"
    array_limit = r"Array job exceeds server or queue size limit"
    already_gone = (
        r"Unknown Job Id|Job has finished|invalid for (state of job|finished array subjob)|nonexistent job id"
        r"|Delete already in progress"
    )
    max_array = 10000

    array_flag: ClassVar[str] = "-J"
    live_states: ClassVar[str] = "BEHQRSTUW"

    causes: ClassVar[dict[int, Cause]] = {-29: "walltime", -27: "memory", -26: "memory", 271: "cancelled"}
    """By exit status."""

    history_flags: tuple[str, ...] = ("-x",)
    """Dropped once the server says that it keeps no history."""

    def variables(self, request: JobRequest) -> dict[str, object]:
        return {"shell": "/bin/bash"}

    def queues(self) -> list[str]:
        return re.findall(r"(?m)^Queue: (\S+)", self.ask("qstat", "-Q", "-f"))

    def nodes(self, shape: Shape) -> list[Node]:
        """qsub itself refuses what is over a queue's limits. Torque has the second of each pair of names."""
        nodes = []
        for host in re.split(r"\n(?=\S)", self.ask("pbsnodes", "-a")):
            cores = re.search(r"\s(?:resources_available\.ncpus|np) = (\d+)", host)
            memory = re.search(r"(?:\sresources_available\.mem = |\bphysmem=)(\w+)", host)
            gpus = re.search(r"\s(?:resources_available\.ngpus|gpus) = (\d+)", host)
            if cores and memory and (memory_bytes := listed_size(memory[1])):
                nodes.append(Node(int(cores[1]), memory_bytes, int(gpus[1]) if gpus else 0))
        # Where no node counts GPUs, the site has its own way with them.
        return nodes if any(node.gpus for node in nodes) else [Node(*node[:2]) for node in nodes]

    def script_leak(self) -> str:
        """qstat shows no script, and a node's copy is owner-only."""
        return ""

    def run_submit(self, request: JobRequest, name: str, script: Path) -> Outcome:
        array = [self.array_flag, f"1-{request.count}"] if request.count > 1 else []
        return self.run(["qsub", "-N", name, *array, str(script)])

    def element(self, array_id: str, index: int) -> str:
        return array_id.replace("[]", f"[{index}]")

    def whole(self, job_id: str) -> str:
        return re.sub(r"\[\d+\]", "[]", job_id)

    def listing(self, wholes: Sequence[str]) -> dict[str, JobStatus]:
        found = {job_id: self._status(job) for job_id, job in self.attributes(wholes).items()}
        # The jobs of an array that is held or moved still show as queued.
        for job_id, status in found.items():
            array = found.get(self.whole(job_id), status)
            if status.state == "pending" and array.state == "ended":
                found[job_id] = array
        return found

    def attributes(self, wholes: Sequence[str]) -> dict[str, dict[str, str]]:
        """What qstat says of each job of these arrays, with the keys in lower case."""
        outcome = self.run(["qstat", "-f", "-t", *self.history_flags, *wholes])
        if self.history_flags and "not configured to maintain job history" in outcome.text:
            self.history_flags = ()
            return self.attributes(wholes)
        errors = outcome._replace(out="")
        if outcome.code and (self.is_temporary(errors) or not re.search(self.already_gone, outcome.err)):
            raise Unavailable(str(errors))
        blocks = re.split(r"^Job Id: *", outcome.out.replace("\n\t", ""), flags=re.MULTILINE)[1:]
        ids = self._spelt_as([block.split()[0] for block in blocks], wholes)
        return {
            job_id: {key.lower(): value for key, value in re.findall(r"(?m)^ +(\S+) = (.*)", block)}
            for job_id, block in zip(ids, blocks, strict=True)
        }

    def _spelt_as(self, ids: Iterable[str], known: Iterable[str]) -> list[str]:
        """qstat and qselect may spell the server's name longer or shorter than qsub did."""
        servers = {self.whole(n): dot + server for n, dot, server in (one.partition(".") for one in known)}
        parts = (job_id.partition(".") for job_id in ids)
        return [n + servers.get(self.whole(n), dot + server) for n, dot, server in parts]

    def _status(self, job: dict[str, str]) -> JobStatus:
        state, comment = job.get("job_state", ""), job.get("comment", "")
        # A job that was moved to another server keeps state M here, and only its substate tells of its end.
        if state in ("F", "X", "C") or (state == "M" and job.get("substate") in ("91", "92", "93")):
            if "exit_status" not in job:
                return JobStatus("ended", comment or "finished")
            code = int(job["exit_status"])
            return JobStatus(
                "ended", f"exit status {code} {comment}".strip(), self.causes.get(code, ""), code
            )
        if state in ("R", "E", "B"):
            limit = clock_seconds(job.get("resource_list.walltime", ""))
            used = clock_seconds(job.get("resources_used.walltime", "")) or 0
            return JobStatus("running", seconds_left=limit - used if limit else None)
        if state in ("S", "U"):
            return JobStatus("suspended", comment)
        # Torque also holds jobs while it sets up their array or keeps to a slot limit, under none of these.
        is_held = state == "H" and re.search("[uosp]", job.get("hold_types", ""))
        if is_held or "Can Never Run" in comment:
            return JobStatus("ended", comment or "held", "unstartable")
        return JobStatus("pending", comment)

    def named(self, name: str) -> list[str]:
        return self.select("-N", name)

    def select(self, *filters: str) -> list[str]:
        """The user's live jobs that pass these options of qselect."""
        output = self.run(["qselect", *filters, "-u", user_name(), "-s", self.live_states]).checked()
        return self._spelt_as(re.findall(r"^\d\S*", output, re.MULTILINE), self._jobs)
