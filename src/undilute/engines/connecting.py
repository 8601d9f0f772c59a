"""From what the user names to an engine or a dialect."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from undilute.engines.base import Engine, Options
from undilute.engines.dialect import Dialect
from undilute.engines.duck import DuckDB
from undilute.errors import UndiluteError, suggestion
lazy from undilute.engines.postgres import PostgreSQL
lazy from undilute.engines.spark import Spark

_SPARK_URLS = ("local", "spark://", "sc://", "yarn", "k8s://")


def connect(
    engine: Any,
    tables: Mapping[str, Any] | None,
    folder: Path,
    zone: str,
    embedded: type[DuckDB] = DuckDB,
    **resources: Any,
) -> Engine:
    """The engine that the user named, or embedded DuckDB."""
    if tables is not None and not isinstance(tables, Mapping):
        raise UndiluteError('`tables` maps names to frames, like tables={"assignments": frame}.')
    options = Options(dict(tables or {}), folder, zone, **resources)
    if engine is None:  # Spark frames can only run where they live.
        engine = next(
            (table.sparkSession for table in options.tables.values() if _package(table) == "pyspark"), None
        )
    url = engine if isinstance(engine, str) else ""
    if engine is None or url == "duckdb" or _package(engine) == "duckdb":
        return embedded(options, None if url else engine)
    if options.memory or options.threads:
        raise UndiluteError(
            "`memory` and `threads` are for embedded DuckDB. Set other engines' limits on them."
        )
    if url.startswith(("postgresql://", "postgres://")):
        return PostgreSQL(options, url)
    if url.startswith(_SPARK_URLS) or _package(engine) == "pyspark":
        return Spark(options, engine)
    # The value is not repeated, since a mistyped URL may hold a password.
    raise UndiluteError(
        "The engine must be a DuckDB connection, a SparkSession, a Spark master or Connect URL, or postgresql://…"
    )


def dialect_named(name: str) -> Dialect:
    dialects = {engine.dialect.name: engine.dialect for engine in (DuckDB, PostgreSQL, Spark)}
    found = dialects.get(name.lower().replace("postgresql", "postgres"))
    if found is None:
        raise UndiluteError(f"{name!r} is not a dialect. {suggestion(name, dialects)}")
    return found


def _package(value: object) -> str:
    return type(value).__module__.partition(".")[0].lstrip("_")
