"""Runs chunks: in a slot, or in the user's own process under `serial`.

A small chunk runs *carefully*: each outcome is out of the slot before the next call starts, so a crash costs no
other call. A large one is of calls so short that this would dominate, so it runs in a tight loop and its results
leave together; that is allowed only where calls may run again.
"""

import functools
import logging
import math
import os
import pickle
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from farmcore.errors import TransferError
from farmcore.wire.failures import ErrorPacker, describe
from farmcore.wire.frames import LARGE, size_of
from farmcore.wire.importer import IMPORTER
from farmcore.wire.messages import CAREFUL_CHUNK, Aborted, Buffer, Done, Run, Spec
from farmcore.wire.outcomes import ENTRY, ERROR, VALUE, WARNINGS, Entry, entry
from farmcore.wire.overlay import GLOBALS, CodeState
from farmcore.wire.pickling import ATOMS, Packer, assemble, unpack
from farmcore.worker import call as current
from farmcore.worker.binding import bind
from farmcore.worker.board import PACKING, UNPACKING, Board
from farmcore.worker.harvest import Harvest

_MOST_WARNINGS = 100
"""Distinct messages in one entry. The rest are counted."""
_PIN_EVERY = 1024
"""Keeping a few objects of the last chunk stops Python from returning their arenas, only to fault them in again."""


class _Loaded(NamedTuple):
    call: Callable[[Any], Any]
    state: CodeState


def _unloadable(error: Exception) -> str:
    return f"The call's arguments could not be loaded on {os.uname().nodename}: {describe(error)}"


class Runner:
    def __init__(self, board: Board, line: current.Line, *, is_slot: bool) -> None:
        self.specs: dict[int, Spec] = {}
        self.blobs: dict[str, Buffer] = {}
        self._board, self._line, self._is_slot = board, line, is_slot
        self._is_fork = False
        self._folder = ""
        self._loaded: dict[int, _Loaded] = {}
        self._installed: set[str] = set()
        self._packer, self._errors = Packer(homeward=True), ErrorPacker(homeward=True)
        self._pins: object = None
        self._warned: dict[tuple[str, str], list[int]] = {}

    def forked(self) -> None:
        """This is a child that a call has forked. If it returns from the call, it must not go on with the chunk."""
        self._is_fork = True
        self._board.gate.release()

    def close(self, stream: int) -> None:
        self.specs.pop(stream, None)
        self._loaded.pop(stream, None)
        self._pins = None

    def show_warning(self, message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        """Stands in for `warnings.showwarning`."""
        key = category.__name__, str(message)[:1000]
        if key not in self._warned and len(self._warned) >= _MOST_WARNINGS:
            key = "", ""
        self._warned.setdefault(key, [max(0, current.scene.position() if current.scene else 0), 0])[1] += 1

    def _warnings(self) -> list[Buffer]:
        warned, self._warned = self._warned, {}
        return entry(WARNINGS, 0, [pickle.dumps([(*key, *found) for key, found in warned.items()])])[1]

    def run(self, order: Run, payload: Buffer) -> None:
        """Run a chunk and report on it, ending with `Done` or `Aborted`."""
        spec, words = self.specs[order.stream], self._board.words
        deadline = math.inf if order.seconds_left is None else time.monotonic() + order.seconds_left
        scene = current.scene = current.Scene(self._line, order.stream, spec, words, deadline)
        if spec.folder not in ("", self._folder):
            self._folder = spec.folder
            with suppress(OSError):  # as at the job's start, where a node lacks the folder
                os.chdir(spec.folder)
        try:
            loaded = self._loaded.get(order.stream) or self._loaded.setdefault(order.stream, self._load(spec))
        except BaseException as error:
            text = f"{spec.label} could not be loaded: {describe(error)}"
            return self._line.send(Aborted(order.chunk, -1, "load", text), [self._pack_error(error)])
        words[2], words[0] = time.monotonic_ns(), UNPACKING
        try:
            _, (scene.indices, scene.rounds, items) = CodeState(self._fetch).thaw(payload)
            loaded.state.apply()  # over that of the arguments, which were pickled later
        except Exception as error:
            return self._line.send(Aborted(order.chunk, -1, "arguments", _unloadable(error)))
        if order.count < len(items):  # the slot is to be replaced after these
            items = items[: order.count]
        if spec.seed:
            self._run_seeded(order, loaded.call, items, scene)
        else:
            self._run_calls(order, loaded.call, items)

    def _run_seeded(self, order: Run, call: Callable[[Any], Any], items: Any, scene: current.Scene) -> None:
        from farmcore.worker import seeding

        def seeded(item: Any) -> Any:
            seeding.seed_shared_generators(scene.spec.seed, *scene.index_and_round())
            return call(item)

        with seeding.shared_generators_restored():
            self._run_calls(order, seeded, items)

    def _load(self, spec: Spec) -> _Loaded:
        if self._is_slot:
            if spec.code not in self._installed:
                IMPORTER.install(pickle.loads(self.blobs[spec.code]))
                self._installed.add(spec.code)
            for name, level in spec.log_levels.items():
                logging.getLogger(name).setLevel(level)
        if spec.slot_setup and spec.slot_setup not in self._installed:
            CodeState(self._fetch).thaw(self.blobs[spec.slot_setup])()
            self._installed.add(spec.slot_setup)
        state = CodeState(self._fetch)
        fn = state.thaw(self.blobs[spec.function]) if spec.function else None
        common = state.thaw(self.blobs[spec.common]) if spec.common else {}
        if spec.style == "submit":
            return _Loaded(self._submitted(fn, common), state)
        assert fn is not None
        return _Loaded(bind(fn, spec, common), state)

    def _fetch(self, module: str, name: str) -> Buffer:
        return current.request(self._line, GLOBALS, (module, name))  # type: ignore[no-any-return]

    def _submitted(self, large_fn: Any, common: dict[str, Any]) -> Callable[[Any], Any]:
        """Each submit brings its function, unless that is large. A cancelled one is None."""

        @functools.lru_cache(maxsize=64)
        def thaw(packed: bytes) -> tuple[Any, CodeState]:
            state = CodeState(self._fetch)
            return state.thaw(packed), state

        def call(item: Any) -> Any:
            if item is None:
                return None
            packed, args, kwargs = item
            if kwargs is None:  # pickled apart from the other calls' arguments
                try:
                    args, kwargs = unpack(args)
                except Exception as error:
                    raise TransferError(_unloadable(error)) from None
            if not packed:
                return large_fn(*args, **kwargs, **common)
            fn, state = thaw(packed)
            state.apply()
            return fn(*args, **kwargs, **common)

        return call

    def _pack_error(self, error: BaseException) -> bytes:
        if self._is_fork:
            code = error.code if isinstance(error, SystemExit) else error
            os._exit(code if isinstance(code, int) else int(code is not None))
        if not self._is_slot and type(error).__name__ in ("KeyboardInterrupt", "BdbQuit", "Terminated"):
            raise error
        if isinstance(error, ImportError):
            error.add_note(
                f"The worker on {os.uname().nodename} runs {sys.executable} with sys.path {sys.path}"
            )
        return self._errors.pack(error)

    def _pack_value(self, position: int, value: object) -> Entry:
        try:
            data, buffers = (
                (pickle.dumps(value, 5), None) if type(value) in ATOMS else self._packer.sections(value)
            )
            if buffers:
                return entry(VALUE, position, assemble(data, buffers))
            return VALUE, [ENTRY.pack(VALUE, position, len(data)), data], ENTRY.size + len(data)
        except Exception as error:
            text = f"The call's result, a {type(value).__name__}, cannot be pickled: {describe(error)}"
            return entry(ERROR, position, [self._errors.pack(TransferError(text))])

    def _report(self, order: Run, stop: int, n_failed: int, parts: list[Buffer], *, is_last: bool) -> None:
        """The counts and the time are from the start of the chunk."""
        seconds = (time.monotonic_ns() - self._board.words[2]) / 1e9
        self._line.send(Done(order.chunk, 0, stop, n_failed, seconds, is_last), parts)

    def _run_calls(self, order: Run, call: Callable[[Any], Any], items: Sequence[Any]) -> None:
        board, spec = self._board, self.specs[order.stream]
        words, gate, shelf = board.words, board.gate, board.shelf
        may_hurry = order.count > CAREFUL_CHUNK and spec.may_hurry
        n_done = n_failed = n_bytes = 0
        room = len(shelf) if self._is_slot else 0
        for item in items:
            words[0] = n_done
            if not gate[0]:
                break
            try:
                kind, parts, size = self._pack_value(n_done, value := call(item))
            except BaseException as error:
                (kind, parts, size), value = entry(ERROR, n_done, [self._pack_error(error)]), None
            if self._is_fork:
                os._exit(0)
            if self._warned:
                size = size_of(parts := parts + self._warnings())
            n_done += 1
            n_failed += kind == ERROR
            if n_done == order.count or (n_failed and spec.stop_on_error):
                return self._report(order, n_done, n_failed, parts, is_last=True)
            if size < LARGE and n_bytes + size <= room:
                shelf[n_bytes : n_bytes + size] = b"".join(parts)
                n_bytes += size
                board.commit(n_done, n_failed, n_bytes)
            else:
                room = 0  # what is shelved must come before what is sent
                self._report(order, n_done, n_failed, parts, is_last=False)
            if may_hurry:  # now that the usual type of result is known
                return self._run_tightly(order, call, items, n_failed, value)
        self._report(order, n_done, n_failed, [], is_last=True)

    def _run_tightly(
        self, order: Run, call: Callable[[Any], Any], items: Sequence[Any], n_failed: int, last: object
    ) -> None:
        scene, stop_on_error = current.scene, self.specs[order.stream].stop_on_error
        assert scene
        harvest = scene.harvest = Harvest(1, self._pack_value, self._pack_error)
        strides = self._board.strides(items, 1, harvest.values, is_rough=order.is_rough)
        if not self._is_slot:  # no supervisor ends a chunk that overruns
            deadline = time.monotonic() + order.patience_s
            strides = (takewhile(lambda _: time.monotonic() < deadline, stride) for stride in strides)
        with suppress(ValueError):  # from the gate, in a child that a call has forked
            harvest.gather(call, strides, type(last), stop_on_error=stop_on_error)
        if self._is_fork:
            os._exit(0)
        scene.harvest, self._board.words[0] = None, PACKING
        parts = harvest.parts(self._packer) + (self._warnings() if self._warned else [])
        self._report(order, harvest.position, n_failed + harvest.n_failed, parts, is_last=True)
        self._pins = items[::_PIN_EVERY], harvest.values[::_PIN_EVERY]
