"""A parameter sweep for an Airflow whose workers can submit jobs themselves."""

from airflow.sdk import dag, task
from oscillator import exact_amplitude, simulated_amplitude

from airflow_provider_hpcfarm import read_results


@task
def grid():
    return [{"frequency": n / 200, "damping": d} for d in (0.2, 0.3, 0.5, 0.8) for n in range(50, 550)]


@task.hpc_map(farm={"max_jobs": 2, "cores": 1})
def simulate(point):
    return simulated_amplitude(**point)


@task
def check(points, amplitudes):
    pairs = zip(points, read_results(amplitudes), strict=True)
    worst = max(abs(amplitude / exact_amplitude(**point) - 1) for point, amplitude in pairs)
    if worst > 1e-4:
        raise ValueError(f"A simulation is off by {worst:.1e}")
    print(f"Sweep: {len(points):,} simulated amplitudes match the resonance curve within {worst:.1e}")


@dag
def sweep_on_cluster():
    points = grid()
    check(points, simulate(points))


sweep_on_cluster()
