"""The commands of PBS Pro or Torque, as their manuals and source have them. The rest is refused."""

import os
import re
import sys
import time

import cluster
from cluster import fail

KIND, COMMAND, *WORDS = sys.argv[1:]
PRO = KIND == "pbs"
SERVER = "head.cluster"
STATES = {"waiting": "W", "starting": "Q", "held": "H", "running": "R"}
FORMS = {"walltime": r"\d+:\d\d:\d\d", "mem": r"\d+[kmg]b"} | (
    {"select": r"1(:(ncpus=\d+|mem=\d+[kmg]b|ngpus=\d+))*"}
    if PRO
    else {"nodes": r"1:ppn=\d+(:gpus=\d+)?(:\w+)?", "pmem": r"\d+[kmg]b"}
)


def illegal(option):
    fail(2, f"{COMMAND}: invalid option -- '{option.lstrip('-')}'")


def refuse(pro_code, torque_code, message):
    fail(pro_code, f"qsub: {message}") if PRO else fail(torque_code, f"qsub: submit error ({message})")


def resources(options):
    asked = dict(item.split("=", 1) for value in options.get("-l", []) for item in value.split(","))
    for name, value in asked.items():
        if not re.fullmatch(FORMS.get(name) or refuse(187, 189, f"Unknown resource: {name}"), value):
            refuse(166, 166, "Illegal attribute or resource value")
    if "select" in asked and "mem" in asked:
        refuse(1, 1, '"-lresource=" cannot be used with "select" or "place", resource is: mem')
    if options.get("-q", ["main"])[-1] not in cluster.QUEUES:
        refuse(170, 172, "Unknown queue")
    text = ":".join(f"{name}={value}" for name, value in asked.items())
    cores = int([1, *re.findall(r"(?:ncpus|ppn)=(\d+)", text)][-1])
    if cores > cluster.NODE_CORES and not PRO:  # PBS Pro leaves this to its scheduler
        refuse(0, 190, "Job exceeds queue resource limits MSG=cannot locate feasible nodes")
    sizes = re.findall(r"(p?)mem=(\d+)(.)b", text)
    hours, minutes, seconds = map(int, asked.get("walltime", "0:0:0").split(":"))
    walltime_s = hours * 3600 + minutes * 60 + seconds
    if options.get("-q") == ["short"] and walltime_s > 300:
        refuse(188, 190, f"Job {'violates queue and/or server' if PRO else 'exceeds queue'} resource limits")
    return {
        "cores": cores,
        "memory_bytes": sum(
            int(n) * 1024 ** " kmg".index(unit) * (cores if p else 1) for p, n, unit in sizes
        ),
        "walltime_s": walltime_s,
        "state": "held" if "-h" in options else "waiting" if "-a" in options else "starting",
    }


def indexes(options):
    if not (span := options.get("-J" if PRO else "-t")):
        return [0]
    first, last = map(int, span[-1].split("-"))
    if PRO and first >= last:
        fail(2, "qsub: illegal -J value")
    if PRO and options.get("-r") == ["n"]:
        fail(1, "qsub:  cannot submit non-rerunable Array Job")
    return range(first, last + 1)


def qsub(words):
    if words == ["--version"]:
        return print("pbs_version = 23.06.06") if PRO else fail(0, "Version: 6.1.3\nCommit: 0123abc")
    known = (["-N", "-o", "-j", "-r", "-l", "-q", "-A", "-S", "-a", "-J" if PRO else "-t"], ["-h"], illegal)
    given, [path] = cluster.parse(words, *known)
    with open(path) as file:
        script = file.read()
    options = cluster.parse(cluster.directive_words(script, "#PBS"), *known)[0] | given
    job, members = resources(options), indexes(options)
    if cluster.over_limit(len(members)):
        limit = "would exceed complex's per-user limit" if PRO else "Maximum number of jobs already in queue"
        refuse(38, 200, limit)

    def launch(number, index):
        env = {"PATH": "/usr/bin:/bin", "PBS_JOBID": full_id(number, index), "PBS_O_WORKDIR": os.getcwd()}
        env |= dict.fromkeys(["NCPUS", "OMP_NUM_THREADS"] if PRO else ["PBS_NUM_PPN"], str(job["cores"]))
        output = options.get("-o", [os.devnull])[-1]
        if index:
            env["PBS_ARRAY_INDEX" if PRO else "PBS_ARRAYID"] = str(index)
            output = output.replace("^array_index^", str(index)) if PRO else f"{output}-{index}"
        return env, cluster.STATE, output

    number = cluster.enqueue(script, members, launch, name=options["-N"][-1], **job)
    print(f"{number}{'[]' if members[0] else ''}.{SERVER}")


def full_id(number, index):
    return f"{number}[{index}].{SERVER}" if index else f"{number}.{SERVER}"


def each(ids, act):
    """Act on each id's jobs; the exit status is that of the last failure."""
    code = 0
    for job_id in ids:
        match = re.fullmatch(rf"(\d+)(?:\[(\d*)\])?\.{SERVER}", job_id)
        if not match:
            fail(1, f"{COMMAND}: illegally formed job identifier: {job_id}")
        found = cluster.select(match[1], "0" if match[2] is None else match[2])
        unknown = (153, "Unknown Job Id" if PRO else "Unknown Job Id Error")
        if problem := act(found) if found else unknown:
            code = problem[0]
            print(f"{COMMAND}: {problem[1]} {job_id}", file=sys.stderr)
    sys.exit(code)


def state_of(job):
    return STATES.get(job["state"]) or ("C" if not PRO else "X" if job["index"] else "F")


def name_of(job):
    return f"{job['name']}-{job['index']}" if job["index"] and not PRO else job["name"]


def show(job):
    fields = {"Job_Name": name_of(job), "job_state": state_of(job)}
    fields["Hold_Types"] = "u" if job["state"] == "held" else "n"
    if job["walltime_s"]:
        fields["Resource_List.walltime"] = time.strftime("%H:%M:%S", time.gmtime(job["walltime_s"]))
    if "started" in job:
        fields["resources_used.walltime"] = time.strftime(
            "%H:%M:%S", time.gmtime(time.time() - job["started"])
        )
    if job["state"] == "waiting":
        fields["comment"] = "Not Running: the job has an execution time, and that is in\n\t the future"
    if job.get("code") is not None:
        codes = {"owner": 271, "walltime": -29 if PRO else -11}
        fields["Exit_status" if PRO else "exit_status"] = codes.get(job["killed_for"], job["code"])
    print(f"Job Id: {full_id(job['number'], job['index'])}")
    print("".join(f"    {name} = {value}\n" for name, value in fields.items()))


def pbsnodes(words):
    if words != ["-a"]:
        illegal(words[0])
    cores, kilobytes = cluster.NODE_CORES, cluster.NODE_GB << 20
    if PRO:
        up = [f"resources_available.{size}" for size in (f"ncpus = {cores}", f"mem = {kilobytes}kb")]
        down = ["resources_available.ncpus = 1", "resources_assigned.mem = 0kb"]
    else:
        up, down = [f"np = {cores}", f"status = ncpus=8,physmem={kilobytes}kb,totmem=1kb"], ["np = 1"]
    for lines in (["node1", "state = free", *up], ["node2", "state = down", *down]):
        print(*lines, sep="\n     ", end="\n\n")


def qstat(words):
    if words == ["-Q", "-f"]:
        return print("".join(f"Queue: {name}\n    queue_type = Execution\n\n" for name in cluster.QUEUES))
    if words == ["-B", "-f"]:
        return print(f"Server: {SERVER}\n    record_job_script = {cluster.has('scripts-logged')}")
    options, ids = cluster.parse(words, [], ["-f", "-t", "-x"], illegal)
    if "-f" not in options or "-t" not in options or ("-x" in options and not PRO):
        fail(2, "This fake prints only the long form, with arrays unfolded")
    if "-x" in options and cluster.has("history-off"):
        fail(36, "qstat: PBS is not configured to maintain job history")

    def act(found):
        if PRO and "-x" not in options and all(job["state"] == "ended" for job in found):
            return 35, "Job has finished, use -x or -H to obtain historical job information"
        for job in found:
            show(job)

    each(ids, act)


def qselect(words):
    options, _ = cluster.parse(words, ["-N", "-u", "-s"], [], illegal)
    if set(options["-s"][0]) - set("BEFHMQRSTUWX" if PRO else "CEHQRTW"):
        fail(2, "qselect: illegal -s value")
    for job in cluster.jobs():
        if name_of(job) in options.get("-N", [name_of(job)]) and state_of(job) in options["-s"][0]:
            print(full_id(job["number"], job["index"]))


def qdel(ids):
    def act(found):
        if not (live := [job for job in found if job["state"] != "ended"]):
            return (35, "Job has finished") if PRO else (170, "Request invalid for state of job")
        for job in live:
            cluster.cancel(job)

    each(ids, act)


if __name__ == "__main__":
    if cluster.has("down") and WORDS != ["--version"]:
        fail(255, f"Connection refused\n{COMMAND}: cannot connect to server {SERVER} (errno=111)")
    globals()[COMMAND](WORDS)
