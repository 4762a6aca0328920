"""What every scheduler must do, seen through the interface that the master uses."""

import os
import socket
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from farmcore import SubmitError
from farmcore.resources import Shape
from farmcore.schedulers import Unavailable
from farmcore.wire.ticket import Ticket
from tests.schedulers.sites import EVERY, QUEUEING, on, request, wait_for_state
from tests.support import wait_until

TICKET = Ticket(addresses=("127.0.0.1",), port=1, secret=b"s" * 32, lost_after_s=5)

HOLD = {"slurm": "--hold", "sge": "-h", "htcondor": "hold = true", "lsf": "-H", "pbs": "-h", "torque": "-h"}
WAIT = {
    "slurm": ("--begin=now+1day", "BeginTime"),
    "sge": ("-l arch=none", "cannot run"),
    "htcondor": ("requirements = false", ""),
    "lsf": ("-b 2099:1:1:0:0", "start time"),
    **dict.fromkeys(["pbs", "torque"], ("-a 209901010000", "is in the future")),
}


@on(*EVERY)
def test_jobs_run_end_and_are_cancelled_also_by_another_process(site):
    # In place of Python: job 1 fails and the others stay.
    stand_in = site.command(
        "stand-in", 'echo "I am job ${@: -1}"; [ "${@: -1}" = 1 ] && exit 3; exec sleep 200'
    )
    scheduler = site.scheduler(python=stand_in, setup="true", max_jobs=3)
    ids = []
    while len(ids) < 3:
        ids += scheduler.submit(request(scheduler, 3 - len(ids), 1 + len(ids), ticket=TICKET))
    assert len(set(ids)) == 3

    [failed] = wait_for_state(scheduler, ids[:1], "ended")
    assert failed.exit_code in ((3, None) if site.name in ("script", "sge") else (3,))
    wait_for_state(scheduler, ids[1:], "running")
    for number, job_id in enumerate(ids, 1):
        wait_until(lambda: f"I am job {number}" in scheduler.log_tail(job_id))  # noqa: B023

    scheduler.cancel(ids[:2])
    wait_for_state(scheduler, ids[:2], "ended")
    assert scheduler.status(ids)[ids[2]].state == "running"

    other = site.scheduler(scheduler.folder)
    assert site.scheduler().find_jobs() == []
    wait_until(lambda: other.find_jobs() == ids[2:])
    other.cancel(ids[2:])
    wait_for_state(scheduler, ids, "ended")
    scheduler.cancel(ids)
    scheduler.close()
    wait_until(lambda: other.find_jobs() == [])
    assert not any(
        b"c3Nzc3Nz" in path.read_bytes() for path in scheduler.folder.path.rglob("*") if path.is_file()
    )


@on(*QUEUEING)
def test_waiting_and_held_jobs_say_why(site):
    directive, reason = WAIT[site.name]
    waiting, held = site.scheduler(directives=directive), site.scheduler(directives=HOLD[site.name])
    waiting_ids, held_ids = (one.submit(request(one, 2, ticket=TICKET)) for one in (waiting, held))

    wait_until(lambda: all(reason in s.reason for s in wait_for_state(waiting, waiting_ids, "pending")))
    assert "not visible yet" in waiting.log_tail(waiting_ids[0])
    for status in wait_for_state(held, held_ids, "ended"):
        assert status.cause == "unstartable"
        assert status.reason

    waiting.cancel(waiting_ids[:1])
    wait_until(lambda: waiting.find_jobs() == waiting_ids[1:])
    waiting.cancel(waiting_ids[1:])
    held.cancel(held_ids)
    wait_until(lambda: waiting.find_jobs() == held.find_jobs() == [])


@on(*QUEUEING)
def test_a_refusal_gives_the_command_its_output_and_the_script(site):
    wrong = {"directives": "requirements = ((("} if site.name == "htcondor" else {"queue": "nowhere"}
    scheduler = site.scheduler(**wrong)
    with pytest.raises(SubmitError) as caught:
        scheduler.submit(request(scheduler, 2, ticket=TICKET))
    command, _, script = str(caught.value).partition("#!/bin/bash")
    assert any(name in command for name in ("`sbatch ", "`qsub ", "`bsub ", "`condor_submit "))
    assert any(said in command for said in ("partition", "nknown queue", "No such queue", "Parse error"))
    assert "-m farmcore.worker" in script


@on(*QUEUEING)
def test_a_controller_that_is_down_is_not_taken_for_jobs_that_are_gone(site, monkeypatch):
    scheduler = site.scheduler(directives=WAIT[site.name][0])
    ids = scheduler.submit(request(scheduler, ticket=TICKET))
    with socket.socket() as closed, monkeypatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        cut_off(site, closed.getsockname()[1], patch)
        with pytest.raises(Unavailable):
            scheduler.status(ids)
        with pytest.raises(Unavailable):
            scheduler.submit(request(scheduler, first_job=2, ticket=TICKET))
        with pytest.raises(Unavailable, match="by hand"):
            scheduler.cancel(ids)
    (site.cluster / "down").unlink(missing_ok=True)
    wait_for_state(scheduler, ids, "pending")


def cut_off(site, port, patch):
    """Lead this test's commands, and no others, to a controller that is not there."""
    if site.name == "slurm":
        lines = Path(os.environ["SLURM_CONF"]).read_text() + f"SlurmctldPort={port}\nMessageTimeout=1\n"
        (site.path / "slurm.conf").write_text(lines)
        patch.setenv("SLURM_CONF", str(site.path / "slurm.conf"))
    elif site.name == "sge":
        patch.setenv("SGE_QMASTER_PORT", str(port))
    elif site.name == "htcondor":
        patch.setenv("_CONDOR_COLLECTOR_HOST", f"127.0.0.1:{port}")
        patch.setenv("_CONDOR_SCHEDD_ADDRESS_FILE", str(site.path / "none"))
        patch.setenv("_CONDOR_SCHEDD_DAEMON_AD_FILE", str(site.path / "none"))
    else:
        (site.cluster / "down").touch()


@on("sge", "htcondor", "pbs", "torque")  # Slurm and LSF count in whole minutes
def test_a_job_that_runs_out_of_time_says_so(site):
    scheduler = site.scheduler(walltime="1s")
    ids = scheduler.submit(request(scheduler, command=("sleep", "200")))
    wait_for_state(scheduler, ids, "ended")
    # A new look, since Grid Engine's accounting may come later than the job's end.
    wait_until(
        lambda: [s.cause for s in site.scheduler(scheduler.folder).status(ids).values()] == ["walltime"]
    )


@on("slurm", "htcondor")
def test_each_profiles_job_gets_its_own_ticket_in_private(site):
    stand_in = site.command("stand-in", 'stat -c "mode %a of %n" "$3"; cat "$3"')
    scheduler = site.scheduler(python=stand_in)
    ids = []
    for job, profile in enumerate(["", "other"], 1):
        ticket = msgspec.structs.replace(TICKET, env={"JOB": str(job)})
        ids += scheduler.submit(
            replace(request(scheduler, 1, job, ticket=ticket), shape=Shape(profile=profile))
        )
    wait_for_state(scheduler, ids, "ended")
    for job, job_id in enumerate(ids, 1):
        log = scheduler.log_tail(job_id)
        assert f'"JOB":"{job}"' in log
        assert (f"mode 600 of {scheduler.folder.path}" in log) == (site.name == "slurm")
        assert "mode 600" in log
    scheduler.close()
    assert not list(scheduler.folder.path.glob("ticket*"))


@on("local", "slurm", "lsf", "ssh")
def test_a_command_runs_as_a_job_with_its_words_intact_and_outlives_close(site):
    words = ["two words", "$HOME `id`", "it's", "line\n#BSUB -q nowhere"]
    scheduler = site.scheduler()
    script = 'printf "%s\\0" "$@" >words.new; mv words.new words; exec sleep 200'
    ids = scheduler.submit(request(scheduler, command=("sh", "-c", script, "sh", *words)))
    scheduler.close()
    wait_until((site.path / "words").exists)
    assert (site.path / "words").read_text().split("\0")[:-1] == words
    wait_until(lambda: site.left_over(scheduler.folder.path) == ids)  # a process is unnamed during its exec
