"""What each job asks of this farm, given its scheduler."""

import functools
import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from snakemake.exceptions import WorkflowError

from farmcore import Resources, scheduler_traits
from snakemake_executor_plugin_hpcfarm.needs import needs, slurm_names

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
        self._is_local = scheduler_traits(scheduler).is_local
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

    def translate(self, resources: Mapping[str, Any]) -> Resources:
        """Raises ValueError for what cannot be honoured."""
        return self._known(tuple(resources.items()))

    def _translate(self, items: tuple[tuple[str, Any], ...]) -> Resources:
        resources = dict(items)
        if self._is_local:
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
