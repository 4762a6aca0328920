"""The resources of jobs that are not ready, as far as they are certain before their inputs are made."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

from snakemake.exceptions import InputFunctionException, WorkflowError
from snakemake.iocontainers import Wildcards

_NO_SIZES = {"tmpdir", "disk_mb"}
_UNKNOWN = object()


class _Unmade:
    """Stands for a job's inputs, since those on disk may be old. What is computed from it is `<TBD>`."""

    def __getattr__(self, *_: object) -> NoReturn:
        raise FileNotFoundError

    __getitem__ = __iter__ = __len__ = __str__ = __getattr__

    def __contains__(self, _: object) -> bool:
        """Snakemake asks whether the missing file is one of them."""
        return True


def known_resources(rule: Any, jobs: list[Any]) -> Iterator[dict[str, Any]]:
    """Of those of the rule's jobs that ask for the most. Snakemake's own way is too dear to use on all."""
    for job in _most_demanding(rule, jobs):
        with suppress(InputFunctionException, WorkflowError):  # they may need files yet to be made
            yield dict(rule.expand_resources(job.wildcards_dict, _Unmade(), 1, _NO_SIZES).items())


def _most_demanding(rule: Any, jobs: list[Any]) -> set[Any]:
    """For each number that follows the wildcards, and each set of such texts, the job with the highest."""
    computed = [
        each for name, each in rule.resources.items() if each.is_evaluable() and name not in _NO_SIZES
    ]
    varying = [each for each in computed if _value(rule, each, Wildcards()) is _UNKNOWN]
    highest: dict[object, tuple[int, Any]] = {}
    for job in jobs if varying else ():
        values = [_value(rule, each, job.wildcards) for each in varying]
        texts = tuple(value for value in values if not isinstance(value, int))
        for place, value in enumerate(values):
            number = value if isinstance(value, int) else 0
            if number > highest.get((texts, place), (-1,))[0]:
                highest[texts, place] = number, job
    return {jobs[0], *(job for _, job in highest.values())}


def _value(rule: Any, resource: Any, wildcards: Any) -> object:
    others = {"input": _Unmade(), "attempt": 1, "threads": 1, "async_run": rule.workflow.async_run}
    try:
        return resource.evaluate(wildcards, rulename=rule.name, **others).value
    except Exception:
        return _UNKNOWN
