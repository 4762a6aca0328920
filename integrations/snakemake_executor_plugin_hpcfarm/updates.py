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
        paths = [path for path in outputs if path.exists()]
        self._folder = tempfile.mkdtemp(".update", dir=persistence.path) if paths else ""
        self._copies = {path: Path(self._folder, str(index)) for index, path in enumerate(paths)}
        self._links = {path: (path.readlink(), path.resolve()) for path in paths if path.is_symlink()}
        for path, copy in self._copies.items():
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, copy)

    def release(self, jobs: list[Any]) -> None:
        """The outputs of these are not to be restored."""
        for job in jobs:
            for file in job.output:
                self._copies.pop(Path(file), None)

    def restore(self) -> None:
        for path, copy in self._copies.items():
            link, target = self._links.get(path, (None, path))
            _remove(target)
            shutil.move(copy, target)
            if link:
                _remove(path)
                path.symlink_to(link)
            self._persistence.cleanup_backup(path)
        self.discard()

    def restore_for_snakemake(self, spared: list[Any]) -> None:
        """Also leave the backup that Snakemake looks for as it cleans up after jobs that are not spared."""
        paths = self._copies.keys() - {Path(file) for job in spared for file in job.output}
        self.restore()
        for path in paths:
            self._persistence.backup_output(path)

    def discard(self) -> None:
        folder, self._folder, self._copies = self._folder, "", {}
        if folder:
            shutil.rmtree(folder)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
