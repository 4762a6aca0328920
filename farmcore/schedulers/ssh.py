"""A pool of plain hosts. A job is one ssh connection, which carries the script, the ticket and the log.

A dropped connection does not end the job, whose worker has a connection of its own to the master. Such a job
is looked for, and cancelled, by its name in the host's process list. A host where ssh failed is given up.
"""

import math
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from farmcore.errors import SubmitError
from farmcore.runs.folder import RunFolder
from farmcore.schedulers.base import JobRequest, JobStatus, Unavailable
from farmcore.schedulers.environment import job_environment
from farmcore.schedulers.files import last_lines, log_path, write_ticket
from farmcore.schedulers.hosts import Host, parse_hosts
from farmcore.schedulers.logins import RECHECK_S, SSH_FAILED, STARTED, Logins, keeper
from farmcore.schedulers.processes import ProcessScheduler, wait_until
from farmcore.schedulers.scripts import quote, render_script
from farmcore.settings import Settings
from farmcore.ssh import is_denial, without_chatter


class _Place(NamedTuple):
    share: int
    cores: int


class SshPool(ProcessScheduler):
    """A job's id is HOST/NUMBER."""

    name = "ssh"
    poll_s = (0.5, 5)
    grace_s = 5

    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        super().__init__(settings, folder)
        self._hosts = parse_hosts(settings)
        self._logins = Logins(settings, self.job_name)
        self._places: dict[str, dict[str, _Place]] = defaultdict(dict)
        """By host, then by the id of each job that may be live."""
        self._look_at: dict[str, float] = {}
        """When to look again for a job whose connection dropped."""
        self._ended: dict[str, JobStatus] = {}

    def max_jobs(self) -> int:
        room = sum(host.jobs for host in self._hosts.values())
        return min(room, self.settings.max_jobs or room)

    def hosts(self) -> Sequence[str]:
        return list(self._hosts)

    def script(self, request: JobRequest) -> str:
        return self._script(request, self._hosts[request.shape.host or self.hosts()[0]], 0)

    def _script(self, request: JobRequest, host: Host, share: int) -> str:
        given = {
            "FARMCORE_HOST": quote(host.name),
            "FARMCORE_SHARE": f"{share}/{host.jobs}/{request.least.cores}",
            "FARMCORE_CORES": host.cores and _cores(request, host),
            "FARMCORE_MEMORY": request.shape.memory_bytes,
        }
        exports = {name: value for name, value in given.items() if value}
        return render_script(self, request, ticket="- <&3 3<&-", exports=exports)

    def check(self, request: JobRequest) -> None:
        self._able(request)

    def submit(self, request: JobRequest) -> list[str]:
        write_ticket(self.folder, request)
        self.status([job_id for places in self._places.values() for job_id in places])
        hosts = self._calm(self._able(request), request)
        self.pace()
        ids: list[str] = []
        while len(ids) < request.count:
            # A job for a named host starts whatever the host's limits, and does not count toward them.
            if not (free := [host for host in hosts if request.shape.host or self._has_room(host, request)]):
                break
            host = min(free, key=lambda host: len(self._places[host.name]) / host.jobs)
            ids.append(self._start_job(request.part(len(ids), 1), host))
        return ids

    def _able(self, request: JobRequest) -> list[Host]:
        if name := request.shape.host:
            if name not in self._hosts:
                raise SubmitError(f"{name!r} is not one of the hosts: {', '.join(self._hosts)}")
            return [self._hosts[name]]
        cores = request.least.cores
        if hosts := [host for host in self._hosts.values() if cores <= (host.most_cores or math.inf)]:
            return hosts
        most = max(host.most_cores for host in self._hosts.values())
        raise SubmitError(f"A job needs {cores} cores, but the setting hosts allows {most} at most")

    def _calm(self, hosts: list[Host], request: JobRequest) -> list[Host]:
        """Those of the hosts that work and are within their load limit."""
        failed = self._logins.failed
        limited = [host for host in hosts if host.load and self._has_room(host, request)]
        asked = [host.name for host in limited if host.name not in failed]
        loads = {} if request.shape.host else self._logins.loads(asked)
        if not (working := [host for host in hosts if host.name not in failed]):
            reasons = "".join(f"\n{host.name}: {failed[host.name]}" for host in hosts)
            raise SubmitError(f"ssh failed, and is not tried again. It must ask for nothing.{reasons}")
        for name in failed.keys() & asked:
            self.warn(f"Going on without the host {name}, as ssh failed: {failed[name]}")
        if calm := [host for host in working if loads.get(host.name, 0) <= host.load]:
            return calm
        raise Unavailable("; ".join(f"{h.name} has load {loads[h.name]:g}, over {h.load:g}" for h in working))

    def _has_room(self, host: Host, request: JobRequest) -> bool:
        places = self._places[host.name].values()
        cores = sum(place.cores for place in places) + _cores(request, host)
        return len(places) < host.jobs and cores <= (host.most_cores or math.inf)

    def _start_job(self, request: JobRequest, host: Host) -> str:
        places, job = self._places[host.name], request.first_job
        share = min(set(range(host.jobs)) - {place.share for place in places.values()}, default=0)
        text = keeper(self._script(request, host, share), request.ticket.encode() if request.ticket else b"")
        child = self.start(request, job, self._logins.keeper_argv(host.name, job), job_environment())
        child.tell(os.fsencode(text))
        job_id = f"{host.name}/{job}"
        self.children[job_id] = child
        if not request.shape.host:
            places[job_id] = _Place(share, _cores(request, host))
        return job_id

    def status(self, ids: Sequence[str]) -> dict[str, JobStatus]:
        result = {job_id: status for job_id in ids if (status := self._through_connection(job_id))}
        now = time.monotonic()
        due = [job_id for job_id in ids if job_id not in result and self._look_at.get(job_id, 0) <= now]
        self._look_at |= dict.fromkeys(due, now + RECHECK_S)
        found = self._logins.find(_split(job_id)[0] for job_id in due)
        for job_id in due:
            host, job = _split(job_id)
            if host in found:
                result[job_id] = JobStatus("running") if job in found[host] else JobStatus("ended", "gone")
        for job_id, status in result.items():
            if status.state == "ended":
                self._end(job_id, status)
        return result

    def _end(self, job_id: str, status: JobStatus) -> None:
        self._ended.setdefault(job_id, status)
        self._places[_split(job_id)[0]].pop(job_id, None)

    def _through_connection(self, job_id: str) -> JobStatus | None:
        """None for a job that may be running with no connection to it."""
        if job_id in self._ended or job_id not in self.children:
            return self._ended.get(job_id)
        child = self.children[job_id]
        status = child.status()
        if status.state == "running" or 0 <= child.process.returncode < SSH_FAILED:
            return status
        if self._has_started(job_id):
            return None
        host, said = _split(job_id)[0], last_lines(log_path(self.folder, child.job))
        # A busy sshd turns some connections away while it serves others.
        is_busy = not is_denial(said) and any(map(self._has_started, self._places[host]))
        if child.process.returncode == SSH_FAILED and not is_busy:
            self._logins.failed[host] = said
        others_left = len(self._logins.failed) < len(self._hosts)
        return replace(status, reason=f"ssh to {host} failed", cause="node" if others_left else "")

    def _has_started(self, job_id: str) -> bool:
        with open(log_path(self.folder, self.children[job_id].job), "rb") as log:
            return STARTED.encode() in log.read(1 << 16)

    def log_tail(self, job_id: str) -> str:
        return without_chatter(super().log_tail(job_id))

    def find_jobs(self) -> list[str]:
        found = self._logins.find(self._hosts)
        if silent := self._hosts.keys() - found.keys():
            problem = f"ssh cannot list the processes of {', '.join(sorted(silent))}"
            if not found:
                raise Unavailable(problem)
            self.warn(problem)
        return [f"{host}/{job}" for host, jobs in found.items() for job in sorted(jobs)]

    def cancel(self, ids: Sequence[str]) -> None:
        children = [self.children[job_id] for job_id in ids if job_id in self.children]
        for child in children:
            if not child.has_ended():
                child.tell(b"stop\n")
        wait_until(lambda: all(child.has_ended() for child in children), self.grace_s)
        for child in children:
            if not child.has_ended():
                child.process.kill()
                wait_until(child.has_ended, self.grace_s)
        adrift = defaultdict(list)
        for host, job in (_split(job_id) for job_id in ids if not self._through_connection(job_id)):
            adrift[host].append(job)
        for host, problem in self._logins.kill(adrift).items():
            self._logins.failed[host] = problem
            self.warn(
                f"Jobs on {host} could not be cancelled: {problem}\nThey leave within lost_after. "
                f"To end them by hand: ssh {host} pkill -f {self.job_name}/"
            )
        for job_id in ids:
            self._end(job_id, JobStatus("ended", "cancelled", "cancelled"))


def _split(job_id: str) -> tuple[str, int]:
    host, _, job = job_id.rpartition("/")
    return host, int(job)


def _cores(request: JobRequest, host: Host) -> int:
    return max(host.cores, request.least.cores)
