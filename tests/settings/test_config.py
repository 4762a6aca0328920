import os
import re
from pathlib import Path

import msgspec
import pytest

from farmcore.errors import FarmWarning
from farmcore.settings import Settings

LIMITS = '[limits]\nmax_jobs = 4\nsubmit_interval = 30\nidle_timeout = "10s"\nports = "5000-5010"\n'
PROFILES = """
profile = "cpu"
account = "lab"
[profiles.cpu]
scheduler = "slurm"
queue = "short"
max_jobs = 20
setup = "module load python"
[profiles.gpu]
queue = "gpu"
gpus = 1
max_jobs = 2
python = "/envs/torch/bin/python"
"""


def test_arguments_beat_variables_which_beat_files_in_their_order(places, monkeypatch):
    names = ["cores", "gpus", "max_cores", "max_gpus", "max_jobs", "max_messages"]
    for rank, path in enumerate([places.named, places.work, places.user, places.site], 3):
        path.write_text("".join(f"{name} = {rank}\n" for name in names[:rank]))
    monkeypatch.setenv("HPCFARM_CORES", "2")
    monkeypatch.setenv("HPCFARM_GPUS", "2")
    monkeypatch.setenv("HPCFARM_MAX_CORES", "")
    settings = Settings.load(cores=1, gpus=None)
    assert [getattr(settings, name) for name in names] == [1, 2, 3, 4, 5, 6]


def test_a_profile_is_chosen_by_file_variable_or_argument_and_merged_over_files(places, monkeypatch):
    places.site.write_text(PROFILES)
    places.user.write_text('[profiles.cpu]\nqueue = "long"')
    assert Settings.load() == Settings(
        profile="cpu", account="lab", scheduler="slurm", queue="long", max_jobs=20, setup="module load python"
    )
    monkeypatch.setenv("HPCFARM_PROFILE", "gpu")
    assert (Settings.load().queue, Settings.load().setup) == ("gpu", ())
    assert Settings.load(profile="cpu", queue="debug").queue == "debug"


def test_a_calls_profile_changes_its_job_but_not_the_farm(places):
    places.user.write_text(PROFILES + '[profiles.other]\nscheduler = "lsf"')
    settings = Settings.load(queue="debug")
    gpu = settings.for_profile("gpu")
    assert (gpu.queue, gpu.gpus, gpu.python, gpu.account) == ("gpu", 1, "/envs/torch/bin/python", "lab")
    assert gpu.max_jobs == 20
    assert settings.for_profile("") is settings
    with pytest.raises(ValueError, match="Did you mean 'gpu'"):
        settings.for_profile("gpus")
    with pytest.raises(ValueError, match="a farm of their own"):
        settings.for_profile("other")


def test_limits_fill_what_is_unset_in_silence(places, recwarn):
    places.site.write_text(LIMITS)
    settings = Settings.load()
    assert (settings.submit_interval, settings.idle_timeout, settings.ports) == (30, 10, "5000-5010")
    assert (settings.max_jobs, settings.allowed_jobs(10), settings.allowed_jobs(1)) == (None, 4, 1)
    assert not recwarn


def test_nothing_lifts_a_limit(places, monkeypatch):
    places.site.write_text(LIMITS)
    places.named.write_text("submit_interval = 1\n[limits]\nmax_jobs = 1000")
    monkeypatch.setenv("HPCFARM_IDLE_TIMEOUT", "1h")
    with pytest.warns(FarmWarning, match=re.escape(str(places.site))) as caught:
        settings = Settings.load(max_jobs=500, ports="5008-6000")
    assert len(caught) == 4
    assert settings == Settings(max_jobs=4, submit_interval=30, idle_timeout=10, ports="5008-5010")
    with pytest.raises(ValueError, match="outside 5000-5010"), pytest.warns(FarmWarning):
        Settings.load(ports=6000)


def test_the_login_node_adds_its_own_files_and_limits(places):
    places.user.write_text('via = "login"\nlost_after = 300\n[profiles.mine]\ngpus = 1')
    sent = Settings.load(profile="cpu", max_jobs=50, python="~/bin/python", ssh_options="-p 2").to_remote()
    places.user.write_text('via = "login"')
    places.site.write_text("lost_after = 9\n" + PROFILES + LIMITS)
    with pytest.warns(FarmWarning, match="max_jobs=50 is changed to 4"):
        there = Settings.from_remote(msgspec.msgpack.decode(msgspec.msgpack.encode(sent)))
    assert (there.via, there.ssh_options, there.python) == (None, (), str(Path.home() / "bin/python"))
    assert (there.queue, there.lost_after, there.ports) == ("short", 300, "5000-5010")
    assert there.for_profile("mine").gpus == 1
    assert there.for_profile("gpu").allowed_jobs(10) == 4


def test_a_profile_that_neither_side_has_is_refused_on_the_login_node(places):
    places.site.write_text('via = "login"')
    sent = Settings.load(profile="nowhere").to_remote()
    with pytest.raises(ValueError, match="no profile 'nowhere'"):
        Settings.from_remote(sent)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('wall_time = "1h"', "Did you mean 'walltime'"),
        ("max-jobs = 1", "Did you mean 'max_jobs'"),
        ('[profiles.a]\npartition = "x"', r"\[profiles.a\]: .*Did you mean 'queue'"),
        ("[profiles.unused]\nmemory = 4", "with its unit"),
        ("[profile.a]\ncores = 1", "Did you mean 'profiles'"),
        ("[gpu]\ncores = 1", r"\[profiles.NAME\]"),
        ("[profiles]\ncores = 1", "must be a table"),
        ('[profiles.a]\nprofile = "a"', "goes at the top"),
        ("[limits]\nmax_job = 1", "Did you mean 'max_jobs'"),
        ("memory = 4G", "line 1.*quotes"),
        ("queue = \u201cshort\u201d", "straight quotes"),
        ("version = 2", "reads version 1"),
    ],
)
def test_a_mistake_names_its_file_and_remedy(places, text, message):
    places.user.write_text(text)
    with pytest.raises(ValueError, match=f"{re.escape(str(places.user))}.*{message}"):
        Settings.load()


def test_misspelt_arguments_variables_and_profiles(places, monkeypatch):
    places.user.write_text(PROFILES)
    with pytest.raises(TypeError, match="Did you mean 'max_jobs'"):
        Settings.load(maxjobs=1)
    with pytest.raises(ValueError, match=r"Did you mean 'gpu'.*hpcfarm.toml"):
        Settings.load(profile="GPU")
    monkeypatch.setenv("HPCFARM_WALL_TIME", "1h")
    with pytest.warns(FarmWarning, match="Did you mean HPCFARM_WALLTIME"):
        Settings.load()
    monkeypatch.delenv("HPCFARM_WALL_TIME")
    monkeypatch.setenv("HPCFARM_MEMORY", "4")
    with pytest.raises(ValueError, match="HPCFARM_MEMORY='4'"):
        Settings.load()


def test_a_file_as_windows_saves_it(places):
    text = '# Zo\u00eb\r\nwalltime = 02:00:00\r\nsetup = """\r\nmodule load a\r\nmodule load b"""\r\n'
    places.work.write_bytes(text.encode("utf-8-sig"))
    assert Settings.load() == Settings(walltime="02:00:00", setup=["module load a", "module load b"])
    places.work.write_bytes(text.encode("utf-16"))
    with pytest.raises(ValueError, match="save it as UTF-8"):
        Settings.load()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("linked", [False, True])
def test_another_users_file_in_the_working_folder_is_refused(places, monkeypatch, linked):
    theirs = places.work.with_name("other.toml") if linked else places.work
    theirs.write_text("cores = 3")
    if linked:
        places.work.symlink_to(theirs)
    os.chown(theirs, 4321, -1)
    with pytest.raises(ValueError, match=r"belongs to another user \(uid 4321\)"):
        Settings.load()
    monkeypatch.setenv("HPCFARM_CONFIG_PATH", str(places.work.parent))
    assert Settings.load().cores == 3
