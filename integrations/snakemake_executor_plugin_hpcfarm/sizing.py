"""What each job asks of this farm, given its scheduler."""

import functools
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from snakemake.exceptions import InputFunctionException, WorkflowError

from farmcore import Resources
from snakemake_executor_plugin_hpcfarm.needs import needs, resources_of, slurm_names

ON_THIS_MACHINE = ("local", "serial")

# The Slurm plug-in's flags that place a job, with the sbatch option for each.
_SLURM_FLAGS = {
    "slurm_qos": "--qos",
    "slurm_reservation": "--reservation",
    "slurm_exclude_failed_nodes": "--exclude",
}


class Sizing:
    def __init__(
        self, scheduler: str, most_cores: int, ordinary_cores: int, typed: Mapping[str, Any], logger: Any
    ) -> None:
        """`typed` is Snakemake's command line, which takes the Slurm plug-in's flags if that is installed."""
        self._scheduler, self._cores, self._logger = scheduler, (most_cores, ordinary_cores), logger
        given = {
            name: value for name, value in typed.items() if isinstance(value, str) and scheduler == "slurm"
        }
        if "slurm_partition_config" in given:
            raise WorkflowError(
                "hpcfarm cannot honour --slurm-partition-config: give rules a slurm_partition."
            )
        self._directives = [
            f"{flag}={shlex.quote(given[n])}" for n, flag in _SLURM_FLAGS.items() if n in given
        ]
        self._ignored: set[str] = set()
        self._known = functools.lru_cache(maxsize=1024)(self._translate)

    def of(self, job: Any) -> Resources:
        """Raises ValueError for what cannot be honoured."""
        return self._known(tuple(resources_of(job).items()))

    def check(self, jobs: Iterable[Any]) -> None:
        """Refuse now what would be refused hours into the run, judging each rule by one of its jobs."""
        for name, job in {job.rule.name: job for job in jobs if not job.is_local}.items():
            try:
                with suppress(InputFunctionException, WorkflowError):  # they may need files yet to be made
                    self.of(job)
            except ValueError as error:
                raise WorkflowError(f"hpcfarm: in rule {name}, {error}.") from None

    def _translate(self, items: tuple[tuple[str, Any], ...]) -> Resources:
        resources = dict(items)
        for name in slurm_names(resources) if self._scheduler != "slurm" else ():
            if self._scheduler not in ON_THIS_MACHINE:
                raise ValueError(
                    f"the resource {name} is for Slurm, but the scheduler is {self._scheduler}: put its "
                    "equivalent in a profile of hpcfarm.toml, and name that in the resource hpcfarm_profile"
                )
            if name not in self._ignored:
                self._logger.warning(f"hpcfarm: the resource {name} has no effect on local workers.")
            self._ignored.add(name)
            del resources[name]
        wanted = needs(resources, *self._cores)
        return replace(wanted, directives=(*wanted.directives, *self._directives))
