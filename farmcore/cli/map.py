"""`hpcfarm map`: a shell command over the lines of a file."""

import re
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, TextIO

import click

from farmcore import Farm, Options, Resources, describe_exit
from farmcore.cli.flags import setting_flags
from farmcore.cli.on_node import LINE_VARIABLE, Finished, run_line
from farmcore.errors import CallCrashed, CallTimeout, WorkerLost
from farmcore.units import parse_seconds

_LINES_AHEAD = 50_000
_VALUE = f"${{{LINE_VARIABLE}}}"
_QUOTED = {"(": f'"{_VALUE}"', "`": f'"{_VALUE}"', '"': _VALUE, "'": f"'\"{_VALUE}\"'"}
_OPENERS = {"'": (), '"': ("$(", "`")}
"""What starts a new place inside quotes."""


@click.command()
@click.argument("shell_command", metavar="COMMAND")
@click.argument("file", type=click.File(encoding="utf-8-sig", errors="surrogateescape"))
@click.option("--halt", is_flag=True, help="Stop at the first line that fails.")
@click.option("--line-cores", type=click.IntRange(1), help="Cores that one line needs. Unset: one.")
@click.option("--line-memory", help="Memory that one line needs, such as 4GB.")
@click.option("--line-timeout", help="Time after which a line is killed, such as 30m.")
@setting_flags()
def command(
    shell_command: str,
    file: TextIO,
    halt: bool,
    line_cores: int | None,
    line_memory: str | None,
    line_timeout: str | None,
    settings: dict[str, Any],
) -> None:
    """Run COMMAND once for each line of FILE (- for standard input).

    {} in COMMAND stands for the line; without it, the line is the last argument. Output comes in the order
    of the lines. The exit status is 1 if any line failed.
    """
    lines = read_lines(file)
    if not lines:
        click.echo(f"Warning: {file.name} has no lines, so there is nothing to run.", err=True)
    n_failed = 0
    with Farm(**settings) as farm:
        options = farm.options(
            needs=Resources(cores=line_cores, memory=line_memory) if line_cores or line_memory else None,
            call_timeout=parse_seconds(line_timeout, "--line-timeout") if line_timeout else None,
            label=shell_command,
        )
        for number, future in _in_order(options, fill_in(shell_command), lines):
            if problem := _show(future):
                n_failed += 1
                click.echo(f"Line {number} ({lines[number]!r}) failed: {problem}", err=True)
                if halt:
                    raise click.ClickException(f"Stopped at line {number}.")
    if n_failed:
        raise click.ClickException(f"{n_failed:,} of {len(lines):,} lines failed.")


def read_lines(file: TextIO) -> dict[int, str]:
    """The lines that are not blank, by their number."""
    lines = {number: text for number, line in enumerate(file, 1) if (text := line.strip())}
    if any("\0" in line for line in lines.values()):
        raise ValueError(f"{file.name} holds NUL characters, as UTF-16 does: save it as UTF-8 text")
    return lines


def fill_in(shell_command: str) -> str:
    """Put a variable for each {}, quoted to suit its place. The line itself is never part of the script."""
    if "{}" not in shell_command and LINE_VARIABLE not in shell_command:
        return f"{shell_command.rstrip()} {_QUOTED['(']}"
    script, inside, is_escaped = "", ["("], False
    for token in re.findall(r"\{\}|\$\(|.", shell_command, re.DOTALL):
        script += _QUOTED[inside[-1]] if token == "{}" and not is_escaped else token
        if is_escaped or (token == "\\" and inside[-1] != "'"):
            is_escaped = not is_escaped
        elif token == inside[-1].replace("(", ")") and len(inside) > 1:
            inside.pop()
        elif token in _OPENERS.get(inside[-1], ("$(", *_QUOTED)):
            inside.append(token[-1])
    return script


def _in_order(options: Options, script: str, lines: dict[int, str]) -> Iterator[tuple[int, Future[Finished]]]:
    ahead: deque[tuple[int, Future[Finished]]] = deque()
    for number, line in lines.items():
        ahead.append((number, options.submit(run_line, script, line)))
        while ahead and (len(ahead) > _LINES_AHEAD or ahead[0][1].done()):
            yield ahead.popleft()
    while ahead:
        yield ahead.popleft()


def _show(future: Future[Finished]) -> str:
    """Print a line's output, and return why it failed, if it did."""
    try:
        finished = future.result()
    except (CallCrashed, CallTimeout, WorkerLost, OSError) as error:
        return str(error)
    for stream, output in ((sys.stdout, finished.stdout), (sys.stderr, finished.stderr)):
        if output:
            click.echo(output, stream, nl=False)
    return f"it {describe_exit(finished.returncode)} on {finished.host}" if finished.returncode else ""
