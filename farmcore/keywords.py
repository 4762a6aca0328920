"""The options that calls take. They stand apart so that settings, too, can tell a misplaced one."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypedDict

from farmcore.resources import Resources


class CallOptionsDict(TypedDict, total=False):
    common: Mapping[str, Any] | None
    needs: Resources | None
    call_timeout: float | str | timedelta | None
    retries: int
    seed: int | str | None
    chunk_size: int | None
    label: str | None
    priority: float
    slot_setup: Callable[[], object] | None
    on_message: Callable[[Any], object] | None
    on_request: Callable[[Any], object] | None


RUN_OPTIONS = ("on_error", "rows", "names", "dtype", "until", "checkpoint", "if_changed")
"""What `run` takes beside these."""
