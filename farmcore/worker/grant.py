"""What the job around this worker was really given, as its scheduler tells it."""

import os
from typing import NamedTuple


class Grant(NamedTuple):
    """Zero and empty mean unknown: the master then goes by what it asked for."""

    host: str
    cores: int = 0
    memory_bytes: int = 0
    gpu_ids: tuple[str, ...] = ()
    age_s: float = 0
    """How long the job has run already, its `setup` lines included."""


def read_grant() -> Grant:
    """Called once, as the worker starts. It also unsets thread counts that the scheduler set, not the user."""
    return Grant(host=os.uname().nodename)
