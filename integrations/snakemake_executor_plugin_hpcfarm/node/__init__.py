"""What runs in a slot."""

import os
import shutil
import string
import sys
import tempfile
import time
from contextlib import nullcontext, suppress

from farmcore import environment_with, run_shell
from snakemake_executor_plugin_hpcfarm import journal
from snakemake_executor_plugin_hpcfarm.files import POLL_S, unseen
from snakemake_executor_plugin_hpcfarm.node import warm
from snakemake_executor_plugin_hpcfarm.node.conda import activation
from snakemake_executor_plugin_hpcfarm.tasks import THREAD_VARIABLES, Outcome, Plain, Shell, Task

_OUTPUT_CHARS = 4000


def run(task: Task) -> Outcome:
    """The one function that the executor submits."""
    host = os.uname().nodename
    if missing := _wait_for([task.cwd, *task.inputs] if task.cwd else task.inputs, task.latency_s):
        raise FileNotFoundError(
            f"{host} cannot see {', '.join(missing[:10])} after {task.latency_s:g} s. If the file system is "
            "slow, raise --latency-wait. If it is not shared, say so with --shared-fs-usage."
        )
    way, is_direct, remark = task.way, False, ""
    notes = task.journal and os.path.join(tempfile.gettempdir(), task.journal)
    if isinstance(way, Plain):
        returncode, output = _run_plain(task, way, notes)
    elif way.shell and not (remark := warm.objection(task, way)):
        (returncode, output), is_direct = _run_command(task, way.shell), True
    else:
        returncode, output = warm.run(task, way, notes)
        remark = remark or warm.doubt()
    made = [path for path in task.products if os.path.exists(path)]
    output = output[-_OUTPUT_CHARS:] if returncode else ""
    return Outcome(returncode, host, output, made, is_direct, remark, notes and journal.take(notes))


def _wait_for(paths: list[str], latency_s: float) -> list[str]:
    deadline = time.monotonic() + latency_s
    while (paths := unseen(paths)) and time.monotonic() < deadline:
        time.sleep(POLL_S)
    return paths


def _run_command(task: Task, shell: Shell) -> tuple[int, str]:
    """Do what Snakemake's `shell` does."""
    tmpdir = tempfile.gettempdir()
    if shell.tmpdir:
        tmpdir = string.Template(shell.tmpdir).safe_substitute(environment_with(task.env))
        os.makedirs(os.path.join(shell.cwd, tmpdir), exist_ok=True)
    _prepare(task, shell)
    env = task.env | dict.fromkeys(THREAD_VARIABLES, str(shell.threads))
    env |= dict.fromkeys(("TMPDIR", "TMP", "TEMPDIR", "TEMP"), tmpdir)
    command = shell.command
    if shell.conda:
        env |= dict.fromkeys(shell.conda.hidden)
        command = f"{activation(shell.conda, shell.executable, task.env)}; {command}"
    result = run_shell(command, executable=shell.executable, env=env, cwd=shell.cwd)
    return result.returncode, result.output


def _prepare(task: Task, shell: Shell) -> None:
    """Remove what an earlier run has left, as `Job.prepare` does, and make the products' folders."""
    for name, is_directory in shell.to_remove.items():
        path = os.path.join(shell.cwd, name)
        if os.path.islink(path) or not os.path.isdir(path):
            with suppress(FileNotFoundError):
                if path != os.devnull:
                    os.remove(path)
        elif is_directory:
            shutil.rmtree(path)
        else:
            with suppress(OSError):
                os.rmdir(path)
    for folder in {os.path.dirname(path) for path in task.products}:
        os.makedirs(folder, exist_ok=True)


def _run_plain(task: Task, plain: Plain, notes: str) -> tuple[int, str]:
    with nullcontext(task.cwd) if task.cwd else tempfile.TemporaryDirectory(prefix="hpcfarm-") as cwd:
        result = run_shell(["/bin/sh", "-c", plain.command, sys.executable, notes], env=task.env, cwd=cwd)
    return result.returncode, result.output
