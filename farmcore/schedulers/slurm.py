"""Slurm: sbatch, squeue, sacct and scancel."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from farmcore.errors import SubmitError
from farmcore.resources import Shape
from farmcore.runs.folder import RunFolder
from farmcore.schedulers.base import Cause, JobRequest, JobStatus
from farmcore.schedulers.batch import BatchScheduler
from farmcore.schedulers.commands import Outcome, clock_seconds, user_name
from farmcore.schedulers.nodes import Node
from farmcore.settings import Settings

_ENDED: dict[str, Cause] = {
    "COMPLETED": "",
    "FAILED": "",
    "CANCELLED": "cancelled",
    "TIMEOUT": "walltime",
    "DEADLINE": "",
    "OUT_OF_MEMORY": "memory",
    "NODE_FAIL": "node",
    "BOOT_FAIL": "node",
    "PREEMPTED": "preempted",
}
# Not InvalidAccount: Slurm 23.11 without accounting gives that reason for jobs that later run.
_NEVER_STARTS = re.compile(
    r"Partition(Config|TimeLimit)|JobHeld|held|DependencyNeverSatisfied|BadConstraints|InvalidQOS"
    r"|NotAllowed|Max\w*Per(Job|Node)|QOSMin|MaxMemPerLimit"
)
_MAY_BE_TOO_LONG = re.compile(r"Partition(Config|TimeLimit)|MaxWall")

# A trial also fails for what may pass, such as nodes that are down or a limit on the user's jobs.
_UNKNOWN = re.compile(
    r"Invalid (partition|account|qos|feature|generic resource|license)|reservation is invalid|unrecognized option"
)

# sbatch lets these variables beat a script's directives, so each is dropped when the script has its option.
_VARIABLES = {
    "-t|--time": "TIMELIMIT",
    "-p": "PARTITION",
    "-A": "ACCOUNT",
    "-q": "QOS",
    "-C": "CONSTRAINT",
    "-o|--output": "OUTPUT|ERROR",
    "--mem|--mem-per-[cg]pu": "MEM_PER_.*",
    "-G|--gres|--gpus.*": "GRES|GPUS.*",
    "--no-requeue": "REQUEUE",
}


class Slurm(BatchScheduler):
    name = "slurm"
    prefix = "#SBATCH"
    index = "SLURM_ARRAY_TASK_ID"
    index_separator = "_"
    forwards_environment = True
    tells_memory = True
    queue_variable = "SBATCH_PARTITION"
    cancel_command = ("scancel",)
    replaceable: ClassVar = {
        "cores": r"-c|--cpus-per-(task|gpu)",
        "memory_mb": r"--mem(-per-[cg]pu)?[= ]",
        "gpus": r"-G|--gpus|--gres[= ](\S*,)?gpu",
        "walltime": r"-t|--time[= ]",
        "queue": r"-p|--partition",
        "account": r"-A|--account",
        "output": r"-o|--output",
        "no_requeue": r"--requeue",
    }
    reserved = r"-J|--job-name|-a|--array"
    job_id = r"^(?:.*Submitted batch job |\s*)(\d+)(?:;\S+| on cluster \S+)?\s*$"
    temporary = (
        r"Unable to contact slurm controller|Socket timed out|Zero Bytes were transmitted|try again"
        r"|temporarily (unable|unavailable)|queue full|standby mode|Connection (refused|reset|timed out)"
        r"|Communication connection failure|Unexpected message received|Transport endpoint|backoff"
    )
    lifts_time_limit = r"-q|--qos|--reservation"
    job_limit = r"MaxSubmitJob|GrpSubmitJob"
    array_limit = r"Invalid job array specification"
    already_gone = r"Invalid job id|already completing or completed"

    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        super().__init__(settings, folder)
        self._cluster_of: dict[str, str] = {}
        self._tried = {Shape().site}
        self._clusters_file = folder.path / "slurm-clusters"

    def queues(self) -> list[str]:
        return self.ask("sinfo", "--noheader", "--format=%P (%l, %c cores, %m MB)").splitlines()

    def accounts(self) -> list[str]:
        return self.ask("sacctmgr", "-nP", "show", "assoc", f"user={user_name()}", "format=account").split()

    def nodes(self, shape: Shape) -> list[Node]:
        if re.search(r"(^|\s)(-M|--clusters?)", " ".join(shape.directives)):
            return []
        listing = self.ask("sinfo", "--all", "--exact", "--noheader", "--format=%P|%l|%c|%m|%G")
        return parse_nodes(listing, shape.gpu_model)

    def check(self, request: JobRequest) -> None:
        """Whether Slurm knows the names in a job, only a trial tells. That may count as a submit command."""
        super().check(request)
        site = request.shape.site
        if site in self._tried or self.settings.submit_interval or not request.settings.check_nodes:
            return
        script = self.script(request)
        outcome = self.run(["sbatch", "--test-only"], stdin=script, env=self._submit_environment(script))
        if outcome.code and _UNKNOWN.search(outcome.text):
            raise SubmitError(
                f"slurm would refuse a job of {request.shape}: {' '.join(outcome.text.split())}"
            )
        self._tried.add(site)

    def script_leak(self) -> str:
        configuration = self.ask("scontrol", "show", "config")
        if re.search(r"(?m)^AccountingStoreFlags.*job_script", configuration):
            return "keeps scripts in this site's accounting (AccountingStoreFlags=job_script)"
        return "" if configuration else super().script_leak()

    def run_submit(self, request: JobRequest, name: str, script: Path) -> Outcome:
        array = [f"--array=1-{request.count}"] if request.count > 1 else []
        argv = ["sbatch", "--parsable", f"--job-name={name}", *array, str(script)]
        outcome = self.run(argv, env=self._submit_environment(script.read_text(errors="replace")))
        for job_id, cluster in re.findall(r"(\d+)(?:;| on cluster )(\S+)\s*$", outcome.out, re.MULTILINE):
            self._cluster_of[job_id] = cluster
            self.folder.write(self._clusters_file.name, " ".join(set(self._cluster_of.values())).encode())
        return outcome

    def _submit_environment(self, script: str) -> dict[str, str]:
        lines = " ".join(re.findall(r"^#SBATCH(.*)", script, re.MULTILINE))
        options = re.findall(r"\s(--[\w-]+|-\w)", lines)
        beaten = [option[2:].upper().replace("-", "_") for option in options if option.startswith("--")]
        beaten += [name for key, name in _VARIABLES.items() if any(re.fullmatch(key, o) for o in options)]
        pattern = re.compile(f"SBATCH_({'|'.join(beaten)})")
        return {name: value for name, value in self.environment().items() if not pattern.fullmatch(name)}

    def is_job_limit(self, outcome: Outcome, count: int) -> bool:
        """A violated policy that Slurm does not name is taken for a limit, unless not one job gets in."""
        unnamed = "violates accounting/QOS policy" in outcome.text and not re.search(
            r"Max|Min|Grp", outcome.text
        )
        return super().is_job_limit(outcome, count) or (unnamed and (count > 1 or self.has_live_jobs()))

    def listing(self, wholes: Sequence[str]) -> dict[str, JobStatus]:
        found = {}
        fields = "--Format=JobArrayID:|,State:|,TimeLeft:|,exit_code:|,Reason:|"
        for cluster, ids in self._by_cluster(wholes).items():
            # squeue fails for one unknown id but not for two, so the first is given twice.
            jobs = f"--jobs={','.join([ids[0], *ids])}"
            output = self.run([*_SQUEUE, *cluster, "--states=all", jobs, fields]).checked()
            for job_id, state, left, code, reason in re.findall(
                r"^(\d+\S*?)" + r"\|(.*?)" * 4 + r"\|", output, re.MULTILINE
            ):
                found[job_id] = _status(state, reason, clock_seconds(left), int(code) >> 8, int(code) & 127)
        return found

    def _judge(self, job_id: str, status: JobStatus | None) -> JobStatus | None:
        """Slurm accepts a job whose time was rounded past a limit. Cut to what its calls need, it may start."""
        job = self._jobs.get(job_id)
        if (
            job
            and status
            and _MAY_BE_TOO_LONG.search(status.reason)
            and 0 < job.least_s < job.shape.walltime_s
        ):
            cluster = _on(self._cluster_of.get(self.whole(job_id), ""))
            change = f"JobId={job_id}", f"TimeLimit={math.ceil(job.least_s / 60)}"
            if not self.run(["scontrol", *cluster, "update", *change]).code:
                refused, job.shape = job.shape, job.shape._replace(walltime_s=job.least_s)
                self._note_too_long(refused, job.shape)
                status = JobStatus("pending")
        return super()._judge(job_id, status)

    def history(self, wholes: Sequence[str]) -> dict[str, JobStatus]:
        found = {}
        for cluster, ids in self._by_cluster(wholes).items():
            argv = ["sacct", "-nPX", *cluster, f"--jobs={','.join(ids)}", "--format=JobID,State,ExitCode"]
            output = self.run(argv, timeout_s=15).checked()
            for job_id, state, code, signal in re.findall(
                r"^(\S+)\|(\w+).*\|(\d+):(\d+)$", output, re.MULTILINE
            ):
                if state in _ENDED:  # the accounting lags, so its live states mean nothing
                    found[job_id] = _status(state, "", None, int(code), int(signal))
        return found

    def named(self, name: str) -> list[str]:
        clusters = self._clusters_file.read_text().split() if self._clusters_file.exists() else []
        found = []
        for cluster in ["", *clusters]:
            argv = [*_SQUEUE, *_on(cluster), f"--user={os.getuid()}", f"--name={name}", "--format=%i"]
            ids = re.findall(r"^\d\S*", self.run(argv).checked(), re.MULTILINE)
            self._cluster_of |= {self.whole(job_id): cluster for job_id in ids if cluster}
            found += ids
        return list(dict.fromkeys(found))

    def cancel_argvs(self, ids: Sequence[str]) -> list[list[str]]:
        return [["scancel", *cluster, *some] for cluster, some in self._by_cluster(ids).items()]

    def _by_cluster(self, ids: Sequence[str]) -> dict[tuple[str, ...], list[str]]:
        """A job id means something only on the cluster that gave it."""
        groups = defaultdict(list)
        for job_id in ids:
            groups[_on(self._cluster_of.get(self.whole(job_id), ""))].append(job_id)
        return groups


_SQUEUE = ("squeue", "--all", "--noheader", "--array")


def parse_nodes(sinfo: str, gpu_model: str = "") -> list[Node]:
    nodes, model = [], f":{re.escape(gpu_model)}" if gpu_model else "(?::[^:,(]+)?"
    for name, star, time, cores, memory, gres in re.findall(
        r"^(\S+?)(\*?)\|(\S+)\|(\d+)\+?\|(\d+)\+?\|(.*)$", sinfo, re.MULTILINE
    ):
        node = Node(walltime_s=clock_seconds(time) or math.inf, queue=name, is_default=bool(star))
        gpus = sum(map(int, re.findall(rf"(?i)(?:^|,)gpu{model}:(\d+)(?=[,(]|$)", gres)))
        # A site that does not schedule memory leaves its nodes at the default of 1 MB.
        memory_bytes = int(memory) << 20 if int(memory) > 1 else math.inf
        is_on_demand = not int(cores)
        nodes.append(node if is_on_demand else Node(int(cores), memory_bytes, gpus, *node[3:]))
    return nodes


def _on(cluster: str) -> tuple[str, ...]:
    return (f"--clusters={cluster}",) if cluster else ()


def _status(state: str, reason: str, seconds_left: float | None, code: int, signal: int) -> JobStatus:
    reason = "" if reason == "None" else reason
    if state in _ENDED:
        words = f"{state} ({reason})" if reason else state
        return JobStatus("ended", words, _ENDED[state], 128 + signal if signal else code)
    if state in ("SUSPENDED", "STOPPED"):
        return JobStatus("suspended", state)
    if state in ("RUNNING", "RESIZING", "SIGNALING", "COMPLETING", "STAGE_OUT"):
        return JobStatus("running", seconds_left=seconds_left)
    if _NEVER_STARTS.search(reason):
        return JobStatus("ended", reason, "unstartable")
    return JobStatus("pending", reason if state == "PENDING" else state)
