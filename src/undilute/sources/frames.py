"""Frames of every library, in a form that DuckDB scans without losing a digit."""

import re
from typing import Any

import duckdb
import numpy as np
lazy import pandas
lazy import pyarrow

# DuckDB guesses the type of a column of Python objects from a sample. For these kinds it cannot go wrong.
_SAFE_OBJECTS = ("string", "empty", "boolean", "date", "datetime", "time", "bytes")


def scannable(frame: Any) -> Any:
    if isinstance(frame, list):  # such as what `Interleaving.records` gives
        return _from_records(frame)
    if isinstance(frame, duckdb.DuckDBPyRelation):  # it may belong to another connection
        return frame.to_arrow_table()
    if type(frame).__name__ == "LazyFrame":
        frame = frame.collect()
    if hasattr(frame, "isetitem"):
        return _from_pandas(frame)
    if hasattr(frame, "get_columns"):  # DuckDB refuses a whole Polars frame for one column of objects
        return frame.drop(objects) if (objects := _polars_objects(frame)) else frame
    return frame


def _polars_objects(frame: Any) -> list[str]:
    return [name for name, kind in frame.schema.items() if str(kind) == "Object"]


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
        elif isinstance(values, pandas.IntervalDtype | pandas.PeriodDtype):
            frame.isetitem(place, frame.iloc[:, place].astype("string"))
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
