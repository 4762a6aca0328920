"""Activate a conda environment without starting conda for each job.

`source activate` runs conda, which takes a third of a second to print some shell lines, and then evaluates
them. A slot keeps the lines, and every job evaluates them, so the environment's `activate.d` scripts still
run for each job.
"""

import functools
import os
import shlex
import subprocess

from farmcore import environment_with
from snakemake_executor_plugin_hpcfarm.tasks import CondaEnv
from snakemake_executor_plugin_hpcfarm.variables import Variables

# What conda's answer depends on.
_STATE = '"$PATH:${CONDA_PREFIX-}:${CONDA_SHLVL-}"'


def activation(conda: CondaEnv, executable: str, changes: Variables) -> str:
    """Shell code that has the effect of Snakemake's `source BASE/bin/activate ADDRESS`."""
    return _activation(conda, executable, frozenset((changes | dict.fromkeys(conda.hidden)).items()))


@functools.lru_cache(maxsize=256)
def _activation(conda: CondaEnv, executable: str, changes: frozenset[tuple[str, str | None]]) -> str:
    address = shlex.quote(conda.address)
    slow = f"source {shlex.quote(f'{conda.base}/bin/activate')} {address}"
    functions = f". {shlex.quote(f'{conda.base}/etc/profile.d/conda.sh')}"
    ask = (
        rf"printf '\0%s\0' {_STATE}; {functions} && PS1=${{PS1:-}} __conda_exe shell.posix activate {address}"
    )
    env = environment_with(dict(changes))
    answer = subprocess.run([executable, "-c", ask], env=env, cwd=conda.cwd, capture_output=True, check=False)
    if answer.returncode or os.path.basename(executable) != "bash" or not _is_stock(conda.base):
        return slow
    _, state, lines = os.fsdecode(answer.stdout).rsplit("\0", 2)
    # In a function, as conda does it, since activation scripts may use `local` and `return`.
    fast = (
        f"{functions}; __activate() {{ eval {shlex.quote(lines)}; hash -r; }}; __activate activate {address}"
    )
    return f"if [ {_STATE} = {shlex.quote(state)} ]; then {fast}; else {slow}; fi"


def _is_stock(base: str) -> bool:
    """Whether `bin/activate` does nothing but load conda's functions and call them."""
    try:
        with open(f"{base}/bin/activate") as file:
            lines = [
                line.strip() for line in file if line.strip() and not line.startswith(("#", "_CONDA_ROOT="))
            ]
    except OSError:
        return False
    return lines == [r'\. "$_CONDA_ROOT/etc/profile.d/conda.sh" || return $?', 'conda activate "$@"']
