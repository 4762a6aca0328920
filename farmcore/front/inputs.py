"""The inputs of a `run`, checked before anything is queued, and sliced into items."""

import inspect
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal


def _is_frame(value: object) -> bool:
    return hasattr(value, "columns") and hasattr(value, "to_dict")


def as_sequence(values: Iterable[Any]) -> Sequence[Any]:
    """Something that slices, without a copy where it does already."""
    if _is_frame(values):
        raise TypeError("A DataFrame would give its column names. Use run(fn, rows=frame) for a call per row")
    if not isinstance(values, Iterable) and not hasattr(values, "__getitem__"):
        raise TypeError(
            f"{values!r:.80} is not iterable. After the function come the arguments of all calls, such as a list; "
            "what is the same for every call goes in common="
        )
    numpy = sys.modules.get("numpy")
    is_array = numpy and type(values) is numpy.ndarray and getattr(values, "ndim", 0) > 0
    return values if type(values) in (list, tuple, range) or is_array else list(values)  # type: ignore[return-value]


def check_signature(
    fn: Callable[..., Any], n_positional: int, keywords: Iterable[Collection[str]], common: Collection[str]
) -> None:
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except (TypeError, ValueError):  # many built-in functions have none
        return
    for names in keywords:
        try:
            if twice := sorted(set(names).intersection(common)):
                raise TypeError(f"{twice[0]!r} is both in rows and in common")
            signature.bind_partial(*range(n_positional), **dict.fromkeys([*names, *common]))
            signature.bind(*range(n_positional), **dict.fromkeys([*names, *common]))
        except TypeError as error:
            name = getattr(fn, "__qualname__", type(fn).__name__)
            raise TypeError(f"{name}{signature} cannot be called with these arguments: {error}") from None


class Inputs:
    def __init__(
        self, iterables: Sequence[Iterable[Any]], rows: Any, names: Iterable[Hashable] | None
    ) -> None:
        if not iterables and rows is None:
            raise TypeError("run needs at least one iterable of arguments, or rows=")
        self.columns = [as_sequence(values) for values in iterables]
        self._rows: list[Mapping[str, Any]] | None = None
        self._table: dict[str, list[Any]] = {}
        lengths = {f"iterable {place + 1}": len(column) for place, column in enumerate(self.columns)}
        if rows is not None:
            lengths["rows"] = self._read_rows(rows)
        self.names = None if names is None else list(names)
        if self.names is not None:
            lengths["names"] = len(self.names)
            _check_unique(self.names, "names")
        if len(set(lengths.values())) > 1:
            raise ValueError(
                "The inputs differ in length: " + ", ".join(f"{key} has {n:,}" for key, n in lengths.items())
            )
        self.count = max(lengths.values())
        self.style: Literal["one", "star", "rows"] = (
            "rows" if rows is not None else "star" if iterables[1:] else "one"
        )

    def _read_rows(self, rows: Any) -> int:
        if _is_frame(rows):
            _check_unique(list(rows.columns), "the columns of rows")
            # By column, so that each keeps its own type.
            self._table = {name: rows[name].to_list() for name in rows.columns}
            return len(rows)
        if isinstance(rows, Mapping):
            raise TypeError(
                "rows must be a list of dicts or a DataFrame. For a dict of columns, use DataFrame(rows)"
            )
        self._rows = list(rows)
        for kind in set(map(type, self._rows)):
            if not issubclass(kind, Mapping):
                raise TypeError(
                    f"Each of rows must be a dict of keyword arguments, but one is a {kind.__name__}"
                )
        return len(self._rows)

    def check(self, fn: Callable[..., Any], common: Collection[str]) -> None:
        keywords = [tuple(self._table)] if self._rows is None else set(map(tuple, self._rows))
        check_signature(fn, len(self.columns), keywords, common)

    def identity(self) -> object:
        """For a checkpoint."""
        return self.columns, self._table or self._rows

    def items(self, indices: Sequence[int], first: Sequence[Any] | None = None) -> Sequence[Any]:
        """The items of these calls, with `first` in the place of their first arguments."""

        def pick(column: Sequence[Any]) -> Sequence[Any]:
            if isinstance(indices, range):
                return column[indices.start : indices.stop]
            return [column[index] for index in indices]

        columns = (
            [pick(column) for column in self.columns]
            if first is None
            else [first, *map(pick, self.columns[1:])]
        )
        if self.style == "one":
            return columns[0]
        positional = list(zip(*columns, strict=True)) if columns else [()] * len(indices)
        if self.style == "star":
            return positional
        if self._rows is not None:
            return list(zip(positional, pick(self._rows), strict=True))
        cells = zip(positional, *map(pick, self._table.values()), strict=True)
        return [(args, dict(zip(self._table, row, strict=True))) for args, *row in cells]


def _check_unique(values: list[Hashable], what: str) -> None:
    if len(set(values)) < len(values):
        from collections import Counter

        raise ValueError(f"{Counter(values).most_common(1)[0][0]!r} comes more than once in {what}")
