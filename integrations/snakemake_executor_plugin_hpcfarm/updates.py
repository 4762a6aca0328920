"""Keep the earlier version of `update()` outputs through any failure.

Snakemake on the node backs such a file up, and restores it if the job fails. The main process then finds no
backup, takes the file for corrupt and deletes it. A node that dies may also leave half a backup. So the main
process keeps a copy of its own, and makes that the backup before it hears of the failure.
"""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from snakemake.io import is_flagged


class Updates:
    """The copies for one attempt at a job."""

    def __init__(self, jobs: list[Any], persistence: Any) -> None:
        self._persistence = persistence
        outputs = [Path(file) for job in jobs for file in job.output if is_flagged(file, "update")]
        self._paths = [path for path in outputs if path.exists()]
        self._folder = Path(tempfile.mkdtemp(".update", dir=persistence.path) if self._paths else "")
        for index, path in enumerate(self._paths):
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, self._folder / str(index))

    def restore(self) -> None:
        for index, path in enumerate(self._paths):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)
            shutil.move(self._folder / str(index), path)
            self._persistence.cleanup_backup(path)
        self.discard()

    def restore_for_snakemake(self) -> None:
        """Also leave the backup that Snakemake's handling of a failed job looks for."""
        paths = self._paths
        self.restore()
        for path in paths:
            self._persistence.backup_output(path)

    def discard(self) -> None:
        if self._paths:
            self._paths = []
            shutil.rmtree(self._folder)
