import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.detached.cluster import wait_until_nothing_is_left

EXAMPLE = Path(__file__).parents[2] / "examples" / "airflow" / "run.py"


@pytest.mark.testbed("slurm")
def test_the_sweep_is_checked_on_slurm(tmp_path):
    """`.ci/wheel` runs it on local workers."""
    variables = os.environ | {"HPCFARM_RUN_DIR": str(tmp_path), "HPCFARM_SCHEDULER": "slurm"}
    output = subprocess.check_output([sys.executable, EXAMPLE], env=variables, cwd=tmp_path, text=True)
    assert "2,000 simulated amplitudes match" in output
    assert list(tmp_path.glob("2*/*.sh"))
    wait_until_nothing_is_left(tmp_path)
