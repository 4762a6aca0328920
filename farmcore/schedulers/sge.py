"""Grid Engine: qsub, qstat, qacct and qdel. Its sites name their own resources, so qconf and qhost are asked."""

import math
import re
import time
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import ClassVar
from xml.etree import ElementTree

from farmcore.resources import Shape
from farmcore.runs.folder import RunFolder
from farmcore.schedulers.base import Cause, JobRequest, JobStatus, Unavailable
from farmcore.schedulers.batch import BatchScheduler
from farmcore.schedulers.commands import Outcome, clock_seconds, listed_size, user_name
from farmcore.schedulers.nodes import Node
from farmcore.settings import Settings

# In order of preference: h_vmem also limits address space, of which Python's libraries take far more
# than they use.
_MEMORY_RESOURCES = ("m_mem_free", "mem_free", "h_rss", "h_data", "virtual_free", "memory", "mem", "h_vmem")
_GPU_RESOURCES = ("gpu", "gpus", "ngpus", "gpu_card", "num_gpu")


class GridEngine(BatchScheduler):
    name = "sge"
    prefix = "#$"
    index = "SGE_TASK_ID"
    index_separator = "."
    cancel_command = ("qdel",)
    unsupported = ("gpu_model",)
    replaceable: ClassVar = {
        "cores": r"-pe\s",
        "memory_mb": f"({'|'.join(_MEMORY_RESOURCES)})=",
        "gpus": f"({'|'.join(_GPU_RESOURCES)})=",
        "walltime": r"h_rt=",
        "queue": r"-q\s",
        "account": r"-[AP]\s",
        "output": r"-o\s",
        "no_requeue": r"-r\s",
        "shell": r"-S\s",
    }
    reserved = r"-[Nt]\s"
    job_id = r"^(?:Your job(?:-array)? |\s*)(\d+)(?:\.\d+-\d+:\d+)?(?: \(.*\) has been submitted.*)?\s*$"
    temporary = r"commlib error|unable to (send message to|contact) qmaster|failed receiving gdi|try again"
    job_limit = r"jobs are allowed per (user|cluster)"
    array_limit = r"more than \d+ tasks"
    already_gone = r"does not exist|already in deletion"
    max_array = 75000

    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        super().__init__(settings, folder)
        self._errors: dict[str, str] = {}
        self._reason, self._reason_until = "", 0.0

    def variables(self, request: JobRequest) -> dict[str, object]:
        shape, settings = request.shape, request.settings
        variables: dict[str, object] = {"shell": "/bin/bash"}
        variables["parallel_environment"] = settings.parallel_environment or (
            self._shared_memory_environment() if shape.cores > 1 else ""
        )
        scopes = self._consumables() if shape.memory_bytes or shape.gpus else {}
        memory = settings.memory_resource or next(filter(scopes.get, _MEMORY_RESOURCES), "mem_free")
        gpu = _gpu_resource(scopes) or "gpu"
        # A resource that is not consumed is compared with what the host has, so it takes the job's total.
        scope = scopes.get(memory) or ("core" if memory.startswith("h_") else "job")
        return variables | {
            "memory_resource": memory,
            "memory_scope": settings.memory_scope or scope,
            "gpu_resource": gpu,
            "gpu_amount": f"{shape.gpus / ((shape.cores or 1) if scopes.get(gpu) == 'core' else 1):g}",
            "account_flag": "-P" if shape.account and shape.account in self.accounts() else "-A",
        }

    def _qconf(self, *arguments: str) -> str:
        return self.ask("qconf", *arguments)

    def queues(self) -> list[str]:
        return self._qconf("-sql").split()

    def accounts(self) -> list[str]:
        return self._qconf("-sprjl").split()

    def nodes(self, shape: Shape) -> list[Node]:
        """Not `qsub -w v`, which ignores load values, and so refuses any request for mem_free."""
        nodes, gpu = [], _gpu_resource(self._consumables()) if shape.gpus else ""
        for host in _parse_xml(self.ask("qhost", *["-F", gpu] * bool(gpu), "-q", "-xml")).iter("host"):
            memory_bytes = listed_size(host.findtext("hostvalue[@name='mem_total']", ""))
            for queue in host.iter("queue") if memory_bytes else ():
                name, slots = queue.get("name", ""), queue.findtext("queuevalue[@name='slots']", "")
                limits_s = [clock_seconds(limit) or math.inf for limit in self._time_limits(name)]
                cores = int(slots) if slots.isdecimal() else math.inf
                gpus = self._gpus(host, name, gpu, shape.gpus) if gpu else math.inf
                nodes.append(Node(cores, memory_bytes, gpus, max(limits_s, default=math.inf), name))
        return nodes

    def _gpus(self, host: ElementTree.Element, queue: str, resource: str, wanted: int) -> float:
        """qhost tells only how many are free, and nothing of those that a queue defines."""
        free = host.findtext(f"resourcevalue[@name='{resource}']")
        if free is None:
            return math.inf if f"{resource}=" in self._qconf("-sq", queue) else 0
        if (number := re.match(r"\d+", free)) and int(number[0]) >= wanted:
            return math.inf
        total = re.search(
            rf"(?m)^complex_values.*[ ,]{resource}=(\d+)",
            self._qconf("-se", host.get("name", "")).replace("\\\n", ""),
        )
        return int(total[1]) if total else math.inf

    def _time_limits(self, queue: str) -> list[str]:
        """The queue's h_rt, and then those of its hosts that differ."""
        line = "".join(re.findall(r"(?m)^h_rt +(.*)", self._qconf("-sq", queue).replace("\\\n", "")))
        return re.findall(r"(?:^|=)([\w:]+)", line)

    def script_leak(self) -> str:
        return "spools a job's script, and shows its variables, where other users can read them"

    def _consumables(self) -> dict[str, str]:
        """For each resource: "core" or "job" as a request of it is counted, or "" if it is not consumed."""
        rows = [line.split() for line in self._qconf("-sc").splitlines() if not line.startswith("#")]
        scopes = {"YES": "core", "JOB": "job", "HOST": "job"}
        return {row[0]: scopes.get(row[5], "") for row in rows if len(row) > 5 and row[4] != "NO"}

    def _shared_memory_environment(self) -> str:
        """A parallel environment that keeps a job's cores on one host."""
        names = sorted(self._qconf("-spl").split(), key=lambda name: name != "smp")
        return next((name for name in names if "$pe_slots" in self._qconf("-sp", name)), "smp")

    def run_submit(self, request: JobRequest, name: str, script: Path) -> Outcome:
        array = ["-t", f"1-{request.count}"] if request.count > 1 else []
        return self.run(["qsub", "-terse", "-N", name, *array, str(script)])

    def advice(self, outcome: Outcome) -> str:
        if "parallel environment" in outcome.text:
            return "\nSet parallel_environment to one of `qconf -spl` that keeps a job on one host."
        if "unknown resource" in outcome.text:
            return "\n`qconf -sc` lists the site's resources. Name yours in memory_resource or directives."
        return ""

    def _queue(self) -> Iterator[ElementTree.Element]:
        """`qstat -j` answers alike for a job that is gone and a master that is down, so all are listed."""
        output = self.run(["qstat", "-xml", "-r", "-s", "prs", "-u", user_name()]).checked()
        root = _parse_xml(output)
        if root.tag != "job_info":
            raise Unavailable(f"qstat gave no list of jobs: {output[:500]}")
        return root.iter("job_list")

    def listing(self, wholes: Sequence[str]) -> dict[str, JobStatus]:
        wanted = set(wholes)
        found: dict[str, JobStatus] = {}
        for job in self._queue():
            if (number := job.findtext("JB_job_number", "")) in wanted:
                found |= dict.fromkeys(_ids(job), self._status(number, job))
        return found

    def _status(self, number: str, job: ElementTree.Element) -> JobStatus:
        state = job.findtext("state", "")
        if "E" in state:
            return JobStatus("ended", f"{state}: {self._error(number)}", "unstartable")
        if "q" in state and "h" in state:
            return JobStatus("ended", f"{state}: held", "unstartable")
        if "q" in state:
            return JobStatus("pending", self._why_pending(number))
        if set(state) & set("sST"):
            return JobStatus("suspended", state)
        return JobStatus("running", seconds_left=self._seconds_left(job))

    def _seconds_left(self, job: ElementTree.Element) -> float | None:
        """By the job's own limit, which may be the site's default, or else by its queue's."""
        queue = job.findtext("queue_name", "").partition("@")[0]
        limit = job.findtext("hard_request[@name='h_rt']") or "".join(self._time_limits(queue)[:1])
        seconds = int(limit) if limit.isdecimal() else clock_seconds(limit)
        started = job.findtext("JAT_start_time")
        return (
            datetime.fromisoformat(started).timestamp() + seconds - time.time()
            if seconds and started
            else None
        )

    def _error(self, number: str) -> str:
        if number not in self._errors:
            said = re.search(r"error reason[\s\d]*: *(.*)", self.run(["qstat", "-j", number]).out)
            self._errors[number] = said[1] if said else "see `qstat -j`"
        return self._errors[number]

    def _why_pending(self, number: str) -> str:
        """It costs a query, so one job is asked about, once a minute. `qalter -w p` alters nothing."""
        if time.monotonic() > self._reason_until:
            self._reason_until = time.monotonic() + 60
            reasons = re.findall(r"cannot run.*", self.run(["qalter", "-w", "p", number]).out)
            self._reason = "; ".join(reasons[:2])
        return self._reason

    def history(self, wholes: Sequence[str]) -> dict[str, JobStatus]:
        found = {}
        for block in self.run(["qacct", "-j", f"{self.job_name}*"], timeout_s=15).out.split("=" * 20):
            record = dict(re.findall(r"^(\w+) +(.*?) *$", block, re.MULTILINE))
            if "exit_status" in record:
                task = f".{record['taskid']}" if record["taskid"].isdecimal() else ""
                found[record["jobnumber"] + task] = _ending(record)
        return found

    def named(self, name: str) -> list[str]:
        return [job_id for job in self._queue() if job.findtext("JB_name") == name for job_id in _ids(job)]


def _gpu_resource(resources: dict[str, str]) -> str:
    return next((name for name in _GPU_RESOURCES if name in resources), "")


def _parse_xml(output: str) -> ElementTree.Element:
    """Past any banner. What cannot be read gives an empty element."""
    try:
        return ElementTree.fromstring(output[max(0, output.find("<?xml")) :])
    except ElementTree.ParseError:
        return ElementTree.Element("")


def _ids(job: ElementTree.Element) -> list[str]:
    """Waiting tasks are folded, as in "2-4:1,7"."""
    number = job.findtext("JB_job_number", "")
    spans = re.findall(r"(\d+)(?:-(\d+):(\d+))?", job.findtext("tasks", ""))
    tasks = [task for a, b, step in spans for task in range(int(a), int(b or a) + 1, int(step or 1))]
    return [f"{number}.{task}" for task in tasks] or [number]


def _ending(record: dict[str, str]) -> JobStatus:
    code, failed = int(record["exit_status"].split()[0]), " ".join(record["failed"].split())
    # Most versions give 37 for any limit, and that of time is the usual one. Univa's has 44 and 46.
    causes: dict[str, Cause] = {"37": "walltime", "44": "walltime", "46": "memory"}
    reason = f"exit status {code}" if failed == "0" else f"failed {failed}"
    return JobStatus("ended", reason, causes.get(failed.split()[0], ""), code)
