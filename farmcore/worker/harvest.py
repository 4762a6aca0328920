"""The results of a tight loop, which leave the slot together.

A later call may change what an earlier one returned, as with a reused buffer. So only what cannot change is kept
as it is; a flat container, record or array is copied, and anything else is pickled at once. What is kept or copied
is sure to load on the front end, so it can share one pickle.
"""

import pickle
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from farmcore.wire.columns import compact, compact_numbers, fixed_types, is_record, load_at
from farmcore.wire.frames import LARGE
from farmcore.wire.messages import Buffer
from farmcore.wire.outcomes import ERROR, VALUES, Entry, entry
from farmcore.wire.pickling import File, Packer, is_from_home
from farmcore.wire.standins import Loads


class _BuiltIns(pickle.Pickler):
    """Several times quicker than `Packer` on a small object, and what it makes is sure to load."""

    def __init__(self) -> None:
        self._file = File()
        super().__init__(self._file, 5)

    def reducer_override(self, obj: object) -> NoReturn:
        raise TypeError

    def pickled(self, value: object) -> bytes | None:
        try:
            self.dump(value)
            return self._file.pop() if len(self._file) == 1 else None
        except Exception:
            return None
        finally:
            self.clear_memo()
            self._file.clear()


class Harvest:
    def __init__(
        self,
        first: int,
        pack_value: Callable[[int, object], Entry],
        pack_error: Callable[[BaseException], bytes],
    ) -> None:
        self._first, self._pack_value, self._pack_error = first, pack_value, pack_error
        self._fixed = fixed_types()
        self.values: list[Any] = []
        self.n_failed = 0
        self._packed: list[bytes] = []
        self._built_ins = _BuiltIns()
        self._pickled: list[int] = []
        """The places in `values` that hold a pickle of built-in objects."""
        self._keepers: dict[type, Callable[[Any], None]] = {}
        """For each type that has come, but for the usual one if that is fixed."""
        self._usual: type = object

    @property
    def position(self) -> int:
        """That of the call that is running."""
        return self._first + len(self.values)

    def gather(
        self,
        call: Callable[[Any], Any],
        strides: Iterable[Iterable[Any]],
        usual: type,
        *,
        stop_on_error: bool,
    ) -> None:
        """The tight loop. `usual` is the type of result to expect."""
        self._usual = usual
        values, keepers, quick = self.values, self._keepers, usual if usual in self._fixed else None
        for stride in strides:
            for item in stride:
                try:
                    if type(value := call(item)) is quick:
                        values.append(value)
                        continue
                    (keepers.get(type(value)) or self._choose_keeper(type(value)))(value)
                except BaseException as error:
                    self._add_packed(entry(ERROR, self.position, [self._pack_error(error)]))
                if stop_on_error and self.n_failed:
                    return

    def _choose_keeper(self, kind: type) -> Callable[[Any], None]:
        keeper: Callable[[Any], None] = self._pack
        if kind in self._fixed:
            keeper = self.values.append
        elif kind is tuple or kind is list:
            keeper = self._keep_sequence
        elif kind is dict:
            keeper = self._keep_dict
        elif kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            keeper = self._keep_array
        elif is_record(kind) and is_from_home(kind):
            keeper = self._keep_sequence if issubclass(kind, tuple) else self._keep_object
        return self._keepers.setdefault(kind, keeper)

    def _keep_sequence(self, value: Any) -> None:
        for part in value:  # in these, a plain loop is several times quicker than `all` or a set
            if type(part) not in self._fixed:
                return self._switch(value, self._keep_nested)
        self.values.append(value.copy() if type(value) is list else value)

    def _keep_dict(self, value: dict[Any, Any]) -> None:
        fixed = self._fixed
        for key, part in value.items():
            if type(part) not in fixed or type(key) not in fixed:
                return self._switch(value, self._keep_nested)
        self.values.append(value.copy())

    def _keep_nested(self, value: Any) -> None:
        if (data := self._built_ins.pickled(value)) is None:
            return self._switch(value, self._pack)
        self._pickled.append(len(self.values))
        self.values.append(data)

    def _switch(self, value: Any, keeper: Callable[[Any], None]) -> None:
        """The rest of its type are likely to be like it."""
        self._keepers[type(value)] = keeper
        keeper(value)

    def _keep_array(self, value: Any) -> None:
        if value.dtype.type not in self._fixed or value.nbytes >= LARGE or not value.flags.writeable:
            return self._pack(value)
        self.values.append(value.copy("A"))

    def _keep_object(self, value: Any) -> None:
        for part in (fields := value.__dict__).values():
            if type(part) not in self._fixed:
                return self._pack(value)
        (copy := object.__new__(type(value))).__dict__.update(fields)
        self.values.append(copy)

    def _pack(self, value: Any) -> None:
        self._add_packed(self._pack_value(self.position, value))

    def _add_packed(self, packed: Entry) -> None:
        self.n_failed += packed[0] == ERROR
        self._packed.append(b"".join(packed[1]))
        self.values.append(None)

    def parts(self, packer: Packer) -> list[Buffer]:
        are_numbers = self._usual in (int, float) and not self._keepers and not self._packed
        self._keepers.clear()  # they refer to this object, so its values would wait for the collector
        column = (compact_numbers if are_numbers else compact)(self.values)
        if self._pickled:
            column = Loads(load_at, column, self._pickled)
        return [*entry(VALUES, self._first, packer.pack(column))[1], b"".join(self._packed)]
