"""What calls print and log: all of it goes to the job's log, and a bounded share to the front end."""

import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from farmcore.allowance import Allowance
from farmcore.wire.messages import Logged, Message, Parts, Printed


def write_log(data: bytes) -> None:
    with suppress(OSError):  # a full disk or a closed pipe must not stop the calls
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def log(text: str) -> None:
    write_log(f"hpcfarm {time.strftime('%F %T')}: {text}\n".encode())


class Output:
    def __init__(self, send: Callable[[Message, Parts], None]) -> None:
        self._send = send
        self._allowance = Allowance(burst=1 << 18, per_s=1 << 13)

    def printed(self, data: bytes, *, is_stderr: bool) -> None:
        write_log(data)
        self._forward(Printed(is_stderr), [data], len(data))

    def logged(self, message: Logged) -> None:
        write_log(f"{logging.getLevelName(message.level)} {message.logger}: {message.text}\n".encode())
        self._forward(message, [], len(message.text) + 50)

    def _forward(self, message: Message, parts: Parts, size: int) -> None:
        if self._allowance.take(size):
            self._send(message, parts)
        elif self._allowance.n_refused == 1:
            text = (
                f"Calls on {os.uname().nodename} print too much to show it all. The job's log has the whole."
            )
            self._send(Logged("hpcfarm", logging.WARNING, text), [])


class OutputPipe:
    """A slot's standard output or error, passed on in whole lines so that slots do not garble each other."""

    def __init__(self, output: Output, *, is_stderr: bool) -> None:
        self.fd, self.slot_fd = os.pipe()
        os.set_blocking(self.fd, False)
        self._output, self._is_stderr = output, is_stderr
        self.unfinished = b""
        self.tail = b""

    def read(self, *, flush: bool = False) -> bool:
        """Pass on what is there. Returns whether the pipe is still open."""
        try:
            is_open = bool(new := os.read(self.fd, 1 << 16))
        except BlockingIOError:
            is_open, new = True, b""
        if data := self.unfinished + new:
            self.tail = (self.tail + new)[-2000:]
            stop = len(data) if flush or len(data) > 1 << 12 else data.rfind(b"\n") + 1
            self.unfinished = data[stop:]
            if stop:
                self._output.printed(data[:stop], is_stderr=self._is_stderr)
        return is_open
