"""What a job's script asks for, and that settings stay text in it."""

import re
import subprocess

import pytest
from hypothesis import given, settings, strategies

from farmcore.schedulers.scripts import quote
from tests.schedulers.sites import QUEUEING, on, request

FULL = {"cores": 4, "memory": "4GiB", "gpus": 2, "walltime": "1-01:30:01", "account": "lab"}
EXPECTED = {
    "slurm": "--cpus-per-task=4|--mem=4096M|--gres=gpu:2|--time=25:30:01|--account=lab",
    "sge": "-pe smp 4|-l mem_free=4096M|-l gpu=2|-l h_rt=25:30:01|-A lab",
    "lsf": '-n 4|-R "span[hosts=1]"|-R "rusage[mem=4096MB]"|-M 4096MB|-gpu "num=2"|-W 1531|-P lab',
    "pbs": "-l select=1:ncpus=4:mem=4096mb:ngpus=2|-l walltime=25:30:01|-A lab",
    "torque": "-l nodes=1:ppn=4:gpus=2|-l mem=4096mb|-l walltime=25:30:01|-A lab",
    "htcondor": "request_cpus = 4|request_memory = 4096MB|request_gpus = 2|accounting_group = lab",
}


@pytest.fixture
def directives(site):
    site.command("qconf", "exit 1")

    def directives(name, **settings):
        scheduler = site.scheduler(scheduler=name, **settings)
        lines = re.findall(r"^#[A-Z$]+ (.*)", scheduler.script(request(scheduler)), re.MULTILINE)
        return [line.replace(str(scheduler.folder.path), "") for line in lines]

    return directives


@pytest.mark.parametrize("name", QUEUEING)
def test_each_setting_gives_its_directive_and_an_unset_one_none(directives, name):
    bare, full = directives(name), directives(name, **FULL)
    assert not re.search(r"cpu|mem|gpu|time|select|nodes|span|exclusive", " ".join(bare))
    assert "|".join(line for line in full if line not in bare and "periodic" not in line) == EXPECTED[name]


@pytest.mark.parametrize(
    ("name", "directive", "ours"),
    [
        ("slurm", "#SBATCH --mem-per-cpu=1G", "--mem="),
        ("slurm", "--qos=x -t 10", "--time"),
        ("slurm", "--gpus-per-node=1", "--gres"),
        ("slurm", "--requeue", "--no-requeue"),
        ("slurm", "-o out.log", "--output"),
        ("sge", "-l arch=lx,h_vmem=1G", "mem_free"),
        ("sge", "#$ -pe threads 4", "smp"),
        ("lsf", '-R "rusage[mem=1000]"', "4096"),
        ("pbs", "-l select=1:ncpus=4:model=rome", "ngpus"),
        ("torque", "-l pmem=1gb", "4096"),
        ("htcondor", "RequestMemory = 100", "4096"),
    ],
)
def test_the_users_directive_replaces_ours(directives, name, directive, ours):
    before, after = directives(name, **FULL), directives(name, **FULL, directives=directive)
    assert any(ours in line for line in before)
    assert after[:-1] == [line for line in before if ours not in line]
    assert directive.endswith(after[-1])


@pytest.mark.parametrize(
    ("name", "line"),
    [("slurm", "--mem-per-cpu=1024M"), ("sge", "-l mem_free=1024M"), ("torque", "-l pmem=1024mb")],
)
def test_memory_can_be_asked_for_per_core(directives, name, line):
    assert line in directives(name, **FULL, memory_scope="core")


def test_another_generic_resource_does_not_push_the_gpus_out(directives):
    assert directives("slurm", gpus=2, directives="--gres=tmp:9")[-2:] == [
        "--gpus-per-node=2",
        "--gres=tmp:9",
    ]


@on("lsf")
@pytest.mark.parametrize(("unit", "per_task"), [("KB", False), ("MB", True), ("GB", False)])
def test_lsf_reserves_the_same_bytes_whatever_the_site_counts_in(site, unit, per_task):
    (site.cluster / "unit").write_text(unit)
    if per_task:
        (site.cluster / "reserve-per-task").touch()
    scheduler = site.scheduler(cores=4, memory="4GiB", directives="-H")
    scheduler.submit(request(scheduler))
    [job] = site.fake_jobs()
    assert (job["cores"], job["memory_bytes"], job["memory_limit"]) == (4, 4 << 30, 4 << 30)


def test_grid_engines_names_come_from_the_site(site, directives):
    site.command(
        "qconf",
        """case $* in
        -spl) echo mpi; echo threaded;;
        '-sp mpi') echo 'allocation_rule $fill_up';;
        '-sp threaded') echo 'allocation_rule $pe_slots';;
        -sprjl) echo lab;;
        -sc) printf '%s\\n' 'mem_free mf MEMORY <= YES NO 0 0' 'h_vmem h_vmem MEMORY <= YES YES 0 0' \\
            'ngpus ngpus INT <= YES JOB 0 0';;
        esac""",
    )
    assert {"-pe threaded 4", "-l h_vmem=1024M", "-l ngpus=2", "-P lab"} < set(directives("sge", **FULL))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("slurm", {"directives": "--array=1-5"}, "max_jobs sets"),
        ("slurm", {"directives": "#PBS -q x"}, "not for slurm"),
        ("htcondor", {"directives": "queue 5"}, "name or array"),
        ("htcondor", {"queue": "short"}, "put your site's in directives"),
        ("slurm", {"gpu_model": "a100:1,licence"}, "one name"),
        ("slurm", {"queue": "main\n#SBATCH --exclusive"}, "queue"),
        ("slurm", {"account": "lab --exclusive"}, "account"),
        ("slurm", {"memory": 4096}, "unit"),
    ],
)
def test_what_cannot_be_asked_for_is_refused(directives, name, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        directives(name, **settings)


@settings(max_examples=30)
@given(strategies.lists(strategies.text(strategies.characters(codec="utf-8", exclude_characters="\0"))))
def test_any_word_stays_one_word_on_one_line(words):
    line = " ".join(map(quote, ["first", *words]))
    assert "\n" not in line
    printed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"])
    assert printed.decode().split("\0")[1:-1] == words


def run_setup(site, setup, **options):
    scheduler = site.scheduler(scheduler="local", setup=setup)
    (site.path / "job.sh").write_text(scheduler.script(request(scheduler, command=("cat",))))
    return subprocess.run(["bash", "job.sh"], input="the ticket", capture_output=True, text=True, **options)


def test_a_failing_setup_line_stops_the_job_there(site):
    done = run_setup(site, ["echo one", "no-such-tool load python", "echo two"])
    assert (done.returncode, done.stdout) == (127, "one\n")
    assert "no-such-tool: command not found" in done.stderr
    assert "at: no-such-tool load python" in done.stderr


def test_setup_may_source_sloppy_files_and_cannot_eat_the_ticket(site):
    (site.path / "rc").write_text("false\nhelper() { false; true; }\n")
    done = run_setup(site, [". ./rc", "helper", "cat", "# a comment"])
    assert (done.returncode, done.stdout) == (0, "the ticket")


def test_the_module_command_is_found_where_the_batch_shell_lacks_it(site):
    (site.path / "init").mkdir()
    (site.path / "init/bash").write_text('module() { echo "loading $2"; }\n')
    done = run_setup(site, "module load python", env={"MODULESHOME": site.path, "PATH": "/usr/bin:/bin"})
    assert done.stdout == "loading python\nthe ticket"
