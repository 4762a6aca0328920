"""Torque. It has PBS Pro's commands, but other flags, resources and exit statuses."""

import re
from typing import ClassVar

from farmcore.schedulers.base import Cause
from farmcore.schedulers.pbs import PbsPro


class Torque(PbsPro):
    name = "torque"
    index = "PBS_ARRAYID"
    presets = ()
    unsupported = ()
    replaceable: ClassVar[dict[str, str]] = PbsPro.replaceable | {
        **dict.fromkeys(["cores", "gpus"], r"(-l)?(nodes|procs|ncpus)="),
        "memory_mb": r"(-l)?p?v?mem=",
    }
    reserved = r"-[Nt]"
    array_limit = r"Bad Job Array Request|array size"
    array_flag = "-t"
    live_states = "EHQRTW"
    causes: ClassVar[dict[int, Cause]] = {-11: "walltime", -10: "memory", 271: "cancelled"}
    history_flags = ()  # here -x means XML

    def script_leak(self) -> str:
        server = self.ask("qstat", "-B", "-f")
        if re.search(r"(?i)record_job_script = t", server):
            return "logs scripts at this site (record_job_script)"
        return "" if server else "does not say whether this site logs scripts"

    def named(self, name: str) -> list[str]:
        """The jobs of an array are named NAME-INDEX, which `qselect -N NAME` would miss."""
        wholes = self._wholes(self.select())
        return [
            job_id
            for job_id, job in (self.attributes(wholes) if wholes else {}).items()
            if re.fullmatch(rf"{re.escape(name)}(-\d+)?", job.get("job_name", ""))
            and job.get("job_state") != "C"
        ]
