"""Run the DAG `sweep_on_cluster` once, in a temporary Airflow that starts no daemon.

python examples/airflow/run.py                           # on local workers
HPCFARM_SCHEDULER=slurm python examples/airflow/run.py   # on a cluster
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path


def airflow(home: str, *arguments: str) -> str:
    """Run an Airflow command, out of reach of any Airflow that is set up here, and return its output."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
    variables.setdefault("HPCFARM_SCHEDULER", "local")
    variables |= {
        "AIRFLOW_HOME": home,
        "AIRFLOW__CORE__DAGS_FOLDER": str(Path(__file__).resolve().with_name("dags")),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
    }
    command = [sys.executable, "-m", "airflow", *arguments]
    done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}\n`airflow {' '.join(arguments)}` failed")
    return done.stdout


with tempfile.TemporaryDirectory() as home:
    print("Setting up a temporary Airflow...", flush=True)
    airflow(home, "db", "migrate")
    print("Running the DAG sweep_on_cluster...", flush=True)
    output = airflow(home, "dags", "test", "sweep_on_cluster")
if not (verdict := re.search(r"Sweep: .*within [\d.e+-]+", output)):
    sys.exit(f"{output}\nThe sweep was not checked")
print(verdict[0])
