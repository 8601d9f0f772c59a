"""Arrow's arrays as NumPy's, from their buffers. PyArrow's own conversion would import pandas."""

from typing import Any

import numpy as np
lazy import pyarrow

from undilute.stats.moments import Array


def _bits(buffer: Any, array: Any) -> Array:
    start, skipped = divmod(array.offset, 8)
    packed = np.frombuffer(buffer, np.uint8)[start:]
    return np.unpackbits(packed, count=skipped + len(array), bitorder="little")[skipped:].view(bool)


def present(array: Any) -> Array | None:
    """None where no value is missing."""
    return _bits(array.buffers()[0], array) if array.null_count else None


def stored(array: Any) -> Array:
    """Numbers or booleans as they lie in memory. What stands in place of a missing one means nothing."""
    kind, data = str(array.type), array.buffers()[1]
    if kind == "bool":
        return _bits(data, array)
    return np.frombuffer(data, np.float32 if kind == "float" else kind, array.offset + len(array))[
        array.offset :
    ]


def numbers(array: Any) -> Array:
    """With NaN for a missing one."""
    known = present(array)
    return stored(array) if known is None else np.where(known, stored(array), np.float64("nan"))


def text(array: Any) -> tuple[Array, Array]:
    """Where each value begins and ends, and the bytes of them all."""
    _, offsets, data = array.buffers()
    ends = np.frombuffer(offsets, np.int32 if str(array.type) == "string" else np.int64)
    return ends[array.offset : array.offset + len(array) + 1].astype(np.int64), np.frombuffer(data, np.uint8)


def kept(array: Any, chosen: Array) -> Any:
    if chosen.all():
        return array
    bits = pyarrow.py_buffer(np.packbits(chosen, bitorder="little"))
    return array.filter(pyarrow.Array.from_buffers(pyarrow.bool_(), len(chosen), [None, bits]))
