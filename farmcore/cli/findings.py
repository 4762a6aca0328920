"""What `doctor` concludes from facts about the login node and the compute node."""

import os
import resource
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from farmcore.cli.on_node import Machine, describe_machine
from farmcore.resources import Shape
from farmcore.runs.folder import RunFolder, runs_root
from farmcore.schedulers import create_scheduler, resolve_name
from farmcore.schedulers.commands import run_command
from farmcore.schedulers.detect import check_installed
from farmcore.settings import Settings
from farmcore.units import format_size, format_time

_PICKLED = {"cloudpickle", "numpy", "pandas", "scipy", "scikit-learn", "torch", "prefect", "snakemake"}
"""Packages whose objects often travel, and may not load in another release."""
_ASK_LOGIND = (
    "busctl get-property org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager"
)


@dataclass
class Finding:
    verdict: Literal["ok", "warn", "FAIL"]
    step: str
    text: str
    remedy: str = ""


@dataclass
class Login:
    findings: list[Finding]
    scheduler: str
    ordinary: Shape


def check_login_node(settings: Settings) -> Login:
    """Runs on the host that submits."""
    scheduler = resolve_name(settings)
    if scheduler != "serial":
        create_scheduler(settings, RunFolder(runs_root(settings.run_dir) / "RUN"))
        check_installed(scheduler)
    findings = [Finding("ok", "scheduler", f"{scheduler}, on {os.uname()[1]}"), _check_run_folder(settings)]
    memory_bytes = describe_machine().usable_memory_bytes
    doubts = list(_check_limits(settings, memory_bytes))
    memory = format_size(memory_bytes)
    findings += doubts or [Finding("ok", "login node", f"no limit in the master's way; {memory} of memory")]
    return Login(findings, scheduler, settings.shape())


def _check_run_folder(settings: Settings) -> Finding:
    root = runs_root(settings.run_dir)
    nearest = next(folder for folder in (root, *root.parents) if os.path.exists(folder))
    remedy = "Set run_dir to a folder with room, which the compute nodes see too."
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return Finding("FAIL", "run folder", f"{root} cannot be written", remedy)
    free = shutil.disk_usage(nearest).free
    if free < 100 << 20:
        return Finding("FAIL", "run folder", f"{root} has only {format_size(free)} free", remedy)
    return Finding("ok", "run folder", f"{root}, {format_size(free)} free")


def _check_limits(settings: Settings, memory_bytes: int) -> Iterator[Finding]:
    in_a_job = "Ask the site to raise it, or run your script inside a small job."
    n_files = (settings.max_jobs or 10) * 2 + 64
    if 0 <= (most := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < n_files:
        text = f"`ulimit -Hn` allows {most} open files, and the master may need {n_files}"
        yield Finding("FAIL", "login node", text, "Lower max_jobs, and ask for more cores in each job.")
    if 0 <= (most := resource.getrlimit(resource.RLIMIT_CPU)[0]) < 86400:
        text = f"`ulimit -t` kills the master after {format_time(most)} of CPU time"
        yield Finding("warn", "login node", text, in_a_job)
    if 0 <= (most := resource.getrlimit(resource.RLIMIT_NPROC)[0]) < 128:
        yield Finding("warn", "login node", f"`ulimit -u` allows only {most} processes and threads", in_a_job)
    if memory_bytes < 2 << 30:
        text = f"the master may use only {format_size(memory_bytes)} of memory, for common data and results"
        yield Finding("warn", "login node", text, in_a_job)
    if "b true" in run_command([*_ASK_LOGIND.split(), "KillUserProcesses"], timeout_s=5).out:
        text = "systemd kills your processes at logout, so a master ends with its SSH connection"
        yield Finding("warn", "login node", text, "Run `loginctl enable-linger` there.")


def check_versions(node: Machine, also: Collection[str]) -> Iterator[Finding]:
    """`also` names more packages that must match. Python's own version was checked as the worker joined."""
    here = describe_machine()
    yield Finding("ok", "python", f"{node.python} at {node.executable} (here: {here.python})")
    if missing := sorted(_PICKLED & here.packages.keys() - node.packages.keys()):
        remedy = "If your calls use them, install them for the workers' python."
        yield Finding("warn", "packages", f"the node lacks {', '.join(missing)}", remedy)
    shared = sorted(here.packages.keys() & node.packages.keys())
    pairs = {name: (here.packages[name], node.packages[name]) for name in shared}
    differing = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    serious = {
        name: (ours, theirs)
        for name, (ours, theirs) in differing.items()
        if name in {*_PICKLED, *also} and ours.split(".")[:2] != theirs.split(".")[:2]
    }
    if not differing:
        yield Finding("ok", "packages", f"the {len(shared)} that both sides have are of the same version")
        return
    listed = [
        f"{name} {ours} here, {theirs} there" for name, (ours, theirs) in (serious or differing).items()
    ]
    text = "; ".join(listed[:8]) + (f"; and {len(listed) - 8} more" if len(listed) > 8 else "")
    remedy = "Install the same versions on both sides, or set python to an environment that has them."
    yield Finding("FAIL" if serious else "warn", "packages", text, remedy)


def check_grant(asked: Shape, cores: int, node: Machine) -> Iterator[Finding]:
    """`cores` is what the worker fills with calls. The rest was measured in the job."""
    remedy = "Look for a directive, template line or site rule that overrides it; see `hpcfarm script`."
    text = f"{cores} granted, {asked.cores or 'no number'} requested"
    if cores < asked.cores:
        yield Finding("FAIL", "cores", text, remedy)
    elif node.usable_cpus < cores:
        binding = "Check the job's CPU binding, or lower cores: calls will share CPUs and run slowly."
        yield Finding("warn", "cores", f"{text}, but the job can use only {node.usable_cpus}", binding)
    else:
        yield Finding("ok", "cores", text)
    wanted = format_size(asked.memory_bytes) if asked.memory_bytes else "no amount"
    is_short = node.usable_memory_bytes < 0.99 * asked.memory_bytes
    text = f"{format_size(node.usable_memory_bytes)} usable, {wanted} requested"
    yield Finding("FAIL" if is_short else "ok", "memory", text, remedy * is_short)
    if asked.gpus and node.gpus is None:
        unchecked = "If they are NVIDIA's, load the module that has it in setup."
        yield Finding("warn", "GPUs", "not checked, as the node has no nvidia-smi", unchecked)
    elif asked.gpus and node.gpus is not None:
        is_short = node.gpus < asked.gpus
        text = f"{node.gpus} visible, {asked.gpus} requested"
        yield Finding("FAIL" if is_short else "ok", "GPUs", text, remedy * is_short)
