"""The inputs of a `run`, checked before anything is queued, and sliced into items."""

import inspect
import sys
from annotationlib import Format
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeGuard

from farmcore.wire.columns import side_by_side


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
    return values if _slices(values) else list(values)


def _slices(values: object) -> TypeGuard[Sequence[Any]]:
    is_array = type(values) is getattr(sys.modules.get("numpy"), "ndarray", None)
    return type(values) in (list, tuple, range) or (is_array and getattr(values, "ndim", 0) > 0)


def snapshot(iterables: Sequence[Iterable[Any]]) -> Sequence[Any]:
    """The items of a `map` as they are now. As with `zip`, the shortest iterable ends them."""
    columns = list(filter(_slices, iterables))
    if not columns or len(columns) < len(iterables):
        return as_sequence(iterables[0] if len(iterables) == 1 else zip(*iterables, strict=False))
    count = min(map(len, columns))
    cuts: list[Any] = [column[:count] for column in columns]
    return side_by_side([cut.copy() if hasattr(cut, "ndim") else cut for cut in cuts])


def check_signature(
    fn: Callable[..., Any], n_positional: int, keywords: Iterable[Collection[str]], common: Collection[str]
) -> None:
    try:
        signature = inspect.signature(fn, follow_wrapped=False, annotation_format=Format.STRING)
    except TypeError, ValueError:  # many built-in functions have none
        return
    for names in keywords:
        try:
            if twice := sorted(set(names).intersection(common)):
                raise TypeError(f"{twice[0]!r} is both in rows and in common")
            signature.bind_partial(*range(n_positional), **dict.fromkeys([*names, *common]))
            signature.bind(*range(n_positional), **dict.fromkeys([*names, *common]))
        except TypeError as error:
            name = getattr(fn, "__qualname__", type(fn).__name__)
            shown = signature.format(quote_annotation_strings=False)
            raise TypeError(f"{name}{shown} cannot be called with these arguments: {error}") from None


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

    @property
    def layout(self) -> dict[str, Any]:
        """The fields of `Spec` that say what an item is."""
        style = "columns" if self._rows is None else "rows"
        return {"style": style, "n_positional": len(self.columns), "keywords": tuple(map(str, self._table))}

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

        columns = [*self.columns, *self._table.values(), *([] if self._rows is None else [self._rows])]
        picked = list(map(pick, columns)) if first is None else [first, *map(pick, columns[1:])]
        return side_by_side(picked or [indices])


def _check_unique(values: list[Hashable], what: str) -> None:
    if len(set(values)) < len(values):
        from collections import Counter

        raise ValueError(f"{Counter(values).most_common(1)[0][0]!r} comes more than once in {what}")
