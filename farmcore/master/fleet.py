"""Jobs and workers, from submission to their end. `scaling` decides how many there should be."""

import math
from collections.abc import Mapping, Sequence

from farmcore.events import EventKind
from farmcore.master.books import Books, CancelJob, Forget, InspectJob, PollJobs, ToWorker
from farmcore.master.calls import Calls
from farmcore.master.dispatch import Dispatch
from farmcore.master.model import Job, Pool, Worker
from farmcore.resources import Shape
from farmcore.schedulers.base import JobStatus
from farmcore.units import format_size, format_time
from farmcore.wire import messages as m

_MOST_FAILURES = 3
_FAREWELL_S = 5
_POLL_WAIT_S = 60
"""How much longer a lease lasts while the scheduler cannot say whether the job is only suspended."""


class Fleet:
    def __init__(self, books: Books, dispatch: Dispatch, calls: Calls) -> None:
        self.books, self._dispatch, self._calls = books, dispatch, calls
        self.limit = math.inf
        """The most jobs that the scheduler has lately accepted."""
        self.limit_ends = 0.0
        self._n_by_hand = self._n_refusals = 0
        self._has_warned_of_limit = False

    @property
    def has_jobs_by_hand(self) -> bool:
        return self._n_by_hand > 0

    def submitted(
        self, numbers: Sequence[int], ids: Sequence[str], trimmed: Mapping[str, Shape | None] | None = None
    ) -> None:
        books = self.books
        for number, job_id in zip(numbers, ids, strict=False):
            if job := books.jobs.get(number):
                job.id = job_id
                job.state = "pending" if job.state == "submitting" else job.state
                shape = (trimmed or {}).get(job_id) or job.pool.shape
                sizes = {
                    name: getattr(shape, name) for name in ("cores", "memory_bytes", "gpus", "walltime_s")
                }
                books.note("job_submitted", f"Submitted job {job_id} ({shape})", job, id=job_id, **sizes)
        self._n_refusals = 0
        if self._forget_unsubmitted(numbers[len(ids) :]):
            self.limit, self.limit_ends = len(books.jobs), books.now + (60 if books.policy.is_queued else 1)
            if books.policy.is_queued and not self._has_warned_of_limit:
                self._has_warned_of_limit = True
                text = f"The scheduler takes only {self.limit} of this farm's jobs for now; more will follow"
                books.note("warning", text)

    def not_submitted(self, numbers: Sequence[int], text: str, error: str) -> None:
        """`error` names a class of `farmcore.errors`, or is empty if trying later may help."""
        pool = self._forget_unsubmitted(numbers)
        if pool and error:
            self.give_up(pool, error, text)
        elif pool:
            self._n_refusals += 1
            pool.not_before = self.books.now + min(60, 2 ** min(self._n_refusals - 1, 6))
            if self._n_refusals % 10 == 1:
                self.books.note("warning", f"Jobs cannot be submitted now, and will be tried again: {text}")

    def postponed(self, numbers: Sequence[int], wait_s: float, text: str) -> None:
        if pool := self._forget_unsubmitted(numbers):
            pool.not_before = self.books.now + wait_s
            if not pool.jobs:
                self.books.note("warning", f"Calls wait for a job: {text}")

    def _forget_unsubmitted(self, numbers: Sequence[int]) -> Pool | None:
        pool = None
        for number in numbers:
            if (job := self.books.jobs.get(number)) and not job.has_joined:
                pool = job.pool
                del self.books.jobs[number], pool.jobs[job], pool.starting[job]
        return pool

    def give_up(self, pool: Pool, error: str, text: str) -> None:
        """No new job of this shape can be had. Its calls fail, unless a worker is there to run them."""
        if any(not worker.retiring for job in pool.jobs for worker in job.workers):
            pool.not_before = self.books.now + min(600, 10 * 2 ** min(pool.n_failures, 6))
            return self.books.note("warning", f"The work goes on with the workers that are up. {text}")
        for stream in pool.queue[:]:
            self._calls.stop(stream, error, text)
        for job in list(pool.starting):
            self.cancel(job, "no more of its kind are wanted")
        pool.n_failures = pool.n_barren = 0
        pool.not_before = 0

    def join(self, join: m.Join) -> str:
        """Admit a new worker, or say why not."""
        books = self.books
        job = self._job_by_hand() if join.job is None else books.jobs.get(join.job)
        if job is None or join.worker in books.workers:
            return "its job is no longer wanted"
        pool, shape = job.pool, job.pool.shape
        granted = shape._replace(
            cores=join.cores or shape.cores or 1,
            memory_bytes=join.memory_bytes or shape.memory_bytes,
            gpus=join.gpus,
        )
        if shape.gpus and not join.gpus and books.policy.is_queued:
            # The scheduler has not said which, so the slots see what the job sees.
            granted = granted._replace(gpus=shape.gpus)
        memory_bytes = granted.memory_bytes or math.inf
        worker = Worker(
            join.worker, job, join.host, granted, books.now, granted.cores, memory_bytes, granted.gpus
        )
        books.workers[worker.id] = worker
        if not job.has_joined:
            self._first_worker(job, join)
        job.workers.add(worker)
        pool.up_since = pool.up_since if pool.n_cores else books.now
        pool.n_cores += granted.cores
        pool.cores_per_job = sum(each.granted.cores for each in job.workers)
        sizes = {"cores": granted.cores, "memory_bytes": granted.memory_bytes, "gpus": granted.gpus}
        text = f"A worker joined from {worker.host} ({granted._replace(walltime_s=0)})"
        books.note(
            "worker_joined", text, worker, host=worker.host, address=join.address, age_s=join.age_s, **sizes
        )
        self._dispatch.wake(worker)
        return ""

    def _job_by_hand(self) -> Job:
        self._n_by_hand += 1
        ordinary = self.books.policy.ordinary
        pool = self.books.pools.setdefault(ordinary, Pool(ordinary))
        job = self.books.jobs[-self._n_by_hand] = Job(-self._n_by_hand, pool, state="by_hand")
        pool.jobs[job] = None
        return job

    def _first_worker(self, job: Job, join: m.Join) -> None:
        pool = job.pool
        job.has_joined = pool.has_joined = True
        job.needed_at, pool.n_failures = self.books.now, 0
        pool.starting.pop(job, None)
        if job.state != "by_hand":
            if job.state != "submitting":
                job.state = "running"
            if pool.shape.walltime_s and job.deadline == math.inf:
                self._set_deadline(job, pool.shape.walltime_s - join.age_s)
            self.books.out.append(PollJobs())

    def _set_deadline(self, job: Job, left_s: float) -> None:
        whole_s = max(left_s, job.pool.shape.walltime_s)
        job.deadline = self.books.now + left_s - min(30, whole_s / 20)

    def refused(self, join: m.Join, text: str) -> None:
        """A worker cannot work with this master, and no other of its kind will."""
        if job := self.books.jobs.get(join.job or 0):
            self.cancel(job, text)
            self.give_up(job.pool, "StartupError", text)
        else:
            self.books.note("warning", text)

    def cut_off(self, worker: Worker) -> None:
        if worker.cut_off_at is None:
            worker.cut_off_at = self.books.now
            self.books.note("worker_disconnected", f"The worker on {worker.host} is out of reach", worker)
            self.books.out.append(PollJobs())
            self._dispatch.wake(worker)

    def back(self, worker: Worker) -> None:
        if worker.cut_off_at is not None:
            worker.cut_off_at = None
            self.books.note("worker_reconnected", f"The worker on {worker.host} is back", worker)
            self.books.out.append(PollJobs())
            self._dispatch.wake(worker)

    def retire(self, worker: Worker, reason: str, *, at_once: bool = False) -> None:
        """Give it no more calls, and have it leave when it has none, or `at_once`."""
        worker.retiring = worker.retiring or reason
        self._dispatch.wake(worker)
        if (at_once or not worker.lanes) and worker.told_to_leave_at is None:
            worker.told_to_leave_at = self.books.now
            self.books.out.append(ToWorker(worker.id, m.Leave(reason), is_urgent=True))

    def leaving(self, worker: Worker, reason: str) -> None:
        """It is about to stop its calls."""
        if worker.told_to_leave_at is None:
            worker.retiring, worker.told_to_leave_at = reason, self.books.now
            self.books.note(
                "warning", f"The worker on {worker.host} (job {worker.job.id}) leaves, because {reason}"
            )
            self._dispatch.wake(worker)

    def left(self, worker: Worker, reason: str) -> None:
        self._calls.left(worker)
        self._remove(worker, "worker_left", f"The worker on {worker.host} left, because {reason}", reason)

    def lose(self, worker: Worker, reason: str, cause: str = "") -> None:
        pool = worker.job.pool
        text = f"The worker on {worker.host} (job {worker.job.id}) was lost: {reason}"
        if worker.lanes:
            self.books.note("warning", text)
        worker.retiring = reason
        self._calls.lost(worker, reason, cause)
        self._remove(worker, "worker_lost", text, reason)
        if not worker.n_done and self.books.now - worker.joined_at < 60:
            pool.n_barren += 1
            if pool.n_barren > 12 + self.books.policy.max_jobs:
                self.give_up(
                    pool, "StartupError", f"{pool.n_barren} workers in a row ended with nothing done. {text}"
                )

    def _remove(self, worker: Worker, kind: EventKind, text: str, reason: str) -> None:
        books, job = self.books, worker.job
        books.note(
            kind, text, worker, reason=reason, cpu_s=worker.cpu_s, peak_memory_bytes=worker.peak_memory_bytes
        )
        del books.workers[worker.id]
        worker.retiring = reason
        self._dispatch.wake(worker)
        for stream in worker.streams:
            stream.workers.remove(worker)
        job.workers.remove(worker)
        job.pool.n_cores -= worker.granted.cores
        books.out.append(Forget(worker.id))
        if not job.workers:
            self.cancel(job, reason)
        if not job.pool.n_cores:  # a pause that was meant for while the work could go on without new jobs
            job.pool.not_before = min(job.pool.not_before, books.now + 1)

    def cancel(self, job: Job, reason: str) -> None:
        """Be done with a job that has no worker."""
        if self.books.jobs.pop(job.number, None):
            del job.pool.jobs[job]
            job.pool.starting.pop(job, None)
            if job.state != "by_hand":
                self.books.out.append(CancelJob(job.number))
                self.books.note("job_ended", f"Job {job.id} ended: {reason}", job, id=job.id, reason=reason)

    def polled(self, statuses: Mapping[int, JobStatus], logs: Mapping[int, str]) -> None:
        for number, status in statuses.items():
            if job := self.books.jobs.get(number):
                job.polled_at = self.books.now
                if status.state == "ended":
                    self._ended(job, status, logs.get(number, ""))
                elif not (status.state == "pending" and job.has_joined):  # a scheduler may show things late
                    self._update(job, status)

    def _update(self, job: Job, status: JobStatus) -> None:
        now = self.books.now
        assert status.state != "ended"
        if "suspended" in (job.state, status.state):
            job.running_since = None
            # A suspended job keeps its calls, and has a whole lease when it resumes.
            for worker in job.workers:
                worker.cut_off_at = None if worker.cut_off_at is None else now
                self._dispatch.wake(worker)
        if status.state == "running":
            job.running_since = now if job.running_since is None else job.running_since
            if status.seconds_left is not None:
                self._set_deadline(job, status.seconds_left)
        if (job.state, job.reason) != (status.state, status.reason):
            job.state, job.reason = status.state, status.reason
            text = f"Job {job.id} is {job.state}" + (f" ({job.reason})" if job.reason else "")
            self.books.note("job_state", text, job, id=job.id, state=job.state, reason=job.reason)

    def _ended(self, job: Job, status: JobStatus, log: str) -> None:
        reason = status.reason or "it ended"
        if status.exit_code and f"status {status.exit_code}" not in reason:
            reason += f", exit code {status.exit_code}"
        if status.cause == "memory":
            asked = job.pool.shape.memory_bytes
            reason += f": out of memory, with {format_size(asked) if asked else 'the default'} requested"
        if job.has_joined:
            for worker in list(job.workers):
                self.lose(worker, f"its job ended ({reason})", status.cause)
            return
        pool = job.pool
        self.cancel(job, reason)
        # A pool of hosts drops one that fails, so such failures are bounded by the number of hosts.
        pool.n_failures += status.cause != "node" or self.books.policy.is_queued
        is_accident = status.cause in ("node", "preempted", "cancelled")
        is_hopeless = not (pool.has_joined or pool.starting or is_accident) or status.cause == "unstartable"
        text = f"Job {job.id} ({pool.shape}) gave no worker: {reason}.\n{log}".strip()
        if is_hopeless or pool.n_failures >= _MOST_FAILURES:
            self.give_up(pool, "StartupError", text)
        else:
            pool.not_before = self.books.now + 1
            self.books.note("warning", text)

    def check(self) -> None:
        """Act on the deadlines that have passed."""
        now, policy = self.books.now, self.books.policy
        for job in list(self.books.jobs.values()):
            is_late = job.running_since is not None and now - job.running_since > policy.start_timeout_s
            if is_late and not job.has_joined and not job.is_inspected:
                job.is_inspected = True
                reason = f"it has run for the start_timeout of {format_time(policy.start_timeout_s)}"
                self.books.out.append(InspectJob(job.number, reason))
            if job.state != "suspended":
                for worker in list(job.workers):
                    self._check_worker(worker, now)

    def _check_worker(self, worker: Worker, now: float) -> None:
        job, lease_s = worker.job, self.books.policy.lease_s
        if (
            worker.told_to_leave_at is not None
            and not worker.lanes
            and now - worker.told_to_leave_at > _FAREWELL_S
        ):
            self.left(worker, worker.retiring)
        elif worker.cut_off_at is not None:
            is_known = job.state == "by_hand" or job.polled_at >= worker.cut_off_at
            if now - worker.cut_off_at > lease_s + (0 if is_known else min(lease_s, _POLL_WAIT_S)):
                self.lose(worker, f"it was out of reach for {format_time(now - worker.cut_off_at)}")
        elif now >= job.deadline:
            self.retire(worker, "its job's time is up", at_once=True)
        elif worker.retiring:
            self.retire(worker, worker.retiring)

    def stalled(self, seconds: float) -> None:
        """The master itself was stopped for so long, which is nobody else's fault."""
        for worker in self.books.workers.values():
            if worker.cut_off_at is not None:
                worker.cut_off_at += seconds
        for job in self.books.jobs.values():
            job.running_since = None
