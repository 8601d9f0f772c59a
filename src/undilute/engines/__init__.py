"""Engines run SQL stages and return small tables. They hold no statistics."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from undilute.engines.base import Engine, Setup
from undilute.errors import UndiluteError

_SPARK_URLS = ("local", "spark://", "sc://", "yarn", "k8s://")


def connect(
    engine: Any, tables: Mapping[str, Any] | None, folder: Path, zone: str, **resources: Any
) -> Engine:
    """The engine that the user named, or embedded DuckDB."""
    if tables is not None and not isinstance(tables, Mapping):
        raise UndiluteError('`tables` maps names to frames, like tables={"assignments": frame}.')
    setup = Setup(dict(tables or {}), folder, zone, **resources)
    if engine is None:  # Spark frames can only run where they live.
        engine = next(
            (table.sparkSession for table in setup.tables.values() if _package(table) == "pyspark"), None
        )
    url = engine if isinstance(engine, str) else ""
    if engine is None or url == "duckdb" or _package(engine) == "duckdb":
        from undilute.engines.duck import DuckDB

        return DuckDB(setup, None if url else engine)
    if setup.memory or setup.threads:
        raise UndiluteError(
            "`memory` and `threads` are for embedded DuckDB. Set other engines' limits on them."
        )
    if url.startswith(("postgresql://", "postgres://")):
        from undilute.engines.postgres import PostgreSQL

        return PostgreSQL(setup, url)
    if url.startswith(_SPARK_URLS) or _package(engine) == "pyspark":
        from undilute.engines.spark import Spark

        return Spark(setup, engine)
    # The value is not repeated, since a mistyped URL may hold a password.
    raise UndiluteError(
        "The engine must be a DuckDB connection, a SparkSession, a Spark master or Connect URL, or postgresql://…"
    )


def _package(value: object) -> str:
    return type(value).__module__.partition(".")[0].lstrip("_")
