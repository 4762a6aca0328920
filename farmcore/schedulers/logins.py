"""What is run on the hosts of an SSH pool. Nothing is written there, so no file system need be shared."""

import re
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from farmcore.schedulers.base import Unavailable
from farmcore.schedulers.commands import Outcome, run_command
from farmcore.schedulers.scripts import quote
from farmcore.settings import Settings
from farmcore.ssh import is_denial, ssh_argv

SSH_FAILED = 255
RECHECK_S = 20
STARTED = "hpcfarm: the job has started"

# The user's shell may be csh or fish, so it gets one plain line and this follows on standard input.
# The second `cat` takes the job's output once the connection is gone, so that a write cannot fail.
# A line on standard input, or TERM, ends the job; the end of standard input does not.
_KEEPER = """\
keep() {
    exec > >(cat; cat >/dev/null) 2>&1
    echo "%(started)s on $HOSTNAME"
    set -m
    bash <(printf %%s %(script)s) </dev/null 3< <(printf %%s %(ticket)s) &
    job=$!
    set +m
    exec >/dev/null 2>&1
    trap 'kill -TERM -$job; kill -CONT -$job; sleep 3 && kill -KILL -$job & killer=$!' TERM
    { read -r _ && kill -TERM $$; } <&0 &
    reader=$!
    until wait $job; status=$?; ! kill -0 $job; do :; done
    kill -KILL -$job $reader $killer
    exit $((status == 255 ? 254 : status))
}; keep
"""


def keeper(script: str, ticket: bytes) -> str:
    """What a job's connection is fed: it runs the script, with the ticket on descriptor 3."""
    return _KEEPER % {"started": STARTED, "script": quote(script), "ticket": quote(ticket.decode())}


class Logins:
    def __init__(self, settings: Settings, job_name: str) -> None:
        self._settings = settings
        self._job_name = job_name
        self._loads: dict[str, tuple[float, float]] = {}
        """A host's load, and until when that is trusted."""
        self.failed: dict[str, str] = {}
        """Why each of these hosts is out of the pool."""

    def keeper_argv(self, host: str, job: int) -> list[str]:
        """The argument to bash is only there to be seen in the host's process list."""
        return self._argv(host, f"bash -s {self._job_name}/{host}/{job}")

    def _argv(self, host: str, command: str) -> list[str]:
        """Nobody can answer a prompt, and ssh would send empty passwords."""
        ssh, *options = ssh_argv(host, self._settings)
        return [ssh, "-o", "BatchMode=yes", *options, command]

    def loads(self, hosts: Sequence[str]) -> dict[str, float]:
        """Load averages. A host that does not tell has failed."""
        now = time.monotonic()
        stale = [host for host in hosts if self._loads.get(host, (0, 0))[1] <= now]
        for host, outcome in self._ask(dict.fromkeys(stale, "LC_ALL=C uptime")).items():
            if load := re.search(r"load averages?: ([\d.]+)", outcome.out):
                self._loads[host] = float(load[1]), now + RECHECK_S
            else:
                self.failed[host] = outcome.text
        return {host: self._loads[host][0] for host in hosts if host not in self.failed}

    def find(self, hosts: Iterable[str]) -> dict[str, set[int]]:
        """The numbers of the live jobs on each of these hosts that answers."""
        outcomes = self._ask({host: f"set -o pipefail; {self._keepers(host, '[0-9]+')}" for host in hosts})
        return {
            host: set(map(int, re.findall(r"^\d+ job (\d+)$", outcome.out, re.MULTILINE)))
            for host, outcome in outcomes.items()
            if outcome.code == 0
        }

    def kill(self, jobs: Mapping[str, Sequence[int]]) -> dict[str, str]:
        """End these jobs of these hosts. Returns why, for each host where that failed."""
        lists = {host: self._keepers(host, "|".join(map(str, numbers))) for host, numbers in jobs.items()}
        scripts = {host: f"kill $({keepers} | cut -d' ' -f1); true" for host, keepers in lists.items()}
        return {host: outcome.text for host, outcome in self._ask(scripts).items() if outcome.code}

    def _keepers(self, host: str, numbers: str) -> str:
        """A pipeline that prints "PID job NUMBER" for the jobs whose numbers match."""
        line = f"^ *([0-9]+) .*bash -s {self._job_name}/{host}/({numbers})$"
        return f"ps -A -ww -o pid= -o args= | sed -En 's,{line},\\1 job \\2,p'"

    def _ask(self, scripts: Mapping[str, str]) -> dict[str, Outcome]:
        """Run a script on each host, all at once."""
        try:
            with ThreadPoolExecutor(32) as pool:
                return dict(zip(scripts, pool.map(self._run, scripts, scripts.values()), strict=True))
        except RuntimeError:  # Python starts no threads once it is exiting
            return {host: self._run(host, script) for host, script in scripts.items()}

    def _run(self, host: str, script: str) -> Outcome:
        argv = self._argv(host, "bash -s")
        if is_denial(self.failed.get(host, "")):  # another try could lock the account
            return Outcome(argv, SSH_FAILED, "", self.failed[host])
        try:
            outcome = run_command(argv, stdin=script + "\n")
        except Unavailable as error:
            return Outcome(argv, SSH_FAILED, "", str(error))
        if outcome.code == SSH_FAILED and is_denial(outcome.err):
            self.failed[host] = outcome.err.strip()
        return outcome
