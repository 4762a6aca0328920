"""What a scheduler that reads directives from a script is handed: the script, and an environment."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from farmcore.resources import Shape
from farmcore.runs.folder import RunFolder
from farmcore.schedulers.base import JobRequest, Scheduler
from farmcore.schedulers.commands import Outcome, run_command
from farmcore.schedulers.environment import job_environment
from farmcore.schedulers.files import ticket_path
from farmcore.schedulers.scripts import quote, quoted_exports, render_script
from farmcore.settings import Settings

NEVER = r"(?!)"

_PREFIXES = re.compile(r"#(SBATCH|\$|BSUB|PBS|CONDOR)(?=\s)")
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

    forwards_environment: ClassVar[bool] = False
    """Jobs inherit the variables of the submit command."""

    presets: ClassVar[tuple[str, ...]] = ()
    """Thread counts that the scheduler sets in a job, where they would pass for the user's."""

    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        super().__init__(settings, folder)
        self.directives(settings.shape())

    def environment(self) -> dict[str, str]:
        """The variables of this scheduler's commands."""
        variables = job_environment()
        variables.pop("CUDA_VISIBLE_DEVICES", None)  # this machine's GPUs are not the node's
        return variables

    def run(
        self,
        argv: Sequence[str],
        *,
        stdin: str = "",
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        timeout_s: float | None = None,
    ) -> Outcome:
        """Run one of the scheduler's commands. Raises `Unavailable` if it hangs."""
        return run_command(argv, stdin=stdin, env=env or self.environment(), cwd=cwd, timeout_s=timeout_s)

    def variables(self, request: JobRequest) -> dict[str, object]:
        """More variables for the template."""
        return {}

    def ticket(self, request: JobRequest) -> str:
        """Shell text for where a job finds its ticket."""
        return quote(ticket_path(self.folder, request.shape.profile))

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
        is_plain = _PLAIN_PATH.fullmatch(str(output))
        forwarded = {k: v for k, v in self.environment().items() if _FORWARDED.fullmatch(k)}
        variables = {
            "prefix": self.prefix,
            "directives": self.directives(request.shape),
            "is_array": is_array,
            "output": output if is_plain else Path("/dev/null"),
            "output_per_job": is_array and bool(is_plain),
            "no_requeue": True,
            "log": f"{quote(self.folder.logs)}/job-{job}.log",
            "unset": self.presets,
            "exports": {} if self.forwards_environment else quoted_exports(forwarded),
        }
        variables |= self.variables(request) | dict.fromkeys(self.replaced(request.shape), 0)
        return render_script(self, request, ticket=self.ticket(request), job=job, **variables)


def _mentions(option: str, line: str) -> bool:
    """Whether the pattern starts a word of the line, or an item of a list in it."""
    return bool(re.search(rf"""(?:^|[\s,"'])(?:{option})""", line))
