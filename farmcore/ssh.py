"""Running hpcfarm's modules on the `via` host, through the OpenSSH binary. Nothing here tries twice."""

import contextlib
import os
import re
import selectors
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import IO, cast

from farmcore import __version__
from farmcore.errors import StartupError
from farmcore.settings import Settings
from farmcore.setup_lines import guarded_setup
from farmcore.units import format_time

_OPTIONS = (
    "ConnectTimeout=30",
    "ServerAliveInterval=15",
    "ServerAliveCountMax=4",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
    "ForwardX11=no",
    "LogLevel=VERBOSE",  # or newer clients do not say that a connection closed before the server's greeting
)
_CHATTER = re.compile(
    r"^(OpenSSH_|Authenticated (to|using) |Transferred: |Bytes per second: ).*\n?", re.MULTILINE
)
_BEFORE_GREETING = re.compile(
    r"_exchange_identification: .*(\s+banner exchange.*)?(\s+Connection \w+ by .*)?"
)
_DENIED = re.compile(
    r"Permission denied|[Aa]uthentication fail|Host key verif|Connection (closed|reset) by (?!peer)"
)
_CLOSED = re.compile(r"Connection (to \S+ )?(closed|reset) by")
_NETWORK = re.compile(
    r"connect to host|Could not resolve|timed out|not responding|Broken pipe|exchange_identification"
    r"|Connection (reset|refused)|Network is|mux_client"
)

# The user's shell may be csh or fish, so it gets one fixed line and the script follows on standard input.
# A login shell is the one that knows `module`.
_READ_SCRIPT = """exec bash -lc 'IFS= read -r -d "" hpcfarm_script && eval "$hpcfarm_script"'"""

_SCRIPT = """\
{{ :
{setup}
}} >&2
command -v {python} >/dev/null || {{ echo There is no {python} there. {remedy} >&2; exit 1; }}
exec {python} -c {arguments}
"""
_REMEDY = "Set python to an interpreter with hpcfarm on that host, or activate one in setup."
_MARK = b"hpcfarm-is-ready-on "

# Any Python must be able to run this as far as its first check.
_BOOT = f"""\
import os, runpy, sys
sys.path[:] = filter(None, sys.path)
python = "%d.%d" % sys.version_info[:2]
if python != "{sys.version_info[0]}.{sys.version_info[1]}":
    sys.exit("%s is Python %s, but the calls come from Python {sys.version_info[0]}.{sys.version_info[1]}, "
             "and the two must match. {_REMEDY}" % (sys.executable, python))
try:
    from farmcore import __version__
except ImportError:
    sys.exit("%s has no hpcfarm. {_REMEDY}" % sys.executable)
if __version__ != "{__version__}":
    sys.exit("%s has hpcfarm %s, but the calls come from hpcfarm {__version__}. "
             "Install the same version on both sides." % (sys.executable, __version__))
os.write(1, {_MARK!r} + os.uname()[1].encode() + b"\\n")
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""


class Unreachable(StartupError):
    """The host did not answer, or the link broke. Trying later is safe."""


class LoginRefused(StartupError):
    """The login failed. Trying again could lock the account."""


def ssh_argv(destination: str, settings: Settings) -> list[str]:
    """The command up to and including the host. ssh keeps an option's first value, so the user's win."""
    ours = [word for option in _OPTIONS for word in ("-o", option)]
    return ["ssh", *settings.ssh_options, "-T", *ours, "--", destination]


def without_chatter(said: str) -> str:
    """Less what ssh says of a login that went well."""
    return _CHATTER.sub("", said).strip()


def is_denial(said: str) -> bool:
    """Whether what ssh said may mean a failed login.

    A server that denies an account, as PAM does, often just closes the connection. Only a close that came
    before its greeting is sure to have cost no attempt.
    """
    return bool(_DENIED.search(_BEFORE_GREETING.sub("", said)))


class RepeatedLogins:
    """A link that breaks during a login looks like a denial. After a good login, that is doubted once."""

    def __init__(self) -> None:
        self._last_was_good = False

    def run_module(self, settings: Settings, module: str, input: bytes, timeout_s: float | None) -> bytes:
        try:
            output = run_module(settings, module, input=input, timeout_s=timeout_s)
        except Unreachable:
            raise
        except StartupError as error:
            last_was_good, self._last_was_good = self._last_was_good, False
            rest, n_closes = _CLOSED.subn("", str(error))
            if last_was_good and n_closes and not is_denial(rest):
                raise Unreachable(f"The link to {settings.via} broke during a login.") from error
            raise
        self._last_was_good = True
        return output


class RemoteModule:
    """`python -m module arguments...` on the `via` host, after `setup`.

    Once constructed, the remote Python and hpcfarm are known to match ours, and `stdin` and `stdout`
    (unbuffered) are the module's own, free of banners. Raises `LoginRefused`, `Unreachable`, or a plain
    `StartupError` for whatever is wrong on the host. Close it, or use it in `with`.
    """

    def __init__(
        self, settings: Settings, module: str, *arguments: str, give_up: Callable[[], bool] = bool
    ) -> None:
        assert settings.via
        self.via = settings.via
        self.host = ""
        """The machine's own name, once the login has succeeded: an alias may lead to several."""
        self._give_up = give_up
        self._started_at, self._timeout_s = time.monotonic(), settings.start_timeout
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        # Ctrl-C reaches the whole process group, just when the link is needed to cancel the jobs.
        # A session of its own would cut ssh off from the terminal, where it asks for passwords.
        shield = ["/bin/sh", "-c", 'trap "" INT HUP TERM; exec "$@"', "sh"]
        self.process = subprocess.Popen(
            [*shield, *ssh_argv(self.via, settings), _READ_SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            bufsize=0,
        )
        self.stdin = cast(IO[bytes], self.process.stdin)
        self.stdout = cast(IO[bytes], self.process.stdout)
        try:
            with contextlib.suppress(BrokenPipeError):
                self.stdin.write(_script(settings, module, arguments).encode() + b"\0")
            while _MARK not in (line := self.read_line()):
                pass
            self.host = line.partition(_MARK)[2].decode()
        except BaseException:
            self.close()
            raise

    def read_line(self) -> bytes:
        """A line of the start, within `start_timeout`. It reads no byte beyond the line."""
        line = bytearray()
        with selectors.DefaultSelector() as selector:
            selector.register(self.stdout, selectors.EVENT_READ)
            while not line.endswith(b"\n"):
                if self._give_up():
                    raise Unreachable(f"Gave up waiting for {self.via}.")
                if time.monotonic() - self._started_at > self._timeout_s:
                    raise StartupError(
                        f"hpcfarm did not start on {self.via} within {format_time(self._timeout_s)}. "
                        "Check that the login and `setup` wait for no input, or raise start_timeout.\n"
                        + self.error_tail()
                    )
                if selector.select(0.2):
                    if not (byte := self.stdout.read(1)):
                        raise self.failure()
                    line += byte
        return bytes(line[:-1])

    def error_tail(self) -> str:
        """The end of what ssh and the remote side wrote to standard error."""
        size = os.fstat(self._errors.fileno()).st_size
        tail = os.pread(self._errors.fileno(), 4000, max(0, size - 4000))
        return without_chatter(tail.decode(errors="replace"))

    def failure(self) -> StartupError:
        """Why the output ended."""
        try:
            status = self.process.wait(10)
        except subprocess.TimeoutExpired:
            status = -1
        said = self.error_tail()
        is_link = self.host or (_NETWORK.search(said) and not is_denial(said))
        if status < 0 or (status == 255 and is_link):
            return Unreachable(f"ssh cannot reach {self.via}: {said or 'the link broke'}")
        if status == 255 and (is_denial(said) or "closed by remote host" not in said):  # that follows a login
            return LoginRefused(
                f"The login to {self.via} failed, and is not tried again: {said}\n"
                f"Check that `ssh {self.via} true` works here, with the same ssh_options."
            )
        return StartupError(f"hpcfarm failed on {self.via} (exit status {status}):\n{said}")

    def close(self) -> None:
        # ssh has been told to ignore the usual signals. On this one too it restores the terminal's echo.
        self.process.send_signal(signal.SIGALRM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self.process.kill()
        self.process.wait()
        for file in (self.stdin, self.stdout, self._errors):
            file.close()

    def __enter__(self) -> RemoteModule:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def run_module(
    settings: Settings, module: str, *arguments: str, input: bytes = b"", timeout_s: float | None = None
) -> bytes:
    """Run a `RemoteModule` to its end and return its output. Any exit status but 0 raises."""
    with RemoteModule(settings, module, *arguments) as remote:
        try:
            output, _ = remote.process.communicate(input, timeout_s)
        except subprocess.TimeoutExpired as error:
            raise Unreachable(f"{remote.via} gave no answer in {format_time(error.timeout)}") from None
        if remote.process.returncode:
            raise remote.failure()
        return output


def _script(settings: Settings, module: str, arguments: tuple[str, ...]) -> str:
    python = settings.python or "python3"
    home = "~/" if python.startswith("~/") else ""
    return _SCRIPT.format(
        setup=guarded_setup(settings.setup),
        python=home + shlex.quote(python.removeprefix(home)),
        remedy=_REMEDY,
        arguments=shlex.join([_BOOT, module, *arguments]),
    )
