import os
import time

import pytest

from farmcore.worker.grant import read_grant, usable

GB = 1 << 30
IN_SLURM = "SLURM_JOB_ID=7 SLURM_CPUS_ON_NODE=8 SLURM_MEM_PER_NODE=8192 CUDA_VISIBLE_DEVICES=2,3,4,5"


@pytest.fixture
def given(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ad").write_text('Cpus = 3\nTotalCpus = 64\nMemory = 2048\nGPUs = 1\nName = "slot1"\n')
    (tmp_path / "gpus").write_text("node1-gpu1\nnode1-gpu3\n")

    def given(text):
        pairs = (word.replace("+", " ").split("=") for word in text.split())
        monkeypatch.setattr(os, "environ", dict(pairs))

    return given


@pytest.mark.parametrize(
    ("scheduler", "variables", "cores", "memory", "gpus"),
    [
        ("slurm", IN_SLURM, 8, 8, "2345"),
        ("slurm", "SLURM_CPUS_ON_NODE=2 SLURM_CPUS_PER_TASK=1 SLURM_MEM_PER_CPU=1024", 1, 2, ""),
        ("slurm", "SLURM_CPUS_ON_NODE=1 CUDA_VISIBLE_DEVICES=NoDevFiles", 1, 0, ""),
        ("sge", "NSLOTS=4 SGE_HGR_gpu=0+1 SLURM_CPUS_ON_NODE=9", 4, 0, "01"),
        ("lsf", "LSB_MCPU_HOSTS=a+4+b+2+ LSB_DJOB_NUMPROC=6", 4, 0, ""),
        ("pbs", "NCPUS=5", 5, 0, ""),
        ("torque", "PBS_NUM_PPN=6 PBS_GPUFILE=gpus", 6, 0, "13"),
        ("htcondor", "_CONDOR_MACHINE_AD=ad CUDA_VISIBLE_DEVICES=7", 3, 2, "7"),
        ("local", f"{IN_SLURM} FARMCORE_CORES=2 FARMCORE_GPUS=", 2, 0, ""),
        ("script", IN_SLURM, 8, 8, "2345"),
        ("mpi", f"{IN_SLURM} OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2", 4, 4, "35"),
        ("mpi", f"{IN_SLURM} SLURM_STEP_TASKS_PER_NODE=2(x2),4 SLURM_NODEID=2 SLURM_LOCALID=3", 2, 2, "5"),
        ("", IN_SLURM, 8, 8, "2345"),
        ("", f"{IN_SLURM} PMI_RANK=0 MPI_LOCALNRANKS=8", 1, 1, "2"),
    ],
)
def test_a_worker_takes_what_its_own_scheduler_gave(given, scheduler, variables, cores, memory, gpus):
    given(f"FARMCORE_SCHEDULER={scheduler} {variables}")
    assert read_grant()[1:4] == (cores, memory * GB, tuple(gpus))
    assert not [name for name in os.environ if name.startswith(("FARMCORE_", "OMPI_", "PMI_"))]


def test_a_pool_host_is_shared_out_and_keeps_the_name_that_the_user_gave(given):
    started = int(time.time()) - 100
    given(
        f"FARMCORE_SCHEDULER=ssh FARMCORE_HOST=me@a FARMCORE_SHARE=1/2/1 "
        f"FARMCORE_STARTED={started} CUDA_VISIBLE_DEVICES=0,1"
    )
    grant = read_grant()
    assert grant[:4] == ("me@a", max(1, usable().cores // 2), usable().memory_bytes // 2, ("1",))
    assert 100 <= grant.age_s < 400


def test_only_the_schedulers_own_thread_counts_are_unset(given):
    given("_CONDOR_MACHINE_AD=ad OMP_NUM_THREADS=3 MKL_NUM_THREADS=2")
    read_grant()
    assert os.environ == {"_CONDOR_MACHINE_AD": "ad", "MKL_NUM_THREADS": "2"}


def test_a_process_inside_a_job_may_use_only_the_job(given):
    given("SLURM_JOB_ID=7 SLURM_CPUS_ON_NODE=1 SLURM_MEM_PER_NODE=100")
    assert usable()[1:4] == (1, 100 << 20, ())
