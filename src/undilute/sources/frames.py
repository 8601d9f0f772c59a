"""Frames of every library, in a form that DuckDB scans without losing a digit."""

import re
from typing import Any

import duckdb
import numpy as np
lazy import pandas
lazy import polars
lazy import pyarrow

from undilute.sources import lakes

# DuckDB guesses the type of a column of Python objects from a sample. For these kinds it cannot go wrong.
_SAFE_OBJECTS = ("string", "empty", "boolean", "date", "datetime", "time", "bytes")
# It refuses a whole frame for one column of these types. A number is converted, and any other left out.
_ODD_ARROW = re.compile(r"(halffloat|decimal256)\b(?!:)")


def scannable(frame: Any) -> Any:
    if isinstance(frame, list):  # such as what `Interleaving.records` gives
        return _from_records(frame)
    if isinstance(frame, duckdb.DuckDBPyRelation):  # it may belong to another connection
        return frame.to_arrow_table()
    if type(frame).__name__ == "LazyFrame":
        frame = frame.collect()
    if hasattr(frame, "isetitem"):
        return _from_pandas(frame)
    if hasattr(frame, "get_columns"):
        return _from_polars(frame)
    if (table := lakes.of_object(frame)) is not None:
        return table
    return _from_arrow(frame) if hasattr(frame, "set_column") else frame


def _from_polars(frame: Any) -> Any:
    for name, kind in frame.schema.items():
        if (
            str(kind) == "Int128"
            and frame[name].cast(polars.Int64, strict=False).count() == frame[name].count()
        ):
            frame = frame.cast({name: polars.Int64})
        elif str(kind) in ("Int128", "UInt128", "Float16"):
            frame = frame.cast({name: polars.Float32 if str(kind) == "Float16" else polars.String})
        elif kind.is_object() or (kind.is_nested() and re.search(r"(Object|Int128|Float16)[,)}]", str(kind))):
            frame = frame.drop(name)
    return frame


def _from_arrow(table: Any) -> Any:
    for place, field in reversed(list(enumerate(table.schema))):
        if _ODD_ARROW.match(str(field.type)):
            table = table.set_column(place, field.name, _plain(table[place]))
        elif _ODD_ARROW.search(str(field.type)) or "_union<" in str(field.type):
            table = table.remove_column(place)
    return table


def _plain(numbers: Any) -> Any:
    """Whole numbers may be ids, so they keep their digits."""
    return numbers.cast("string" if getattr(numbers.type, "scale", None) == 0 else "float64")


def _from_records(records: list[dict[str, Any]]) -> Any:
    names = dict.fromkeys(name for record in records for name in record)
    return pyarrow.table({name: _exact([dict.get(record, name) for record in records]) for name in names})


def _from_pandas(frame: Any) -> Any:
    if any(frame.index.names):  # ids end up there after a groupby
        frame = frame.reset_index(drop=any(level in frame.columns for level in frame.index.names))
    frame = frame.copy(deep=False)
    for place, kind in enumerate(frame.dtypes):
        values = kind.categories.dtype if isinstance(kind, pandas.CategoricalDtype) else kind
        if isinstance(kind, pandas.SparseDtype):
            frame.isetitem(place, frame.iloc[:, place].sparse.to_dense())
        elif isinstance(values, pandas.IntervalDtype | pandas.PeriodDtype) or values.kind == "c":
            frame.isetitem(place, frame.iloc[:, place].astype("string"))
        elif kind == np.longdouble:
            frame.isetitem(place, frame.iloc[:, place].astype(float))
        elif isinstance(kind, pandas.ArrowDtype) and _ODD_ARROW.match(str(kind)):
            frame.isetitem(
                place, pandas.arrays.ArrowExtensionArray(_plain(pyarrow.array(frame.iloc[:, place])))
            )
        elif kind == "object" and pandas.api.types.infer_dtype(frame.iloc[:, place]) not in _SAFE_OBJECTS:
            frame.isetitem(place, pandas.arrays.ArrowExtensionArray(_exact(frame.iloc[:, place])))
    return frame


def _exact(objects: Any) -> Any:
    """The type that fits every value, or else text."""
    try:
        return pyarrow.array(objects, from_pandas=True)
    except pyarrow.ArrowException, OverflowError, TypeError:
        return pyarrow.array(
            [None if one is None or str(one) in ("nan", "<NA>") else str(one) for one in objects]
        )


def numbers(frame: Any, name: str) -> Any:
    """A column of plain numbers without a copy, as NumPy's array or Arrow's chunks. Otherwise None."""
    known = type(frame).__name__ == "Table" or hasattr(frame, "isetitem") or hasattr(frame, "get_columns")
    if not known or list(getattr(frame, "column_names", None) or frame.columns).count(name) != 1:
        return None
    column = frame[name]
    kind = getattr(column, "dtype", None)
    if isinstance(kind, np.dtype):
        return column.to_numpy() if kind.kind in "fib" else None
    chunks = pyarrow.chunked_array(column)
    return chunks if re.fullmatch(r"double|float|int\d+|bool", str(chunks.type)) else None
