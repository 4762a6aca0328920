"""A run folder: one farm's scripts, logs and record, for its owner's eyes only."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import platformdirs


def runs_root(run_dir: str | None) -> Path:
    """The folder that holds run folders, given the `run_dir` setting."""
    return Path(run_dir or platformdirs.user_state_path("hpcfarm") / "runs").absolute()


def replace_file(path: Path, content: bytes, *, sync: bool = False) -> None:
    """Write an owner-only file in one step, so that no reader and no kill meets half of it."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(draft, "wb", opener=lambda file, flags: os.open(file, flags, 0o600)) as file:
            file.write(content)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, run_dir: str | None) -> RunFolder:
        folder = cls(runs_root(run_dir) / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}")
        folder.path.mkdir(mode=0o700, parents=True)
        folder.logs.mkdir(mode=0o700)
        return folder

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def logs(self) -> Path:
        """Holds `job-N.log` for each job N, or what is nearest to that under the scheduler."""
        return self.path / "logs"

    def write(self, name: str, content: bytes) -> Path:
        """Write an owner-only file, whole or not at all."""
        replace_file(self.path / name, content)
        return self.path / name
