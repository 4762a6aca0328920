"""What the job around this worker was really given, as its scheduler tells it.

A job's script sets `FARMCORE_SCHEDULER`, and only that scheduler's variables are believed: any others were
inherited from some other job. Where hpcfarm itself shares out a machine, it says so in `FARMCORE_CORES`,
`FARMCORE_MEMORY` and `FARMCORE_GPUS`, or names the number of equal shares in `FARMCORE_SHARE`.
"""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

_MB = 1 << 20


class Grant(NamedTuple):
    """Zero and empty mean unknown: the master then goes by what it asked for."""

    host: str
    cores: int = 0
    memory_bytes: int = 0
    gpu_ids: tuple[str, ...] = ()
    age_s: float = 0
    """How long the job has run already, its `setup` lines included."""


class _Given(NamedTuple):
    cores: int = 0
    memory_bytes: int = 0
    gpu_ids: tuple[str, ...] = ()


def read_grant() -> Grant:
    """Called once, as the worker starts. It unsets thread counts that the scheduler set, not the user."""
    scheduler = os.environ.get("FARMCORE_SCHEDULER")
    given = _READERS.get(scheduler, _script)() if scheduler else _by_hand()
    started = _number("FARMCORE_STARTED")
    grant = Grant(
        host=os.environ.get("FARMCORE_HOST") or os.uname().nodename,
        cores=_number("FARMCORE_CORES") or given.cores,
        memory_bytes=_number("FARMCORE_MEMORY") or given.memory_bytes,
        gpu_ids=_ids("FARMCORE_GPUS") if "FARMCORE_GPUS" in os.environ else given.gpu_ids,
        age_s=max(0, time.time() - started) if started else 0,
    )
    # A script has unset the scheduler's thread counts before `setup`, so what is left is the user's.
    preset = [] if scheduler else preset_thread_counts()
    # A call that starts MPI itself must not take the worker's place among the ranks.
    for name in [*preset, *filter(_NOT_FOR_CALLS.match, os.environ)]:
        del os.environ[name]
    return grant


def usable() -> Grant:
    """What this process may use: the machine, within its affinity, control group and any job around it."""
    job = _enclosing_job()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    quotas = [max(1, limit[0] // limit[1]) for limit in _cgroup_limits("cpu.max")]
    ceilings = [limit[0] for limit in _cgroup_limits("memory.max")]
    return Grant(
        host=os.uname().nodename,
        cores=min(cores, job.cores or cores, *quotas),
        memory_bytes=min(memory, job.memory_bytes or memory, *ceilings),
        gpu_ids=job.gpu_ids if job.cores else _machine_gpus(),
    )


PRESET_THREAD_COUNTS = (
    *(f"{name}_NUM_THREADS" for name in ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "JULIA", "TF")),
    *("OMP_THREAD_LIMIT", "CUBACORES", "GOMAXPROCS", "PYTHON_CPU_COUNT", "ROOT_MAX_THREADS"),
    "TF_LOOP_PARALLEL_ITERATIONS",
)
"""HTCondor sets all of these to the job's cores, and PBS Pro the first."""


def preset_thread_counts() -> list[str]:
    """The thread counts that the job around this process seems to have set."""
    cores = _htcondor().cores or ("PBS_JOBID" in os.environ and _number("NCPUS"))
    return [name for name in PRESET_THREAD_COUNTS if cores and _number(name) == cores]


def _slurm() -> _Given:
    """The cores asked for, if any were: a node with hyper-threads may give more, but not their memory."""
    node = _slurm_node()
    return node._replace(cores=_number("SLURM_CPUS_PER_TASK") or node.cores)


def _slurm_node() -> _Given:
    cores = _number("SLURM_CPUS_ON_NODE")
    megabytes = _number("SLURM_MEM_PER_NODE") or _number("SLURM_MEM_PER_CPU") * cores
    return _Given(cores, megabytes * _MB, _visible_gpus())


def _sge() -> _Given:
    return _Given(_number("NSLOTS"), 0, _visible_gpus() or _ids("SGE_HGR_gpu"))


def _lsf() -> _Given:
    """`LSB_MCPU_HOSTS` lists hosts and their slots, this one first."""
    slots = os.environ.get("LSB_MCPU_HOSTS", "").split()[1:2]
    return _Given(int(slots[0]) if slots else _number("LSB_DJOB_NUMPROC"), 0, _visible_gpus())


def _pbs() -> _Given:
    listed = re.findall(r"-gpu(\d+)$", _read(os.environ.get("PBS_GPUFILE", "")), re.MULTILINE)
    return _Given(_number("PBS_NUM_PPN") or _number("NCPUS"), 0, _visible_gpus() or tuple(listed))


def _htcondor() -> _Given:
    slot = _read(os.environ.get("_CONDOR_MACHINE_AD", ""))
    numbers = dict(re.findall(r"^(Cpus|Memory|GPUs) = (\d+)$", slot, re.MULTILINE))
    gpu_ids = _visible_gpus() if int(numbers.get("GPUs", 0)) else ()
    return _Given(int(numbers.get("Cpus", 0)), int(numbers.get("Memory", 0)) * _MB, gpu_ids)


def _rank() -> _Given:
    """One rank's share of what its job has on this node."""
    index = _number("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
    count = _number("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS") or _tasks_on_node()
    node = _enclosing_job()
    gpu_ids = node.gpu_ids if node.cores else _machine_gpus()
    if not _number("SLURM_GPUS_PER_TASK") or "OMPI_COMM_WORLD_SIZE" in os.environ:
        gpu_ids = gpu_ids[index::count]
    cores = _number("SLURM_CPUS_PER_TASK") or max(1, (node.cores or usable().cores) // count)
    return _Given(cores, (node.memory_bytes or usable().memory_bytes) // count, gpu_ids)


def _tasks_on_node() -> int:
    """Slurm writes the tasks of each node as in "4(x2),3"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return counts[_number("SLURM_NODEID")] if counts else 1


def _pool_host() -> _Given:
    """Share i of n of a plain host, but at least c cores: written "i/n/c"."""
    index, count, least = map(int, os.environ.get("FARMCORE_SHARE", "0/1/1").split("/"))
    host = usable()
    return _Given(max(1, least, host.cores // count), host.memory_bytes // count, host.gpu_ids[index::count])


def _script() -> _Given:
    """The user's commands and plug-ins may well end in one of the known schedulers."""
    return _enclosing_job()._replace(gpu_ids=_visible_gpus())


def _by_hand() -> _Given:
    if any(name in os.environ for name in ("OMPI_COMM_WORLD_SIZE", "PMI_RANK", "SLURM_STEP_TASKS_PER_NODE")):
        return _rank()
    job = _enclosing_job()
    return job if job.cores else _pool_host()


def _enclosing_job() -> _Given:
    marks = {"SLURM_JOB_ID": _slurm_node, "LSB_JOBID": _lsf, "PBS_JOBID": _pbs, "SGE_TASK_ID": _sge}
    return next((read for mark, read in marks.items() if mark in os.environ), _htcondor)()


_READERS: dict[str, Callable[[], _Given]] = {
    "local": _Given,
    "slurm": _slurm,
    "sge": _sge,
    "lsf": _lsf,
    "pbs": _pbs,
    "torque": _pbs,
    "htcondor": _htcondor,
    "mpi": _rank,
    "ssh": _pool_host,
}
_NOT_FOR_CALLS = re.compile(
    r"FARMCORE_(SCHEDULER|STARTED|HOST|CORES|MEMORY|GPUS|SHARE|RUN)$|PMIX?_(?!MCA_)|OMPI_(COMM_WORLD_|UNIVERSE_|MCA_(ess|orte_|pmix))"
)


def _visible_gpus() -> tuple[str, ...]:
    return _ids("CUDA_VISIBLE_DEVICES") or _ids("ROCR_VISIBLE_DEVICES")


def _machine_gpus() -> tuple[str, ...]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return _visible_gpus()
    n_devices = sum(bool(re.fullmatch(r"nvidia\d+", name)) for name in os.listdir("/dev"))
    return tuple(map(str, range(n_devices)))


def _cgroup_limits(file: str) -> list[list[int]]:
    """The numbers in this file of the process's control group and each above it, where a limit is set."""
    parts = _read("/proc/self/cgroup").rpartition("0::")[2].strip().split("/")
    paths = ("/".join(["/sys/fs/cgroup", *parts[: depth + 1], file]) for depth in range(len(parts)))
    limits = (_read(path).split() for path in paths)
    return [list(map(int, words)) for words in limits if words and words[0] != "max"]


def _ids(name: str) -> tuple[str, ...]:
    words = os.environ.get(name, "").replace(",", " ").split()
    return tuple(word for word in words if word not in ("-1", "NoDevFiles"))


def _number(*names: str) -> int:
    """The first of these variables that holds a whole number, or zero."""
    return next((int(text) for name in names if (text := os.environ.get(name, "")).isdecimal()), 0)


def _read(path: str) -> str:
    with suppress(OSError), open(path, errors="replace") as file:
        return file.read()
    return ""
