"""The examples of docs/schedulers.md."""

import re
from pathlib import Path

from farmcore import Farm
from tests.schedulers import calls
from tests.schedulers.sites import on, request

PAGE = (Path(__file__).parents[2] / "docs" / "schedulers.md").read_text()


def example(holding):
    [block] = [block for block in re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL) if holding in block]
    return block


def test_the_profile_and_the_template_shape_the_script(site):
    (site.path / "hpcfarm.toml").write_text(example("profiles.cluster"))
    (site.path / "slurm.j2").write_text(example("renice"))
    scheduler = site.scheduler(**Farm(profile="cluster", memory="1GB").settings.given())
    script = scheduler.script(request(scheduler))
    assert "--cpus-per-task=8\n#SBATCH --qos=long\n#SBATCH --mem-per-cpu=2G\n" in script
    assert re.search(r"(?s)module load.*\nrenice -n 10 \$\$\nexec ", script)


@on("ssh")
def test_the_pool(site, monkeypatch):
    monkeypatch.setenv("HPCFARM_SSH_OPTIONS", f"-F {site.path / 'ssh_config'}")
    exec(example("on_hosts"), names := {})
    assert [host for host, usage in names["free"].items() if usage.total] == ["alpha", "beta"]


@on("slurm")
def test_the_users_own_commands(site):
    (site.path / "hpcfarm.toml").write_text(example("profiles.own"))
    with Farm(profile="own", max_jobs=1) as farm:
        assert farm.submit(calls.square, 3).result(120) == 9
    assert farm.status().scheduler == "script"


def test_the_plug_in(site, monkeypatch):
    (site.path / "hpcfarm_spooler.py").write_text(example("class Spooler"))
    (site.path / "spooler.j2").write_text(example("#SPOOL --cores"))
    (site.path / "spooler-1.dist-info").mkdir()
    (site.path / "spooler-1.dist-info/METADATA").write_text("Name: spooler\n")
    entry_point = example("entry-points").splitlines()[1].replace('"', "")
    (site.path / "spooler-1.dist-info/entry_points.txt").write_text(f"[hpcfarm.schedulers]\n{entry_point}\n")
    monkeypatch.syspath_prepend(site.path)
    site.command(
        "spool",
        """case $1 in
        add) "$3" &>/dev/null & echo "$! $2 R" >queue; echo "queued $!";;
        list) cat queue;;
        remove) kill $2; : >queue;;
        esac""",
    )
    with Farm(scheduler="spooler", max_jobs=1, cores=2) as farm:
        assert farm.submit(calls.square, 3).result(120) == 9
    assert (site.path / "queue").read_text() == ""
    assert "\n#SPOOL --cores 2\n" in Path(farm.status().folder, "job-1.sh").read_text()
