"""Workers as the ranks of one `mpirun` or `srun`, inside the allocation that the master already runs in."""

import os
from shutil import which

from farmcore.runs.folder import RunFolder
from farmcore.schedulers.base import JobRequest
from farmcore.schedulers.environment import job_environment
from farmcore.schedulers.files import write_ticket
from farmcore.schedulers.processes import ProcessScheduler
from farmcore.schedulers.scripts import render_script, ticket_source, with_ticket
from farmcore.settings import Settings

# Launchers hand variables to the ranks over their own channel, where other users cannot list them.
# Open MPI does so only for names that start like this.
_CARRIER = "OMPI_HPCFARM_SCRIPT"


class Mpi(ProcessScheduler):
    name = "mpi"
    grace_s = 10  # the launcher needs time to end its ranks on other nodes

    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        super().__init__(settings, folder)
        self._launcher = settings.launcher or _default_launcher()

    def max_jobs(self) -> int:
        """One launch takes the whole allocation."""
        return 1

    def script(self, request: JobRequest) -> str:
        """The script of each rank."""
        shape = request.settings.shape()
        given = {"FARMCORE_CORES": shape.cores, "FARMCORE_MEMORY": shape.memory_bytes}
        exports = {name: value for name, value in given.items() if value}
        return render_script(self, request, ticket=ticket_source(self, request), exports=exports)

    def submit(self, request: JobRequest) -> list[str]:
        self.pace()
        write_ticket(self.folder, request)
        script, env = self.script(request), job_environment(same_allocation=True)
        source = [str(self.folder.write(f"job-{request.first_job}.sh", os.fsencode(script)))]
        if request.ticket and not self.settings.shared_run_dir:
            env[_CARRIER] = f"unset {_CARRIER}\n{with_ticket(script, request.ticket)}"
            source = ["-c", f'eval "${{{_CARRIER}:?the launcher does not pass variables on}}"']
        if request.shape.cores != 1:
            # Open MPI would bind a rank, and so all its slots, to one core. Version 5 has the second name.
            env.setdefault("OMPI_MCA_hwloc_base_binding_policy", "none")
            env.setdefault("PRTE_MCA_hwloc_default_binding_policy", "none")
        launcher = () if request.command else self._launcher
        child = self.start(request, request.first_job, [*launcher, "bash", *source], env)
        self.children[str(child.process.pid)] = child
        return [str(child.process.pid)]


def _default_launcher() -> tuple[str, ...]:
    if "SLURM_JOB_ID" in os.environ and which("srun"):
        # Some versions of srun do not inherit the job's cores per task. --overlap lets the ranks start
        # even where the master is itself a step that holds the job's cores.
        cores = os.environ.get("SLURM_CPUS_PER_TASK")
        sizes = [f"--cpus-per-task={cores}"] if cores else []
        return ("srun", "--overlap", "--kill-on-bad-exit=0", "--wait=0", "--mpi=none", *sizes)
    if launcher := which("mpirun") or which("mpiexec"):
        return (launcher,)
    raise ValueError(
        "scheduler='mpi' found neither mpirun nor mpiexec on PATH. Load your MPI module, or set launcher"
    )
