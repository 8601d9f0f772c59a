"""From what the user names to an engine or a dialect."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from undilute.engines.base import Engine, Options
from undilute.engines.dialect import Dialect
from undilute.engines.duck import DuckDB
from undilute.errors import UndiluteError, suggestion
lazy from undilute.engines.remote import Remote


@dataclass(frozen=True)
class _Known:
    name: str  # of its file and its dialect
    title: str  # of its class
    urls: tuple[str, ...]  # how they begin
    packages: tuple[str, ...] = ()  # of the clients that it takes

    @property
    def engine(self) -> type[Remote]:
        found: type[Remote] = getattr(import_module(f"undilute.engines.{self.name}"), self.title)
        return found


_REMOTE = (
    _Known("postgres", "PostgreSQL", ("postgresql://", "postgres://")),
    _Known("spark", "Spark", ("local", "spark://", "sc://", "yarn", "k8s://"), ("pyspark",)),
    _Known("clickhouse", "ClickHouse", ("clickhouse://",), ("clickhouse_connect",)),
    _Known("trino", "Trino", ("trino://",), ("trino",)),
    _Known("snowflake", "Snowflake", ("snowflake://",), ("snowflake.connector", "fakesnow")),
    _Known("bigquery", "BigQuery", ("bigquery://",), ("google.cloud.bigquery",)),
)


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
        engine = next((one.sparkSession for one in options.tables.values() if _is_of(one, "pyspark")), None)
    url = engine if isinstance(engine, str) else ""
    if engine is None or url == "duckdb" or _is_of(engine, "duckdb"):
        return embedded(options, None if url else engine)
    if options.memory or options.threads:
        raise UndiluteError(
            "`memory` and `threads` are for embedded DuckDB. Set other engines' limits on them."
        )
    for known in _REMOTE:
        if url.startswith(known.urls) or _is_of(engine, *known.packages):
            return known.engine(options, engine)
    # The value is not repeated, since a mistyped URL may hold a password.
    raise UndiluteError(
        "The engine must be a URL that starts with postgresql://, clickhouse://, trino://, snowflake:// or "
        "bigquery://, or a Spark master or Connect URL. In Python it may also be a DuckDB, Trino or "
        "Snowflake connection, a ClickHouse or BigQuery client, or a SparkSession."
    )


def dialect_named(name: str) -> Dialect:
    remote, wanted = {one.name: one for one in _REMOTE}, name.lower().replace("postgresql", "postgres")
    if wanted not in ("duckdb", *remote):
        raise UndiluteError(f"{name!r} is not a dialect. {suggestion(name, ['duckdb', *remote])}")
    return remote[wanted].engine.dialect if wanted in remote else DuckDB.dialect


def _is_of(value: object, *packages: str) -> bool:
    modules = (kind.__module__.lstrip("_") + "." for kind in type(value).__mro__)
    return any(module.startswith(f"{package}.") for module in modules for package in packages)
