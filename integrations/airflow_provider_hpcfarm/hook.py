"""The connection to a cluster."""

import contextlib
import shlex
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from airflow.sdk import BaseHook, Connection

from airflow_provider_hpcfarm import credentials
from airflow_provider_hpcfarm.provider import OWN_FIELDS
from farmcore import DetachedRun, FarmError


class HPCFarmHook(BaseHook):
    """Reaches detached runs, with the settings of a connection overlaid by those of `farm`.

    Without a connection, or with one that has no host, the runs are on this host.
    """

    conn_name_attr = "hpc_conn_id"
    default_conn_name = "hpcfarm_default"
    conn_type = "hpcfarm"
    hook_name = "hpcfarm"

    def __init__(self, hpc_conn_id: str | None = None, farm: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.hpc_conn_id = hpc_conn_id
        self.farm = {name: value for name, value in (farm or {}).items() if value is not None}
        self._connection: Connection | None = None

    def get_conn(self) -> Connection | None:
        if self.hpc_conn_id and not self._connection:
            self._connection = self.get_connection(self.hpc_conn_id)
        return self._connection

    async def aget_conn(self) -> None:
        """Look the connection up without blocking, as a trigger must before it uses this hook."""
        if self.hpc_conn_id:
            self._connection = await self.aget_connection(self.hpc_conn_id)

    def _extra(self) -> dict[str, Any]:
        """A form saves the fields that were left empty too."""
        connection = self.get_conn()
        extra = connection.extra_dejson if connection else {}
        return {name: value for name, value in extra.items() if value not in (None, "")}

    @contextlib.contextmanager
    def open_run(self, name: str, id: str = "") -> Iterator[DetachedRun]:
        """The run of this name, whether or not it exists yet. It is usable until the block ends."""
        settings = {key: value for key, value in self._extra().items() if key not in OWN_FIELDS} | self.farm
        with contextlib.ExitStack() as stack:
            if (connection := self.get_conn()) and connection.host:
                given = settings.get("ssh_options", ())
                settings["ssh_options"] = [
                    *(shlex.split(given) if isinstance(given, str) else given),
                    *credentials.ssh_options(connection, stack.enter_context(credentials.private_folder())),
                ]
                settings.setdefault("via", "@".join(filter(None, [connection.login, connection.host])))
            yield DetachedRun(name, id=id, **settings)

    def link(self, run: DetachedRun, folder: str) -> str:
        """Where a person can look at a run's folder."""
        via = (run.settings.via or "").removeprefix("ssh://")
        port = getattr(self.get_conn(), "port", None)
        default = f"sftp://{via}{f':{port}' if port else ''}{{folder}}" if via else "file://{folder}"
        template: str = self._extra().get("link", default)
        return template.replace("{host}", via.rpartition("@")[2]).replace("{folder}", quote(folder))

    def test_connection(self) -> tuple[bool, str]:
        """Check the settings, the login, and the Python and hpcfarm on the other side. No job is queued."""
        try:
            with self.open_run("connection-test") as run:
                run.status()
        except (FarmError, ValueError, TypeError) as error:
            return False, str(error)
        return True, f"hpcfarm answers on {run.settings.via or 'this host'}"
