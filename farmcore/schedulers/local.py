"""Workers as processes on this machine."""

import os
import sys

from farmcore.errors import SubmitError
from farmcore.resources import Shape
from farmcore.runs.folder import RunFolder
from farmcore.schedulers.base import JobRequest
from farmcore.schedulers.environment import COMMANDS_ONLY, job_environment
from farmcore.schedulers.files import write_ticket
from farmcore.schedulers.processes import ProcessScheduler
from farmcore.settings import Settings
from farmcore.worker.grant import usable


class Local(ProcessScheduler):
    name = "local"
    is_local = True

    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        super().__init__(settings, folder)
        self._machine = usable()
        self._gpus_of: dict[str, tuple[str, ...]] = {}
        if (settings.gpus or 0) > len(self._machine.gpu_ids):
            raise ValueError(
                f"gpus={settings.gpus}, but this process can see {len(self._machine.gpu_ids)} GPUs. "
                "If there are more, list them in CUDA_VISIBLE_DEVICES"
            )

    def max_jobs(self) -> int:
        return self.settings.max_jobs or 1

    def ordinary(self) -> Shape:
        shape, n_jobs = self.settings.shape(), self.max_jobs()
        return shape._replace(
            cores=shape.cores or max(1, self._machine.cores // n_jobs),
            memory_bytes=shape.memory_bytes or self._machine.memory_bytes // n_jobs,
            gpus=shape.gpus or (len(self._machine.gpu_ids) // n_jobs if self.settings.gpus is None else 0),
        )

    def largest(self) -> Shape:
        shape = self.settings.shape()
        return Shape(
            cores=max(shape.cores, self._machine.cores),
            memory_bytes=max(shape.memory_bytes, self._machine.memory_bytes),
            gpus=len(self._machine.gpu_ids),
        )

    def hosts(self) -> list[str]:
        return [self._machine.host]

    def submit(self, request: JobRequest) -> list[str]:
        workdir = request.settings.workdir
        if workdir and not os.path.isdir(workdir):
            raise SubmitError(f"workdir={workdir!r} is not a folder on this machine")
        write_ticket(self.folder, request)
        ids = []
        for job in range(request.first_job, request.first_job + request.count):
            gpu_ids = self._free_gpus()[: request.shape.gpus]
            if len(gpu_ids) < request.shape.gpus:
                break
            ids.append(self._start_job(request, job, gpu_ids))
        return ids

    def script(self, request: JobRequest) -> str:
        from farmcore.schedulers.scripts import render_script

        return render_script(self, request, ticket="- --watch-stdin")

    def _free_gpus(self) -> tuple[str, ...]:
        self._gpus_of = {key: ids for key, ids in self._gpus_of.items() if not self.children[key].has_ended()}
        taken = {gpu for ids in self._gpus_of.values() for gpu in ids}
        return tuple(gpu for gpu in self._machine.gpu_ids if gpu not in taken)

    def _start_job(self, request: JobRequest, job: int, gpu_ids: tuple[str, ...]) -> str:
        settings = request.settings
        env = {name: value for name, value in job_environment().items() if name not in COMMANDS_ONLY} | {
            "FARMCORE_SCHEDULER": self.name,
            "FARMCORE_CORES": str(request.shape.cores),
            "FARMCORE_MEMORY": str(request.shape.memory_bytes),
            "FARMCORE_GPUS": ",".join(gpu_ids),
        }
        if settings.setup:
            script = self.script(request.part(job - request.first_job, 1))
            path = self.folder.write(f"job-{job}.sh", os.fsencode(script))
            child = self.start(request, job, ["bash", str(path)], env)
        else:
            worker = [settings.python or sys.executable, "-m", "farmcore.worker"]
            argv = request.command or [*worker, "-", "--job", str(job), "--watch-stdin"]
            child = self.start(request, job, argv, env, settings.workdir)
        if request.ticket:
            child.tell(request.ticket.encode())
        job_id = str(child.process.pid)
        self.children[job_id], self._gpus_of[job_id] = child, gpu_ids
        return job_id
