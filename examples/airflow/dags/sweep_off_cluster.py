"""A parameter sweep for an Airflow that reaches the cluster over SSH, through the connection `cluster`.

The task holds no worker slot while it waits, and only the peak of the curve travels back.
"""

import math

from airflow.sdk import DAG, task
from oscillator import simulated_amplitude

from airflow_provider_hpcfarm import HPCMapOperator

DAMPING = 0.2


def measure(frequency, damping):
    return simulated_amplitude(frequency, damping), frequency


def find_peak(results):
    amplitude, frequency = max(results)
    return {"amplitude": amplitude, "frequency": frequency}


@task
def check(peak):
    expected = math.sqrt(1 - 2 * DAMPING**2)
    if abs(peak["frequency"] - expected) > 0.002:
        raise ValueError(f"The peak is at {peak['frequency']}, but should be at {expected}")
    print(f"Sweep: resonance at frequency {peak['frequency']}, as expected")


with DAG("sweep_off_cluster"):
    sweep = HPCMapOperator(
        task_id="sweep",
        hpc_conn_id="cluster",
        python_callable=measure,
        items=[n / 500 for n in range(250, 750)],
        op_kwargs={"damping": DAMPING},
        reduce=find_peak,
        farm={"max_jobs": 2, "cores": 1, "walltime": "30m"},
        deferrable=True,
        retries=2,
    )
    check(sweep.output)
