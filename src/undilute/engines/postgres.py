"""PostgreSQL. All runs in one transaction, which is never committed."""

from dataclasses import replace
from typing import Any

from undilute.engines.base import Row
from undilute.engines.dialect import Dialect
from undilute.engines.remote import Remote
from undilute.errors import extra
from undilute.sources.tables import ColumnType, Table
from undilute.spec.models import Source

_TYPES: dict[str, ColumnType] = {
    **dict.fromkeys(("int2", "int4", "int8"), "integer"),
    **dict.fromkeys(("float4", "float8", "numeric"), "float"),
    **dict.fromkeys(("text", "varchar", "bpchar", "name", "uuid"), "text"),
    "bool": "boolean",
    "date": "date",
    "timestamp": "timestamp",
    "timestamptz": "instant",
}
# Compiling hundreds of sums takes longer than running them, and the planner cannot size joins of stages.
_SETTINGS: tuple[str, ...] = (
    "jit = off",
    "enable_nestloop = off",
    "enable_mergejoin = off",
    "work_mem = '256MB'",
)
_SETTINGS += ("parallel_tuple_cost = 0",)  # nor can it tell that grouping by an expression leaves few rows


class PostgresDialect(Dialect):
    name = "postgres"
    double = "DOUBLE PRECISION"
    string = "TEXT"
    fence = "OFFSET 0"
    widest = 900  # a row of doubles must fit a page of 8 kB
    _first_group = r"E'\\1'"

    def _quoted(self, text: str) -> str:
        # E'' reads the same whatever standard_conforming_strings is.
        return ("E" if "\\" in text else "") + super()._quoted(text.replace("\\", "\\\\"))

    def number(self, value: float) -> str:
        """A bare one is a `numeric`, which is slow."""
        return f"'{float(value)!r}'::FLOAT8"

    def series(self, rows: int) -> str:
        return f"generate_series(1, {rows})"

    def factor(self, sql: str) -> str:
        """A product that underflows is an error here. This rounds to 0 what is small enough for that."""
        return f"({sql} + {self.number(1e-130)} - {self.number(1e-130)})"

    def scramble(self, sql: str, seed: int) -> str:
        return f"(hashtextextended(CAST({sql} AS TEXT), {seed}) & 2147483647)"

    def as_text(self, sql: str, kind: ColumnType) -> str:
        # The smallest label must be the same one as on the other engines.
        return f'({super().as_text(sql, kind)} COLLATE "C")'

    def microseconds(self, sql: str, kind: ColumnType, zone: str) -> str:
        if kind != "instant" and zone != "UTC":
            sql = f"(CAST({sql} AS TIMESTAMP) AT TIME ZONE {self.literal(zone)})"
        # EXTRACT gives a `numeric`. A double is several times as fast, and rounds to the same microsecond.
        return f"CAST(date_part('epoch', {sql}) * 1000000 AS BIGINT)"

    def local_time(self, microseconds: str, zone: str) -> str:
        moment = f"TIMESTAMPTZ 'epoch' + {microseconds} * INTERVAL '1 microsecond'"
        return f"(({moment}) AT TIME ZONE {self.literal(zone)})"

    def quantiles(self, sql: str, levels: list[float]) -> str:
        return f"percentile_cont(ARRAY[{', '.join(map(self.number, levels))}]) WITHIN GROUP (ORDER BY {sql})"


class PostgreSQL(Remote):
    title, dialect = "PostgreSQL", PostgresDialect()

    def _connected(self, url: str) -> Any:
        psycopg = extra("psycopg", "postgres")
        connection = psycopg.connect(url, connect_timeout=15, client_encoding="utf8")
        self._cleanup.callback(connection.close)
        # One snapshot, so that every query sees the same rows though the logs keep growing.
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        return connection

    def _prepare(self) -> None:
        zone = f"TIME ZONE {self.dialect.literal(self.options.zone)}"
        for setting in (zone, "temp_buffers = '256MB'", *_SETTINGS):
            self.client.execute(f"SET {setting}".encode())

    def _said(self, error: Exception) -> str:
        return getattr(getattr(error, "diag", None), "message_primary", None) or str(error)

    def _cursor(self, sql: str, *, writes: bool = False) -> Any:
        """psycopg cancels a query that is interrupted."""
        # A prepared statement cannot hold a second one, and a savepoint lets work go on after a failure.
        with self._explained(), self.client.transaction():
            if not writes:
                self.client.execute("SET LOCAL transaction_read_only = on")
            return self.client.execute(sql.encode(), prepare=True)

    def _execute(self, sql: str) -> list[Row]:
        return list(self._cursor(sql).fetchall())

    def _create(self, name: str, sql: str) -> None:
        self._cursor(f"CREATE TEMPORARY TABLE {name} AS {sql}", writes=True)

    def _drop(self, name: str) -> None:
        """It goes with the transaction."""

    def describe(self, sql: str) -> dict[str, ColumnType]:
        columns = self._cursor(f"SELECT * FROM (\n{sql}\n) AS _described LIMIT 0").description or []
        return {column.name: self._type(column) for column in columns}

    def _type(self, column: Any) -> ColumnType:
        known = self.client.adapters.types.get(column.type_code)
        if known is None:  # an enum, most likely
            return "text"
        if known.oid != column.type_code:  # an array
            return "other"
        return "integer" if known.name == "numeric" and column.scale == 0 else _TYPES.get(known.name, "other")

    def _type_name(self, table: Table, column: str) -> str:
        nothing = f"SELECT {self.dialect.quote(column)} FROM {table.sql} AS _source LIMIT 0"
        [(name,)] = self.fetch(f"SELECT pg_typeof(({nothing}))::text")
        return str(name).rpartition(".")[2]

    def ignores_case(self, table: Table, column: str) -> bool:
        return self._type_name(table, column) == "citext"

    def open(self, source: Source, expected: list[str]) -> Table:
        table = super().open(source, expected)
        ids = (column for column in map(table.lookup, source.ids) if column)
        return replace(
            table, columns=table.columns | {one: "integer" for one in ids if self._is_whole(table, one)}
        )

    def _is_whole(self, table: Table, column: str) -> bool:
        """A `numeric` without a scale holds ids exactly, far past where a double would round them."""
        is_numeric = table.columns[column] == "float" and self._type_name(table, column) == "numeric"
        return is_numeric and not self.any_row(table, f"scale({self.dialect.quote(column)}) > 0")
