"""Answering what calls request, on threads of their own, since a handler may block."""

import pickle
import queue
import threading
from collections.abc import Callable
from typing import Any

from farmcore.wire.failures import ErrorPacker
from farmcore.wire.messages import Buffer, Parts
from farmcore.wire.pickling import Packer, unpack

_MOST_THREADS = 256


def answer(handler: Callable[[Any], object] | None, payload: Buffer) -> Parts:
    try:
        if handler is None:
            raise RuntimeError("The call made a request, but was given no on_request= to answer it")
        return [bytes(part) for part in Packer().pack((False, handler(unpack(payload))))]
    except BaseException as error:
        return [pickle.dumps((True, ErrorPacker().pack(error)))]


class Answerers:
    """Unlike a `ThreadPoolExecutor`, these go on working while the interpreter waits for a farm at exit."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._n_threads = 0

    def ask(
        self, handler: Callable[[Any], object] | None, payload: Buffer, reply: Callable[[Parts], None]
    ) -> None:
        self._work.put(lambda: reply(answer(handler, payload)))
        if not self._idle.acquire(blocking=False) and self._n_threads < _MOST_THREADS:
            try:
                threading.Thread(target=self._serve, name="hpcfarm-request", daemon=True).start()
                self._n_threads += 1
            except RuntimeError:  # no thread starts once the interpreter is exiting
                if not self._n_threads and (work := self._work.get()):
                    work()

    def _serve(self) -> None:
        while work := self._work.get():
            work()
            del work
            self._idle.release()

    def close(self) -> None:
        for _ in range(self._n_threads):
            self._work.put(None)
