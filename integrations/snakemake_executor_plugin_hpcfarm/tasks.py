"""What travels between Snakemake and a slot: a `Task` out, an `Outcome` back."""

from typing import NamedTuple

from snakemake_executor_plugin_hpcfarm.variables import Changes, Variables

THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "GOTO_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS"),
)


class CondaEnv(NamedTuple):
    base: str
    address: str
    cwd: str
    """What a relative `address` starts from."""
    hidden: tuple[str, ...]
    """Variables that Snakemake keeps from commands in this environment."""


class Shell(NamedTuple):
    """A rule's command, rendered by Snakemake's main process."""

    command: str
    executable: str
    cwd: str
    threads: int
    tmpdir: str
    """It may hold the node's `$VARIABLES`. Empty: the node's own."""
    conda: CondaEnv | None
    to_remove: dict[str, bool]
    """Outputs and logs, each with whether it is a `directory()`. They go only once the job really starts."""


class Fork(NamedTuple):
    """A job for a process that has parsed the Snakefile with `argv` and `cores`."""

    argv: tuple[str, ...]
    cores: int
    targets: list[tuple[str, dict[str, str]]]
    """Rules, each with its wildcards."""
    attempt: int
    group_id: str | None
    unneeded_temp_files: list[str]
    conda: list[CondaEnv]
    shell: Shell | None = None
    """What may run in its place, once the slot's own parse has given the same for a job of this rule."""


class Plain(NamedTuple):
    """Snakemake's own command for the job, in which `$0` stands for Python and `$1` for the journal."""

    command: str


class Task(NamedTuple):
    way: Fork | Plain
    cwd: str | None
    """None where the nodes share no folder with Snakemake."""
    changes: Changes
    inputs: list[str]
    products: list[str]
    """Outputs, logs and benchmarks on the shared file system."""
    latency_s: float
    journal: str
    """The file for the progress of a group's members, if any. A bare name is in the node's temporary folder."""

    @property
    def env(self) -> Variables:
        return self.changes.for_this_node()


class Outcome(NamedTuple):
    returncode: int
    """Negative for a signal."""
    host: str
    output: str
    """The end of it."""
    made: list[str]
    """The products that the node could see as the job ended."""
    is_direct: bool
    """Whether the exit status is that of the rule's command, with no Snakemake around it."""
    remark: str
    """Why the job took a slower path than was planned."""
    journal: str
    """Its text."""
