"""A job's script: the variables that templates see, each quoted so that no value can become a command."""

import math
import os
import re
import shlex
import sys
from collections.abc import Sequence

from farmcore.schedulers.base import JobRequest, Scheduler
from farmcore.schedulers.environment import COMMANDS_ONLY
from farmcore.schedulers.files import ticket_path
from farmcore.schedulers.templating import render
from farmcore.setup_lines import guarded_setup
from farmcore.wire.ticket import Ticket


def quote(word: str | os.PathLike[str]) -> str:
    """One word for bash, on one line: some schedulers read directives anywhere in a script."""
    word = os.fspath(word)
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def render_script(
    scheduler: Scheduler,
    request: JobRequest,
    *,
    ticket: str,
    job: str = "",
    unset: Sequence[str] = (),
    **more: object,
) -> str:
    """`ticket` and `job` are shell text for the worker's arguments; `more` adds or replaces variables."""
    settings = request.settings
    job = job or str(request.first_job)
    python = quote(settings.python or sys.executable)
    command = " ".join(map(quote, request.command)) or f"{python} -m farmcore.worker {ticket} --job {job}"
    variables = {
        **_resources(request),
        "scheduler": scheduler.name,
        "name": scheduler.job_name,
        "job": job,
        "prefix": "#",
        "directives": (),
        "logs": quote(scheduler.folder.logs),
        "log": "",
        "unset": unset,
        "exports": {},
        "workdir": quote(os.path.abspath(settings.workdir or ".")),
        "workdir_is_set": bool(settings.workdir),
        "python": python,
        "setup": guarded_setup(settings.setup),
        "command": command,
        "worker": f"exec {command}",
        **more,
    }
    if not request.command:  # which may be a master, and submit in turn
        variables["unset"] = [*unset, *(name for name in COMMANDS_ONLY if name in os.environ)]
    script = render(settings.template or scheduler.template, scheduler.name, variables)
    if command not in script:
        raise ValueError(
            f"Template {settings.template or scheduler.name!r} starts no worker. Put {{{{ worker }}}} on "
            f'its last line, or build on a built-in template with {{% extends "job" %}}'
        )
    return script


def ticket_source(scheduler: Scheduler, request: JobRequest) -> str:
    """Shell text for the worker's first argument: the ticket's file, or else what `with_ticket` adds."""
    if scheduler.settings.shared_run_dir:
        return quote(ticket_path(scheduler.folder, request.shape.profile))
    return '- <<<"$hpcfarm_ticket"'


def with_ticket(script: str, ticket: Ticket) -> str:
    """The script with the secret in a variable that no child inherits, set right after the directives."""
    line = f"hpcfarm_ticket={quote(ticket.encode().decode().strip())}\n"
    return re.sub(r"(?m)^(?=[ \t]*[^#\s])", lambda _: line, script, count=1)


def _resources(request: JobRequest) -> dict[str, object]:
    shape = request.shape
    if not re.fullmatch(r"[\w.-]*", shape.gpu_model):
        raise ValueError(f"gpu_model={shape.gpu_model!r} must be one name: letters, digits and _ . -")
    memory_mb = math.ceil(shape.memory_bytes / 2**20)
    seconds = math.ceil(shape.walltime_s)
    return {
        "cores": shape.cores,
        "memory_mb": memory_mb,
        "core_memory_mb": math.ceil(memory_mb / (shape.cores or 1)),
        "memory_scope": request.settings.memory_scope or "job",
        "gpus": shape.gpus,
        "gpu_model": shape.gpu_model,
        "walltime": f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}" if seconds else "",
        "walltime_s": seconds,
        "queue": shape.queue,
        "account": shape.account,
    }
