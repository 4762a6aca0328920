"""Submitting work, with one set of call options."""

import contextlib
import itertools
import logging
import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, NoReturn, Unpack

from farmcore.errors import FarmWarning, TransferError
from farmcore.front.batch import Ledger, RunStream
from farmcore.front.desk import Desk
from farmcore.front.futures import CallFuture, SubmitStream
from farmcore.front.inputs import Inputs, check_signature, snapshot
from farmcore.front.mapping import MapStream
from farmcore.front.plan import Plan, check_call_options, check_callable, size_job
from farmcore.keywords import CallOptionsDict
from farmcore.parsers import one_of
from farmcore.resources import check_count
from farmcore.results import Results
from farmcore.units import format_size
from farmcore.wire.failures import describe
from farmcore.wire.frames import LARGE
from farmcore.wire.messages import Spec, encode
from farmcore.wire.modules import OWN_MODULES
from farmcore.wire.reach import GeneratorRefused, refuse_generator
from farmcore.wire.shipping import Frozen, freeze
from farmcore.worker.shell import Command, ShellResult, run_shell

_LARGE_COMMON = 500 << 20
_LARGE_FUNCTION = 20 << 20


def _label_of(fn: Any) -> str:
    name = getattr(fn, "__qualname__", None)
    if name is None:
        return _label_of(fn.func) if hasattr(fn, "func") else type(fn).__name__
    name = str(name).rpartition("<locals>.")[2]
    return f"lambda:{fn.__code__.co_firstlineno}" if name == "<lambda>" and hasattr(fn, "__code__") else name


def _frozen(what: str, make: Callable[[Any], Frozen], value: object) -> Frozen:
    try:
        return make(value)
    except GeneratorRefused as refusal:
        raise ValueError(*refusal.args) from None
    except Exception as error:
        raise TransferError(
            f"{what} cannot be pickled, or something that it refers to: {describe(error)}. "
            "Make locks, connections and open files inside the function, or in slot_setup="
        ) from error


def _log_levels() -> dict[str, int]:
    """So that a call's records pass or not as they would here."""
    loggers = {"": logging.root, **logging.root.manager.loggerDict.copy()}
    return {
        name: each.level for name, each in loggers.items() if isinstance(each, logging.Logger) and each.level
    }


class Options:
    """A farm with call options set. `common` and `slot_setup` are as they were when this was made."""

    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._plan = Plan()
        self._common: Frozen | None = None
        self._common_names: tuple[str, ...] = ()
        self._slot_setup: Frozen | None = None
        self._key: Hashable = None
        self._indices = itertools.count()

    def options(self, **options: Unpack[CallOptionsDict]) -> Options:
        """The same farm, with these call options on top of the present ones."""
        checked = check_call_options(**options)
        desk, child = self._desk, Options(self._desk)
        vars(child).update(vars(self), _parent=self)  # a farm that nothing refers to shuts down
        if "common" in checked:
            child._common_names = tuple(common := checked.pop("common"))
            child._common = (
                _frozen("common", lambda value: freeze(value, desk.blobs.known), common) if common else None
            )
        if "slot_setup" in checked:
            child._slot_setup = _frozen("slot_setup", desk.freezer.function, checked.pop("slot_setup"))
        if "seed" in checked:
            child._indices = itertools.count()
        child._plan = self._plan._replace(**checked)
        child._key = child._plan, *(blob and blob.name for blob in (child._common, child._slot_setup))
        if child._common and child._common is not self._common and child._common.size > _LARGE_COMMON:
            text = f"common is {format_size(child._common.size)}, and goes to every worker. A path may be quicker."
            warnings.warn(text, FarmWarning, stacklevel=2)
        return child

    def _spec(
        self, fn: Any, function: Frozen | None, code: Frozen, **fields: Any
    ) -> tuple[Spec, list[Frozen]]:
        desk, plan, common = self._desk, self._plan, self._common
        ready = desk.ready()
        needs, job, is_special = size_job(plan.needs, desk.settings, ready)
        if common and 0 < job.memory_bytes < common.size:
            raise ValueError(
                f"common is {format_size(common.size)}, but a job has {format_size(job.memory_bytes)} of memory. "
                "Ask for more with memory= or needs="
            )
        blobs = {"code": code, "function": function, "common": common, "slot_setup": self._slot_setup}
        spec = Spec(
            label=plan.label or _label_of(fn),
            needs=needs,
            job=job,
            is_special=is_special,
            is_declared=plan.needs is not None or needs.gpus > 0,
            watch_memory=bool(job.memory_bytes and (ready.is_queued or desk.settings.memory)),
            epoch=OWN_MODULES.epoch,
            retries=plan.retries,
            call_timeout_s=plan.call_timeout,
            chunk_size=plan.chunk_size,
            priority=plan.priority,
            seed=plan.seed,
            max_calls_per_slot=desk.settings.max_calls_per_slot or 0,
            folder=desk.folder(),
            log_levels=_log_levels(),
            **{name: blob.name for name, blob in blobs.items() if blob},  # type: ignore[arg-type]
            **fields,
        )
        try:
            encode(spec)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(
                f"A call option or the working folder's name cannot be sent to workers: {error}"
            ) from None
        return spec, [blob for blob in blobs.values() if blob]

    def _freeze(self, fn: object, *, is_shared: bool = False) -> tuple[Frozen, Frozen]:
        for value in (*fn.args, *fn.keywords.values()) if is_shared and isinstance(fn, partial) else ():
            refuse_generator(value, "An argument of this partial")
        freezer = self._desk.freezer
        return _frozen("The function", freezer.function, check_callable(fn, "fn")), freezer.code()

    def _identity(self, given: CallOptionsDict) -> dict[str, object]:
        """For a checkpoint: the options and settings that decide results."""
        if self._desk.settings.via:
            self._desk.ready()  # the login node's files add to the settings
        settings = self._desk.settings
        return {
            "common data": given.get("common") or (self._common and self._common.contents()) or {},
            "slot_setup": given.get("slot_setup") or (self._slot_setup and self._slot_setup.contents()),
            "seed": self._plan.seed,
            "env": dict(sorted((settings.env or {}).items())),
            "setup": settings.setup,
        }

    def __reduce__(self) -> NoReturn:
        raise TypeError("a farm cannot be sent to its own workers, so a call cannot use it")

    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> CallFuture[T]:
        """Run `fn(*args, **kwargs)` on a worker."""
        desk = self._desk
        function, code = self._freeze(fn)
        large = function if function.size >= LARGE else None
        key = self._key, self._plan.label or _label_of(fn), code.name, large and large.name, desk.folder()
        if function.size > _LARGE_FUNCTION:
            text = f"{_label_of(fn)} refers to much data, which each submit must read. Use options(common=)."
            warnings.warn(text, FarmWarning, stacklevel=2)
        future: CallFuture[T] = CallFuture()
        fresh = None
        while True:
            with desk.lock:
                desk.check_accepts()
                if (stream := desk.submit_streams.get(key)) is None and fresh:
                    desk.open(stream := fresh)
                    desk.submit_streams[key] = fresh
                if stream:
                    stream.add(future, function, args, kwargs, next(self._indices))
                    break
            fresh = SubmitStream(desk, self._plan, *self._spec(fn, large, code, style="submit"), key)
        stream.announce(future._number)
        return future

    def shell(
        self,
        command: Command,
        *,
        executable: str = "/bin/sh",
        env: Mapping[str, str | None] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        echo: bool = True,
    ) -> CallFuture[ShellResult]:
        """Run a command on a worker. A non-zero exit is a result like any other; `check()` makes it an error."""
        if not command or not (
            isinstance(command, str) or all(isinstance(w, str | os.PathLike) for w in command)
        ):
            raise TypeError(f"command={command!r} must be text, or a list of words")
        if self._common:
            raise TypeError("A shell command takes no common data. Pass it in env=, or in a file")
        return self.submit(
            run_shell, command, executable=executable, env=env and dict(env), cwd=cwd, echo=echo
        )

    def map[T](
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        **options: Unpack[CallOptionsDict],
    ) -> Iterator[T]:
        """As `Executor.map`. `buffersize` bounds how far the input is read ahead; `chunksize` has no effect."""
        if options:
            return self.options(**options).map(fn, *iterables, timeout=timeout, buffersize=buffersize)
        function, code = self._freeze(fn, is_shared=True)
        if iterables:
            check_signature(fn, len(iterables), [()], self._common_names)
        if buffersize is None:
            items = snapshot(iterables)
        else:
            buffersize = check_count(buffersize, "buffersize")
            source = iter(iterables[0]) if len(iterables) == 1 else zip(*iterables, strict=False)
        spec, blobs = self._spec(fn, function, code, n_positional=len(iterables))
        self._desk.open(stream := MapStream(self._desk, self._plan, spec, blobs))
        stream.start_all(items) if buffersize is None else stream.start_some(source, buffersize)
        return stream.results(timeout)

    def run(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        on_error: Literal["stop", "collect"] = "stop",
        rows: Any = None,
        names: Iterable[Hashable] | None = None,
        dtype: Any = None,
        until: Callable[[Any], object] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        if_changed: Literal["error", "keep", "restart"] = "error",
        **options: Unpack[CallOptionsDict],
    ) -> Results:
        """Call `fn` on each set of arguments, and return the results in input order."""
        one_of("stop", "collect")(on_error, "on_error")
        if until is not None and not (check_callable(until, "until") and iterables):
            raise TypeError(
                "until= passes a result on as the first argument, so it needs an iterable of those"
            )
        chosen = self.options(**options) if options else self
        function, code = chosen._freeze(fn, is_shared=True)
        inputs = Inputs(iterables, rows, names)
        inputs.check(fn, chosen._common_names)
        ledger = Ledger(inputs, dtype, self._desk.settings.max_messages)
        self._desk.check_accepts()
        with contextlib.ExitStack() as stack:
            if checkpoint is not None:
                from farmcore.runs.checkpoint import Checkpoint

                identity = {"code": fn, "inputs": inputs.identity(), "until": until}
                identity |= chosen._identity(options)
                journal = Checkpoint(checkpoint, inputs.count, identity, if_changed)
                stack.callback(journal.close)
                ledger.resume(journal)
            if not ledger.todo:
                return ledger.results()
            spec, blobs = chosen._spec(fn, function, code, stop_on_error=on_error == "stop", **inputs.layout)
            return RunStream(self._desk, chosen._plan, spec, blobs, ledger, until).run()
