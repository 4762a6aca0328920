"""LSF 10.1's commands, as IBM's manual and real clusters' output show them. Anything else is refused."""

import json
import os
import re
import sys
import time

import cluster
from cluster import fail

UNITS = {"KB": 1 << 10, "MB": 1 << 20, "GB": 1 << 30}
STATES = {"waiting": "PEND", "starting": "PEND", "held": "PSUSP", "running": "RUN"}
REASONS = {
    "waiting": "Job has a specified start time;",
    "held": "Job was suspended by the user while pending;",
    "owner": "TERM_OWNER: job killed by owner",
    "walltime": "TERM_RUNLIMIT: job killed after reaching LSF run time limit",
}


def refuse(message):
    fail(255, f"{message}. Job not submitted.")


def illegal(option):
    fail(255, f"{sys.argv[1]}: illegal option -- {option.lstrip('-')}")


def size(text):
    """A bare number is in the site's unit."""
    match = re.fullmatch(r"(\d+)([KMG]B)?", text) or refuse("Bad resource requirement syntax")
    return int(match[1]) * UNITS[match[2] or cluster.read("unit", "KB")]


def resources(options):
    last = {name: values[-1] for name, values in options.items()}
    cores = int(last.get("-n", 1))
    if last.get("-q", "main") not in cluster.QUEUES:
        refuse(f"{last['-q']}: No such queue")
    if cores > 100 * cluster.NODE_CORES:  # the queue's limit; a job that fits no host would wait for ever
        refuse("Too many processors requested")
    sections = " ".join(options.get("-R", [])).split()
    if not all(re.fullmatch(r"(span|rusage|select)\[[^]]+\]", section) for section in sections):
        refuse("Bad resource requirement syntax")
    reserved = [size(text) for text in re.findall(r"rusage\[mem=(\w+)\]", " ".join(sections))]
    limit = re.fullmatch(r"(?:(\d+):)?(\d+)", last.get("-W", "0")) or refuse("Bad RUNLIMIT specification")
    walltime_s = int(limit[1] or 0) * 3600 + int(limit[2]) * 60
    if last.get("-q") == "short" and walltime_s > 300:
        refuse("RUNLIMIT: Cannot exceed queue's hard limit(s)")
    return {
        "cores": cores if "span[hosts=1]" in sections else 1,  # else the other slots are on other hosts
        "memory_bytes": sum(reserved) * (cores if cluster.has("reserve-per-task") else 1),
        "memory_limit": size(last.get("-M", "0")),
        "walltime_s": walltime_s,
        "state": "held" if "-H" in last else "waiting" if "-b" in last else "starting",
    }


def bsub(words):
    known = (["-J", "-o", "-n", "-R", "-M", "-W", "-q", "-P", "-gpu", "-b"], ["-rn", "-r", "-H"], illegal)
    given, command = cluster.parse(words, *known)
    if command:
        refuse("This fake takes a script on standard input, where bsub reads directives")
    script = sys.stdin.read()
    options = cluster.parse(cluster.directive_words(script, "#BSUB"), *known)[0] | given
    name = re.fullmatch(r"([\w.-]+)(?:\[1-(\d+)\])?", options["-J"][-1]) or refuse("Bad job name")
    count, job = int(name[2] or 0), resources(options)
    if count > 1000:
        refuse("Job array index too large")
    if cluster.over_limit(count or 1):
        refuse("User <me>: Pending job threshold reached")

    def launch(number, index):
        ours = {"LSB_JOBID": number, "LSB_JOBINDEX": index, "LSB_MCPU_HOSTS": f"node1 {job['cores']} "}
        output = options.get("-o", [os.devnull])[-1].replace("%I", str(index)).replace("%J", str(number))
        return os.environ | {key: str(value) for key, value in ours.items()}, os.getcwd(), output

    number = cluster.enqueue(script, range(1, count + 1) or [0], launch, name=name[1], **job)
    queue = f"queue <{options['-q'][-1]}>" if "-q" in options else "default queue <main>"
    print(f"Job <{number}> is submitted to {queue}.")


def matching(job_id):
    match = re.fullmatch(r"([1-9]\d*)(?:\[(\d+)\])?", job_id) or fail(255, f"{job_id}: Illegal job ID.")
    return cluster.select(*match.groups())


def record(job, fields):
    left = int(job["walltime_s"] - time.time() + job["started"]) // 60 if "started" in job else -1
    values = {
        "jobid": job["number"],
        "jobindex": job["index"],
        "stat": STATES.get(job["state"], "DONE" if job.get("code") == 0 else "EXIT"),
        "exit_code": job.get("code") or "",
        "time_left": f"{left // 60}:{left % 60} L" if left >= 0 else "",
        "exit_reason": REASONS.get(job.get("killed_for"), ""),
        "pend_reason": REASONS.get(job["state"], ""),
    }
    return {field.upper(): str(values[field]) for field in fields}


def bjobs(words):
    options, ids = cluster.parse(words, ["-o", "-J"], ["-a", "-json"], illegal)
    if "-json" not in options:
        fail(255, "This fake prints only JSON")
    fields, records = options["-o"][0].split(), []
    for job_id in ids:
        found = [record(job, fields) for job in matching(job_id)]
        records += found or [{"JOBID": job_id, "ERROR": f"Job <{job_id}> is not found"}]
    for job in cluster.jobs() if "-J" in options else []:
        if job["name"] == options["-J"][0] and (job["state"] != "ended" or "-a" in options):
            records.append(record(job, fields))
    print(json.dumps({"COMMAND": "bjobs", "JOBS": len(records), "RECORDS": records}, indent=2))
    sys.exit(255 if not records or any("ERROR" in one for one in records) else 0)  # the strictest setting


def bkill(ids):
    code = 0
    for job_id in ids:
        found = matching(job_id)
        if live := [job for job in found if job["state"] != "ended"]:
            for job in live:
                cluster.cancel(job)
            print(f"Job <{job_id}> is being terminated")
        else:
            code = 255
            problem = "Job has already finished" if found else "No matching job found"
            print(f"Job <{job_id}>: {problem}", file=sys.stderr)
    sys.exit(code)


def table(words, flags, *lines):
    if cluster.parse(words, [], flags, illegal) != (dict.fromkeys(flags, [True]), []):  # noqa: RUF024
        fail(255, f"This fake prints only the form of {flags}")
    print(*lines, sep="\n")


def bqueues(words):
    rows = [f"{name} 30 Open:Active - - - - 0 0 0 0" for name in cluster.QUEUES]
    table(words, ["-w"], "QUEUE_NAME PRIO STATUS MAX JL/U JL/P JL/H NJOBS PEND RUN SUSP", *rows)


def bhosts(words):
    rows = [f"node1 ok - {cluster.NODE_CORES} 0 0 0 0 0", "node2 unavail - 1 0 0 0 0 0"]
    table(words, ["-w", "-X"], "HOST_NAME STATUS JL/U MAX NJOBS RUN SSUSP USUSP RSV", *rows)


def lshosts(words):
    rows = [
        f"node1 X86_64 Intel_E5 12.5 8 {cluster.NODE_GB}G - Yes (mg)",
        "node2 UNKNOWN UNKNOWN 1.0 - - - Yes ()",
    ]
    table(words, ["-w"], "HOST_NAME type model cpuf ncpus maxmem maxswp server RESOURCES", *rows)


def bparams(words):
    table(words, ["-a"], f"\tRESOURCE_RESERVE_PER_TASK = {'Y' if cluster.has('reserve-per-task') else 'N'}")


if __name__ == "__main__":
    while cluster.has("down"):
        print("LSF is down. Please wait ...", file=sys.stderr, flush=True)
        if "LSB_NTRIES" in os.environ:
            sys.exit(255)
        time.sleep(1)
    globals()[sys.argv[1]](sys.argv[2:])
