import atexit
import os
import shutil
import tempfile

import pytest

pytest.register_assert_rewrite("tests.airflow_provider.scenarios", "tests.airflow_provider.server")

# Importing Airflow reads, and writes to, its home.
os.environ["AIRFLOW_HOME"] = tempfile.mkdtemp(prefix="airflow-home-")
atexit.register(shutil.rmtree, os.environ["AIRFLOW_HOME"], ignore_errors=True)

collect_ignore = ["dags"]
