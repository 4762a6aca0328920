"""The object that users hold."""

import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from functools import partial
from types import TracebackType
from typing import Any, Self

from farmcore.events import Event, Status
from farmcore.front.desk import Desk
from farmcore.front.plan import check_call_options, size_job
from farmcore.options import Options
from farmcore.resources import Resources, Shape
from farmcore.schedulers import resolve_name
from farmcore.settings import Settings


class Farm(Options, Executor):
    """A few scheduler jobs with warm workers in them. No job starts before there is work."""

    def __init__(self, settings: Settings | None = None, /, **arguments: Any) -> None:
        """Takes the settings by name, or one `Settings` that is already loaded."""
        if settings is not None and (arguments or not isinstance(settings, Settings)):
            raise TypeError('Give settings by name, as in Farm(scheduler="slurm"), or one Settings alone')
        self.settings = settings or Settings.load(**arguments)
        if not self.settings.via:
            resolve_name(self.settings)
        super().__init__(desk := Desk(self.settings))
        if self.settings.progress:
            from farmcore.progress import Progress

            self.subscribe(Progress())
        weakref.finalize(self, desk.post, partial(desk.shutdown, wait=False)).atexit = False

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As `Executor.shutdown`. Once the work is done, every job is cancelled."""
        self._desk.shutdown(wait=wait, cancel_futures=cancel_futures)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.shutdown()
        else:
            self._desk.stop(grace=not isinstance(error, Exception) and not hasattr(error, "results"))

    def cancel(self) -> None:
        """Kill every call and cancel every job, now. The farm can be used again afterwards."""
        self._desk.cancel()

    def subscribe(self, callback: Callable[[Event], object]) -> Callable[[], None]:
        """Have `callback` get the farm's events, on the front end's thread. Returns how to stop that."""
        return self._desk.bulletin.subscribe(callback)

    def status(self) -> Status:
        """The calls as of now; the jobs and workers as of the last second."""
        return self._desk.bulletin.status()

    def largest(self) -> Shape:
        """The most cores, memory and GPUs that one job can have; -1 where the scheduler has the last word."""
        return self._desk.ready().largest

    def check(self, needs: Resources) -> None:
        """Raise the `ValueError` or `SubmitError` that a call with these needs is sure to meet. Queues nothing."""
        desk, ready = self._desk, self._desk.ready()
        call, job, is_special = size_job(check_call_options(needs=needs)["needs"], desk.settings, ready)
        if ready.scheduler != "serial":
            desk.check_job(job, job.cut_to([call] if is_special else [call, job]))

    def on_hosts[T](
        self,
        fn: Callable[..., T],
        /,
        *args: Any,
        hosts: Iterable[str] | None = None,
        parallel: bool = True,
        **kwargs: Any,
    ) -> dict[str, T]:
        """Call `fn` once on each host, whatever its load: all at once, or one after another."""
        known = list(dict.fromkeys([*self._desk.ready().hosts, *self._desk.bulletin.hosts()]))
        chosen = known if hosts is None else list(dict.fromkeys([hosts] if isinstance(hosts, str) else hosts))
        if unknown := [host for host in chosen if host not in known]:
            raise ValueError(
                f"{unknown[0]!r} is not one of this farm's hosts: {', '.join(known) or 'it has none yet'}"
            )
        if hosts is None and not known:
            raise ValueError(
                "The farm has no hosts yet: its scheduler names them only as jobs start, so run work first"
            )
        futures = ((host, self._on_host(host).submit(fn, *args, **kwargs)) for host in chosen)
        results = {}
        for host, future in list(futures) if parallel else futures:
            if error := future.exception():
                error.add_note(f"On host {host}.")
                raise error
            results[host] = future.result()
        return results

    def _on_host(self, host: str) -> Options:
        options = self.options(retries=0)
        options._key = options._plan = options._plan._replace(needs=Shape(host=host))
        return options

    def __repr__(self) -> str:
        return f"<Farm {self.status().scheduler or self.settings.scheduler}: {self.status()}>"

    def _repr_html_(self) -> str:
        from farmcore.display import status_html

        return status_html(self.status())
