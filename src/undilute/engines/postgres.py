"""PostgreSQL. Everything is computed in the server, in one read-only transaction that creates nothing."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from undilute.engines.base import Engine, Options, Row
from undilute.engines.dialect import Dialect
from undilute.engines.sql import number
from undilute.errors import UndiluteError, extra
from undilute.sources.expressions import one_statement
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


class PostgresDialect(Dialect):
    name = "postgres"
    double = "DOUBLE PRECISION"
    string = "TEXT"

    def literal(self, text: str) -> str:
        # E'' reads the same whatever standard_conforming_strings is.
        return ("E" if "\\" in text else "") + super().literal(text.replace("\\", "\\\\"))

    _first_group = r"E'\\1'"

    def as_text(self, sql: str, kind: ColumnType) -> str:
        # The smallest label must be the same one as on the other engines.
        return f'({super().as_text(sql, kind)} COLLATE "C")'

    def microseconds(self, sql: str, kind: ColumnType, zone: str) -> str:
        moment = sql if kind == "instant" else f"(CAST({sql} AS TIMESTAMP) AT TIME ZONE {self.literal(zone)})"
        return f"CAST(EXTRACT(EPOCH FROM {moment}) * 1000000 AS BIGINT)"

    def local_time(self, microseconds: str, zone: str) -> str:
        moment = f"TIMESTAMPTZ 'epoch' + {microseconds} * INTERVAL '1 microsecond'"
        return f"(({moment}) AT TIME ZONE {self.literal(zone)})"

    def series(self, rows: int) -> str:
        return f"generate_series(1, {rows})"

    def quantiles(self, sql: str, levels: list[float]) -> str:
        listed = f"CAST(ARRAY[{', '.join(map(number, levels))}] AS {self.double}[])"
        return f"percentile_cont({listed}) WITHIN GROUP (ORDER BY {sql})"

    def scramble(self, sql: str, seed: int) -> str:
        return f"(hashtextextended(CAST({sql} AS TEXT), {seed}) & 2147483647)"


class PostgreSQL(Engine):
    dialect = PostgresDialect()

    def __init__(self, options: Options, url: str) -> None:
        super().__init__(options)
        self._url, self._psycopg = url, extra("psycopg", "postgres")

    def _start(self) -> None:
        if self.options.tables:
            raise UndiluteError(
                "PostgreSQL reads its own tables only. Leave out `tables`, or use embedded DuckDB."
            )
        with self._explained():
            self.connection = self._psycopg.connect(self._url, connect_timeout=15, client_encoding="utf8")
            self._cleanup.callback(self.connection.close)
            # One snapshot, so that every query sees the same rows though the logs keep growing.
            self.connection.read_only = True
            self.connection.isolation_level = self._psycopg.IsolationLevel.REPEATABLE_READ
        # Compiling hundreds of sums takes longer than running them, and the planner cannot size joins of
        # stages.
        for setting in (
            f"TIME ZONE {self.dialect.literal(self.options.zone)}",
            "jit = off",
            "enable_nestloop = off",
            "work_mem = '128MB'",
        ):
            with self._explained():
                self.connection.execute(f"SET LOCAL {setting}".encode())

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._psycopg.Error as error:
            said = error.diag.message_primary or str(error).strip()
            raise UndiluteError(f"PostgreSQL: {_without_password(said, self._url)}") from None

    def _execute(self, sql: str) -> Any:
        # A prepared statement cannot hold a second one, and a savepoint lets work go on after a failure.
        with self._explained(), self.connection.transaction():
            return self.connection.execute(sql.encode(), prepare=True)

    def _run(self, sql: str) -> list[Row]:
        return list(self._execute(sql).fetchall())

    def describe(self, sql: str) -> dict[str, ColumnType]:
        columns = self._execute(f"SELECT * FROM (\n{sql}\n) AS described LIMIT 0").description or []
        return {column.name: self._type(column) for column in columns}

    def _type(self, column: Any) -> ColumnType:
        known = self.connection.adapters.types.get(column.type_code)
        if known is None:  # an enum, most likely
            return "text"
        if known.oid != column.type_code:  # an array
            return "other"
        return "integer" if known.name == "numeric" and column.scale == 0 else _TYPES.get(known.name, "other")

    def _type_name(self, table: Table, column: str) -> str | None:
        found = self.fetch(
            f"SELECT pg_typeof({self.dialect.quote(column)})::text FROM {table.sql} AS source LIMIT 1"
        )
        return found[0][0].rpartition(".")[2] if found else None

    def ignores_case(self, table: Table, column: str) -> bool:
        return self._type_name(table, column) == "citext"

    def open(self, source: Source, expected: list[str]) -> Table:
        if source.query is not None:
            table = self._table(f"(\n{one_statement(source.query, self.dialect)}\n)", "the query")
        else:
            table = self._table(self.dialect.qualified(source.table or ""), source.table or "")
        ids = (column for column in map(table.lookup, source.ids) if column)
        return replace(
            table, columns=table.columns | {one: "integer" for one in ids if self._is_whole(table, one)}
        )

    def _is_whole(self, table: Table, column: str) -> bool:
        """A `numeric` without a scale holds ids exactly, far past where a double would round them."""
        is_numeric = table.columns[column] == "float" and self._type_name(table, column) == "numeric"
        return is_numeric and not self.any_row(table, f"scale({self.dialect.quote(column)}) > 0")


def _without_password(text: str, url: str) -> str:
    """libpq quotes a URL that it cannot parse, whole or in pieces."""
    secrets = re.findall(r"(?s)://[^:@/]*:(.*)@", url) + re.findall(r"password=([^&]*)", url)
    pieces = {
        piece
        for secret in secrets
        for piece in (secret, unquote(secret), *re.split(r"[@:/?#&=]", secret))
        if piece
    }
    for piece in sorted(pieces, key=len, reverse=True):
        text = text.replace(piece, "***")
    return text
