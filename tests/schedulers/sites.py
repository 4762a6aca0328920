"""Each scheduler as a site that tests can use: real from the testbed, or fake where it cannot run here."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import pytest

import farmcore
from farmcore import Farm, Settings
from farmcore.resources import Shape
from farmcore.runs.folder import RunFolder
from farmcore.schedulers import JobRequest, Unavailable, create_scheduler
from tests.support import record_events, wait_until

FAKES = Path(__file__).with_name("fakes")
QUEUEING = ("slurm", "sge", "htcondor", "lsf", "pbs", "torque")
EVERY = ("local", *QUEUEING, "script", "ssh", "mpi")
_NEEDS = {
    "slurm": "slurm",
    "sge": "sge",
    "htcondor": "htcondor",
    "script": "slurm",
    "ssh": "ssh",
    "mpi": "mpi",
}


def on(*names):
    """Run a test, which takes the `site` fixture, on each of these schedulers."""
    marks = {name: [pytest.mark.testbed(_NEEDS[name])] if name in _NEEDS else [] for name in names}
    return pytest.mark.parametrize(
        "site", [pytest.param(name, marks=marks[name]) for name in names], indirect=True
    )


def wait_for_state(scheduler, ids, state):
    def reached():
        found = scheduler.status(ids)
        return [getattr(found.get(job_id), "state", None) for job_id in ids] == [state] * len(ids) and found

    return list(wait_until(reached).values())


def request(scheduler, count=1, first_job=1, least=None, **more):
    return JobRequest(first_job, count, scheduler.ordinary(), least or Shape(), scheduler.settings, **more)


class Site:
    def __init__(self, name, path, monkeypatch):
        self.name, self.path = name, path
        self.cluster = path / "cluster"
        self.python = sys.executable
        self.settings = {"scheduler": name, "run_dir": path / "runs"}
        self._schedulers = []
        (path / "bin").mkdir()
        monkeypatch.setenv("PATH", f"{path / 'bin'}:{os.environ['PATH']}")
        monkeypatch.setenv("FAKE_CLUSTER", str(self.cluster))
        monkeypatch.chdir(path)
        getattr(self, f"_set_up_{name}", lambda: None)()

    def command(self, name, body):
        """Put a command first on PATH. In it, $real is the one that it hides."""
        others = os.environ["PATH"].partition(":")[2]
        path = self.path / "bin" / name
        path.write_text(f"#!/bin/bash\nreal={shutil.which(name, path=others)}\n{body}\n")
        path.chmod(0o755)
        return path

    def hider(self):
        """A command that runs its arguments where an empty file system covers the run folders."""
        if subprocess.run(["unshare", "-rm", "true"]).returncode:
            pytest.skip("mount namespaces are not allowed here")
        hide = f'mount -t tmpfs none {self.settings["run_dir"]} && exec "$@"'
        return self.command("hide", f"exec unshare -rm sh -c '{hide}' sh \"$@\"")

    def scheduler(self, folder=None, **settings):
        settings = Settings(**self.settings | settings)
        scheduler = create_scheduler(settings, folder or RunFolder.create(settings.run_dir))
        self._schedulers.append(scheduler)
        return scheduler

    def farm(self, **settings):
        """A farm, and the list that its events go to."""
        farm = Farm(**self.settings | settings)
        return farm, record_events(farm)

    def check_clean(self, farm):
        """After a farm has shut down."""
        folder = Path(farm.status().folder)
        assert not (folder / "ticket").exists()
        wait_until(lambda: self.left_over(folder) == [])

    def left_over(self, folder):
        """The live jobs of a run, as another process would find them."""
        return self.scheduler(RunFolder(Path(folder))).find_jobs()

    def fake_jobs(self):
        return [json.loads(path.read_text()) for path in sorted(self.cluster.glob("*.json"))]

    def clean_up(self):
        for scheduler in {one.folder: one for one in reversed(self._schedulers)}.values():
            with suppress(Unavailable):
                scheduler.warn = print
                scheduler.cancel(scheduler.find_jobs())
                scheduler.close()

    def _fake(self, commands, *program):
        self.cluster.mkdir()
        start = shlex.join([sys.executable, "-SB", str(FAKES / program[0]), *program[1:]])
        for name in commands.split():
            self.command(name, f'exec {start} {name} "$@"')

    def _set_up_lsf(self):
        self._fake("bsub bjobs bkill bparams bqueues bhosts lshosts", "lsf.py")

    def _set_up_pbs(self):
        self._fake("qsub qstat qselect qdel pbsnodes", "pbs.py", self.name)

    _set_up_torque = _set_up_pbs

    def _set_up_script(self):
        submit = 'exec sbatch -o /dev/null -J "$FARMCORE_JOB_NAME" -c "${FARMCORE_JOB_CORES:-1}" "$1"'
        self.settings |= {
            "submit_command": [self.command("submit", submit)],
            "status_command": "squeue -h -o '%i %T %r'",
            "cancel_command": "scancel",
        }

    def _set_up_ssh(self):
        """Two names for the testbed's sshd."""
        config = Path(os.environ["HPCFARM_TEST_SSH_CONFIG"]).read_text()
        (self.path / "ssh_config").write_text(config.replace("Host testbed", "Host alpha beta"))
        self.settings |= {"hosts": ["alpha", "beta"], "ssh_options": ["-F", self.path / "ssh_config"]}

    def _set_up_mpi(self):
        """Launchers that share a session folder make and remove it under each other's feet."""
        self.command("mpirun", f'OMPI_MCA_orte_tmpdir_base=$(mktemp -d -p {self.path}) exec $real "$@"')
        self.settings["launcher"] = "mpirun -n 2"

    def _set_up_htcondor(self):
        """HTCondor runs root's jobs as the user hpcfarm, who needs the run folder and a Python in reach."""
        if os.geteuid():
            return
        self.command("condor_submit", 'chown -R hpcfarm . && exec $real "$@"')
        packages = self.path / "packages"
        shutil.copytree(Path(farmcore.__file__).parent, packages / "farmcore")
        copy = ["cp", "-r", "-t", packages]
        for pattern in ("zmq", "pyzmq.libs", "msgspec", "cloudpickle", "cryptography", "_cffi_*", "psutil"):
            subprocess.run([*copy, *Path(sysconfig.get_path("platlib")).glob(pattern)], check=True)
        interpreter = os.path.realpath(sys.executable)
        if subprocess.run(["runuser", "-u", "hpcfarm", "--", "test", "-x", interpreter]).returncode:
            interpreter = "/usr/bin/python3"
        self.python = self.command("python-for-jobs", f'PYTHONPATH={packages} exec {interpreter} "$@"')
        self.settings["python"] = self.python
