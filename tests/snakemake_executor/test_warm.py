"""A forked job must not be able to tell that the Snakefile was parsed before."""

import os
import shutil
import subprocess

import pytest

from snakemake_executor_plugin_hpcfarm import node
from snakemake_executor_plugin_hpcfarm.node.conda import activation
from snakemake_executor_plugin_hpcfarm.tasks import CondaEnv, Fork, Plain, Shell, Task
from snakemake_executor_plugin_hpcfarm.variables import Changes
from tests.snakemake_executor.helper import ARGV, tools
from tests.support import wait_until


def test_a_plain_snakefile_is_parsed_once_and_jobs_share_no_state(run_jobs, tmp_path):
    (tmp_path / "own.py").write_text("seen = []")
    (tmp_path / "samples.tsv").write_text("name\na\n")
    top = "import own, pandas, time, zmq\nTABLE = pandas.read_csv('samples.tsv')"
    assert run_jobs(top, "own.seen.append(1) or own.seen + list(TABLE.name)") == (["[1, 'a']"] * 3, 1)


@pytest.mark.parametrize(
    ("top", "expected"),
    [
        ("X = len(glob_wildcards('said/{n}').n)", ["0", "1", "2"]),
        ("X = Path('said/1').exists()", ["False", "False", "True"]),
        ("X = os.access('said/1', os.R_OK)", ["False", "False", "True"]),
        ("from ctypes import CDLL as C; X = C(None).access(b'said/1', 0)", ["-1", "-1", "0"]),
        ("X = open('note').read()", ["", "+", "++"]),
        ("import subprocess; X = subprocess.getoutput('cat note')", ["", "+", "++"]),
    ],
)
def test_what_the_top_level_reads_is_current(run_jobs, tmp_path, top, expected):
    note = tmp_path / "note"
    note.touch()
    assert run_jobs(top, "X", lambda: note.write_text(note.read_text() + "+"))[0] == expected


@pytest.mark.parametrize("top", ["import zmq.backend as z; z.has('ipc')", "from psutil import *"])
def test_a_parse_that_uses_a_compiled_library_is_not_shared(run_jobs, top):
    assert run_jobs(top, "1")[1] == 3


@pytest.mark.parametrize(
    ("top", "said", "remark"),
    [
        ("os.environ['PATH'] += ':tools'", "login", ""),
        ("config['host'] = 'node'", "node", "another command"),
        ("shell.prefix('set -euo pipefail; echo node >> out; ')", "node login", "another command"),
        ("os.environ['HOST'] = 'node'", "login node", "$HOST another value"),
    ],
)
def test_a_command_runs_directly_only_if_the_node_renders_the_same(slot, tmp_path, top, said, remark):
    rule = "rule say:\n output: 'out'\n shell: 'echo {config[host]} $HOST >> {output}'"
    (tmp_path / "Snakefile").write_text(f"config['host'] = 'login'\n{top}\n{rule}")
    command = "set -euo pipefail;  echo login $HOST >> out"
    shell = Shell(command, shutil.which("bash"), str(tmp_path), 1, "", None, {"out": False})
    fork = Fork((*ARGV, "--force", "--directory", str(tmp_path)), 1, [("say", {})], 1, None, [], [], shell)
    changes = Changes({"PATH": f"{os.environ['PATH']}:tools", "HOST": ""}, {})
    for _ in range(2):
        outcome = slot.submit(node.run, Task(fork, str(tmp_path), changes, [], [], 1, "")).result()
        assert (tmp_path / "out").read_text().split() == said.split()
        assert outcome.is_direct == (not remark) and remark in outcome.remark


@pytest.mark.parametrize(
    ("top", "said", "n_distinct"),
    [
        ("import random; random.seed(1)", "random.random()", 1),
        ("import numpy; numpy.random.seed(1)", "numpy.random.rand()", 1),
        ("import numpy; rng = numpy.random.default_rng()", "rng.random()", 3),
        ("import pandas, numpy", "numpy.random.rand()", 3),
        ("import uuid; NAME = uuid.uuid4()", "NAME", 3),
        ("HANDLE = open('Snakefile', 'rb', buffering=0)", "HANDLE.read(9)", 1),
        (
            "from concurrent.futures import ThreadPoolExecutor as Pool; pool = Pool(1); pool.submit(int)",
            "pool.submit(int).result(30)",
            1,
        ),
    ],
)
def test_random_state_handles_and_threads_are_each_jobs_own(run_jobs, top, said, n_distinct):
    assert len(set(run_jobs(top, said)[0])) == n_distinct


def test_a_job_waits_for_inputs_that_its_node_does_not_see_yet(slot, tmp_path):
    late = tmp_path / "folder/late"
    task = Task(Plain(f"cat {late}"), str(tmp_path), Changes({}, {}), [str(late)], [], 0.2, "")
    with pytest.raises(FileNotFoundError, match=r"cannot see .*late after 0.2 s.*--latency-wait"):
        slot.submit(node.run, task).result()
    future = slot.submit(node.run, task._replace(latency_s=200))
    wait_until(lambda: slot.status().n_running)
    late.parent.mkdir()
    late.touch()
    assert future.result().returncode == 0


def test_conda_is_started_again_only_if_its_answer_could_differ():
    conda = CondaEnv(str(tools()), str(tools()), ".", ())
    code = activation(conda, "/bin/bash", {})
    for path, asks in (os.environ["PATH"], False), (f"/other:{os.environ['PATH']}", True):
        command = ["/bin/bash", "-xc", f"{code}; echo $CONDA_PREFIX"]
        run = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)
        assert run.stdout == f"{tools()}\n"
        assert ("shell.posix" in run.stderr) == asks
