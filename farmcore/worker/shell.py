"""Running a shell command in a slot."""

import codecs
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

_TAIL = 1 << 14
_PIPE_BYTES = 1 << 16

type Command = str | Sequence[str | os.PathLike[str]]


class ShellResult(NamedTuple):
    command: Command
    returncode: int
    """The exit status, or minus the signal that ended the command."""
    host: str
    output: str
    """The last 16 kB of its standard output and error together."""

    @property
    def ok(self) -> bool:
        return self.returncode == 0

    @property
    def signal(self) -> int | None:
        return -self.returncode if self.returncode < 0 else None

    def check(self) -> ShellResult:
        """Raise `subprocess.CalledProcessError` unless the command succeeded."""
        if self.returncode:
            error = subprocess.CalledProcessError(self.returncode, self.command, self.output)
            error.add_note(f"It ran on {self.host}. Its output ends:\n{self.output[-2000:]}")
            raise error
        return self


def describe_exit(returncode: int) -> str:
    """As in "was killed by SIGKILL". A shell reports a signal as 128 and its number."""
    names = {known.value: known.name for known in signal.Signals}
    if returncode < 0:
        return f"was killed by {names.get(-returncode, f'signal {-returncode}')}"
    return f"exited with status {returncode}" + (
        f" ({name})" if (name := names.get(returncode - 128)) else ""
    )


def environment_with(changes: Mapping[str, str | None]) -> dict[str, str]:
    """This process's variables with these laid over them. None unsets one."""
    return {name: value for name, value in {**os.environ, **changes}.items() if value is not None}


def run_shell(
    command: Command,
    *,
    executable: str = "/bin/sh",
    env: Mapping[str, str | None] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    echo: bool = True,
) -> ShellResult:
    """Run text through `executable`, or a list of words directly.

    `env` is added to the slot's variables, and None unsets one. With `echo`, the output is also printed.
    """
    words = [executable, "-c", command] if isinstance(command, str) else command
    variables = environment_with(env) if env else None
    tail, decoder = "", codecs.getincrementaldecoder("utf-8")("replace")
    pipe, stdout = subprocess.PIPE, subprocess.STDOUT
    with subprocess.Popen(
        words, 0, None, subprocess.DEVNULL, pipe, stdout, env=variables, cwd=cwd
    ) as process:
        for data in _output(process):
            text = decoder.decode(data)
            tail = (tail + text)[-_TAIL:]
            if echo:
                sys.stdout.write(text)
    if abs(process.returncode) % 128 == signal.SIGTERM:
        # If the whole job is being ended, let the supervisor say so: the command did not fail.
        time.sleep(0.3)
    return ShellResult(command, process.returncode, os.uname().nodename, tail)


def _output(process: subprocess.Popen[bytes]) -> Iterator[bytes]:
    """Until the command exits. What it has left running in the background may keep the pipe open for ever."""
    assert process.stdout
    poller, has_exited = select.poll(), False
    poller.register(process.stdout, select.POLLIN)
    while not has_exited:
        has_exited = process.poll() is not None
        if poller.poll(0 if has_exited else 50):
            if not (data := process.stdout.read(_PIPE_BYTES)):
                return
            yield data
