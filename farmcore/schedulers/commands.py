"""Running a scheduler's commands: without a shell or a terminal, and never for ever."""

import os
import pwd
import re
import shlex
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from farmcore.schedulers.base import Unavailable
from farmcore.schedulers.environment import job_environment
from farmcore.units import parse_size

TIMEOUT_S = 60.0


class Outcome(NamedTuple):
    argv: Sequence[str]
    code: int
    out: str
    err: str

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.out.strip(), self.err.strip()]))

    def __str__(self) -> str:
        return f"{_quote(self.argv)} exited with status {self.code}: {self.text[-2000:] or '(no output)'}"

    def checked(self) -> str:
        """The standard output of a query, which means nothing if the query failed."""
        if self.code:
            raise Unavailable(str(self))
        return self.out


def run_command(
    argv: Sequence[str],
    *,
    stdin: str = "",
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    timeout_s: float | None = None,
) -> Outcome:
    """Raises `Unavailable` if the command hangs. One that cannot be started gives status 127."""
    timeout_s = timeout_s or TIMEOUT_S
    try:
        # Its own session keeps the user's Ctrl-C from cutting a submit or a cancel short.
        process = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=job_environment() if env is None else env,
            cwd=cwd,
            start_new_session=True,
            errors="surrogateescape",
        )
    except BlockingIOError as error:
        raise Unavailable(f"{_quote(argv)} cannot start, as this user has too many processes") from error
    except OSError as error:
        return Outcome(argv, 127, "", f"{error}. Is it installed, and on PATH?")
    with process:
        try:
            out, err = process.communicate(stdin, timeout_s)
        except subprocess.TimeoutExpired:
            signal_group(process.pid, signal.SIGKILL)
            raise Unavailable(f"{_quote(argv)} gave no answer within {timeout_s:g} s") from None
    return Outcome(argv, process.returncode, out, err)


def clock_seconds(text: str) -> float | None:
    """Seconds in "[[DAYS-]HOURS:]MINUTES:SECONDS", or None for such words as "UNLIMITED"."""
    if not (match := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text.strip())):
        return None
    return sum(int(n or 0) * unit for n, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def listed_size(text: str) -> int:
    """Bytes in a node's memory, such as "62.3G" or "4060600kb", or 0 for the "-" of a node that is down."""
    try:
        return parse_size(text)
    except ValueError:
        return 0


def user_name() -> str:
    """As the scheduler knows us, whatever USER says."""
    return pwd.getpwuid(os.getuid()).pw_name


def signal_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies
        os.killpg(leader, number)


def _quote(argv: Sequence[str]) -> str:
    return f"`{shlex.join(argv[:12])}{' ...' * (len(argv) > 12)}`"
