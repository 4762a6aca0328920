import os
from types import SimpleNamespace

import pytest


@pytest.fixture
def places(tmp_path, monkeypatch):
    """The four places of hpcfarm.toml, all empty, with no HPCFARM_* setting in the environment."""
    for name in [name for name in os.environ if name.startswith("HPCFARM_")]:
        monkeypatch.delenv(name)
    folders = {"named": "named", "work": "work", "user": "user/hpcfarm", "site": "site/hpcfarm"}
    for folder in folders.values():
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setenv("HPCFARM_CONFIG_PATH", str(tmp_path / "named"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "site"))
    monkeypatch.chdir(tmp_path / "work")
    return SimpleNamespace(**{name: tmp_path / folder / "hpcfarm.toml" for name, folder in folders.items()})
