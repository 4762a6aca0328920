import tempfile
from pathlib import Path

import pytest

from tests.schedulers.sites import Site


@pytest.fixture
def site(request, _testbed, monkeypatch):
    """The scheduler that `@on` names. Without that: Slurm, for tests that bring their own commands."""
    with tempfile.TemporaryDirectory(prefix="hpcfarm-site-", ignore_cleanup_errors=True) as folder:
        Path(folder).chmod(0o755)  # HTCondor's jobs run as another user, for whom tmp_path is closed
        site = Site(getattr(request, "param", "slurm"), Path(folder), monkeypatch)
        yield site
        if hasattr(request, "param"):
            site.clean_up()
