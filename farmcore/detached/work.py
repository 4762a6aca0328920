"""The arguments of a detached run: checked here, where the caller can still be told, and then packed."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from farmcore.detached.store import RunStatus
from farmcore.errors import TransferError
from farmcore.front.inputs import Inputs
from farmcore.front.plan import check_call_options, check_callable
from farmcore.keywords import RUN_OPTIONS
from farmcore.parsers import one_of
from farmcore.runs.fingerprint import fingerprint
from farmcore.wire.failures import describe
from farmcore.wire.shipping import dumps

_DECIDE_RESULTS = (
    *("common", "seed", "slot_setup", "on_request"),
    *(name for name in RUN_OPTIONS if name not in ("on_error", "checkpoint", "if_changed")),
)


class Earlier(NamedTuple):
    """A finished run whose outcome is the input."""

    file: str
    status: RunStatus


class Work:
    def __init__(
        self,
        fn: Callable[..., Any],
        iterables: tuple[Any, ...],
        earlier: Earlier | None,
        reduce: Callable[[Any], Any] | None,
        options: dict[str, Any],
    ) -> None:
        self._fn, self._reduce, self.earlier = check_callable(fn, "fn"), reduce, earlier
        self._options = {name: list(v) if isinstance(v, Iterator) else v for name, v in options.items()}
        if reduce is not None:
            check_callable(reduce, "reduce")
        _check_options(options)
        columns = [range(earlier.status.n_calls)] if earlier else iterables
        inputs = Inputs(columns, self._options.get("rows"), self._options.get("names"))
        inputs.check(fn, options.get("common") or ())
        self._columns, self.n_calls = inputs.columns, inputs.count
        self._options["names"] = inputs.names

    def identity(self, version: object) -> dict[str, str]:
        """A hash for each thing that decides the results."""
        inputs = (self.earlier.status.id, self.earlier.status.attempt) if self.earlier else self._columns
        parts = {"code": (self._fn, self._reduce), "inputs": inputs, "version": version}
        parts |= {name: self._options.get(name) for name in _DECIDE_RESULTS}
        return {name: fingerprint(part) for name, part in parts.items()}

    def pack(self) -> bytes:
        try:
            return dumps((self._fn, self._columns, self._reduce, self._options))
        except Exception as error:
            raise TransferError(
                f"The function or its inputs, or what they refer to, cannot be pickled: {describe(error)}. "
                "Make locks, connections and open files inside the function"
            ) from error


def _check_options(options: dict[str, Any]) -> None:
    if "checkpoint" in options:
        raise ValueError("A detached run keeps its checkpoint in its own folder: leave out `checkpoint`")
    one_of("stop", "collect")(options.get("on_error", "stop"), "on_error")
    check_call_options(**{name: value for name, value in options.items() if name not in RUN_OPTIONS})
