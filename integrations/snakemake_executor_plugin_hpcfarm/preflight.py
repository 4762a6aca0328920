"""Refuse before the first job what would be refused hours into the run."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from snakemake.exceptions import InputFunctionException, WorkflowError

from farmcore import Farm, FarmError
from snakemake_executor_plugin_hpcfarm import internals
from snakemake_executor_plugin_hpcfarm.needs import resources_of
from snakemake_executor_plugin_hpcfarm.sizing import Sizing

_AMOUNTS = ("mem_mb", "mem_mb_per_cpu", "runtime")
_DERIVED = {*_AMOUNTS, "mem", "mem_mib", "disk", "disk_mb", "disk_mib", "tmpdir"}


def check_rules(dag: Any, selected: list[Any], sizing: Sizing, farm: Farm) -> None:
    """`selected` are the first jobs, which the DAG no longer counts as ready."""
    check = functools.cache(farm.check)
    for subject, resources in _largest(_known(dag, {*selected, *dag.ready_jobs})):
        try:
            check(sizing.translate(resources))
        except (ValueError, FarmError) as error:
            raise WorkflowError(f"hpcfarm: {subject} cannot run: {error}.") from None


def _known(dag: Any, ready: set[Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    later = defaultdict(list)
    for job in dag.needrun_jobs():
        if job not in ready:
            later[job.rule].append(job)
    for rule, jobs in later.items():
        if not jobs[0].is_local:
            yield from ((f"rule {rule.name}", resources) for resources in _foreseen(rule, jobs))
    for job in ready:
        if not job.is_local:
            yield f"{'group' if job.is_group() else 'rule'} {job.name}", resources_of(job)


def _foreseen(rule: Any, jobs: list[Any]) -> Iterable[dict[str, Any]]:
    if not internals.problem():
        from snakemake_executor_plugin_hpcfarm.internals.foresight import known_resources

        return known_resources(rule, jobs)
    with suppress(InputFunctionException, WorkflowError):
        return [resources_of(jobs[0])]
    return []


def _largest(jobs: Iterable[tuple[str, dict[str, Any]]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Of jobs that differ only in their amounts, those with the most of each."""
    alike = defaultdict(list)
    for subject, resources in jobs:
        alike[subject, tuple(item for item in resources.items() if item[0] not in _DERIVED)].append(resources)
    for (subject, _), group in alike.items():
        for name in _AMOUNTS:
            amounts = [amount if isinstance(amount := each.get(name), int) else 0 for each in group]
            yield subject, group[amounts.index(max(amounts))]
