"""What `Farm.run` returns."""

import enum
import functools
import reprlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from farmcore.summary import Summary


class _NotRun(enum.Enum):
    NOT_RUN = "NOT_RUN"

    def __repr__(self) -> str:
        return "NOT_RUN"

    __str__ = __repr__


NOT_RUN = _NotRun.NOT_RUN
"""Stands in the place of a call that never ran, or never finished."""


class Results(Sequence[Any]):
    """Results in input order. A failed call's place holds its exception; in a typed array it is masked."""

    def __init__(
        self,
        values: Any,
        errors: dict[int, BaseException],
        summary: Summary,
        names: Sequence[Hashable] | None = None,
    ) -> None:
        self.values = values
        """A list, or with `dtype=` a NumPy masked array."""
        self.errors = errors
        self.summary = summary
        self.names = names

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[Any]:
        values: Sequence[Any] = self.values
        return iter(values)

    def __getitem__(self, key: Any) -> Any:
        """By position or slice, or by any name that is not a number."""
        return self.values[key] if isinstance(key, slice) or hasattr(key, "__index__") else self.named(key)

    def named(self, name: Hashable) -> Any:
        return self.values[self._places[name]]

    def as_dict(self) -> dict[Hashable, Any]:
        return {name: self.values[place] for name, place in self._places.items()}

    @functools.cached_property
    def _places(self) -> dict[Hashable, int]:
        if self.names is None:
            raise TypeError("These results have no names: give names= to run")
        return {name: place for place, name in enumerate(self.names)}

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, Results | list | tuple) else NotImplemented

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        import numpy

        if self.errors or self.summary.n_not_run:
            raise ValueError(
                "Some calls have no result, which a plain array would hide. Use .values and .errors"
            )
        return numpy.array(self.values, dtype, copy=copy or None)

    def __repr__(self) -> str:
        return f"<Results {reprlib.repr(list(self.values[:7]))}; {str(self.summary).partition(chr(10))[0]}>"

    def _repr_html_(self) -> str:
        from farmcore.display import results_html

        return results_html(self)
