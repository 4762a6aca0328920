"""A one-machine queue behind the fake LSF, PBS Pro and Torque commands. It really runs the jobs' scripts.

Its state is the folder $FAKE_CLUSTER. A file there named `down` stops the controller, `history-off` makes
it forget finished jobs, and `limit` holds the most jobs that the user may have.
"""

import fcntl
import json
import os
import shlex
import signal
import sys
import time
from contextlib import suppress

STATE = os.environ["FAKE_CLUSTER"]
NODE_CORES = 16
NODE_GB = 64
QUEUES = ("main", "short")


def fail(code, message):
    print(message, file=sys.stderr)
    sys.exit(code)


def has(name):
    return os.path.exists(f"{STATE}/{name}")


def read(name, default=""):
    if not has(name):
        return default
    with open(f"{STATE}/{name}") as file:
        return file.read()


def parse(words, valued, flags, complain):
    """Options as {name: [values]}, and the other words."""
    options, rest, words = {}, [], iter(words)
    for word in words:
        if word in valued:
            options.setdefault(word, []).append(next(words, None) or complain(word))
        elif word in flags:
            options[word] = [True]
        elif word.startswith("-"):
            complain(word)
        else:
            rest.append(word)
    return options, rest


def directive_words(script, prefix):
    """The directives before the script's first command."""
    words = []
    for line in script.splitlines():
        if line.startswith(prefix + " "):
            words += shlex.split(line[len(prefix) :])
        elif line.strip() and not line.startswith("#"):
            break
    return words


def jobs():
    found = [json.loads(read(name)) for name in os.listdir(STATE) if name.endswith(".json")]
    live_only = has("history-off")
    found = [job for job in found if job["state"] != "ended" or not live_only]
    return sorted(found, key=lambda job: (job["number"], job["index"]))


def save(job):
    path = f"{STATE}/{job['number']}-{job['index']}"
    with open(f"{path}.{os.getpid()}", "w") as file:
        json.dump(job, file)
    os.replace(file.name, path + ".json")


def over_limit(count):
    return count + sum(job["state"] != "ended" for job in jobs()) > int(read("limit", "10000"))


def enqueue(script, indexes, launch, **job):
    """`launch(number, index)` gives a job's variables, folder and output file. Returns the new number."""
    with open(f"{STATE}/counter", "a") as counter:
        fcntl.flock(counter, fcntl.LOCK_EX)
        number = 101 + counter.seek(0, os.SEEK_END)
        counter.write(".")
    path = f"{STATE}/{number}.sh"
    with open(path, "w") as file:
        file.write(script)
    os.chmod(path, 0o700)
    for index in indexes:
        one = job | {"number": number, "index": index}
        save(one)
        if one["state"] == "starting" and os.fork() == 0:
            _shepherd(one, path, *launch(number, index))
    return number


def _shepherd(job, script, env, cwd, output):
    os.setsid()
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    spool = f"{script}.{job['index']}.out"
    if (pid := os.fork()) == 0:
        os.setsid()
        os.chdir(cwd)
        for descriptor in (1, 2):
            os.dup2(os.open(spool, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
        os.execve(script, [script], env)
    save(job | {"state": "running", "started": time.time()})
    code, killed_for = _watch(job, pid)
    with suppress(OSError), open(spool) as source, open(output, "a") as target:  # delivered only at the end
        target.write(source.read())
    save(job | {"state": "ended", "code": code, "killed_for": killed_for})
    os._exit(0)


def _watch(job, pid):
    started, killed_for, killed_at = time.monotonic(), "", 0
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        time.sleep(0.05)
        now = time.monotonic()
        cancelled = has(f"{job['number']}-{job['index']}.cancel") or not has("")
        if not killed_for and (cancelled or now - started > (job["walltime_s"] or 600)):
            killed_for, killed_at = "owner" if cancelled else "walltime", now
            os.kill(pid, signal.SIGTERM)
        elif killed_for and now - killed_at > 5:
            os.kill(pid, signal.SIGKILL)
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(ended[1])
    return code if code >= 0 else 128 - code, killed_for


def cancel(job):
    if job["state"] in ("waiting", "held"):
        save(job | {"state": "ended", "code": None, "killed_for": "owner"})
    else:
        open(f"{STATE}/{job['number']}-{job['index']}.cancel", "w").close()


def select(number, index):
    return [job for job in jobs() if job["number"] == int(number) and index in (None, "", str(job["index"]))]
