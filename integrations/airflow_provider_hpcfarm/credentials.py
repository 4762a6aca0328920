"""What logs in to the cluster, and what of Airflow's own environment may go there."""

import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from airflow.sdk import Connection

_PEM = re.compile(r"(-----BEGIN [A-Z ]*PRIVATE KEY-----)(.+)(-----END [A-Z ]*PRIVATE KEY-----)", re.DOTALL)
_PUBLIC_KEY = re.compile(r"\b((?:ssh|ecdsa|sk)-[\w@.-]+)\s+(AAAA[A-Za-z0-9+/=]+)")

# An Airflow worker's environment holds database and cloud secrets under any name, so only what is known to
# find programs, modules and the scheduler passes. The `env` setting carries the rest.
_PASSED = re.compile(
    r"""HOME | USER | LOGNAME | SHELL | PATH | LANG | LANGUAGE | LC_.* | TZ | TMPDIR | XDG_.*
    | LD_LIBRARY_PATH | PYTHON[A-Z]+ | VIRTUAL_ENV | CONDA_(PREFIX|EXE|DEFAULT_ENV|SHLVL)
    | MAMBA_(EXE|ROOT_PREFIX) | MODULE.* | LOADEDMODULES | _LMFILES_ | _*LMOD_.* | _ModuleTable.*
    | BASH_FUNC_(_?module\w*|ml)%% | BASH_ENV
    | SLURM_.* | SBATCH_.* | SGE_.* | LS[FB]_.* | PBS_.* | CONDOR_CONFIG | OMPI_.* | KRB5(CCNAME|_CONFIG)
    | CUDA_VISIBLE_DEVICES | \w+_NUM_THREADS | HPCFARM_.*""",
    re.VERBOSE,
)


def master_environment(scheduler: str) -> dict[str, str]:
    """The variables of a master that starts on Airflow's own host."""
    names = [name for name in os.environ if _PASSED.fullmatch(name)]
    if scheduler == "ssh" and "SSH_AUTH_SOCK" in os.environ:
        names.append("SSH_AUTH_SOCK")
    return {name: os.environ[name] for name in names}


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    """A folder for keys. It goes when a pipe from this process closes, so after a SIGKILL too."""
    folder = tempfile.mkdtemp(prefix="hpcfarm-")
    command = ["/bin/sh", "-c", 'read -r _; rm -rf -- "$0"', folder]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as sh:
        try:
            yield Path(folder)
        finally:
            sh.communicate(b"\n")


def ssh_options(connection: Connection, folder: Path) -> list[str]:
    """Arguments for ssh. Keys that the connection holds as text are written to the private `folder`."""
    extra, name = connection.extra_dejson, connection.conn_id
    if connection.password:
        raise ValueError(
            f"Connection {name} has a password, but only keys log in: set key_file or private_key"
        )
    options = ["-o", "BatchMode=yes", "-o", "StrictHostKeyChecking=yes"]
    if connection.port:
        options += ["-p", str(connection.port)]
    key_file = extra.get("key_file")
    if text := extra.get("private_key"):
        key_file = folder / "key"
        key_file.touch(0o600)
        key_file.write_text(_private_key(text, name))
    if key_file:
        options += ["-i", os.path.expanduser(key_file), "-o", "IdentitiesOnly=yes"]
    if text := extra.get("host_key"):
        (folder / "known_hosts").write_text(_known_hosts(text, name))
        options += [
            "-o",
            f'UserKnownHostsFile="{folder}/known_hosts"',
            "-o",
            "GlobalKnownHostsFile=/dev/null",
        ]
    return options


def _private_key(text: str, conn_id: str) -> str:
    """A form's one-line field loses the line breaks that ssh insists on."""
    match = _PEM.search(text.replace("\\n", "\n"))
    if not match:
        raise ValueError(
            f"The private_key of connection {conn_id} is no private key: paste the whole file, "
            "from -----BEGIN to the end, or give its path as key_file"
        )
    return "\n".join([match[1], *match[2].split(), match[3], ""])


def _known_hosts(text: str, conn_id: str) -> str:
    keys = _PUBLIC_KEY.findall(text)
    if not keys:
        raise ValueError(
            f"The host_key of connection {conn_id} is no public key: paste what `ssh-keyscan HOST` prints, "
            'such as "ssh-ed25519 AAAA...", and not its fingerprint'
        )
    return "".join(f"* {kind} {key}\n" for kind, key in keys)
