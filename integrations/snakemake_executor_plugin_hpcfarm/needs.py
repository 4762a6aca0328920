"""A job's threads and resources, as what its call needs of the farm.

Each resource that the Slurm plug-in reads is translated here, or refused by name.
"""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from farmcore import Resources

_SLURM_ONLY = ("slurm_partition", "slurm_account", "slurm_extra", "qos", "constraint", "gres")
_TASKS = ("tasks", "tasks_per_node", "tasks_per_gpu", "nodes", "node", "slurm_nodes")
_CLUSTERS = ("slurm_cluster", "cluster", "clusters")
_NO_MPI = (
    "hpcfarm runs a job as one task on one node. Give the rule `threads` and start its ranks with "
    "`mpirun --oversubscribe`, or build its outputs with --executor slurm"
)
_NO_CLUSTERS = "a farm submits to one cluster. Run Snakemake there, or name its login node in --hpcfarm-via"

# sbatch options that would contradict the job that the farm sizes, names and tracks.
_NOT_IN_EXTRA = {
    "use the resource slurm_partition": "-p --partition",
    "use the resource slurm_account": "-A --account",
    "use the resource runtime": "-t --time",
    "use the resource mem_mb or mem_mb_per_cpu": "--mem --mem-per-cpu --mem-per-gpu",
    "use `threads`": "-c --cpus-per-task --cpus-per-gpu",
    "use the resource gpu": "-G --gpus --gpus-per-node --gpus-per-task --gpus-per-socket",
    "use the resource gres": "--gres",
    _NO_MPI: "-n --ntasks -N --nodes --ntasks-per-node --ntasks-per-gpu",
    _NO_CLUSTERS: "-M --clusters",
    "hpcfarm sets it itself": "-J --job-name -o --output -e --error -a --array -D --chdir --export --requeue "
    "-W --wait --wrap",
}
_REMEDIES = {option: remedy for remedy, options in _NOT_IN_EXTRA.items() for option in options.split()}


def resources_of(job: Any) -> dict[str, Any]:
    """Snakemake adds up every number of a group's jobs, also those that are no amounts."""
    resources = dict(job.resources.items())
    if job.is_group():
        for name in resources.keys() & {*_TASKS, "slurm_account", "mem_mb_per_cpu"}:
            resources[name] = max(filter(None, (member.resources.get(name) for member in job)), default=0)
    return resources


def slurm_names(resources: Mapping[str, Any]) -> list[str]:
    """The resources among these that mean something to Slurm alone."""
    return [name for name in _SLURM_ONLY if resources.get(name)]


def needs(resources: Mapping[str, Any], most_cores: int = -1, ordinary_cores: int = 1) -> Resources:
    """Raises ValueError for what cannot be honoured. A value that Snakemake does not know yet is falsy."""
    _refuse_several_tasks(resources)
    gpus, gpu_model, other_gres = _gpus(resources)
    cores = _cores(resources, gpus)
    memory_mb = _count(resources, "mem_mb_per_cpu") * cores or _count(resources, "mem_mb")
    minutes = _count(resources, "runtime")
    directives = [
        f"--{name}={shlex.quote(v)}" for name in ("qos", "constraint") if (v := _text(resources, name))
    ]
    directives += [f"--gres={shlex.quote(other_gres)}"] * bool(other_gres) + _extra(resources)
    if any(line.startswith(("--gres", "--licenses", "-L", "--tmp")) for line in directives):
        cores = max(cores, ordinary_cores)  # these are used up, so no second call may run beside this one
    return Resources(
        cores=min(cores, most_cores) if most_cores > 0 else cores,
        memory=f"{memory_mb}MB" if memory_mb else None,
        gpus=gpus or None,
        gpu_model=gpu_model or None,
        walltime=f"{minutes}m" if minutes else None,
        queue=_text(resources, "slurm_partition") or None,
        account=_account(resources) or None,
        directives=directives,
        profile=_text(resources, "hpcfarm_profile") or None,
    )


def _refusal(resources: Mapping[str, Any], name: str, remedy: str) -> ValueError:
    return ValueError(f"the resource {name}={resources[name]!r} cannot be honoured: {remedy}")


def _text(resources: Mapping[str, Any], name: str) -> str:
    """Profiles often quote a value twice, to keep Snakemake from evaluating it."""
    text = str(resources.get(name) or "").strip()
    if not text.isprintable():
        raise _refusal(resources, name, "it must be one line")
    return re.sub(r"""^(['"])((?:(?!\1).)*)\1$""", r"\2", text)


def _count(resources: Mapping[str, Any], name: str) -> int:
    if not resources.get(name):
        return 0
    if not str(resources[name]).isdecimal():
        raise _refusal(resources, name, "it must be a whole number of at least 0")
    return int(resources[name])


def _refuse_several_tasks(resources: Mapping[str, Any]) -> None:
    if resources.get("mpi"):
        raise _refusal(resources, "mpi", _NO_MPI)
    for name in _TASKS:
        # The Slurm plug-in takes a number below one as "leave the option out", which is what happens here.
        if resources.get(name) and not re.fullmatch(r"1|-\d+", str(resources[name])):
            raise _refusal(resources, name, _NO_MPI)
    for name in _CLUSTERS:
        if resources.get(name):
            raise _refusal(resources, name, _NO_CLUSTERS)


def _cores(resources: Mapping[str, Any], gpus: int) -> int:
    per_gpu = gpus and _count(resources, "cpus_per_gpu") * gpus
    return (
        _count(resources, "cpus_per_task")
        or per_gpu
        or max(resources["_cores"], _count(resources, "threads"), 1)
    )


def _gpus(resources: Mapping[str, Any]) -> tuple[int, str, str]:
    """How many, their model, and the rest of `gres`."""
    if resources.get("gpu_manufacturer"):
        raise _refusal(resources, "gpu_manufacturer", "name a gpu_model or a constraint in its place")
    model = _text(resources, "gpu_model")
    count = max(_count(resources, name) for name in ("gpu", "gpus", "nvidia_gpu"))
    others = []
    for item in filter(None, _text(resources, "gres").split(",")):
        if gpu := re.fullmatch(r"gpu(?::(?!\d+$)([\w.-]+))?(?::(\d+))?", item):
            if count and count != int(gpu[2] or 1):
                raise _refusal(resources, "gres", f"the job also asks for {count} GPUs; keep one of the two")
            count, model = int(gpu[2] or 1), gpu[1] or model
        else:
            others.append(item)
    if model and "gpu" not in resources:
        count = count or 1
    return count, model if count else "", ",".join(others)


def _account(resources: Mapping[str, Any]) -> str:
    account = _text(resources, "slurm_account")
    if re.search(r"[,\s]", account):
        raise _refusal(resources, "slurm_account", "name one account")
    return account


def _extra(resources: Mapping[str, Any]) -> list[str]:
    """`slurm_extra` as directives, an option with its value in each."""
    try:
        words = shlex.split(_text(resources, "slurm_extra"))
    except ValueError as error:
        raise _refusal(resources, "slurm_extra", str(error).lower()) from None
    options: list[list[str]] = []
    for word in words:
        if word.startswith("-"):
            name = word.partition("=")[0] if word.startswith("--") else word[:2]
            if name in _REMEDIES:
                raise _refusal(resources, "slurm_extra", f"for {name}, {_REMEDIES[name]}")
            options.append([word])
        elif options:
            options[-1].append(word)
        else:
            raise _refusal(resources, "slurm_extra", f"{word!r} is no option of sbatch")
    return [shlex.join(option) for option in options]
