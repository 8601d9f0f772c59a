"""Delta and Iceberg tables, through their makers' libraries, which know what rows were deleted."""

import re
from pathlib import Path
from typing import Any

lazy import pyarrow

from undilute.errors import UndiluteError, extra


def at(path: Path) -> Any:
    """The table in this folder, or that this metadata file describes. None if there is none."""
    if not path.exists():
        return None
    try:
        if (path / "_delta_log").is_dir():
            return of_object(extra("deltalake", "delta").DeltaTable(path))
        if metadata := _iceberg_metadata(path):
            return of_object(
                extra("pyiceberg.table", "iceberg").StaticTable.from_metadata(str(metadata.absolute()))
            )
    except UndiluteError:
        raise
    except Exception as error:  # each library has its own, and passes on its parsers'
        said = str(error).strip().partition("\n")[0][:300]
        raise UndiluteError(f"{path} is a Delta or Iceberg table that cannot be read: {said}") from None
    return None


def of_object(table: Any) -> Any:
    """Its current rows, for DuckDB to scan. None for any other object."""
    library = type(table).__module__.partition(".")[0]
    if library == "pyiceberg":
        return table.scan().to_arrow_batch_reader()
    if library != "deltalake":
        return None
    if table.protocol().min_reader_version == 1:  # so that only the columns in use are read
        return table.to_pyarrow_dataset()
    return pyarrow.RecordBatchReader.from_stream(table.scan())


def _iceberg_metadata(path: Path) -> Path | None:
    """Without its catalog, the current version is the one that the hint names, or else the last."""
    if path.name.endswith(".metadata.json") and path.is_file():
        return path
    if (path / "metadata" / "version-hint.text").is_file():
        return path
    versions: dict[int, list[Path]] = {}
    for file in path.glob("metadata/*.metadata.json"):
        if number := re.match(r"v?(\d+)", file.name):
            versions.setdefault(int(number[1]), []).append(file)
    if versions and len(last := versions[max(versions)]) > 1:
        raise UndiluteError(
            f"{last[0]} and {last[1].name} are the same version. Name the current one as `table`."
        )
    return last[0] if versions else None
