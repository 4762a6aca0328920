"""A flow for a deployment. The scheduler comes from the job's variables."""

import os
import time

import sibling
from prefect import flow, get_run_logger, runtime, task

from prefect_hpcfarm import HPCTaskRunner


@task
def nap(x, seconds):
    get_run_logger().info(f"{runtime.deployment.name} has {x} in job {os.getenv('SLURM_JOB_ID')}")
    time.sleep(seconds)


@flow(task_runner=HPCTaskRunner(max_jobs=1, cores=1))
def deployed(seconds: float):
    nap.map(sibling.scaled.map([1, 2]), seconds).result()
