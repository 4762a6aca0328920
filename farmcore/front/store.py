"""Where a run keeps its results: a list, or one typed array."""

from collections.abc import Sequence
from typing import Any

from farmcore.results import NOT_RUN


class ListStore:
    def __init__(self, count: int) -> None:
        self._values: list[Any] = [NOT_RUN] * count

    def put(self, indices: Sequence[int], values: list[Any]) -> dict[int, BaseException]:
        """Returns why some values cannot be kept, by their place."""
        if isinstance(indices, range):
            self._values[indices.start : indices.stop] = values
        else:
            for index, value in zip(indices, values, strict=True):
                self._values[index] = value
        return {}

    def put_error(self, index: int, error: BaseException) -> None:
        self._values[index] = error

    def first_missing(self) -> int:
        return next(index for index, value in enumerate(self._values) if value is NOT_RUN)

    def values(self) -> Any:
        return self._values


class ArrayStore:
    def __init__(self, count: int, dtype: Any) -> None:
        import numpy

        self._numpy, self._dtype = numpy, numpy.dtype(dtype)
        if not self._dtype.itemsize:
            raise ValueError(f'dtype={dtype!r} has no size: give one, such as "U20"')
        self._array = numpy.zeros(count, self._dtype)
        self._missing = numpy.ones(count, bool)
        self._failed: set[int] = set()

    def put(self, indices: Sequence[int], values: list[Any]) -> dict[int, BaseException]:
        try:
            where = slice(indices.start, indices.stop) if isinstance(indices, range) else list(indices)
            self._array[where] = self._convert(values)
            self._missing[where] = False
            return {}
        except TypeError, ValueError, OverflowError, FloatingPointError:
            if len(values) <= 1:
                return (
                    {0: TypeError(f"The call's result {values[0]!r:.80} does not fit dtype {self._dtype}")}
                    if values
                    else {}
                )
        found = (self.put(indices[place : place + 1], [value]) for place, value in enumerate(values))
        return {place: refused[0] for place, refused in enumerate(found) if refused}

    def _convert(self, values: list[Any]) -> Any:
        """NumPy would cut 1.5 to 1, turn None into nan and "2" into 2.0, and spread a number over a row."""
        numpy, base = self._numpy, self._dtype.base
        if base.kind == "O":
            return numpy.fromiter(values, self._dtype, len(values))
        if base.kind in "VMm":
            return numpy.array(values, base)
        given = numpy.asarray(values)
        kinds = {"f": "biuf", "c": "biufc", "U": "U", "S": "S"}.get(base.kind, "biuf")
        if given.dtype.kind not in kinds or given.shape[1:] != self._dtype.shape:
            raise TypeError
        with numpy.errstate(all="raise", under="ignore"):
            converted = given.astype(base, copy=False)
        if (
            base.kind not in "fc"
            and converted is not given
            and converted.tolist() != numpy.asarray(values, object).tolist()
        ):
            raise ValueError
        return converted

    def put_error(self, index: int, error: BaseException) -> None:
        self._failed.add(index)

    def first_missing(self) -> int:
        return next(int(index) for index in self._missing.nonzero()[0] if index not in self._failed)

    def values(self) -> Any:
        array = self._numpy.ma.array(self._array)
        if self._missing.any():
            array[self._missing] = self._numpy.ma.masked
        return array
