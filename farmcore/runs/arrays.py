"""Arrays and tables as plain parts to hash, whatever their layout in memory. No library is imported here."""

import hashlib
import sys
from collections.abc import Sequence
from typing import Any

_BLOCK_BYTES = 1 << 22


def array_parts(value: Any) -> list[Any] | None:
    """What makes up a NumPy, pandas or PyTorch container; None for anything else."""
    numpy, pandas, torch = map(sys.modules.get, ("numpy", "pandas", "torch"))
    if numpy and type(value) in (numpy.ndarray, numpy.memmap, numpy.recarray):
        return ["array", str(value.dtype), value.shape, _elements(numpy, numpy.asarray(value))]
    if pandas and isinstance(value, pandas.DataFrame):
        return ["table", value.columns, value.index, value.attrs, [_column(c) for _, c in value.items()]]
    if pandas and isinstance(value, pandas.Series):
        return ["series", value.name, value.index, value.attrs, _column(value)]
    if pandas and isinstance(value, pandas.Index):
        return ["index", list(value.names), _column(value)]
    if torch and isinstance(value, torch.Tensor):  # its pickle holds a memory address
        raw = value.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8)
        return ["tensor", str(value.dtype), tuple(value.shape), raw.numpy()]
    return None


def stacked(items: Sequence[Any]) -> list[Any] | None:
    """The parts of many like NumPy numbers or small arrays, taken as one; None for anything else."""
    numpy, first = sys.modules.get("numpy"), items[0]
    if not numpy or not (type(first) is numpy.ndarray or isinstance(first, numpy.number)):
        return None
    if first.nbytes > 4096 or first.dtype.kind not in "biufc" or len(set(map(type, items))) > 1:
        return None
    if len({(item.dtype, item.shape) for item in items}) > 1:
        return None
    return ["stack", type(first), array_parts(numpy.array(items))]


def _elements(numpy: Any, array: Any) -> Any:
    # Records and long doubles have padding, which holds whatever was in memory before.
    if array.dtype.names:
        return [array[name] for name in array.dtype.names]
    if array.dtype.char in "gG":
        return array.astype(str)
    if array.dtype.hasobject:
        return array.ravel().tolist()
    digest = hashlib.sha256()
    flags = ["external_loop", "buffered", "zerosize_ok"]
    size = _BLOCK_BYTES // max(array.itemsize, 1) + 1
    for block in numpy.nditer(array, flags, order="C", buffersize=size):
        digest.update(block.tobytes())
    return digest.digest()


def _column(column: Any) -> list[Any]:
    dtype = column.dtype
    if dtype.name == "category":
        return [dtype.ordered, dtype.categories, column.array.codes]
    if type(dtype).__module__.startswith("numpy") or hasattr(dtype, "tz"):
        return [str(dtype), column.values]
    return [str(dtype), column.to_numpy(dtype=object, na_value=None)]
