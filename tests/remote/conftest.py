import pytest

from tests.remote.fake_ssh import FakeSsh


@pytest.fixture
def ssh(tmp_path, monkeypatch):
    return FakeSsh(tmp_path / "login", monkeypatch)
