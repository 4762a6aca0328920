import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

TESTBED = Path(__file__).with_name("testbed")
collect_ignore = ["airflow_provider"] if sys.version_info >= (3, 15) else []  # which has no Airflow yet

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
# Hypothesis mixes in the constants of whichever modules are loaded, so examples would depend on earlier tests.
providers._get_local_constants = providers.Constants

# A shell ignores SIGINT for what it starts in the background, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.update(DO_NOT_TRACK="1", PREFECT_SERVER_ANALYTICS_ENABLED="false")


@pytest.fixture(autouse=True, scope="session")
def _private_home(tmp_path_factory):
    """Keep run folders out of, and configuration from, the home of whoever runs the tests."""
    home = tmp_path_factory.mktemp("home")
    os.environ.update(XDG_STATE_HOME=str(home / "state"), XDG_CONFIG_HOME=str(home / "config"))
    os.environ["HPCFARM_ADDRESS"] = "127.0.0.1"


@functools.cache
def _testbed_variables(name):
    """The variables that lead to a testbed scheduler, or None if it is down."""
    if subprocess.run([TESTBED, "status", name], capture_output=True).returncode:
        return None
    script = 'eval "$("$0" env "$1")"; env -0'
    output = subprocess.check_output(["bash", "-c", script, TESTBED, name], text=True)
    variables = dict(item.split("=", 1) for item in output.split("\0") if item)
    return {key: value for key, value in variables.items() if os.environ.get(key) != value}


def pytest_runtest_setup(item):
    for marker in item.iter_markers("testbed"):
        for name in marker.args:
            if _testbed_variables(name) is None:
                report = pytest.fail if os.environ.get("CI") else pytest.skip
                report(f"{name} is down: run `sudo tests/testbed up {name}`")


@pytest.fixture(autouse=True)
def _testbed(request, monkeypatch):
    for marker in request.node.iter_markers("testbed"):
        for name in marker.args:
            for key, value in _testbed_variables(name).items():
                monkeypatch.setenv(key, value)
