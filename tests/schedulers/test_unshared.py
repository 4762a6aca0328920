"""Nodes that do not see the run folder."""

import json
import os
from pathlib import Path

import pytest

from farmcore import StartupError, SubmitError
from tests.schedulers import calls
from tests.schedulers.sites import on


def hidden(site):
    """Settings with which a job loses sight of the run folders before its first command."""
    hide = site.hider()
    if site.name == "mpi":
        return {"launcher": f"mpirun -n 2 {hide}"}
    if site.name == "ssh":  # its scripts name no file
        return {"python": site.command("hidden", f'exec {hide} {site.python} "$@"')}
    parent = "job" if site.name == "script" else site.name
    again = f'[ "$HIDDEN" ] || HIDDEN=1 exec {hide} bash "$0" "$@"'
    (site.path / "hidden.j2").write_text(
        f'{{% extends "{parent}" %}}{{% block log %}}{again}\n{{{{ super() }}}}{{% endblock %}}'
    )
    return {"template": "hidden"}


@on("slurm", "htcondor", "pbs", "torque", "script", "ssh", "mpi")
def test_the_secret_reaches_the_worker_and_is_left_nowhere(site):
    needs_telling = site.name not in ("htcondor", "ssh")
    farm, _ = site.farm(
        **hidden(site), max_jobs=1, cores=1, shared_run_dir=not needs_telling, env={"A": "'$b"}
    )
    with farm:
        assert farm.submit(os.listdir, str(site.settings["run_dir"])).result(120) == []
        folder = Path(farm.status().folder)
        secret = json.loads((folder / "ticket").read_text())["secret"]
        seen = farm.submit(calls.surroundings).result(120)
        assert seen["env"]["A"] == "'$b"
        assert secret not in str(seen)
        assert secret not in os.popen("ps -A -ww -o args=").read()
    site.check_clean(farm)
    assert not [path for path in folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
    if site.name == "slurm":  # which would not start a job whose output it cannot open
        assert "--output=/dev/null" in (folder / "job-1.sh").read_text()


@on("lsf", "torque")
def test_a_job_that_misses_the_folder_says_what_to_set(site):
    remedy = {"lsf": "no other way, as lsf shows", "torque": "or shared_run_dir to false"}[site.name]
    farm, _ = site.farm(**hidden(site), max_jobs=1)
    with (
        farm,
        pytest.raises(StartupError, match=f"(?s)does not see run_dir.*{remedy}.*cannot read the ticket"),
    ):
        farm.submit(calls.square, 2).result(120)


@on("sge", "lsf", "torque", "slurm")
def test_the_secret_is_not_put_in_a_script_that_others_can_read(site):
    if site.name == "torque":
        (site.cluster / "scripts-logged").touch()
    site.command("scontrol", "echo 'AccountingStoreFlags    = job_comment,job_script'")
    farm, events = site.farm(shared_run_dir=False)
    with farm, pytest.raises(SubmitError, match=f"no private way to the nodes: {site.name} .*Set run_dir"):
        farm.submit(calls.square, 2).result(120)
    assert "job_submitted" not in [event.kind for event in events]
