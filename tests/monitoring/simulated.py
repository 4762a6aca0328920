"""Records of runs that are too long or too large to make for real."""

import heapq
import random
import time

import msgspec

from farmcore.events import Event, Status, WorkerStatus
from farmcore.runs.folder import RunFolder
from farmcore.runs.historian import Historian
from farmcore.runs.stored import HEAD_FILE, HISTORY_FILE, Head, Master
from farmcore.runs.usage import describe_usage

GB = 2**30


class Story(Historian):
    """A historian with a short way to tell it each thing. Job N has worker N."""

    def tell(self, now, kind, n=None, **data):
        self.event(
            now, Event(kind=kind, text=f"{kind} {n}: {data.get('reason')}", job=n, worker=n, data=data)
        )

    def submit(self, now, n, cores=4, memory_bytes=16 * GB, walltime_s=0):
        self.tell(
            now,
            "job_submitted",
            n,
            id=f"4711_{n}",
            cores=cores,
            memory_bytes=memory_bytes,
            walltime_s=walltime_s,
        )

    def start(self, now, n):
        self.tell(now, "job_state", n, state="running")

    def join(self, now, n, cores=4):
        self.tell(now, "worker_joined", n, host=f"node{n:03}", cores=cores)

    def sample(self, now, n, **values):
        self.status(now, Status(workers=[worker_status(n, **values)]))

    def leave(self, now, n, kind="worker_left", reason="no more work"):
        self.tell(now, kind, n, reason=reason)
        self.tell(now, "job_ended", n, reason=reason)

    def save(self, root, program="fit.py", **head):
        history, folder = self.history, RunFolder.create(root)
        status = Status(
            n_done=sum(label.n_done for label in history.labels),
            n_failed=sum(label.n_failed for label in history.labels),
            usage=describe_usage(history),
        )
        values = {
            "program": program,
            "scheduler": "slurm",
            "settings": {"cores": 4, "memory": "16GB"},
            "master": Master("login1", 1, 0, 0),
            "began": time.time() - history.now,
            "updated": time.time(),
            "has_ended": True,
            "status": status,
        }
        folder.write(HISTORY_FILE, msgspec.msgpack.encode(history))
        folder.write(HEAD_FILE, msgspec.json.encode(Head(**values | head)))
        return folder


def worker_status(n, **values):
    defaults = {"job_id": f"4711_{n}", "host": f"node{n:03}", "state": "busy", "cores": 4, "busy_cores": 0}
    defaults |= {"memory_bytes": 0, "n_done": 0, "cpu_s": 0, "peak_memory_bytes": 0, "seconds_left": None}
    return WorkerStatus(id=n, job=n, **defaults | values)


def large_run(n_workers, calls_per_chunk, labels=("align", "sort", "count"), lose_every=97, chunks=50):
    """Workers that each wait in the queue, then run chunks of about a minute on four cores."""
    story, rng, steps = Story(), random.Random(1), []

    def life(n):
        story.submit(0, n)
        yield (now := 20 + rng.random() * 60 + 900 * n / n_workers)
        story.start(now, n)
        yield (now := now + 10 + rng.random() * 20)
        story.join(now, n)
        is_lost = n % lose_every == lose_every - 1
        for _ in range(rng.randrange(chunks) if is_lost else chunks):
            seconds = rng.lognormvariate(4, 0.3)
            yield (now := now + seconds + rng.random() * 3)
            stage = min(int((now + rng.random() * 200) / (28 * chunks)), len(labels) - 1)
            story.calls(now, n, labels[stage], calls_per_chunk // 4**stage * 3, 0, seconds, 4)
        story.sample(now, n, peak_memory_bytes=int(rng.uniform(2, 4.5) * GB), cpu_s=now * 3)
        yield (now := now + 60)
        story.leave(now, n, *(("worker_lost", "NODE_FAIL") if is_lost else ()))

    steps = [(0, n, life(n)) for n in range(n_workers)]
    while steps:
        _, n, rest = heapq.heappop(steps)
        if (then := next(rest, None)) is not None:
            heapq.heappush(steps, (then, n, rest))
    return story
