"""What each job asks of this farm, given its scheduler."""

import functools
import os
import shlex
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from snakemake.exceptions import InputFunctionException, WorkflowError

from farmcore import Resources
from snakemake_executor_plugin_hpcfarm.needs import needs, resources_of, slurm_names

ON_THIS_MACHINE = ("local", "serial")

_PARTITIONS = "SNAKEMAKE_SLURM_PARTITIONS"

# The Slurm plug-in's flags that place a job, with the sbatch option for each.
_SLURM_FLAGS = {
    "slurm_qos": "--qos",
    "slurm_reservation": "--reservation",
    "slurm_exclude_failed_nodes": "--exclude",
}


class Sizing:
    def __init__(
        self,
        scheduler: str,
        largest: Any,
        ordinary_cores: int,
        typed: Mapping[str, Any],
        say: Callable[[str], None],
    ) -> None:
        """`typed` is Snakemake's command line, which takes the Slurm plug-in's flags if that is installed."""
        self._scheduler, self._say = scheduler, say
        self._largest, self._ordinary_cores = largest, ordinary_cores
        given = {name: str(value) for name, value in typed.items() if isinstance(value, str | Path)}
        if scheduler != "slurm":
            given = {}
        elif "slurm_partition_config" in given or os.environ.get(_PARTITIONS):
            raise WorkflowError(
                f"hpcfarm cannot honour --slurm-partition-config or ${_PARTITIONS}. Leave it out, and give rules "
                "a slurm_partition."
            )
        self._directives = [
            f"{flag}={shlex.quote(given[n])}" for n, flag in _SLURM_FLAGS.items() if n in given
        ]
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
        if self._scheduler in ON_THIS_MACHINE:
            return self._cut_to_this_machine(resources)
        if self._scheduler != "slurm" and (names := slurm_names(resources)):
            raise ValueError(
                f"the resource {names[0]} is for Slurm, but the scheduler is {self._scheduler}: put its "
                "equivalent in a profile of hpcfarm.toml, and name that in the resource hpcfarm_profile"
            )
        wanted = needs(resources, self._largest.cores, self._ordinary_cores)
        return replace(wanted, directives=(*wanted.directives, *self._directives))

    def _cut_to_this_machine(self, resources: dict[str, Any]) -> Resources:
        """The local executor runs a rule whatever it asks for, so a cluster's profile can be tried on a laptop."""
        for name in slurm_names(resources):
            self._say(f"the resource {name} has no effect on local workers")
            del resources[name]
        wanted, largest = needs(resources, self._largest.cores, self._ordinary_cores), self._largest
        if wanted.shape().memory_bytes > largest.memory_bytes > 0:
            self._say("rules that ask for more memory than this machine has get all of it")
            wanted = replace(wanted, memory=f"{largest.memory_bytes >> 20}MB")
        if (wanted.gpus or 0) > largest.gpus >= 0:
            self._say(f"rules that ask for more GPUs than this machine has get {largest.gpus}")
            wanted = replace(wanted, gpus=largest.gpus or None, gpu_model=None)
        return wanted
