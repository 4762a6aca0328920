"""The same workflows under hpcfarm and under Snakemake's reference executors must leave the same files."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.snakemake_executor.helper import (
    CLUSTER,
    LOCAL,
    LOCAL_FARM,
    copy,
    files,
    finish,
    snakemake,
    start,
    tools,
    ways,
)

pytestmark = pytest.mark.timeout(700)  # the reference executors start a Snakemake for each job

GREETING = 'a "quoted" $HOME'
PAPERMILL = shlex.quote(str(Path(__file__).with_name("steady_papermill.py")))
KINDS_ENV = {"GREETING": GREETING, "BASH_FUNC_papermill%%": f'() {{ python {PAPERMILL} "$@"; }}'}


def run(name, folder, *arguments, **options):
    log = snakemake(copy(name, folder), *arguments, **options)
    return files(folder), log


def run_kinds(folder, *arguments):
    """A service has only --latency-wait to make its output."""
    return run("kinds", folder, *arguments, "--latency-wait", "120", env=KINDS_ENV)


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    return run_kinds(tmp_path_factory.mktemp("kinds") / "local", *LOCAL)[0]


def test_every_kind_of_rule_gives_the_local_executors_files(tmp_path, every_kind):
    found, log = run_kinds(tmp_path / "farm", *LOCAL_FARM)
    assert found == every_kind
    assert found["work/ledger.txt"][1] == "earlier\n1\n2\n3\n"
    assert found["work/logs/flagged.log"][1] == "new\n" and "work/folder/stale" not in found
    assert GREETING in found["work/shell/two words.txt"][1]
    direct = {rule for rule, way in ways(log).items() if way == "shell"}
    assert direct == {"seed", "command", "other_shell", "split", "square", "flagged"}
    assert set(ways(log).values()) == {"shell", "fork"}
    assert "Nothing to be done" in snakemake(tmp_path / "farm", *LOCAL, env=KINDS_ENV)


@pytest.mark.soak
@pytest.mark.parametrize("path", ["fork", "plain"])
def test_every_kind_of_rule_on_the_slower_paths(tmp_path, every_kind, path):
    found, log = run_kinds(tmp_path / "farm", *LOCAL_FARM, "--hpcfarm-path", path)
    assert found == every_kind
    assert set(ways(log).values()) == {path}


def test_shortcuts_give_what_a_job_on_a_cluster_gives(tmp_path):
    env = {"PLACE": "login", "UNWANTED": "set"}
    common = "--default-resources", "tmpdir='$PWD/scratch/$PLACE'"
    reference = copy("traps", tmp_path / "cluster")
    finish(start(reference, *CLUSTER, *common, env=env | {"PWD": str(reference)}), reference, seconds=500)
    # With one slot, `before` and `after` meet the same warm process.
    farm = *LOCAL_FARM, "--hpcfarm-cores", "1", "--hpcfarm-env", "PLACE=node"
    found, log = run("traps", tmp_path / "farm", *farm, *common, env=env | {"PWD": str(tmp_path / "farm")})
    assert found == files(reference)
    assert found["formatted.txt"][1] == "late\n" and found["constant.txt"][1] == "node node\n"
    assert found["variables.txt"][1] == "node top onstart unset FOLDER/scratch/node\n"
    assert found["after.txt"][1] == "['made/before.txt'] a note ['after'] onstart"
    assert {rule for rule, way in ways(log).items() if way == "shell"} == {"literal_tmpdir", "variables"}


def test_failures_leave_the_local_executors_files_and_say_why(tmp_path):
    options = "--keep-going", "--latency-wait", "1"
    expected, _ = run("failures", tmp_path / "local", *LOCAL, *options, returncode=1)
    found, log = run("failures", tmp_path / "farm", *LOCAL_FARM, *options, returncode=1)
    assert found == expected
    assert found["ledger.txt"][1] == found["shelf/book"][1] == "earlier\n"
    assert found["attempts.txt"][1] == "200\n400\n600\n"
    said = dict(re.findall(r"Error in rule (\w+):\n    message: (.*?)\n    jobid", log, re.DOTALL))
    host = os.uname().nodename
    assert re.search(rf"status 3 on {host}.*\n +100\n +last words$", said["bad_status"], re.DOTALL)
    assert f"SIGKILL on {host}" in said["killed"] and "mem_mb" in said["killed"]
    assert "KeyError" in said["raises"] and "no such sample" in said["raises"]
    assert "SIGUSR1" in said["crashes"]
    assert "missing after 1 s" in said["forgets"] and "forgotten.txt" in said["forgets"]
    assert "exit status 4" in said["spoils_updates"]
    assert not list((tmp_path / "farm/.snakemake").glob("*.update"))


@pytest.fixture
def software(tmp_path):
    """Arguments and variables for real conda, environment modules and Apptainer."""
    image = tmp_path / "image"
    for name in ("bin", "dev", "etc", "proc", "sys", "tmp", "var/tmp"):
        (image / name).mkdir(parents=True)
    for path in ("/bin/bash", *re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/bash"], text=True))):
        (image / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, image / path[1:])
    (image / "bin/sh").symlink_to("bash")
    env = {
        "PATH": f"{os.environ['PATH']}:{tools()}/bin",
        "BASH_FUNC_module%%": '() { eval "$(modulecmd bash "$@")"; }',
        "MODULEPATH": "modules",
        "PYTHONPATH": f"{os.environ.get('PYTHONPATH', tmp_path)}:hidden-by-conda",
        "CONDA_OFFLINE": "true",
        "CONDA_REGISTER_ENVS": "false",
    }
    methods = "--software-deployment-method", "conda", "env-modules", "apptainer"
    places = "--conda-prefix", str(tmp_path / "envs"), "--config", f"image={image}"
    return (*methods, *places, "--apptainer-args=--no-privs"), env


def test_conda_modules_and_containers(tmp_path, software):
    arguments, env = software
    expected, _ = run("software", tmp_path / "local", *LOCAL, *arguments, env=env)
    found, log = run("software", tmp_path / "farm", *LOCAL_FARM, *arguments, env=env)
    assert found == expected
    assert found["conda/2.txt"][1].startswith("the tool \nFOLDER\n")
    assert found["activations.txt"][1] == "activated\n" * 5
    assert found["module.txt"][1] == "2.1 aligner\n"
    assert found["container.txt"][1] == "/bin/bash /bin/sh\n"
    assert ways(log)["in_conda"] == ways(log)["in_both"] == "shell"
