"""Which of the caller's variables reach scheduler commands and jobs."""

import os
import re

from farmcore.worker.grant import preset_thread_counts

_PRIVATE = re.compile(
    r"""FARMCORE_.*
    | PREFECT_(API_KEY | .*AUTH_STRING | CLIENT_CUSTOM_HEADERS | .*DATABASE_.* | .*_(PASSWORD|TOKEN|SECRET)
        | REDIS_.* | _.*)
    | _?AIRFLOW__.* | AIRFLOW_(CONN|VAR)_.* | _AIRFLOW_.*""",
    re.VERBOSE,
)

COMMANDS_ONLY = ("SLURM_JWT",)
"""Credentials that a scheduler's commands need and pass on, so that a worker's script must drop them."""

# What describes a job that the caller itself runs in. A new job would take it for its own.
_OF_A_JOB = re.compile(
    r"""SLURM_(?!(CONF|CONF_SERVER|CLUSTERS|JWT)$).* | SLURMD_.* | SRUN_.*
    | JOB_(ID|NAME|SCRIPT) | NSLOTS | NHOSTS | NQUEUES | PE | PE_HOSTFILE
    | SGE_(TASK_.*|O_.*|HGR_.*|STD.*_PATH|BINDING|JOB_SPOOL_DIR|CWD_PATH)
    | LSB_(JOB(ID|INDEX.*|NAME|FILENAME|_CWD) | .*HOSTS | DJOB_.* | MAX_NUM_PROCESSORS | QUEUE | BIND_.*
        | AFFINITY_HOSTFILE | BATCH_JID | (OUTPUT|ERROR)FILE | SUB_.* | EFFECTIVE_RSRCREQ)
    | PBS_(JOB.* | ARRAY.* | O_.* | .*FILE | NP | NUM_.* | (NODE|TASK|VNODE)NUM | QUEUE | WALLTIME
        | ENVIRONMENT | MOMPORT) | NCPUS
    | _CONDOR_(ANCESTOR_.* | JOB_.* | MACHINE_AD | SCRATCH_DIR | SLOT.* | CHIRP_CONFIG | Assigned.*)
    | OMPI_(COMM_WORLD_.* | UNIVERSE_SIZE | MCA_(ess|orte_(ess|hnp|local|launch|app|precondition)).*)
    | PMIX_(?!MCA_).* | PMI_.* | MPI_LOCAL.*""",
    re.VERBOSE,
)

# These would hide jobs from a listing, change its form, or beat the script's directives in silence.
# SBATCH_ACCOUNT and its like stay, since sites set them as defaults; Slurm's module deals with those.
_OF_COMMANDS = re.compile(r"SQUEUE_.*|SCANCEL_.*|SACCT_.*|SINFO_.*|SBATCH_(ARRAY_INX|WAIT)|PBS_DPREFIX")


def job_environment(*, same_allocation: bool = False) -> dict[str, str]:
    """This process's variables, less engines' credentials and, for a new job, traces of the present one."""
    variables = {name: value for name, value in os.environ.items() if not _PRIVATE.fullmatch(name)}
    preset = preset_thread_counts()
    return {
        name: value
        for name, value in variables.items()
        if name not in preset
        and not _OF_COMMANDS.fullmatch(name)
        and (same_allocation or not _OF_A_JOB.fullmatch(name))
    }
