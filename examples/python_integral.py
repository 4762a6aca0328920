"""Measure the volume of the unit ball in 2 to 8 dimensions by Monte Carlo, and check it against the formula.

python examples/python_integral.py                            # on this machine, if it has no scheduler
HPCFARM_SCHEDULER=slurm python examples/python_integral.py    # on a cluster
"""

import math
import random
import statistics
import sys

from farmcore import Farm

DIMENSIONS, N_BATCHES = range(2, 9), 200


def volume(dimension: int, n_points: int) -> float:
    """One batch's estimate. `seed=` gives each call its own stream of `random`."""
    points = ([random.random() for _ in range(dimension)] for _ in range(n_points))
    return 2**dimension * sum(math.hypot(*point) < 1 for point in points) / n_points


batches = [dimension for dimension in DIMENSIONS for _ in range(N_BATCHES)]
with Farm(max_jobs=2) as farm:
    results = farm.run(volume, batches, common={"n_points": 1000}, seed=1)

for dimension in DIMENSIONS:
    estimates = [result for batch, result in zip(batches, results, strict=True) if batch == dimension]
    mean, error = statistics.mean(estimates), statistics.stdev(estimates) / math.sqrt(N_BATCHES)
    exact = math.pi ** (dimension / 2) / math.gamma(dimension / 2 + 1)
    print(f"{dimension} dimensions: {mean:.3f} +- {error:.3f}, exactly {exact:.3f}")
    if abs(mean - exact) > 4 * error:
        sys.exit("That is more than four standard errors from the formula.")
print(f"Python: {len(results):,} batches agree with the formula in every dimension.")
