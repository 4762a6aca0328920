import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("n_calls", "n_faults"),
    [(80_000, 12), pytest.param(1_000_000, 200, marks=[pytest.mark.soak, pytest.mark.timeout(1200)])],
)
def test_results_equal_the_serial_ones_through_kills_freezes_and_link_cuts(tmp_path, n_calls, n_faults):
    if os.geteuid() and not os.environ.get("CI"):
        pytest.skip("network namespaces need root")
    command = [
        "unshare",
        "-n",
        sys.executable,
        "-m",
        "tests.farm.chaos",
        str(n_calls),
        str(n_faults),
        tmp_path,
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr[-5000:]
    assert int(done.stdout.split()[0]) == n_faults
