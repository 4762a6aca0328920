"""What the commands that look at runs share."""

import functools
from collections.abc import Callable
from typing import Any

from farmcore.cli.flags import setting_flags
from farmcore.runs.folder import runs_root
from farmcore.settings import Settings


def root_option(function: Callable[..., None]) -> Callable[..., None]:
    """Give a command `root`: the folder of run folders, found as a farm would find it."""

    @setting_flags("run_dir", "profile")
    @functools.wraps(function)
    def with_root(settings: dict[str, str], **arguments: Any) -> None:
        function(root=runs_root(Settings.load(**settings).run_dir), **arguments)

    return with_root
