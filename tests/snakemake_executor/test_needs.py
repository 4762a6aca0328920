from dataclasses import MISSING
from pathlib import Path
from types import SimpleNamespace

import pytest
from snakemake.common.tbdstring import TBDString
from snakemake.exceptions import WorkflowError

from farmcore import Resources
from snakemake_executor_plugin_hpcfarm.needs import needs
from snakemake_executor_plugin_hpcfarm.sizing import Sizing

ANY = SimpleNamespace(cores=-1)


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        (
            {"_cores": 32, "runtime": 360, "mem_mb": 64000},
            {"cores": 32, "walltime": "360m", "memory": "64000MB"},
        ),
        ({"_cores": 0, "mem_mb": TBDString(), "tmpdir": TBDString(), "disk_mb": 50000, "tasks": 1}, {}),
        ({"_cores": 4, "mem_mb": 1000, "mem_mb_per_cpu": 500}, {"cores": 4, "memory": "2000MB"}),
        ({"_cores": 4, "cpus_per_task": 6}, {"cores": 6}),
        ({"gpu": 2, "gpu_model": "a100", "cpus_per_gpu": 3}, {"cores": 6, "gpus": 2, "gpu_model": "a100"}),
        ({"gpu_model": "'a100'"}, {"gpus": 1, "gpu_model": "a100"}),
        ({"gpu": 0, "gpu_model": "a100"}, {}),
        ({"gres": "gpu:2"}, {"gpus": 2}),
        ({"gres": "gpu:2080ti:2"}, {"gpus": 2, "gpu_model": "2080ti"}),
        ({"gres": "gpu,scratch:10G"}, {"cores": 8, "gpus": 1, "directives": "--gres=scratch:10G"}),
        ({"slurm_partition": "a,b", "slurm_account": 123}, {"queue": "a,b", "account": "123"}),
        (
            {"qos": "long", "constraint": "avx2|sse"},
            {"directives": ["--qos=long", "--constraint='avx2|sse'"]},
        ),
        ({"slurm_extra": "'--nice=5 -x n1'"}, {"directives": ["--nice=5", "-x n1"]}),
        ({"slurm_extra": "--comment 'a b'"}, {"directives": "--comment 'a b'"}),
        ({"hpcfarm_profile": "bigmem"}, {"profile": "bigmem"}),
    ],
)
def test_resources_are_honoured(resources, expected):
    assert needs({"_cores": 1} | resources, ordinary_cores=8) == Resources(**{"cores": 1} | expected)


def test_threads_are_cut_to_the_largest_job():
    assert needs({"_cores": 8}, most_cores=2).cores == 2


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("mpi", "srun", "mpirun"),
        ("tasks", 4, "one task"),
        ("tasks_per_node", 4, "one task"),
        ("tasks_per_gpu", 2, "one task"),
        ("nodes", 2, "one node"),
        ("clusters", "other", "--hpcfarm-via"),
        ("slurm_cluster", "other", "--hpcfarm-via"),
        ("gpu_manufacturer", "amd", "gpu_model"),
        ("cpus_per_task", -1, "whole number"),
        ("slurm_account", "a, b", "one account"),
        ("slurm_extra", "--gres=gpu:1", "the resource gres"),
        ("slurm_extra", "-t10", "the resource runtime"),
        ("slurm_extra", "nice", "no option"),
        ("slurm_extra", "--comment 'a", "quotation"),
        ("qos", "a\nrm -rf b", "one line"),
    ],
)
def test_the_rest_is_refused_by_name(name, value, remedy):
    with pytest.raises(ValueError, match=f"resource {name}=.*{remedy}"):
        needs({"_cores": 1, name: value})


def test_the_slurm_plugins_flags_and_resources_depend_on_the_scheduler():
    job = {"_cores": 1, "constraint": "avx2"}
    slurm = Sizing("slurm", ANY, 1, {"slurm_qos": "long", "slurm_partition_config": MISSING}, None)
    assert slurm.translate(job).directives == ("--constraint=avx2", "--qos=long")
    with pytest.raises(
        ValueError, match=r"constraint is for Slurm, but the scheduler is sge.*hpcfarm_profile"
    ):
        Sizing("sge", ANY, 1, {}, None).translate(job)
    with pytest.raises(WorkflowError, match="--slurm-partition-config"):
        Sizing("slurm", ANY, 1, {"slurm_partition_config": Path("partitions.yaml")}, None)
