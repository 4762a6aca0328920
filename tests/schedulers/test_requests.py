"""What a farm asks of its scheduler: checked ahead, spaced out, and told as it was asked."""

import pytest

from farmcore import Resources, SubmitError, scheduler_traits
from farmcore.resources import Shape
from farmcore.schedulers import Postponed
from tests.schedulers.sites import on, request, wait_for_state
from tests.support import of_kind, wait_until


@on("slurm")
def test_needs_are_checked_without_a_job_and_a_trimmed_job_is_told_as_such(site):
    farm, events = site.farm(max_gpus=1)
    with farm:
        for needs, kind, message in [
            (Resources(cores=999), SubmitError, "needs 999 cores"),
            (Resources(queue="short", walltime="1h"), SubmitError, "short: 1 core, 5 min"),
            (Resources(queue="nowhere"), SubmitError, "Invalid partition"),
            (Resources(directives="--constraint=slow"), SubmitError, "Invalid feature"),
            (Resources(directives="--job-name=mine"), SubmitError, "sets a job's name"),
            (Resources(gpu_model="v100"), SubmitError, "1 v100 GPU, .* no such GPU"),
            (Resources(gpus=2), ValueError, "max_gpus is 1"),
        ]:
            with pytest.raises(kind, match=message):
                farm.check(needs)
        farm.check(
            brief := Resources(queue="short", walltime="4m", directives=["--begin=now+1hour", "-q urgent"])
        )
        assert [event.kind for event in events] == ["scheduler"]
        farm.options(needs=brief).submit(int)
        [event] = wait_until(lambda: of_kind(events, "job_submitted"))
        farm.cancel()
    assert event.data["walltime_s"] == 300 and "5 min" in event.text


@on("slurm")
def test_a_job_that_waits_behind_a_hidden_time_limit_is_cut_to_what_its_calls_need(site):
    scheduler = site.scheduler(queue="short", walltime="30m", check_nodes=False)
    scheduler.warn = (warnings := []).append
    ids = scheduler.submit(request(scheduler, 2, least=Shape(walltime_s=240), command=("sleep", "200")))
    assert all(status.seconds_left <= 240 for status in wait_for_state(scheduler, ids, "running"))
    assert len(warnings) == 1 and "so jobs ask for 4 min" in warnings[0]


@on("ssh")
def test_needs_are_checked_where_the_master_runs(site):
    farm, _ = site.farm(via="alpha", python=site.python, hosts=["beta:cores=2"])
    with farm:
        farm.check(Resources(cores=2))
        with pytest.raises(SubmitError, match=r"needs 3 cores, .* allows 2"):
            farm.check(Resources(cores=3))


def test_schedulers_tell_their_traits():
    names = "serial", "local", "ssh", "slurm", "only-on-the-login-node"
    assert [name for name in names if scheduler_traits(name).is_local] == ["serial", "local"]
    assert [name for name in names if scheduler_traits(name).is_queued] == ["slurm", "only-on-the-login-node"]


@on("local")
def test_a_long_interval_between_single_submits_is_no_job_limit(site):
    commands = {
        "submit_command": [site.command("submit", "echo $$ | tee -a ids")],
        "status_command": "cat ids",
        "cancel_command": "true",
        "after_submit": [site.command("hook", "cat >>hooked")],
    }
    farm, events = site.farm(scheduler="script", submit_interval="1h", **commands)
    with farm:
        farm.map(abs, range(3))
        wait_until(lambda: of_kind(events, "job_submitted"))
        farm.cancel()
    assert not of_kind(events, "warning")
    assert (site.path / "hooked").read_text() == (site.path / "ids").read_text()


@on("lsf")
def test_spaced_submits_go_on_from_what_was_refused(site):
    scheduler = site.scheduler(queue="short", walltime="30m", submit_interval="1h")
    scheduler.warn = print
    (site.cluster / "limit").write_text("1")
    asked = request(scheduler, 2, least=Shape(walltime_s=240), command=("sleep", "200"))
    for n_ids in (0, 0, 1):  # too long, too many, and then one
        with pytest.raises(Postponed) as pause:
            scheduler.submit(asked)
        assert len(pause.value.ids) == n_ids
        scheduler._next_submit_at = 0  # the hour has passed
    assert [job["walltime_s"] for job in site.fake_jobs()] == [240]


def check(site, gpus):
    scheduler = site.scheduler(gpus=gpus)
    scheduler.check(request(scheduler, least=scheduler.ordinary()))


@on("sge")
def test_grid_engines_gpus_are_counted_whether_or_not_they_are_free(site):
    def define(on_host="NONE", on_queue="NONE", free=None):
        shown = f"<resourcevalue name='gpu' dominance='hc'>{free}.000000</resourcevalue>" * (free is not None)
        site.command("qhost", f'$real "$@" | sed "s|</host>|{shown}&|"')
        site.command(
            "qconf",
            f"""[ $1 = -sc ] && echo 'gpu gpu INT <= YES YES 0 0'
            [ $1 = -se ] && values={on_host} || values={on_queue}
            $real "$@" | sed "s/^complex_values.*/complex_values $values/" """,
        )

    define(on_host="h_vmem=9G,gpu=2", free=0)
    check(site, 2)
    with pytest.raises(SubmitError, match=r"needs 3 GPUs.*all.q: 2 GPUs"):
        check(site, 3)
    define(on_queue="gpu=4")
    check(site, 3)
    define()
    with pytest.raises(SubmitError, match="no GPU"):
        check(site, 1)


@on("lsf")
def test_lsfs_gpus_are_counted_if_it_tells_them(site):
    check(site, 5)
    listing = r"[ $2 = -o ] && exec printf 'HOST_NAME NGPUS\nnode1 4\nnode2 -\n'"
    site.command("bhosts", f"{listing}\n{(site.path / 'bin/bhosts').read_text()}")
    check(site, 4)
    with pytest.raises(SubmitError, match=r"needs 5 GPUs.*\(4 GPUs\)"):
        check(site, 5)


@on("local", "slurm")
def test_slurms_token_reaches_its_commands_but_no_call(site, monkeypatch):
    # The testbed takes no tokens, so its commands lose theirs. sbatch still hands it on, as it would.
    for name in ("sinfo", "squeue", "sacct", "scancel", "sbatch"):
        forward = "--export=ALL,SLURM_JWT=$token" * (name == "sbatch")
        site.command(name, f'token=${{SLURM_JWT:?}}; unset SLURM_JWT; exec $real {forward} "$@"')
    monkeypatch.setenv("SLURM_JWT", "token")
    farm, _ = site.farm(cores=1)
    with farm:
        assert farm.shell("echo ${SLURM_JWT-unset}").result().output == "unset\n"
