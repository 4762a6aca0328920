"""How many jobs there should be: none beyond what the backlog can use, and none that only other work keeps."""

import math

from farmcore.master.books import Books, SubmitJobs
from farmcore.master.calls import Calls
from farmcore.master.dispatch import Dispatch
from farmcore.master.fleet import Fleet
from farmcore.master.model import Job, Pool, Stream, Worker
from farmcore.resources import Shape

_WORTH_S = 10
"""A queued job is worth asking for if it would have this much work."""
_FIRST_JOBS = 8
"""Until calls prove long, the number only doubles with every `_WORTH_S`: a slot's first, cold call can mislead."""
_QUEUED_S = 60
"""The same while no job has started: the longer the queue, the more it costs to wait in it twice."""
_TURN_S = 600
"""Where jobs of different shapes must take turns under the caps, a pool's only job may stay for so long."""


class Scaling:
    def __init__(self, books: Books, dispatch: Dispatch, calls: Calls, fleet: Fleet) -> None:
        self.books, self._dispatch, self._calls, self._fleet = books, dispatch, calls, fleet
        self._next_job = 1

    def check(self) -> None:
        """Release the jobs that are not needed."""
        now, policy = self.books.now, self.books.policy
        for pool in self.books.pools.values():
            for job in list(pool.jobs):
                is_old = (
                    job.has_joined and job.state != "by_hand" and now - job.needed_at >= policy.idle_timeout_s
                )
                if is_old and not job.is_needed:
                    self._retire(job, "its job was not needed for the idle_timeout")
            if pool.queue and not self.books.is_away:
                self._check_queue(pool)
            n_wanted = self._wanted(pool) if pool.starting else 0
            if n_wanted >= len(pool.starting):
                pool.wanted_at = now
            elif now - pool.wanted_at >= policy.idle_timeout_s:
                for job in list(pool.starting)[n_wanted:]:
                    self._fleet.cancel(job, "the work no longer needs it")

    def release(self) -> None:
        """Let go of every job that has no work."""
        for pool in self.books.pools.values():
            for job in [] if pool.queue else list(pool.jobs):
                if not job.has_joined:
                    self._fleet.cancel(job, "the work was cancelled")
                elif all(chunk.stream.is_killed for worker in job.workers for chunk in worker.chunks()):
                    self._retire(job, "the work was cancelled", at_once=True)

    def _retire(self, job: Job, reason: str, *, at_once: bool = False) -> None:
        for worker in job.workers:
            self._fleet.retire(worker, reason, at_once=at_once)

    def _check_queue(self, pool: Pool) -> None:
        """Calls are waiting, so a worker that has nothing to do is of no use to them."""
        for stream in pool.queue[:64]:
            self._dispatch.offer_again(stream)  # time alone can make a match, as when an estimate falls
        if host := pool.shape.host:
            if host not in self.books.policy.hosts and all(
                w.host != host for w in self.books.workers.values()
            ):
                self._fleet.give_up(pool, "WorkerLost", f"The farm no longer has a worker on {host}")
            return
        self._dispatch.settle()
        for worker in [worker for worker in pool.open if not worker.lanes and worker.job.state != "by_hand"]:
            if pool.queue:
                self._replace(worker, pool.queue[0])

    def _replace(self, worker: Worker, stream: Stream) -> None:
        pool, needs = stream.pool, stream.spec.needs
        if worker.could_hold(needs):
            self._fleet.retire(worker, "its job has too little time left for the waiting calls")
        elif not any(other.could_hold(needs) for job in pool.jobs for other in job.workers):
            text = (
                f"A call needs {needs}, but a job that asked for {pool.shape} was given only {worker.granted}"
            )
            if not pool.starting:
                self._calls.stop(stream, "StartupError", text)

    def ask(self) -> None:
        """Submit the jobs that the backlog can use and the caps allow."""
        books = self.books
        pools = [pool for pool in books.pools.values() if pool.queue and books.now >= pool.not_before]
        for pool in sorted(pools, key=lambda pool: (len(pool.jobs), pool.queue[0].rank)):
            n_missing = int(min(self._wanted(pool), self._ramp(pool))) - len(pool.starting)
            if n_missing <= 0 or any(job.state == "submitting" for job in pool.starting):
                continue
            if n_jobs := min(n_missing, self._room(pool.shape)):
                self._submit(pool, n_jobs)
            elif self._make_room(pool):
                return  # the room must not go to another pool

    def _submit(self, pool: Pool, n_jobs: int) -> None:
        first, self._next_job = self._next_job, self._next_job + n_jobs
        for number in range(first, self._next_job):
            job = self.books.jobs[number] = Job(number, pool)
            pool.jobs[job] = pool.starting[job] = None
        needs = [stream.spec.needs for stream in pool.queue]
        least = pool.shape.cut_to(needs) if pool.is_special else pool.shape
        pool.wanted_at = self.books.now
        self.books.out.append(SubmitJobs(first, n_jobs, pool.shape, least))

    def _wanted(self, pool: Pool) -> int:
        """How many jobs, beyond those that are up, the waiting calls could use."""
        if self.books.is_away or not pool.queue:
            return 0
        if pool.shape.host:
            return int(pool.shape.host in self.books.policy.hosts and not pool.n_cores)
        shape, n_jobs = pool.shape, 0.0
        cores = pool.cores_per_job or shape.cores or 1
        for stream in pool.queue:
            needs = stream.spec.needs
            fits = [cores // needs.cores]
            fits += [
                has // one
                for has, one in ((shape.memory_bytes, needs.memory_bytes), (shape.gpus, needs.gpus))
                if has and one
            ]
            n_jobs += self._lanes_wanted(stream) / max(1, min(fits))
            if n_jobs >= self.books.policy.max_jobs:
                break
        return math.ceil(n_jobs - 1e-9)

    def _ramp(self, pool: Pool) -> float:
        """The most jobs to be starting at once, which is bounded until the calls prove long."""
        if not self.books.policy.is_queued or any(map(self._has_long_calls, pool.queue)):
            return math.inf
        since, step_s = min(stream.waiting_since for stream in pool.queue), _QUEUED_S
        if pool.n_cores:
            since, step_s = max(since, pool.up_since), _WORTH_S
        n_up = len(pool.jobs) - len(pool.starting)
        return max(1, _FIRST_JOBS * 2 ** min(20, (self.books.now - since) // step_s) - n_up)

    def _has_long_calls(self, stream: Stream) -> bool:
        silent_s = self.books.now - stream.progress_at if stream.chunks and stream.pace.mean_s else 0
        return max(stream.pace.mean_s, silent_s) >= _WORTH_S

    def _lanes_wanted(self, stream: Stream) -> float:
        now, backlog = self.books.now, math.ceil(stream.backlog / (stream.spec.chunk_size or 1))
        if not self.books.policy.is_queued or not stream.pace.mean_s:
            return backlog
        if not stream.chunks:
            call_s = max(
                stream.pace.mean_s, 2 * max((span.history.ran_s for span in stream.choosy[:8]), default=0)
            )
            is_blocked = now - stream.waiting_since > 1 or not stream.pool.n_cores
            return min(
                backlog,
                max(
                    stream.backlog * max(call_s, (now - stream.waiting_since) / 4) / _WORTH_S,
                    1e-3 * is_blocked,
                ),
            )
        n_lanes = min(len(stream.chunks), max(1, stream.pool.n_cores // stream.spec.needs.cores))
        call_s = max(stream.pace.mean_s, now - stream.progress_at)
        n_more = stream.backlog * call_s / _WORTH_S - n_lanes
        if now - stream.waiting_since > _WORTH_S:  # a bounded window hides how much work is behind it
            n_more = max(n_more, n_lanes / 4)
        return min(backlog, max(0, n_more))

    def _room(self, shape: Shape) -> int:
        """How many more jobs of this shape the caps allow."""
        books, policy = self.books, self.books.policy
        if shape.host:
            return 1
        limit = self._fleet.limit if books.now < self._fleet.limit_ends else math.inf
        pools = [pool for pool in books.pools.values() if not pool.shape.host]
        n_by_hand = sum(number < 0 for number in books.jobs) if self._fleet.has_jobs_by_hand else 0
        room = min(policy.max_jobs, limit) - sum(len(pool.jobs) for pool in pools) + n_by_hand
        if policy.max_cores:
            held = sum(len(pool.jobs) * (pool.cores_per_job or pool.shape.cores or 1) for pool in pools)
            room = min(
                room, (policy.max_cores - held) // (books.pools[shape].cores_per_job or shape.cores or 1)
            )
        if policy.max_gpus and shape.gpus:
            room = min(
                room,
                (policy.max_gpus - sum(len(pool.jobs) * pool.shape.gpus for pool in pools)) // shape.gpus,
            )
        return max(0, int(room))

    def _make_room(self, pool: Pool) -> bool:
        """The caps are reached. Free a job of another shape, and say whether this pool has none at all."""
        now = self.books.now
        others = [other for other in self.books.pools.values() if other is not pool and other.jobs]
        if not others:
            return False
        jobs = [job for other in others for job in other.jobs if job.state != "by_hand"]
        if any(worker.retiring and not worker.lanes for job in jobs for worker in job.workers):
            return not pool.jobs
        for job in jobs:
            if not job.is_needed and not job.pool.queue and (not pool.jobs or now - job.needed_at > 1):
                self._give_up_job(job)
                return not pool.jobs
        if not pool.jobs and not any(worker.retiring for job in jobs for worker in job.workers):
            job = max(reversed(jobs), key=lambda job: len(job.pool.jobs), default=None)  # type: ignore[assignment]
            turn_s = _TURN_S if self.books.policy.is_queued else 5
            if job and (len(job.pool.jobs) > 1 or any(now - w.joined_at > turn_s for w in job.workers)):
                self._give_up_job(job)
        return not pool.jobs

    def _give_up_job(self, job: Job) -> None:
        reason = "a job of another size needs its place"
        if job.has_joined:
            self._retire(job, reason)
        else:
            self._fleet.cancel(job, reason)
