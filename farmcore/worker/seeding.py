"""Random streams that depend on the seed, the call's index and its round, and on nothing else."""

import functools
import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def entropy(seed: str, index: int, round: int, purpose: str) -> bytes:
    return hashlib.blake2b(f"{seed}/{index}/{round}/{purpose}".encode(), digest_size=32).digest()


@functools.cache
def _numpy_random() -> Any:
    """Imported even if no call has done so yet, since one that does must find it seeded."""
    return import_module("numpy.random") if find_spec("numpy") else None


def seed_shared_generators(seed: str, index: int, round: int) -> None:
    """Seed the generators behind the functions of `random` and `numpy.random`."""
    data = entropy(seed, index, round, "shared")
    random.seed(int.from_bytes(data[:16]))
    if numpy_random := _numpy_random():
        # 128 bits: with NumPy's usual 32, two of 100,000 calls would likely share a stream.
        numpy_random.seed(memoryview(data)[16:].cast("I").tolist())


@contextmanager
def shared_generators_restored() -> Iterator[None]:
    """So that unseeded calls, and under `serial` the user, do not go on in a seeded call's stream."""
    numpy_random = _numpy_random()
    state, numpy_state = random.getstate(), numpy_random and numpy_random.get_state(legacy=False)
    try:
        yield
    finally:
        random.setstate(state)
        if numpy_random:
            numpy_random.set_state(numpy_state)
