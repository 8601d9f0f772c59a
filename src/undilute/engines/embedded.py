"""Embedded databases, kept between calls, since starting one takes as long as a small analysis."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import duckdb

from undilute.engines.base import Options

_Database = tuple[duckdb.DuckDBPyConnection, Path]  # and the folder that it spills to
_idle: dict[tuple[object, ...], _Database] = {}


@contextmanager
def connection(options: Options) -> Iterator[duckdb.DuckDBPyConnection]:
    """A fresh one, which owns all that we make."""
    key = os.getpid(), tempfile.gettempdir(), options.memory, options.threads
    idle = _idle.pop(key, None)
    database, spill = idle or _database(options)
    spill.mkdir(mode=0o700)
    try:
        with database.cursor() as own:
            own.execute("SET enable_progress_bar = false")
            yield own
    finally:
        _put_away(key, database, spill)


def _database(options: Options) -> _Database:
    spill = Path(tempfile.gettempdir()) / f"undilute-{os.urandom(8).hex()}"
    config: dict[str, Any] = {
        "temp_directory": str(spill),
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "enable_external_file_cache": False,
        "memory_limit": options.memory,
        "threads": options.threads,
    }
    return duckdb.connect(config={key: value for key, value in config.items() if value is not None}), spill


def _put_away(key: tuple[object, ...], database: duckdb.DuckDBPyConnection, spill: Path) -> None:
    shutil.rmtree(spill, ignore_errors=True)
    with suppress(duckdb.Error):  # a database that a failure has broken is not kept
        database.execute("SELECT 1")
        _idle[key] = database, spill
