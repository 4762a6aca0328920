"""Whether one parse of a Snakefile may stand for the next.

Snakemake's own command runs the Snakefile's top-level code anew for each job. A fork gives the same result
only while the files which that code looked at are unchanged, and only if the code left nothing behind that
forks would share or lose: threads, open files, random state, the time, or what another program said. What compiled
code reads cannot be seen from here, so a use of such a library counts as well.
"""

import functools
import os
import re
import site
import stat
import sys
import sysconfig
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

import psutil

from snakemake_executor_plugin_hpcfarm.node.names import compiled_packages, used_names

type Seen = dict[tuple[str, bool], object]
"""(path, whether it was listed) -> what was there."""

_VOLATILE_NAMES = {
    *("random", "seed", "default_rng", "urandom", "secrets", "uuid", "tempfile"),
    *("time", "now", "utcnow", "today", "getpid", "atexit"),
}
_BLIND_NAMES = {"ctypes", "dbm", "shelve", "HDFStore", "read_hdf", "read_parquet", "read_feather", "read_orc"}
_BLIND_NAMES |= {"interpreters", "InterpreterPoolExecutor"}
"""Ways to compiled readers and other interpreters from Python's own library and from pandas."""
_SEEN_THROUGH = {"snakemake", "numpy", "pandas", "yaml", "ruamel", "jinja2", "jsonschema"}
"""Libraries that open files through Python."""
_OUTSIDE = {"subprocess.Popen", "os.system", "os.posix_spawn", "os.fork", "socket.connect", "sqlite3.connect"}
_INSTALLED = tuple(
    f"{path}/" for path in (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
)
_NOT_DATA = (*_INSTALLED, "/proc/", "/sys/", "/dev/null")
_CACHES = re.compile("/snakemake/source-cache|/__pycache__")
_stat = os.stat
_PROBES = {
    name: getattr(os, name) for name in vars(os).keys() & {"stat", "lstat", "statx", "access", "readlink"}
}
"""These raise no audit event."""


def is_current(seen: Seen) -> bool:
    return all(_look(*key) == found for key, found in seen.items())


def _look(path: str, listed: bool) -> object:
    try:
        if listed:
            return frozenset(os.listdir(path))
        info = _stat(path)
    except OSError, ValueError:
        return None
    return "folder" if stat.S_ISDIR(info.st_mode) else (info.st_ino, info.st_size, info.st_ctime_ns)


class Watch:
    """Notes what this process looks at, from now until `stop`."""

    def __init__(self) -> None:
        self._seen: Seen = {}
        self._doubt = ""
        self._active = True
        self._n_files = psutil.Process().num_fds()
        self._codes: list[CodeType] = []
        self._compiled = compiled_packages()
        self._has_loaded_c = False
        for name, probe in _PROBES.items():  # static, since a partial that a class keeps would be bound
            setattr(os, name, staticmethod(functools.partial(self._probe, probe)))
        sys.addaudithook(self._on_event)

    def stop(self) -> Seen | str:
        """What must stay as it is, or why this parse is good for one job only."""
        self._active = False
        vars(os).update(_PROBES)
        if _has_threads():
            return "starts a thread"
        if psutil.Process().num_fds() > self._n_files:
            return "leaves a file or connection open"
        return self._doubt or self._doubt_of_names() or self._seen

    def _doubt_of_names(self) -> str:
        names, packages = used_names(self._codes)
        if volatile := names & _VOLATILE_NAMES:
            return f"uses `{min(volatile)}`"
        packages &= sys.modules.keys()  # a lazy import that the parse has not used is left to each job
        compiled = compiled_packages()
        watched = {code.co_filename for code in self._codes}
        own = {name for name in packages if getattr(sys.modules.get(name), "__file__", "") in watched}
        libraries = packages - (own - compiled) - _SEEN_THROUGH - sys.stdlib_module_names
        libraries |= names & {"import_module", "__import__"}
        # A library in plain Python may be the face of any compiled one that has come in meanwhile.
        has_new = self._has_loaded_c or compiled - self._compiled - _SEEN_THROUGH
        if blind := names & _BLIND_NAMES or libraries & compiled or (has_new and libraries):
            return f"uses `{min(blind)}`, through which compiled code may read files"
        return ""

    def _probe(self, probe: Callable[..., Any], path: Any, *arguments: Any, **options: Any) -> Any:
        self._note(path, listed=False)
        return probe(path, *arguments, **options)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._active:
            return
        if event in ("open", "os.listdir", "os.scandir"):
            # An import lists the Snakefile's folder, which is often where outputs go.
            if "importlib" not in sys._getframe(1).f_code.co_filename:
                self._note(arguments[0] or ".", listed=event != "open")
        elif event == "exec" and isinstance(code := arguments[0], CodeType):
            if not code.co_filename.startswith((*_INSTALLED, "<")):
                self._note(code.co_filename, listed=False)
                self._codes.append(code)
        elif event == "ctypes.dlopen" and arguments[0]:
            self._has_loaded_c = True
        elif event in _OUTSIDE and not _is_library_import():
            self._doubt = f"calls {event}"

    def _note(self, path: Any, listed: bool) -> None:
        if not self._active or isinstance(path, int):
            return
        key = os.path.abspath(os.fsdecode(path)), listed
        if key not in self._seen and not (key[0] + "/").startswith(_NOT_DATA) and not _CACHES.search(key[0]):
            self._active = False
            self._seen[key] = _look(*key)
            self._active = True


def _is_library_import() -> bool:
    """Whether the innermost module that is being run is an installed one."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return bool(frame and frame.f_code.co_filename.startswith(_INSTALLED) and frame.f_back)


def _has_threads() -> bool:
    # Importing pandas starts jemalloc's thread through Arrow, and jemalloc is made to survive a fork.
    n_native = 0
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # it has just ended
            n_native += "jemalloc" not in name.read_text()
    return max(threading.active_count(), n_native) > 1
