"""The resources of jobs that are not ready, as far as they are certain before their inputs are made."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

from snakemake.exceptions import InputFunctionException, WorkflowError

_NO_SIZES = {"tmpdir", "disk_mb"}


class _Unmade:
    """Stands for a job's inputs, since those on disk may be old. What is computed from it is `<TBD>`."""

    def __getattr__(self, *_: object) -> NoReturn:
        raise FileNotFoundError

    __getitem__ = __iter__ = __len__ = __str__ = __getattr__

    def __contains__(self, _: object) -> bool:
        """Snakemake asks whether the missing file is one of them."""
        return True


def known_resources(rule: Any, jobs: list[Any]) -> Iterator[dict[str, Any]]:
    """Of each of the rule's jobs, or of one if the rule can do without their wildcards."""
    for job in jobs[:1] if _expand(rule, {}) else jobs:
        if resources := _expand(rule, job.wildcards_dict):
            yield resources


def _expand(rule: Any, wildcards: dict[str, str]) -> dict[str, Any]:
    with suppress(InputFunctionException, WorkflowError):  # they may need files yet to be made
        return dict(rule.expand_resources(wildcards, _Unmade(), 1, skip_evaluation=_NO_SIZES).items())
    return {}
