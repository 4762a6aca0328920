"""Blocks that change how the tasks submitted inside them run. Other task runners ignore them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from farmcore import Resources

NEEDS: ContextVar[Resources | None] = ContextVar("hpcfarm_needs", default=None)
CHUNK_SIZE: ContextVar[int | None] = ContextVar("hpcfarm_chunk_size", default=None)


def needs(**resources: Any) -> AbstractContextManager[None]:
    """Give each task submitted in this block these `farmcore.Resources`, on top of an outer block's."""
    return holding(NEEDS, replace(NEEDS.get() or Resources(), **resources))


def chunked(size: int) -> AbstractContextManager[None]:
    """Make each `map` in this block one task run for every `size` items, instead of one for each item."""
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"chunked({size!r}) needs a whole number of items, at least 1")
    return holding(CHUNK_SIZE, size)


@contextmanager
def holding[T](variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give a context variable a value for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
