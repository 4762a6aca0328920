import subprocess
import sys

import pytest


@pytest.fixture
def hpcfarm(tmp_path):
    """Run the command in an empty folder, and check its exit status."""

    def run(*arguments, status=0, **options):
        argv = [sys.executable, "-m", "farmcore.cli", *map(str, arguments)]
        done = subprocess.run(argv, cwd=tmp_path, capture_output=True, errors="surrogateescape", **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run
