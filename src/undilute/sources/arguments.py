"""What DuckDB's functions that read files are called with."""

import glob
from collections.abc import Iterable
from pathlib import Path

from undilute.engines.dialect import Dialect

_SQL = Dialect()


def path_sql(path: str) -> str:
    return _SQL.literal(glob.escape(path))


def unshadowed(path: str, columns: Iterable[str]) -> str:
    """A folder like day=2026-02-01 gives a column, but must not replace the file's own."""
    folders = {part.partition("=")[0].casefold() for part in Path(path).parent.parts if "=" in part}
    return ", hive_partitioning = false" if folders & {name.casefold() for name in columns} else ""


def struct(types: dict[str, str]) -> str:
    return (
        "{" + ", ".join(f"{_SQL.literal(name)}: {_SQL.literal(kind)}" for name, kind in types.items()) + "}"
    )
