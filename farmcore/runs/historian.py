"""Turns a farm's events into a `History`, within fixed bounds. It has no clock and does no I/O."""

from collections.abc import Iterator

from farmcore.events import Event, Status
from farmcore.runs.history import Cell, Failure, History, Job, Label, Note, Totals, Worker, bucket_of

MAX_BINS = 512
MAX_CELLS = 150_000
MAX_JOBS = 2000
MAX_LABELS = 200
MAX_FAILURES = 100
MAX_NOTES = 200
OTHER_LABELS = "(all others)"
_MIN_BINS = 32
_NOTED = ("warning", "worker_lost", "worker_disconnected", "worker_reconnected")


def clip(text: object, limit: int) -> str:
    """Bounded, and fit for UTF-8: an error may quote a file name that is not."""
    whole = str(text)
    if len(whole) > limit:
        whole = f"{whole[: limit // 2]} [...] {whole[-limit // 2 :]}"
    return whole.encode(errors="backslashreplace").decode()


class Historian:
    def __init__(self, is_queued: bool = True) -> None:
        self.history = History(is_queued=is_queued)
        self._workers: dict[int, Worker] = {}
        self._labels: dict[str, int] = {}
        self._failures: dict[tuple[str, ...], Failure] = {}
        self._ended: dict[int, None] = {}  # jobs, in the order of ending
        self._n_cells = 0
        self._sampled_at = 0.0
        self._sample: dict[int, tuple[int, int]] = {}

    def advance(self, now: float) -> None:
        history = self.history
        history.now = now
        while now >= history.bin_s * (MAX_BINS if self._n_cells <= MAX_CELLS else _MIN_BINS):
            history.widen_bins()
            self._n_cells = sum(len(worker.cells) for worker in self._workers.values())

    def event(self, now: float, event: Event) -> None:
        self.advance(now)
        if event.kind in _NOTED:
            self._note(event.text)
        if event.kind in ("call_failed", "failures"):
            self._failure(event)
        elif event.kind.startswith("job_") and event.job is not None:
            self._job_event(now, event.job, event)
        elif event.kind == "worker_joined" and event.worker is not None:
            self._joined(now, event.worker, event)
        elif event.kind in ("worker_left", "worker_lost") and event.worker in self._workers:
            self._left(now, self._workers[event.worker], event)

    def _note(self, text: str) -> None:
        notes = self.history.notes
        if not notes or notes[-1].text != clip(text, 2000):  # a loss also comes as a warning
            notes.append(Note(self.history.now, clip(text, 2000)))
        if len(notes) > MAX_NOTES:  # the first often tell the cause, the last the outcome
            del notes[MAX_NOTES // 2]

    def _job_event(self, now: float, number: int, event: Event) -> None:
        data = event.data
        job = self.history.jobs.setdefault(number, Job(submitted=now))
        job.id = data.get("id") or job.id
        job.reason = clip(data.get("reason", ""), 300)
        if event.kind == "job_submitted":
            job.cores, job.memory_bytes = data.get("cores", 0), data.get("memory_bytes", 0)
            job.walltime_s = data.get("walltime_s", 0)
        elif event.kind == "job_ended":
            return self._job_ended(now, number)
        if job.started is None and (data.get("state") == "running" or not self.history.is_queued):
            job.started = now

    def _job_ended(self, now: float, number: int) -> None:
        self.history.jobs[number].ended = now
        self._ended[number] = None
        self._fold_old_jobs()

    def _fold_old_jobs(self) -> None:
        history = self.history
        while max(len(history.jobs), len(self._workers)) > MAX_JOBS and self._ended:
            number = next(iter(self._ended))
            del self._ended[number]
            job = history.jobs.pop(number)
            history.folded = history.folded or Totals()
            history.folded.add(job, history.now)
            for worker in job.workers:
                self._n_cells -= len(self._workers.pop(worker.id).cells)

    def _joined(self, now: float, number: int, event: Event) -> None:
        job = self.history.jobs.setdefault(
            -1 - number if event.job is None else event.job, Job(submitted=now)
        )
        began = max(now - event.data.get("age_s", 0), job.submitted)
        job.started = began if job.started is None else min(job.started, began)
        self._workers[number] = worker = Worker(
            id=number,
            host=clip(event.data.get("host", ""), 300),
            cores=event.data.get("cores") or 1,
            memory_bytes=event.data.get("memory_bytes", 0),
            joined=now,
        )
        job.workers.append(worker)

    def _left(self, now: float, worker: Worker, event: Event) -> None:
        worker.left, worker.is_lost = now, event.kind == "worker_lost"
        worker.reason = clip(event.data.get("reason", ""), 300)
        worker.measured(event.data.get("cpu_s", 0), event.data.get("peak_memory_bytes", 0))
        if event.job in self.history.jobs and not self.history.jobs[event.job].id:  # it was started by hand
            self._job_ended(now, event.job)

    def _failure(self, event: Event) -> None:
        data = event.data
        label, kind, message = key = tuple(clip(data[name], 1000) for name in ("label", "type", "message"))
        if key not in self._failures:
            if len(self._failures) >= MAX_FAILURES:
                return
            self._failures[key] = Failure(label=label, type=kind, message=message)
            self.history.failures.append(self._failures[key])
        failure = self._failures[key]
        failure.count = max(failure.count, data.get("count", 1))
        if event.kind == "call_failed" and not failure.traceback:
            failure.index, failure.traceback = data.get("index"), clip(data.get("traceback") or "", 8000)

    def calls(
        self, now: float, number: int, name: str, count: int, n_failed: int, seconds: float, cores: int
    ) -> None:
        self.advance(now)
        position = self._labels.get(name)
        if position is None:
            position = self._new_label(name)
        label = self.history.labels[position]
        label.n_done += count
        label.n_failed += n_failed
        label.seconds += seconds
        label.core_s += seconds * cores
        at = int(now / self.history.bin_s)
        label.done_by_bin[at] = label.done_by_bin.get(at, 0) + count
        if count and seconds:
            bucket = bucket_of(seconds / count)
            label.durations[bucket] = label.durations.get(bucket, 0) + count
        if worker := self._workers.get(number):
            worker.n_done += count
            worker.finished_s += seconds * cores
            if now - seconds >= at * self.history.bin_s and (cell := worker.cells.get(at)):
                return cell.add(position, seconds * cores)  # as for nearly every short chunk
            for cell, overlap_s in self._cells(worker, now - seconds, now):
                cell.add(position, overlap_s * cores)

    def tally(self, name: str, n_failed: int) -> None:
        if name in self._labels:
            label = self.history.labels[self._labels[name]]
            label.n_failed = max(label.n_failed, min(n_failed, label.n_done))

    def _new_label(self, name: str) -> int:
        labels = self.history.labels
        if len(labels) < MAX_LABELS:
            self._labels[name] = len(labels)
            labels.append(Label(name=clip(name, 200)))
        elif len(labels) == MAX_LABELS:
            labels.append(Label(name=OTHER_LABELS))
        return len(labels) - 1

    def _cells(self, worker: Worker, start: float, end: float) -> Iterator[tuple[Cell, float]]:
        width = self.history.bin_s
        start = max(start, worker.joined)
        for at in range(int(start / width), int(end / width) + 1):
            cell = worker.cells.get(at)
            if cell is None:
                cell = worker.cells[at] = Cell()
                self._n_cells += 1
            yield cell, min(end, (at + 1) * width) - max(start, at * width)

    def status(self, now: float, status: Status) -> None:
        self.advance(now)
        for row in status.workers:
            if not (worker := self._workers.get(row.id)):
                continue
            worker.measured(row.cpu_s, row.peak_memory_bytes)
            n_done, busy_cores = self._sample.get(row.id, (0, 0))
            if n_done == row.n_done and (cores := min(busy_cores, row.busy_cores)):
                worker.seen_s += (now - self._sampled_at) * cores
                for cell, overlap_s in self._cells(worker, self._sampled_at, now):
                    cell.seen_s += overlap_s * cores
        reachable = (row for row in status.workers if row.state != "disconnected")
        self._sample = {row.id: (row.n_done, row.busy_cores) for row in reachable}
        self._sampled_at = now
