"""Call options, checked, and what they ask of a job."""

import inspect
import math
import operator
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from farmcore.keywords import RUN_OPTIONS
from farmcore.parsers import unknown
from farmcore.resources import Resources, Shape, check_count
from farmcore.settings import Settings
from farmcore.units import parse_seconds
from farmcore.wire.messages import MAX_CHUNK, Ready
from farmcore.wire.reach import refuse_generator

_GB = 1 << 30
_HOUR = 3600
_LAZY = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Plan(NamedTuple):
    """The options other than `common` and `slot_setup`, which are frozen instead."""

    needs: Shape | None = None
    call_timeout: float = 0
    retries: int = 2
    seed: str = ""
    chunk_size: int = 0
    label: str = ""
    priority: float = 0
    on_message: Callable[[Any], object] | None = None
    on_request: Callable[[Any], object] | None = None


def check_call_options(**options: Any) -> dict[str, Any]:
    """Refuse wrong call options. Returns those that are set, with the ones of a `Plan` as it holds them."""
    checked = {}
    for name, value in options.items():
        if name not in _CHECKS:
            raise TypeError(_no_option(name))
        if value is not None:
            checked[name] = _CHECKS[name](value, name)
    return checked


def _no_option(name: str) -> str:
    if name in RUN_OPTIONS:
        return f"{name}= is an option of run alone"
    if name in ("cores", "memory", "gpus", "walltime", "queue", "account"):
        return (
            f"{name!r} is no call option. Use needs=Resources({name}=...), or Farm({name}=...) for every job"
        )
    return f"{unknown('call option', name, _CHECKS)} To pass it to the function, use common={{{name!r}: ...}}"


def _common(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(
            f"common must be a dict of keyword arguments, such as {{'model': model}}, not {type(value).__name__}"
        )
    for key, item in value.items():
        refuse_generator(item, f"common[{key!r}]")
    return dict(value)


def _needs(value: object, name: str) -> Shape:
    if not isinstance(value, Resources):
        raise TypeError(f"needs={value!r} must be a Resources, such as Resources(cores=4, memory='8GB')")
    return value.shape()


def _timeout(value: object, name: str) -> float:
    if not (seconds := parse_seconds(value, name)):
        raise ValueError("call_timeout must be more than zero; leave it out for none")
    return 0 if math.isinf(seconds) else seconds


def _seed(value: Any, name: str) -> str:
    if not (isinstance(value, str) or hasattr(value, "__index__")):
        raise TypeError(f"seed={value!r} must be a whole number or text")
    return repr(value if isinstance(value, str) else operator.index(value))


def _priority(value: Any, name: str) -> float:
    if isinstance(value, str) or math.isnan(value):
        raise TypeError(f"priority={value!r} must be a number")
    return float(value)


def check_callable(value: object, name: str) -> Any:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")
    fn: Any = value
    while isinstance(fn, partial):
        fn = fn.func
    if isinstance(fn := getattr(fn, "__func__", fn), FunctionType) and fn.__code__.co_flags & _LAZY:
        raise TypeError(
            f"{name} is a generator or async function, so calling it would run none of it. "
            "Wrap it in a function that returns list(...) or asyncio.run(...) of it"
        )
    return value


_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "common": _common,
    "needs": _needs,
    "call_timeout": _timeout,
    "retries": lambda value, name: min(check_count(value, name, 0), 1 << 30),
    "seed": _seed,
    "chunk_size": lambda value, name: min(check_count(value, name), MAX_CHUNK),
    "label": lambda value, name: str(value).encode(errors="replace").decode(),
    "priority": _priority,
    **dict.fromkeys(["slot_setup", "on_message", "on_request"], check_callable),
}


def size_job(needs: Shape | None, settings: Settings, ready: Ready) -> tuple[Shape, Shape, bool]:
    """What a call takes of a job, the job to ask for, and whether that is larger than the ordinary one."""
    ordinary = ready.ordinary
    if needs and needs.profile and needs.profile != settings.profile:
        settings = settings.for_profile(needs.profile)
        own = settings.shape()
        known = (
            {}
            if ready.is_queued
            else {name: getattr(ordinary, name) for name in ("cores", "memory_bytes", "gpus")}
        )
        ordinary = own._replace(
            profile=needs.profile, **{name: getattr(own, name) or known[name] for name in known}
        )
    if needs is None or (needs.host and not needs.cores):
        # Whoever asks for GPUs in every job wants them used, so then each call has one.
        needs = Shape(
            gpus=min(1, settings.gpus or 0) if needs is None else 0, host=needs.host if needs else ""
        )
    needs = needs._replace(cores=needs.cores or 1)
    job = ordinary._replace(
        queue=needs.queue or ordinary.queue,
        account=needs.account or ordinary.account,
        directives=ordinary.directives + needs.directives,
        host=needs.host,
    )
    is_special = bool(needs.host)
    if ready.scheduler != "serial" and not _fits(needs, job, ready.is_queued):
        job, is_special = _grow(job, needs, ready), True
    _check_caps(needs, job, settings)
    return needs, job, is_special


def _fits(needs: Shape, job: Shape, is_queued: bool) -> bool:
    """In a queue, what is unset is the site's default, which may be anything. Elsewhere it is the host's all."""
    unset = 0 if is_queued else math.inf
    return (
        needs.cores <= (job.cores or max(1, unset))
        and needs.memory_bytes <= (job.memory_bytes or unset)
        and needs.walltime_s <= (job.walltime_s or unset)
        and needs.gpus <= job.gpus
        and needs.gpu_model in ("", job.gpu_model)
    )


def _grow(job: Shape, needs: Shape, ready: Ready) -> Shape:
    """A job for calls that fit no ordinary one. Sizes go up in steps, so that similar calls share jobs."""
    largest = ready.largest
    for name in ("cores", "memory_bytes", "gpus"):
        if 0 <= (most := getattr(largest, name)) < (need := getattr(needs, name)):
            asked, has = (Shape()._replace(**{name: n}) if n else "none" for n in (need, most))
            raise ValueError(
                f"A call needs {asked}, but the most that a {ready.scheduler} job can have is {has}"
            )
    is_same_size = _fits(needs._replace(walltime_s=0), job, ready.is_queued)
    is_modest = (
        not job.memory_bytes and needs.memory_bytes <= 4 * _GB * needs.cores and needs.gpus <= job.gpus
    )
    if not is_same_size:
        cores = max(needs.cores, job.cores) if is_modest else needs.cores
        if needs.memory_bytes:
            memory_bytes = _round_size(needs.memory_bytes) * (cores // needs.cores)
        else:
            memory_bytes = job.memory_bytes * max(1, math.ceil(cores / (job.cores or 1)))
        job = job._replace(
            cores=cores,
            memory_bytes=min(memory_bytes, largest.memory_bytes)
            if largest.memory_bytes > 0
            else memory_bytes,
            gpus=job.gpus if is_modest and needs.gpus else needs.gpus,
            gpu_model=(needs.gpu_model or job.gpu_model) if needs.gpus else "",
        )
    if needs.walltime_s > (job.walltime_s or (0 if ready.is_queued else math.inf)):
        job = job._replace(walltime_s=_round_time(needs.walltime_s))
    return job


def _round_size(n_bytes: int) -> int:
    """Up to 1, 2 or 4 GB, then in steps of at most a quarter."""
    power = 1 << (max(n_bytes, _GB) - 1).bit_length()
    return power if power <= 4 * _GB else math.ceil(n_bytes / (power // 8)) * (power // 8)


def _round_time(seconds: float) -> float:
    """With room for start-up, and for many such calls in turn, since they mostly take far less than they say."""
    wanted = seconds * 1.25 + 600
    steps = (_HOUR / 2, _HOUR, 2 * _HOUR, 4 * _HOUR, 8 * _HOUR)
    return next((step for step in steps if step >= wanted), math.ceil(wanted / (12 * _HOUR)) * 12 * _HOUR)


def _check_caps(needs: Shape, job: Shape, settings: Settings) -> None:
    for name, cap, has in (("cores", settings.max_cores, job.cores), ("gpus", settings.max_gpus, job.gpus)):
        if cap and has > cap:
            raise ValueError(f"A job for a call that needs {needs} has {has} {name}, but max_{name} is {cap}")
