"""The user's commands before and after each submit and cancel, under any scheduler."""

from collections.abc import Sequence
from typing import cast

from farmcore.errors import SubmitError
from farmcore.schedulers.base import JobRequest, Postponed, Scheduler, Unavailable
from farmcore.schedulers.commands import run_command
from farmcore.schedulers.environment import job_environment


def with_hooks(kind: type[Scheduler]) -> type[Scheduler]:
    return cast(type[Scheduler], type(kind.__name__, (_Hooks, kind), {}))


class _Hooks(Scheduler):
    """Only `before_submit` can stop anything: once jobs exist, they must be recorded and cancelled."""

    def submit(self, request: JobRequest) -> list[str]:
        if problem := self._run_hook("before_submit", []):
            raise SubmitError(problem)
        try:
            ids = super().submit(request)  # type: ignore[safe-super]
        except Postponed as pause:
            self._notify("after_submit", pause.ids)
            raise
        self._notify("after_submit", ids)
        return ids

    def cancel(self, ids: Sequence[str]) -> None:
        self._notify("before_cancel", ids)
        super().cancel(ids)  # type: ignore[safe-super]
        self._notify("after_cancel", ids)

    def _notify(self, hook: str, ids: Sequence[str]) -> None:
        if ids and (problem := self._run_hook(hook, ids)):
            self.warn(problem)

    def _run_hook(self, hook: str, ids: Sequence[str]) -> str:
        """What went wrong, if anything."""
        if not (argv := getattr(self.settings, hook)):
            return ""
        env = job_environment() | {
            "FARMCORE_JOB_NAME": self.job_name,
            "FARMCORE_FOLDER": str(self.folder.path),
        }
        try:
            run_command(argv, stdin="".join(f"{job_id}\n" for job_id in ids), env=env).checked()
        except Unavailable as error:
            return f"The {hook} hook failed: {error}"
        return ""
