"""What a scheduler that reads directives is handed: a script that fits its site, and an environment."""

import math
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from farmcore.errors import SubmitError
from farmcore.resources import Shape
from farmcore.runs.folder import RunFolder
from farmcore.schedulers.base import JobRequest, Scheduler, Unavailable
from farmcore.schedulers.commands import Outcome, run_command
from farmcore.schedulers.environment import job_environment
from farmcore.schedulers.nodes import Node, fit
from farmcore.schedulers.scripts import quote, render_script, ticket_source, with_ticket
from farmcore.settings import Settings

NEVER = r"(?!)"

_PREFIXES = re.compile(r"#(SBATCH|\$|BSUB|PBS|CONDOR)(?=\s)")
_SIZES = {"cores": "cores", "memory_mb": "memory_bytes", "gpus": "gpus", "walltime": "walltime_s"}
_PLAIN_PATH = re.compile(r"[A-Za-z0-9_./+=-]+")

# Enough to find the caller's programs and modules. The whole environment is not sent, because schedulers
# that leave it behind by default show what is sent to every user.
_FORWARDED = re.compile(
    r"PATH|PYTHONPATH|LD_LIBRARY_PATH|VIRTUAL_ENV|CONDA_PREFIX|HOME|USER|LANG|LC_ALL|[A-Z]+_NUM_THREADS"
)


class DirectiveScheduler(Scheduler):
    prefix: ClassVar[str]
    """Starts a directive, such as "#SBATCH"."""

    index: ClassVar[str]
    """Shell text for a job's place in its array."""

    first_index: ClassVar[int] = 1

    replaceable: ClassVar[dict[str, str]] = {}
    """Template variables, each with a pattern for the user's directives that turn its own directive off."""

    reserved: ClassVar[str] = NEVER
    """Matches the directives for a job's name and array, by which a farm finds its jobs."""

    unsupported: ClassVar[tuple[str, ...]] = ()
    """Fields of `Shape` that this scheduler has no general directive for."""

    temporary: ClassVar[str] = NEVER
    """Matches the errors that may pass, such as a controller that is down."""

    lifts_time_limit: ClassVar[str] = NEVER
    """Matches the directives with which a job may, at some sites, outlast its queue's limit."""

    queue_variable: ClassVar[str] = ""
    """Names the queue where the script does not."""

    tells_memory: ClassVar[bool] = False
    """A worker can see how much memory its job has. Otherwise the script says what was asked for."""

    carries_ticket: ClassVar[bool] = False
    """The scheduler itself copies the ticket's file to the node, in private."""

    returns_output: ClassVar[bool] = False
    """A job's output is copied back when it ends, so the node need not see where it goes."""

    forwards_environment: ClassVar[bool] = False
    """Jobs inherit the variables of the submit command."""

    presets: ClassVar[tuple[str, ...]] = ()
    """Thread counts that the scheduler sets in a job, where they would pass for the user's."""

    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        super().__init__(settings, folder)
        self.directives(settings.shape())
        self._answers: dict[tuple[str, ...], str] = {}
        self._notes: set[str] = set()
        self._nodes_after = 0.0

    def environment(self) -> dict[str, str]:
        """The variables of this scheduler's commands."""
        variables = job_environment()
        variables.pop("CUDA_VISIBLE_DEVICES", None)  # this machine's GPUs are not the node's
        return variables

    def run(self, argv: Sequence[str], **options: Any) -> Outcome:
        """Run one of the scheduler's commands, with the options of `run_command`."""
        return run_command(argv, **{"env": self.environment(), **options})

    def ask(self, *argv: str) -> str:
        """What a command says of the site's set-up, asked once. It is empty if the site does not tell."""
        if argv not in self._answers:
            outcome = self.run(argv)
            if self.is_temporary(outcome):
                raise Unavailable(str(outcome))
            self._answers[argv] = "" if outcome.code else outcome.out
        return self._answers[argv]

    def is_temporary(self, outcome: Outcome) -> bool:
        return bool(re.search(self.temporary, " ".join(outcome.text.split()), re.IGNORECASE))

    def queues(self) -> list[str]:
        """The site's queues, for `hpcfarm init` to show."""
        return []

    def accounts(self) -> list[str]:
        """The user's accounts, likewise."""
        return []

    def nodes(self, shape: Shape) -> list[Node]:
        """The nodes that a job of this shape might get. With none, nothing is checked."""
        return []

    def fitted(self, request: JobRequest) -> JobRequest:
        """The request, within what some node can give. Raises `SubmitError` if its calls need more."""
        shape, note = self._fit(request)
        self.note_once(note)
        return replace(request, shape=shape)

    def check(self, request: JobRequest) -> None:
        self._fit(request)

    def _fit(self, request: JobRequest) -> tuple[Shape, str]:
        shape, replaced = request.shape, self.replaced(request.shape)
        if not (request.settings.check_nodes and any(shape[:4])) or "queue" in replaced:
            return shape, ""
        unasked: dict[str, Any] = {_SIZES[name]: math.inf for name in replaced & _SIZES.keys()}
        nodes = [node._replace(**unasked) for node in self._listed_nodes(shape)]
        if any(_mentions(self.lifts_time_limit, line) for line in shape.directives):
            # Only time that the user has asked for is staked on that, and none that was added by rounding.
            asked_s = max(request.least.walltime_s, request.settings.shape().walltime_s)
            nodes = [node._replace(walltime_s=max(node.walltime_s, asked_s)) for node in nodes]
        return fit(shape, request.least, nodes, os.environ.get(self.queue_variable, ""))

    def note_once(self, note: str) -> None:
        if note and note not in self._notes:
            self._notes.add(note)
            self.warn(note)

    def _listed_nodes(self, shape: Shape) -> list[Node]:
        """The listing may be slow, or come from a daemon that is down, where submitting works."""
        if time.monotonic() >= self._nodes_after:
            try:
                return list(dict.fromkeys(self.nodes(shape)))
            except Unavailable:
                self._nodes_after = time.monotonic() + 600
        return []

    def script_leak(self) -> str:
        """Who else could read a submitted script, or "" if it is private and so may carry the ticket."""
        return "does not say that it keeps a job's script private"

    @contextmanager
    def handed_over(self, request: JobRequest, script: str, path: Path) -> Iterator[Path]:
        """The file to submit. A copy that carries the ticket lasts only until the scheduler has read it."""
        if self.settings.shared_run_dir or self.carries_ticket or not request.ticket:
            yield path
            return
        if leak := self.script_leak():
            raise SubmitError(
                f"shared_run_dir is false, but the farm's secret has no private way to the nodes: {self.name} "
                f"{leak}. Set run_dir to a folder that the nodes see, or list them in hosts to use ssh"
            )
        copy = self.folder.write("ticket.sh", os.fsencode(with_ticket(script, request.ticket)))
        copy.chmod(0o700)
        try:
            yield copy
        finally:
            copy.unlink()

    def why_no_log(self) -> str:
        """What to say, and advise, of a job whose log is not in the run folder."""
        if self.carries_ticket or (self.returns_output and not self.settings.shared_run_dir):
            return "Where the node does not see run_dir, the job's output comes back when it ends."
        if not self.settings.shared_run_dir:
            return "The node does not see run_dir. To keep the job's output there, name a file in directives."
        leak = ""
        with suppress(Unavailable):
            leak = self.script_leak()
        other_way = (
            f". There is no other way, as {self.name} {leak}" if leak else ", or shared_run_dir to false"
        )
        return (
            "If it never appears, the job did not start, or its node does not see run_dir, where a worker "
            f"reads the farm's secret. Set run_dir to a folder that the nodes see{other_way}."
        )

    def variables(self, request: JobRequest) -> dict[str, object]:
        """More variables for the template."""
        return {}

    def ticket(self, request: JobRequest) -> str:
        """Shell text for where a job finds its ticket."""
        return ticket_source(self, request)

    def output_name(self, request: JobRequest) -> str:
        """The file for what the scheduler itself has to say. Jobs of an array add "-INDEX"."""
        return f"scheduler-{request.first_job}"

    def directives(self, shape: Shape) -> list[str]:
        """The user's directives without their prefix. Raises `ValueError` for what cannot be asked."""
        for name in self.unsupported:
            if value := getattr(shape, name):
                raise ValueError(
                    f"{name}={value!r} has no general form under {self.name}: put your site's in directives"
                )
        lines = []
        for line in map(str.strip, shape.directives):
            if (match := _PREFIXES.match(line)) and match[0] != self.prefix:
                raise ValueError(
                    f"The directive {line!r} is not for {self.name}, whose prefix is {self.prefix}"
                )
            line = line.removeprefix(self.prefix).strip()
            if _mentions(self.reserved, line):
                raise ValueError(
                    f"The directive {line!r} sets a job's name or array, by which a farm finds its jobs. "
                    "Leave it out; max_jobs sets how many jobs there are"
                )
            if line and not line.startswith("#"):
                lines.append(line)
        return lines

    def replaced(self, shape: Shape) -> set[str]:
        lines = self.directives(shape)
        return {
            name for name, pattern in self.replaceable.items() if any(_mentions(pattern, x) for x in lines)
        }

    def script(self, request: JobRequest) -> str:
        is_array = request.count > 1
        job = (
            f"$(({request.first_job - self.first_index} + {self.index}))"
            if is_array
            else str(request.first_job)
        )
        output = self.folder.logs / self.output_name(request)
        # Each scheduler has its own rules for odd characters in a directive's path, and some have none.
        # The script opens its own log, so only the scheduler's remarks are lost where they go unwritten.
        is_plain = (self.settings.shared_run_dir or self.returns_output) and _PLAIN_PATH.fullmatch(
            str(output)
        )
        variables = {
            "prefix": self.prefix,
            "directives": self.directives(request.shape),
            "is_array": is_array,
            "output": output if is_plain else Path("/dev/null"),
            "output_per_job": is_array and bool(is_plain),
            "no_requeue": True,
            "log": f"{quote(self.folder.logs)}/job-{job}.log",
            "exports": self._exports(request.shape),
        }
        variables |= self.variables(request) | dict.fromkeys(self.replaced(request.shape), 0)
        return render_script(
            self, request, ticket=self.ticket(request), job=job, unset=self.presets, **variables
        )

    def _exports(self, shape: Shape) -> dict[str, object]:
        variables = {} if self.forwards_environment else self.environment()
        exports: dict[str, object] = {k: quote(v) for k, v in variables.items() if _FORWARDED.fullmatch(k)}
        if shape.memory_bytes and not self.tells_memory and "memory_mb" not in self.replaced(shape):
            exports["FARMCORE_MEMORY"] = shape.memory_bytes
        return exports


def _mentions(option: str, line: str) -> bool:
    """Whether the pattern starts a word of the line, or an item of a list in it."""
    return bool(re.search(rf"""(?:^|[\s,"'])(?:{option})""", line))
