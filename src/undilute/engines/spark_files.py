"""Parquet that Spark's executors read for themselves."""

import os
import re
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from undilute.sources import locations
from undilute.sources.tables import ColumnType

_TYPES = {"bool": "boolean", "int8": "tinyint", "int16": "smallint", "int32": "int", "int64": "bigint"}
_TYPES |= {"uint8": "smallint", "uint16": "int", "uint32": "bigint", "float": "float", "double": "double"}
_TYPES |= {"uint64": "decimal(20,0)", "date32[day]": "date"}
_TYPES |= dict.fromkeys(("string", "large_string", "string_view"), "string")
_FOLDERS = {"text": "string", "integer": "bigint", "date": "date"}  # so ver=1.1 and ver=1.10 stay apart


def as_it_lies(session: Any, paths: list[str], columns: dict[str, ColumnType]) -> Any:
    """A frame of some columns of local files. None unless all hold each in one type that Spark has."""
    if {locations.format_of(path) for path in paths} != {"parquet"}:
        return None
    whole = [str(Path(path).absolute()) for path in paths]  # Spark's working folder need not be ours
    own = [_types(path, columns) for path in whole]
    if any(one != own[0] for one in own) or own[0].keys() != columns.keys() or None in own[0].values():
        return None
    schema = ", ".join(f"`{name.replace('`', '``')}` {kind}" for name, kind in own[0].items())
    reader = session.read.schema(schema)
    if any("=" in path for path in whole):
        reader = reader.option("basePath", _above_partitions(os.path.commonpath(whole)))
    return reader.parquet(*(re.sub(r"[][*?{}\\]", r"\\\g<0>", path) for path in whole))


def _types(path: str, columns: dict[str, ColumnType]) -> dict[str, str | None]:
    with pyarrow.parquet.ParquetFile(path) as file:
        legacy = {one.name for one in file.schema if one.physical_type == "INT96"}
        stored = file.schema.to_arrow_schema()
    found = {one.name: "timestamp" if one.name in legacy else _type(one.type) for one in stored}
    for name in re.findall(r"/([^/=]+)=[^/]*(?=/)", path):
        found[name] = None if name in found else _FOLDERS.get(columns.get(name, ""))
    return {name: kind for name, kind in found.items() if name in columns}


def _type(kind: Any) -> str | None:
    if pyarrow.types.is_dictionary(kind):
        return _type(kind.value_type)
    if pyarrow.types.is_timestamp(kind):
        return None if kind.unit == "ns" else "timestamp" if kind.tz else "timestamp_ntz"
    if pyarrow.types.is_decimal(kind):
        return f"decimal({kind.precision},{kind.scale})"
    return _TYPES.get(str(kind))


def _above_partitions(path: str) -> str:
    return re.split(r"/[^/]*[=*?[{]", path)[0]


def at_url(session: Any, url: str) -> Any:
    _check_plain_files(session, url)
    reader = session.read.option("mergeSchema", "true").option("basePath", _above_partitions(url))
    frame = (
        reader.parquet(url) if _above_partitions(url) != url else session.read.parquet(url, mergeSchema=True)
    )
    # Spark takes the folders ver=1.1 and ver=1.10 for one number.
    folders = {*re.findall(r"/([^/=]+)(?:=|%3D)", path) for path in frame.inputFiles()[:1]}
    numbers = {name for name, kind in frame.dtypes if name in folders and kind == "double"}
    if not numbers:
        return frame
    schema = frame.withColumns({name: frame[name].cast("string") for name in numbers}).schema
    return reader.schema(schema).parquet(url)


def _check_plain_files(session: Any, url: str) -> None:
    scheme, _, path = url.rstrip("/").partition("://")
    for parent in accumulate(path.split("/"), lambda above, part: f"{above}/{part}"):
        for kind, log in locations.TABLE_LOGS.items():
            if _exists(session, f"{scheme}://{parent}/{log}"):
                raise locations.not_plain_files(f"{scheme}://{parent}", kind)


def _exists(session: Any, pattern: str) -> bool:
    try:
        return bool(session.read.format("binaryFile").load(pattern).inputFiles())
    except Exception:  # whichever the file system raises for a path that it lacks
        return False
