"""Result storage as nodes see it. What would stay on one node, where no later run finds it, is refused."""

import functools
import socket
import time
from copy import copy
from pathlib import Path
from typing import Any
from uuid import uuid4

from prefect import Task
from prefect.cache_policies import DEFAULT, NO_CACHE
from prefect.filesystems import LocalFileSystem
from prefect.locking.memory import MemoryLockManager
from prefect.results import get_result_store, should_persist_result
from prefect.settings import get_current_settings

from farmcore import TransferError

_PATIENCE_S = 3  # for a network file system to show a new file


class Markers:
    """Empty files that the flow's process leaves in its result folders, for the workers to look for."""

    def __init__(self) -> None:
        self._name = f".hpcfarm-{uuid4().hex}"
        self._made: set[Path] = set()

    def place(self, task: Task[..., Any]) -> tuple[str, ...]:
        """Mark the folders that `task` persists to. Their paths are as typed, for the worker to resolve."""
        if not _persists(task):
            return ()
        store: Any = get_result_store().update_for_task(task, _sync=True)  # type: ignore[call-arg]
        folders = [
            s for s in (store.result_storage, store.metadata_storage) if isinstance(s, LocalFileSystem)
        ]
        markers = tuple(str(Path(folder.basepath or ".", self._name)) for folder in folders)
        for path in {Path(marker).expanduser().absolute() for marker in markers} - self._made:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            self._made.add(path)
        return markers

    def remove(self) -> None:
        for path in self._made:
            path.unlink(missing_ok=True)


def _persists(task: Task[..., Any]) -> bool:
    choices = (task.persist_result, get_current_settings().tasks.default_persist_result)
    return next((choice for choice in choices if choice is not None), should_persist_result())


def without_idle_cache(task: Task[..., Any]) -> Task[..., Any]:
    """Even when it persists nothing, a task by default hashes its inputs and looks for a file by that name."""
    if task.cache_policy == DEFAULT and not _persists(task):
        task = copy(task)
        task.cache_policy = NO_CACHE
    return task


def check_locks(task: Task[..., Any]) -> None:
    if isinstance(getattr(task.cache_policy, "lock_manager", None), MemoryLockManager):
        raise ValueError(
            f"Task {task.name!r} uses a MemoryLockManager, which cannot lock across processes. "
            "Use a FileSystemLockManager on a shared folder, or a RedisLockManager."
        )


def check_marker(marker: str) -> None:
    if not Path(marker).expanduser().exists() and not _appears(marker):
        raise TransferError(
            f"This task persists its result in {Path(marker).parent}, but {socket.gethostname()} does not "
            "see the same folder as the flow. Point PREFECT_LOCAL_STORAGE_PATH or result_storage at a "
            "shared folder or a remote storage block, or set persist_result=False."
        )


@functools.cache
def _appears(marker: str) -> bool:
    path, deadline = Path(marker).expanduser(), time.monotonic() + _PATIENCE_S
    # Listing the folder, unlike asking for the file, makes an NFS client drop a cached "no such file".
    while path not in path.parent.glob(".hpcfarm-*"):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.5)
    return True
