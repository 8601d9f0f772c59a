"""Trino. It has no temporary tables, so ours are plain ones in the connection's schema."""

import re
from contextlib import closing
from datetime import date
from typing import Any
from urllib.parse import unquote

from undilute.engines.base import Row
from undilute.engines.dialect import Dialect, extreme_of_present
from undilute.engines.remote import Remote, parts_of
from undilute.engines.sql import when
from undilute.errors import extra
from undilute.sources.tables import ColumnType, type_named

_TYPES: dict[str, ColumnType] = {
    "boolean": "boolean",
    r"(tiny|small|big)int|integer|decimal.*, ?0[)]": "integer",
    "real|double|decimal.*|unknown": "float",
    "(var)?char.*|uuid": "text",
    "date": "date",
    "timestamp.* with time zone": "instant",
    "timestamp.*": "timestamp",
}


class TrinoDialect(Dialect):
    name = "trino"
    timestamp = "TIMESTAMP(6)"
    instant, zoned = "TIMESTAMP(6) WITH TIME ZONE", "instant"
    bit_or = "bitwise_or_agg"
    has_quantiles = False
    widest = 600  # more make its compiled code too long
    _first_group = "'$1'"

    def series(self, rows: int) -> str:
        return f"TABLE(sequence(start => 0, stop => {rows})) WHERE sequential_number > 0"

    def without_nan(self, sql: str) -> str:
        return when(f"NOT is_nan({sql})", sql)

    def finite(self, sql: str) -> str:
        return f"is_finite({sql})"

    def bit_and(self, sql: str, bits: int) -> str:
        return f"bitwise_and({sql}, {bits})"

    def extreme(self, function: str, values: list[str]) -> str:
        return extreme_of_present(function, values)

    def scramble(self, sql: str, seed: int) -> str:
        hashed = f"from_big_endian_64(xxhash64(to_utf8('{seed}:' || CAST({sql} AS VARCHAR))))"
        return self.bit_and(hashed, 2**31 - 1)

    def _fraction(self, sql: str) -> str:
        """A cast gives 1.5E0."""
        return when(f"{sql} IS NOT NULL", f"format('%s', {sql})")

    def holds_uuid(self, text: str) -> str:
        """Such a LIKE takes minutes to compile."""
        return f"regexp_like({text}, '.{{8}}-.{{4}}-.{{4}}-.{{4}}-.{{12}}')"

    def microseconds(self, sql: str, kind: ColumnType, zone: str) -> str:
        if kind != "instant":
            sql = f"with_timezone(CAST({sql} AS TIMESTAMP(6)), {self.literal(zone)})"
        return f"CAST(to_unixtime({sql}) * 1e6 AS BIGINT)"  # the cast rounds

    def local_time(self, microseconds: str, zone: str) -> str:
        moment = f"from_unixtime_nanos(CAST({microseconds} AS DECIMAL(30)) * 1000)"
        return f"CAST({self.in_zone(moment, zone)} AS TIMESTAMP(6))"

    def in_zone(self, instant: str, zone: str) -> str:
        return f"at_timezone({instant}, {self.literal(zone)})"

    def next_day(self, sql: str) -> str:
        return f"date_add('day', 1, CAST({sql} AS DATE))"

    def days_since(self, day: date, local_time: str) -> str:
        return f"date_diff('day', {self.day(day)}, CAST({local_time} AS DATE))"

    def row_id(self) -> str:
        return "row_number() OVER ()"


class Trino(Remote):
    title, dialect = "Trino", TrinoDialect()
    _temporary = "TABLE"

    def _connected(self, url: str) -> Any:
        parts, names, options = parts_of(url)
        user, given = unquote(parts.username or "undilute"), dict[str, Any](options)
        if parts.password:
            login = extra("trino.auth", "trino").BasicAuthentication(user, unquote(parts.password))
            given = {"auth": login, "http_scheme": "https"} | given
        given |= dict(zip(("catalog", "schema"), names, strict=False))
        connection = extra("trino.dbapi", "trino").connect(parts.hostname, parts.port, user, **given)
        self._cleanup.callback(connection.close)
        return connection

    def _prepare(self) -> None:
        """For times that users' expressions write without a zone."""
        [(theirs,)] = self._run("SELECT current_timezone()")
        if theirs != self.options.zone:
            self._run(f"SET TIME ZONE {self.dialect.literal(self.options.zone)}")
            self._cleanup.callback(self._run, f"SET TIME ZONE {self.dialect.literal(theirs)}")

    def _execute(self, sql: str) -> list[Row]:
        with closing(self.client.cursor()) as cursor:  # closing cancels its query
            return [tuple(row) for row in cursor.execute(sql).fetchall()]

    def _said(self, error: Exception) -> str:
        return re.sub(r"^line \d+:\d+: ", "", getattr(error, "message", None) or str(error))

    def describe(self, sql: str) -> dict[str, ColumnType]:
        with self._explained(), closing(self.client.cursor()) as cursor:
            cursor.execute(f"SELECT * FROM (\n{sql}\n) AS _described LIMIT 0").fetchall()
            return {column.name: type_named(column.type_code, _TYPES) for column in cursor.description}
