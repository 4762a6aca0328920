"""Faults of a queueing scheduler, played by stand-ins for its commands."""

import os
import re
import time

import pytest

from farmcore import SubmitError
from farmcore.schedulers import Unavailable, commands
from tests.schedulers.sites import on, request, wait_for_state
from tests.support import wait_until

TIMED_OUT = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"


@pytest.fixture(autouse=True)
def calls(site):
    """Slurm's commands answer nothing unless a test says otherwise. Gives the lines that were typed."""
    log = site.path / "calls"
    log.touch()

    def stub(name, body=""):
        site.command(name, f'echo "{name} $*" >>{log}\n{body}')

    site.stub = stub
    if site.name == "slurm":
        for name in ("sbatch", "squeue", "sacct", "scancel", "sinfo"):
            stub(name)
        stub("sbatch", f"wc -l <{log}")
    return lambda name: [line for line in log.read_text().splitlines() if line.startswith(name)]


@pytest.mark.parametrize(
    ("name", "command", "output", "job_id"),
    [
        ("slurm", "sbatch", "Account 7 will be charged 120 hours\nSubmitted batch job 42", "42"),
        ("slurm", "sbatch", "Submitted batch job 42 on cluster c2", "42"),
        ("slurm", "sbatch", "42;c2", "42"),
        ("slurm", "sbatch", "*** 2 nodes down until 14:00 ***\n42\nYou have 3000 hours left", "42"),
        ("sge", "qsub", 'Project 9 is at 80%\nYour job 42 ("x") has been submitted', "42"),
        ("lsf", "bsub", "Memory is 4096 MB\nJob <42> is submitted to default queue <q1>.", "42"),
        ("pbs", "qsub", "You have 3.5 kSU left\n42.head-1.site\n12.5", "42.head-1.site"),
        ("htcondor", "condor_submit", "Submitting job(s).\n1 job(s) submitted to cluster 42.", "42.0"),
    ],
)
def test_the_job_id_is_found_among_banners(site, name, command, output, job_id):
    site.stub(command, f"echo '{output}'")
    scheduler = site.scheduler(scheduler=name)
    assert scheduler.submit(request(scheduler)) == [job_id]


def test_output_without_an_id_is_quoted_and_its_job_is_still_cancelled(site, calls):
    site.stub("sbatch", "echo 'Your job will start within 10 minutes'")
    site.stub("squeue", "echo 77")
    scheduler = site.scheduler()
    with pytest.raises(SubmitError, match=r"no job id.*Your job will start within 10 minutes"):
        scheduler.submit(request(scheduler))
    scheduler.close()
    assert calls("scancel") == ["scancel 77"]


def test_a_job_on_another_cluster_is_asked_for_and_cancelled_there(site, calls):
    site.stub("sbatch", "echo '42;far'")
    site.stub("squeue", '[[ $* != *--clusters=far* ]] || printf "CLUSTER: far\\n42\\n"')
    scheduler = site.scheduler(directives="--clusters=far")
    scheduler.status(scheduler.submit(request(scheduler)))
    assert "--clusters=far" in calls("squeue")[0]
    other = site.scheduler(scheduler.folder)
    other.cancel(other.find_jobs())
    assert calls("scancel") == ["scancel --clusters=far 42"]


def test_an_array_over_the_sites_cap_is_split(site, calls):
    site.stub(
        "sbatch",
        """[[ $* =~ --array=1-([0-9]+) ]] && ((BASH_REMATCH[1] > 500)) &&
            { echo 'sbatch: error: Invalid job array specification' >&2; exit 1; }
        wc -l <calls""",
    )
    scheduler = site.scheduler()
    assert len(set(scheduler.submit(request(scheduler, 1200)))) == 1200
    assert len(calls("sbatch")) == 4
    assert "--job $((1000 + SLURM_ARRAY_TASK_ID))" in (scheduler.folder.path / "job-1001.sh").read_text()


@on("lsf", "pbs", "torque")
def test_as_many_jobs_are_queued_as_the_limit_allows(site):
    (site.cluster / "limit").write_text("3")
    scheduler = site.scheduler(directives="-H" if site.name == "lsf" else "-h")
    assert len(scheduler.submit(request(scheduler, 10))) == len(site.fake_jobs()) == 3
    assert scheduler.submit(request(scheduler, 7, first_job=4)) == []


def test_an_unnamed_policy_is_a_limit_only_if_some_job_got_in(site):
    refusal = "echo 'Job violates accounting/QOS policy (job submit limit, size and/or time)' >&2; exit 1"
    site.stub("sbatch", refusal)
    scheduler = site.scheduler()
    with pytest.raises(SubmitError, match="QOS policy"):
        scheduler.submit(request(scheduler, 4))
    site.stub("sbatch", f"[[ $* == *--array* || -e one ]] && {{ {refusal}; }}; touch one; echo 5")
    assert scheduler.submit(request(scheduler, 4)) == ["5"]


def test_the_job_of_a_submit_that_timed_out_is_cancelled_and_no_other(site, calls):
    site.stub("sbatch", f"echo '{TIMED_OUT}' >&2; exit 1")
    scheduler = site.scheduler()
    with pytest.raises(Unavailable, match="Socket timed out"):
        scheduler.submit(request(scheduler, 2))
    site.stub("sbatch", "echo 8")
    assert scheduler.submit(request(scheduler, 2)) == ["8_1", "8_2"]
    site.stub("squeue", "printf '%s\\n' 7_1 7_2 8_1 8_2")  # the first submit shows late
    scheduler.close()
    assert calls("scancel") == ["scancel 7_1 7_2"]


def test_a_listing_of_nodes_that_fails_holds_up_no_job(site, calls):
    site.stub("sinfo", f"echo '{TIMED_OUT}' >&2; exit 1")
    scheduler = site.scheduler(cores=2)
    assert all(scheduler.submit(request(scheduler, first_job=number)) for number in (1, 2))
    assert len(calls("sinfo")) == 1


def test_500_jobs_cost_one_query(site, calls):
    scheduler = site.scheduler()
    ids = scheduler.submit(request(scheduler, 500))
    site.stub("squeue", "printf '1_%s|RUNNING|1-00:01:30|0|None|\\n' {1..500}")
    found = scheduler.status(ids)
    assert [(found[job_id].state, found[job_id].seconds_left) for job_id in ids] == [("running", 86490)] * 500
    assert len(calls("s")) == len(calls("sbatch")) + 1


def test_a_hung_query_is_ended_with_its_children_and_says_nothing(site, monkeypatch):
    scheduler = site.scheduler()
    ids = scheduler.submit(request(scheduler))
    monkeypatch.setattr(commands, "TIMEOUT_S", 0.3)
    site.stub("squeue", "sleep 300; true")
    with pytest.raises(Unavailable, match="no answer"):
        scheduler.status(ids)


def test_a_new_job_may_show_late_but_not_never(site):
    scheduler = site.scheduler()
    ids = scheduler.submit(request(scheduler, 3))
    assert scheduler.status(ids) == {}
    site.stub("sacct", "printf '%s\\n' '1_1|OUT_OF_MEMORY|0:125' '1_2|PENDING|0:0'")
    assert [(job_id, status.cause) for job_id, status in scheduler.status(ids).items()] == [("1_1", "memory")]
    scheduler.late_s = 0
    assert [status.state for status in scheduler.status(ids).values()] == ["ended"] * 3


@pytest.mark.parametrize(
    ("line", "state", "cause", "exit_code"),
    [
        ("PENDING|5:00|0|Priority", "pending", "", None),
        ("PENDING|5:00|0|QOSMaxJobsPerUserLimit", "pending", "", None),
        ("PENDING|5:00|0|QOSMaxWallDurationPerJobLimit", "ended", "unstartable", None),
        ("PENDING|5:00|0|InvalidAccount", "pending", "", None),
        ("SUSPENDED|5:00|0|None", "suspended", "", None),
        ("FAILED|5:00|9|JobLaunchFailure", "ended", "", 137),
        ("TIMEOUT|0:00|0|TimeLimit", "ended", "walltime", 0),
        ("PREEMPTED|0:00|15|None", "ended", "preempted", 143),
        ("NODE_FAIL|INVALID|0|None", "ended", "node", 0),
    ],
)
def test_slurms_states(site, line, state, cause, exit_code):
    site.stub("squeue", f"echo '9|{line}|'")
    status = site.scheduler().status(["9"])["9"]
    assert (status.state, status.cause, status.exit_code) == (state, cause, exit_code)


def test_a_job_that_is_put_back_in_the_queue_has_ended_and_is_cancelled(site, calls):
    scheduler = site.scheduler()
    ids = scheduler.submit(request(scheduler))
    for state in ("RUNNING", "PENDING"):
        site.stub("squeue", f"echo '1|{state}|5:00|0|None|'")
        [status] = scheduler.status(ids).values()
    assert (status.state, status.cause) == ("ended", "preempted")
    scheduler.close()
    assert calls("scancel") == ["scancel 1"]


@on("lsf", "pbs", "torque")
def test_a_forgotten_job_is_gone_while_the_others_are_still_listed(site):
    (site.cluster / "history-off").touch()
    scheduler = site.scheduler()
    ids = [scheduler.submit(request(scheduler, first_job=n, command=("sleep", "200")))[0] for n in (1, 2)]
    wait_for_state(scheduler, ids, "running")
    scheduler.cancel(ids[:1])
    wait_until(lambda: [status.state for status in scheduler.status(ids).values()] == ["ended", "running"])
    scheduler.cancel(ids)


@on("lsf")
def test_lsfs_silence_is_not_taken_for_jobs_that_are_gone(site):
    for body in ("", """echo '{"RECORDS": [{"JOBID": "7", "ERROR": "Internal library error"}]}'"""):
        site.stub("bjobs", body)
        with pytest.raises(Unavailable):
            site.scheduler().status(["7"])


@on("pbs", "torque")
def test_another_process_finds_the_jobs_of_an_array_and_no_others(site):
    scheduler, other = site.scheduler(directives="-h"), site.scheduler(directives="-h")
    ids = scheduler.submit(request(scheduler, 2))
    other.submit(request(other))
    assert site.left_over(scheduler.folder.path) == ids


def qstat(site, *jobs):
    text = "".join(
        f"Job Id: {job_id}\n    job_state = {state}\n    Hold_Types = {holds}\n\n"
        for job_id, state, holds in jobs
    )
    site.stub("qstat", f"echo '{text}'")


def test_torques_own_hold_on_a_new_array_is_waited_out(site):
    qstat(site, ("7[1].head", "H", ""), ("7[2].head", "H", "u"))
    found = site.scheduler(scheduler="torque").status(["7[1].head", "7[2].head"])
    assert [status.state for status in found.values()] == ["pending", "ended"]


def test_the_waiting_jobs_of_a_held_pbs_array_are_not_waited_for(site):
    qstat(site, ("7[].head", "H", "s"), ("7[1].head", "R", "n"), ("7[2].head", "Q", "n"))
    found = site.scheduler(scheduler="pbs").status(["7[1].head", "7[2].head"])
    assert [(one.state, one.cause) for one in found.values()] == [("running", ""), ("ended", "unstartable")]


def test_a_pbs_job_that_was_moved_ends_when_the_other_server_says_so(site):
    job = "Job Id: {}.head\n    job_state = M\n    substate = {}\n    comment = Job {} far\n\n"
    site.stub("qstat", f"echo '{job.format(7, 94, 'has been moved to')}{job.format(8, 92, 'finished at')}'")
    found = site.scheduler(scheduler="pbs").status(["7.head", "8.head"])
    assert [(one.state, one.reason) for one in found.values()] == [
        ("pending", "Job has been moved to far"),
        ("ended", "Job finished at far"),
    ]


def test_a_live_pbs_job_is_no_stray_under_a_longer_server_name(site, calls):
    scheduler = site.scheduler(scheduler="pbs")
    site.stub("qsub", "echo 7.head")
    scheduler.submit(request(scheduler))
    site.stub("qsub", "echo 'qsub: End of File' >&2; exit 1")
    with pytest.raises(Unavailable):
        scheduler.submit(request(scheduler, first_job=2))
    site.stub("qselect", "echo 7.head.site; echo 8.head.site")
    site.stub("qdel")
    scheduler.close()
    assert calls("qdel") == ["qdel 8.head.site"]


def test_5000_jobs_are_cancelled_by_array_or_in_batches(site, calls):
    scheduler = site.scheduler()
    ids = scheduler.submit(request(scheduler, 5000))
    scheduler.cancel(ids)
    assert calls("scancel") == ["scancel 1 2 3 4 5"]
    site.scheduler(scheduler.folder).cancel(ids)
    batches = [line.split()[1:] for line in calls("scancel")[1:]]
    assert max(map(len, batches)) == 200
    assert [job_id for batch in batches for job_id in batch] == ids


def test_a_failed_cancel_is_retried_and_then_gives_the_command(site, calls, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    scheduler = site.scheduler()
    ids = scheduler.submit(request(scheduler, 2000))
    site.stub("scancel", "echo 'Unable to contact slurm controller' >&2; exit 8")
    with pytest.raises(Unavailable, match=r"(?s)Unable to contact.*by hand:\nscancel 1 2$"):
        scheduler.cancel(ids)
    assert len(calls("scancel")) == 3
    site.stub("scancel", "[ -e failed ] || { touch failed; exit 8; }")
    scheduler.cancel(ids)


def test_commands_see_no_credentials_and_no_trace_of_the_callers_job(site, monkeypatch):
    dropped = "SLURM_CPU_BIND SLURM_CPU_BIND_LIST SLURM_MEM_PER_CPU SLURM_CPUS_PER_TASK SLURM_ARRAY_TASK_ID"
    dropped += " SQUEUE_STATES SBATCH_TIMELIMIT SBATCH_QOS CUDA_VISIBLE_DEVICES LSB_JOBINDEX PBS_ARRAYID"
    dropped += (
        " PREFECT_API_KEY PREFECT_API_AUTH_STRING AIRFLOW__CORE__FERNET_KEY AIRFLOW_CONN_DB AIRFLOW_VAR_X"
    )
    kept = "SLURM_CONF SBATCH_ACCOUNT OMP_NUM_THREADS SGE_ROOT MY_OWN"
    for name in f"{dropped} {kept}".split():
        monkeypatch.setenv(name, "1")
    site.stub("sbatch", "env >seen; echo 1")
    before = dict(os.environ)
    scheduler = site.scheduler(walltime="1h", directives="-q long")
    scheduler.submit(request(scheduler))
    seen = set(re.findall(r"^\w+", (site.path / "seen").read_text(), re.MULTILINE))
    assert seen & set(f"{dropped} {kept}".split()) == set(kept.split())
    assert os.environ == before


def test_submits_keep_their_interval(site, calls):
    scheduler = site.scheduler(submit_interval="1h")
    scheduler.submit(request(scheduler, 5))
    with pytest.raises(Unavailable, match="submit_interval"):
        scheduler.submit(request(scheduler, first_job=6))
    assert len(calls("sbatch")) == 1


def test_hooks_run_around_submit_and_cancel_and_only_the_first_can_stop_one(site, calls):
    site.stub("hook", 'echo "hook ids:" $(cat) >>calls; [ ! -e broken ]')
    hooks = {
        name: f"hook {name} '$(id)'"
        for name in ("before_submit", "after_submit", "before_cancel", "after_cancel")
    }
    site.stub("sbatch", "echo 4")
    scheduler = site.scheduler(**hooks)
    scheduler.cancel(scheduler.submit(request(scheduler, 2)))
    assert [line.split(" --")[0] for line in calls("")] == [
        *("hook before_submit $(id)", "hook ids:", "sbatch", "hook after_submit $(id)", "hook ids: 4_1 4_2"),
        *("hook before_cancel $(id)", "hook ids: 4_1 4_2", "scancel 4"),
        *("hook after_cancel $(id)", "hook ids: 4_1 4_2"),
    ]
    (site.path / "broken").touch()
    with pytest.raises(SubmitError, match="before_submit"):
        scheduler.submit(request(scheduler))
    scheduler.warn = (warnings := []).append
    scheduler.cancel(["4_1"])
    assert (len(calls("sbatch")), len(calls("scancel")), len(warnings)) == (1, 2, 2)


def test_the_users_submit_command_can_ask_to_be_tried_later(site):
    commands = {"submit_command": "submit", "status_command": "list", "cancel_command": "false"}
    scheduler = site.scheduler(scheduler="script", **commands)
    site.stub("submit", "exit 75")
    site.stub("list")
    with pytest.raises(Unavailable):
        scheduler.submit(request(scheduler))
    site.stub("submit", "echo Welcome; echo vm-$RANDOM$$")
    first, second = scheduler.submit(request(scheduler, 2))
    site.stub("list", f"echo {first} queued no capacity; echo somebody-elses running")
    assert scheduler.status([first])[first].reason == "no capacity"
    assert site.scheduler(scheduler.folder, scheduler="script", **commands).find_jobs() == [first]
    scheduler.cancel([second])
    with pytest.raises(ValueError, match="needs status_command and cancel_command"):
        site.scheduler(scheduler="script", submit_command="submit")


@pytest.mark.parametrize("settings", [{"python": "/no/such/python"}, {"setup": "no-such-tool"}])
def test_a_job_that_the_scheduler_forgets_at_once_still_has_its_exit_status(site, settings):
    site.stub("sbatch", 'bash "${@: -1}"; echo 1')
    scheduler = site.scheduler(**settings)
    [status] = scheduler.status(scheduler.submit(request(scheduler))).values()
    assert (status.state, status.exit_code) == ("ended", 127)
