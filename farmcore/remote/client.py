"""The front end's side of `via`: one SSH connection at a time, for as long as the master lives.

A link that breaks is made again, with back-off. A login that is refused is never tried again, unless the
user has since opened a shared connection (OpenSSH's ControlMaster), through which no login is needed.
"""

import os
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import replace

import msgspec

from farmcore.errors import StartupError
from farmcore.events import Event
from farmcore.remote.handshake import GATE, Answer, Request, from_line, to_line
from farmcore.remote.session import SILENCE_S, Session
from farmcore.settings import Settings
from farmcore.ssh import LoginRefused, RemoteModule, Unreachable, ssh_argv
from farmcore.units import format_time
from farmcore.wire.messages import Deliver, Ended, Message, Note, Parts, Quit, Ready

_FIRST_PAUSE_S, _MOST_PAUSE_S = 0.5, 60.0
_MOST_LOGINS = 20
"""That succeed, but lead to no master."""
_QUIT_PATIENCE_S = 20.0
"""How long a front end that wants to leave goes on trying to reach its master."""

# Speaks when its input ends, which the kernel sees to however this process dies. The pipe may be full.
_KEEPER = 'read -r line; until printf %s "$1"; do sleep 1; done'


class Client:
    def __init__(self, settings: Settings, deliver: Deliver) -> None:
        self._settings = settings
        self._deliver = deliver
        self._session = Session()
        self._request = Request(settings=settings.to_remote(), farewell=os.urandom(8).hex().encode())
        self._run_name = ""
        self._quit_at: float | None = None
        self._quitting = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hpcfarm-via", daemon=True)
        self._thread.start()

    def send(self, message: Message, parts: Parts = ()) -> None:
        if isinstance(message, Quit):
            self._quit_at = self._quit_at or time.monotonic()
            self._quitting.set()
        self._session.send(message, parts)

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        try:
            remote = self._open(self._settings)
            while not (ended := self._carry(remote)):
                remote = self._reopen()
        except Exception as error:
            if self._request.place:
                ended = Ended("FarmError", self._loss(error))
                if self._quit_at:  # nobody is left to raise it to
                    self._warn(ended.text)
            else:
                ended = Ended() if self._quit_at else Ended("StartupError", str(error))
        self._session.close()
        self._deliver(ended, b"")

    def _loss(self, error: Exception) -> str:
        assert self._request.place
        return (
            f"Lost the master on {self._request.place.host}. {error}\n"
            f"To be sure that no job is left, run `hpcfarm cancel {self._run_name}` on that host."
        )

    def _has_given_up(self) -> bool:
        """Before there is a master, quitting needs no connection."""
        patience_s = _QUIT_PATIENCE_S if self._request.place else 0
        return self._quit_at is not None and time.monotonic() - self._quit_at >= patience_s

    def _open(self, settings: Settings) -> RemoteModule:
        remote = RemoteModule(settings, GATE, give_up=self._has_given_up)
        try:
            with suppress(BrokenPipeError):
                remote.stdin.write(to_line(self._request))
            self._take(from_line(remote.read_line(), Answer), remote.host)
        except BaseException:
            remote.close()
            raise
        return remote

    def _take(self, answer: Answer, host: str) -> None:
        if answer.outcome == "failed":
            raise StartupError(f"On {host}: {answer.text}")
        if answer.outcome == "gone":
            limit = format_time(self._settings.reattach_within)
            text = f"It was killed or cancelled there, or the link was down for longer than reattach_within ({limit})."
            raise _Gone(f"{text}\n{answer.text}".strip())
        if answer.outcome == "elsewhere":
            self._request = msgspec.structs.replace(self._request, may_hop=False)
            raise StartupError(
                f"{self._settings.via} now leads to {host}, which cannot log in to the master's host. "
                "Next time, name one login node in via."
            )
        self._request = msgspec.structs.replace(self._request, place=answer.place)

    def _carry(self, remote: RemoteModule) -> Ended | None:
        """Exchange messages until the master ends or the link breaks."""
        with (
            remote,
            subprocess.Popen(
                ["/bin/sh", "-c", _KEEPER, "sh", self._request.farewell],
                stdin=subprocess.PIPE,
                stdout=remote.stdin,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            ) as keeper,
        ):
            self._session.attach(remote.stdout.fileno(), remote.stdin.fileno())
            try:
                return self._exchange()
            except EOFError:
                keeper.kill()
                keeper.wait()
                return None
            finally:
                self._session.detach()
                if keeper.returncode is None:
                    with suppress(subprocess.TimeoutExpired):
                        keeper.communicate(b"\n", timeout=5)
                        remote.process.wait(5)
                keeper.kill()

    def _exchange(self) -> Ended:
        while True:
            silent_s = self._session.silent_s
            for message, payload in self._session.step(1):
                if isinstance(message, Ended):
                    return message
                if isinstance(message, Ready):
                    self._run_name = os.path.basename(message.folder)
                self._deliver(message, payload)
            # Silent before and after a look at the pipe, so a stall of this process breaks no link.
            if min(silent_s, self._session.silent_s) > SILENCE_S:
                raise EOFError

    def _reopen(self) -> RemoteModule:
        limit_s = self._settings.reattach_within
        # A prompt for a password waits as long as the results do.
        patient = replace(self._settings, start_timeout=max(limit_s, self._settings.start_timeout))
        pause_s, n_logins = _FIRST_PAUSE_S, 0
        while True:
            try:
                return self._open(patient)
            except LoginRefused as error:
                self._await_shared_connection(error)
            except StartupError as error:
                n_logins += not isinstance(error, Unreachable)
                if self._has_given_up() or self._session.silent_s > limit_s or n_logins >= _MOST_LOGINS:
                    raise
                if pause_s == _FIRST_PAUSE_S:
                    self._warn(f"{error}\nTrying again. Results wait for {format_time(limit_s)}.")
            if self._quitting.wait(pause_s):
                time.sleep(2)
            pause_s = min(2 * pause_s, _MOST_PAUSE_S)

    def _await_shared_connection(self, refusal: LoginRefused) -> None:
        """Only one that was not there at the refusal counts, so each new try takes an act of the user."""
        if self._shared_connection() is not False:
            raise refusal
        self._warn(f"{refusal}\nResults wait: log in by hand, and the run goes on through that connection.")
        while not self._shared_connection():
            if self._quitting.wait(2) or self._session.silent_s > self._settings.reattach_within:
                raise refusal

    def _shared_connection(self) -> bool | None:
        """Whether one is up; None if ssh is not set up for any. Asking involves no login."""
        program, *rest = ssh_argv(str(self._settings.via), self._settings)
        check = subprocess.run([program, "-O", "check", *rest], stdin=subprocess.DEVNULL, capture_output=True)
        return None if b"No ControlPath" in check.stderr else check.returncode == 0

    def _warn(self, text: str) -> None:
        self._deliver(Note(Event(kind="warning", text=text, time=time.time())), b"")


class _Gone(Exception):
    """The login works, but no master waits there."""
