"""Run jobs in forks of a process that has parsed the Snakefile.

    slot (Snakemake imported) -> parser (Snakefile parsed) -> one child for each job

The parser is replaced when what it read has changed. Where a parse cannot be shared at all (see `watch`),
the parser runs its one job itself, which still saves starting Python and importing Snakemake.

A shell command that the main process has rendered may hold values that the Snakefile computed from that
host. So before a slot runs the first one of a rule, a child renders it too, and compares.
"""

import atexit
import codecs
import functools
import gc
import io
import multiprocessing.util
import os
import signal
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn

from farmcore import current_call
from snakemake_executor_plugin_hpcfarm.internals import spawned
from snakemake_executor_plugin_hpcfarm.node.conda import activation
from snakemake_executor_plugin_hpcfarm.node.watch import Seen, Watch, is_current
from snakemake_executor_plugin_hpcfarm.tasks import Fork, Task

_TAIL_CHARS = 1 << 16

_parser: _Parser | None = None
_objections: dict[object, str] = {}


def prepare(task: Task, fork: Fork, cores: int | None) -> None:
    """Set up a slot for jobs like this one, so that the farm does not take its first job for a long one."""
    if os.path.isdir(task.cwd or "."):  # if not, the job waits for it, or says that it is missing
        _job(task, fork, "")
        _parser_for(task, fork._replace(cores=cores or current_call().cores)).run(None, len)


def run(task: Task, fork: Fork, journal: str) -> tuple[int, str]:
    """The job's exit status and the end of its output."""
    job = _job(task, fork._replace(shell=None), journal)
    return _parser_for(task, fork).run(job, sys.stderr.write)


def objection(task: Task, fork: Fork) -> str:
    """Why `fork.shell` may not stand for the job on this node; empty if it may."""
    rule = fork.targets[0][0]
    key = rule, fork.argv, fork.cores, frozenset(task.env.items())
    if key not in _objections:
        spawned.load([])
        returncode, output = _parser_for(task, fork).run(spawned.Job(fork, {}, ""), len)
        if returncode not in (spawned.SAME, spawned.DIFFERENT):
            return f"{rule} runs in a fork of a warm Snakemake, because its command could not be confirmed"
        reason = output.rpartition("\0")[2].partition("\n")[0]
        _objections[key] = reason and f"{rule} runs in a fork of a warm Snakemake, because {reason}"
    return _objections[key]


def doubt() -> str:
    """Why the last job's parse could not be kept, if so."""
    seen = _parser and _parser.seen
    return f"each fork parses the Snakefile anew, because it {seen}" if isinstance(seen, str) and seen else ""


def _job(task: Task, fork: Fork, journal: str) -> spawned.Job:
    spawned.load([] if fork.shell else fork.conda)
    activations = {conda.address: activation(conda, spawned.BASH, task.env) for conda in fork.conda}
    return spawned.Job(fork, activations, journal)


def _parser_for(task: Task, fork: Fork) -> _Parser:
    global _parser
    if _parser and not _parser.suits(task, fork):
        _parser.close()
        _parser = None
    _parser = _parser or _Parser(task, fork)
    return _parser


class _Parser:
    """The slot's handle on the parser process."""

    def __init__(self, task: Task, fork: Fork) -> None:
        self._key = fork.argv, fork.cores, task.cwd, task.env
        self.seen: Seen | str = ""
        self._returncode: int | None = None
        self._link, far_link = Pipe()
        self._output, far_output = os.pipe()
        os.set_blocking(self._output, False)
        self._pid = os.fork()
        if not self._pid:
            self._link.close()
            os.close(self._output)
            _exit_after(lambda: _parse_and_serve(task, fork, far_link, far_output))
        far_link.close()
        os.close(far_output)

    def suits(self, task: Task, fork: Fork) -> bool:
        if isinstance(self.seen, str) or self._key != (fork.argv, fork.cores, task.cwd, task.env):
            return False
        return self._poll() is None and is_current(self.seen)

    def run(self, job: spawned.Job | None, echo: Callable[[str], object]) -> tuple[int, str]:
        """Without a job, only wait for the parse."""
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        sources: list[Any] = [self._link, self._output]
        tail, returncode = "", None
        with suppress(ConnectionError):
            self._link.send(job)
        while returncode is None:
            # A process that the job left running may hold both ends open, so also watch the parser itself.
            if self._link in wait(sources, 1) or self._poll() is not None:
                returncode = self._receive()
            with suppress(BlockingIOError):
                if data := os.read(self._output, 1 << 20):
                    echo(text := decode(data))
                    tail = (tail + text)[-_TAIL_CHARS:]
                else:
                    sources = [self._link]
        return returncode, tail

    def close(self) -> None:
        if self._poll() is None:
            os.kill(self._pid, signal.SIGKILL)
            self._poll(block=True)
        self._link.close()
        os.close(self._output)

    def _receive(self) -> int | None:
        """The parser tells once what it saw, and then each job's exit status; or it ends with its one job."""
        with suppress(EOFError, ConnectionError):
            if self._link.poll():
                if isinstance(message := self._link.recv(), int):
                    return message
                self.seen = message
                return None
        return self._poll(block=True)

    def _poll(self, block: bool = False) -> int | None:
        if self._returncode is None:
            pid, status = os.waitpid(self._pid, 0 if block else os.WNOHANG)
            self._returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self._returncode


def _parse_and_serve(task: Task, fork: Fork, link: Connection, output: int) -> bool:
    _leave_slot(task, output)

    def serve(seen: Seen | str, execute: spawned.Execute) -> bool:
        link.send(seen)
        # Otherwise this process ends with its job, and must flush the top level's files.
        if not isinstance(seen, str):
            gc.freeze()
        with suppress(EOFError):
            while True:
                if (job := link.recv()) and isinstance(seen, str):
                    return execute(job)
                link.send(_run_child(functools.partial(execute, job), link) if job else 0)
        return True

    arguments = spawned.parse_arguments((*fork.argv, "--cores", str(fork.cores)))
    return spawned.parse_then(arguments, Watch().stop, serve)


def _leave_slot(task: Task, output: int) -> None:
    """Make this process look as if it had just been started for the job."""
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    sys.stdout, sys.stderr = (
        open(fd, "w", buffering=1, encoding=old.encoding, errors=old.errors, closefd=False)  # noqa: SIM115
        for fd, old in enumerate((sys.__stdout__, sys.__stderr__), 1)
        if old
    )
    _reset_exit_handlers()
    gc.freeze()  # keeps the slot's files out of `_flush_files`
    os.chdir(task.cwd or ".")
    sys.path.insert(0, os.getcwd())  # as `python -m snakemake` has it
    warnings.filters[:] = [entry for entry in warnings.filters if entry[0] != "always"]  # type: ignore[index]
    warnings.showwarning = _show_warning  # type: ignore[assignment]
    for name, value in task.env.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    tempfile.tempdir = None
    tempfile.gettempdir()


def _reset_exit_handlers() -> None:
    """Multiprocessing's waits for the job's processes, and removes the folder of its fork server."""
    atexit._clear()
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]


def _show_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any
) -> None:
    sys.stderr.write(warnings.formatwarning(message, category, filename, lineno))


def _run_child(execute: Callable[[], bool], link: Connection) -> int:
    pid = os.fork()
    if not pid:
        link.close()
        _reset_exit_handlers()
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()  # Python reseeds its own generator in a fork; NumPy does not
        _exit_after(execute)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _exit_after(work: Callable[[], bool]) -> NoReturn:
    """End a forked process as the interpreter would, without returning into its parent's code."""
    returncode = 1
    try:
        try:
            returncode = 0 if work() else 1
        except SystemExit as stop:
            returncode = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        except BaseException:
            traceback.print_exc()
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        _flush_files()
    finally:
        os._exit(returncode)


def _flush_files() -> None:
    """Close what the job wrote and forgot, wrappers before the files under them."""
    files = [item for item in gc.get_objects() if issubclass(type(item), io.IOBase)]
    for file in sorted(files, key=lambda f: (not isinstance(f, io.TextIOBase), type(f).__module__ == "_io")):
        with suppress(OSError, ValueError):
            file.close()
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
