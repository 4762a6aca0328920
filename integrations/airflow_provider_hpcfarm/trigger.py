"""Following a run: in the task's own process, or in the triggerer."""

import asyncio
import random
from collections.abc import AsyncIterator
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_hpcfarm.hook import HPCFarmHook
from farmcore import FarmError, RunStatus


class Narrator:
    """Passes the master's log on to the task's, with each new reason for a wait."""

    def __init__(self, log: Any) -> None:
        self._log = log
        self._reason = ""

    def tell(self, status: RunStatus) -> None:
        for line in status.log.splitlines():
            self._log.info("%s", line)
        if status.is_live and status.message and status.message != self._reason:
            self._log.info("%s", status)
        self._reason = status.message


class HPCRunTrigger(BaseTrigger):
    """Fires when a run ends. It reads only statuses, and never unpickles anything from the cluster."""

    def __init__(
        self, hpc_conn_id: str | None, farm: dict[str, Any], name: str, id: str, poll_interval: float
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.hpc_conn_id, self.farm, self.name, self.id = hpc_conn_id, farm, name, id
        self.poll_interval = poll_interval
        self._hook = HPCFarmHook(hpc_conn_id, farm)

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ("hpc_conn_id", "farm", "name", "id", "poll_interval")
        return f"{__name__}.{type(self).__name__}", {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        await self._hook.aget_conn()
        event: dict[str, int | str]
        try:
            event = {"log_from": await self._follow()}
        except FarmError as error:
            event = {"error": str(error)}
        yield TriggerEvent(event)  # type: ignore[no-untyped-call]

    async def _follow(self) -> int:
        """Each poll is quick and the waiting is done here, since all triggers share a few threads."""
        narrator, pause_s, log_end = Narrator(self.log), min(2.0, self.poll_interval), 0
        with self._hook.open_run(self.name, self.id) as run:
            statuses = run.watch(interval=0)
            while (status := await asyncio.to_thread(statuses.__next__)).is_live:
                narrator.tell(status)
                log_end = status.log_end or log_end
                await asyncio.sleep(pause_s * random.uniform(0.75, 1))
                pause_s = min(pause_s * 2, self.poll_interval, status.lease_s / 4 or self.poll_interval)
        return log_end

    async def on_kill(self) -> None:
        """The task was marked or cleared. A restart of the triggerer does not come here."""
        await self._hook.aget_conn()
        await asyncio.to_thread(self._cancel)

    def _cancel(self) -> None:
        with self._hook.open_run(self.name, self.id) as run:
            run.cancel()
