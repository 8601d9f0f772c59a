"""PostgreSQL. Everything is computed in the server, in one read-only transaction that creates nothing."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

from undilute.engines.base import Engine, Row, Setup
from undilute.errors import UndiluteError, missing_extra
from undilute.spec.models import Source
from undilute.sql.dialect import DIALECTS
from undilute.sql.expressions import one_statement
from undilute.sql.table import ColumnType, Table

try:
    import psycopg
except ImportError:
    raise missing_extra("postgres") from None

_TYPES: dict[str, ColumnType] = {
    **dict.fromkeys(("int2", "int4", "int8"), "integer"),
    **dict.fromkeys(("float4", "float8", "numeric"), "float"),
    **dict.fromkeys(("text", "varchar", "bpchar", "name", "uuid"), "text"),
    "bool": "boolean",
    "date": "date",
    "timestamp": "timestamp",
    "timestamptz": "instant",
}


class PostgreSQL(Engine):
    dialect = DIALECTS["postgres"]

    def __init__(self, setup: Setup, url: str) -> None:
        super().__init__(setup)
        self._url = url

    def _start(self) -> None:
        if self.setup.tables:
            raise UndiluteError(
                "PostgreSQL reads its own tables only. Leave out `tables`, or use embedded DuckDB."
            )
        with self._explained():
            self.connection = psycopg.connect(self._url, connect_timeout=15, client_encoding="utf8")
            self._cleanup.callback(self.connection.close)
            # One snapshot, so that every query sees the same rows though the logs keep growing.
            self.connection.read_only, self.connection.isolation_level = (
                True,
                psycopg.IsolationLevel.REPEATABLE_READ,
            )
        # Compiling hundreds of sums takes longer than running them, and the planner cannot size joins of
        # stages.
        for setting in (
            f"TIME ZONE {self.dialect.literal(self.setup.zone)}",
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
        except psycopg.Error as error:
            said = error.diag.message_primary or str(error).strip()
            raise UndiluteError(f"PostgreSQL: {_without_password(said, self._url)}") from None

    def _execute(self, sql: str) -> "psycopg.Cursor[Any]":
        # A prepared statement cannot hold a second one, and a savepoint lets work go on after a failure.
        with self._explained(), self.connection.transaction():
            return self.connection.execute(sql.encode(), prepare=True)

    def _run(self, sql: str) -> list[Row]:
        return self._execute(sql).fetchall()

    def _describe(self, sql: str) -> dict[str, ColumnType]:
        columns = self._execute(f"SELECT * FROM (\n{sql}\n) AS described LIMIT 0").description or []
        return {column.name: self._type(column) for column in columns}

    def _type(self, column: psycopg.Column) -> ColumnType:
        known = self.connection.adapters.types.get(column.type_code)
        if known is None:  # an enum, most likely
            return "text"
        whole = known.name == "numeric" and column.scale == 0
        return (
            "other"
            if known.oid != column.type_code
            else "integer"
            if whole
            else _TYPES.get(known.name, "other")
        )

    def open(self, source: Source, expected: list[str]) -> Table:
        if source.query is not None:
            return self._table(f"(\n{one_statement(source.query, self.dialect)}\n)", "the query")
        return self._table(self.dialect.qualified(source.table or ""), source.table or "")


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
