"""Snowflake, through its own connector. It is tested only on a stand-in, so known answers run first."""

import inspect
import re
from contextlib import closing, suppress
from datetime import date
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from undilute.engines.base import Row
from undilute.engines.dialect import Dialect
from undilute.engines.remote import Remote, parts_of
from undilute.errors import UndiluteError, extra
from undilute.sources.tables import ColumnType

_FIXED = 0
# By the connector's codes. 6 and 7 are TIMESTAMP_LTZ and TIMESTAMP_TZ.
_TYPES: dict[int, ColumnType] = {1: "float", 2: "text", 3: "date", 13: "boolean"}
_TYPES |= {4: "timestamp", 8: "timestamp", 6: "instant", 7: "instant"}


class SnowflakeDialect(Dialect):
    name = "snowflake"
    timestamp = "TIMESTAMP_NTZ"
    infinity = "'inf'"
    instant, zoned = "TIMESTAMP_TZ", "timestamp"
    bit_or = "BITOR_AGG"
    has_quantiles = False  # one level at a time
    _first_group = r"'\\1'"

    def qualified(self, name: str) -> str:
        """As in its own SQL, a plain name is in capitals and a quoted one is exact."""
        parts = re.findall(r'"((?:[^"]|"")*)"|([^.]+)', name)
        return ".".join(self.quote(plain.upper() or exact.replace('""', '"')) for exact, plain in parts)

    def for_copies(self) -> Dialect:
        return _InCapitals()

    def _quoted(self, text: str) -> str:
        return super()._quoted(text.replace("\\", "\\\\"))

    def number(self, value: float) -> str:
        """A bare one is a decimal, even with an exponent."""
        return f"CAST('{float(value)!r}' AS DOUBLE)"

    def series(self, rows: int) -> str:
        return f"TABLE(GENERATOR(ROWCOUNT => {rows}))"

    def bit_and(self, sql: str, bits: int) -> str:
        return f"BITAND({sql}, {bits})"

    def extreme(self, function: str, values: list[str]) -> str:
        return f"{function}_IGNORE_NULLS({', '.join(map(self.as_double, values))})"

    def scramble(self, sql: str, seed: int) -> str:
        return f"ABS(HASH(HASH({sql}), {seed}) % 2147483648)"

    def microseconds(self, sql: str, kind: ColumnType, zone: str) -> str:
        if kind != "instant":
            sql = f"CONVERT_TIMEZONE({self.literal(zone)}, 'UTC', CAST({sql} AS TIMESTAMP_NTZ))"
        return f"DATE_PART(EPOCH_MICROSECOND, {sql})"

    def local_time(self, microseconds: str, zone: str) -> str:
        return f"CONVERT_TIMEZONE('UTC', {self.literal(zone)}, TO_TIMESTAMP_NTZ({microseconds}, 6))"

    def in_zone(self, instant: str, zone: str) -> str:
        return self.local_time(self.microseconds(instant, "instant", zone), zone)

    def days_since(self, day: date, local_time: str) -> str:
        return f"DATEDIFF(DAY, {self.day(day)}, CAST({local_time} AS DATE))"

    def row_id(self) -> str:
        return "row_number() OVER (ORDER BY NULL)"


class _InCapitals(SnowflakeDialect):
    def stored(self, name: str) -> str:
        return name.upper() if name.isidentifier() and name.isascii() else name


class Snowflake(Remote):
    title, dialect, is_proven = "Snowflake", SnowflakeDialect(), False

    def _connected(self, url: str) -> Any:
        parts, names, options = parts_of(url)
        login = {"account": parts.hostname, "user": parts.username, "password": parts.password}
        given = {key: unquote(value) for key, value in login.items() if value}
        given |= dict(zip(("database", "schema"), names, strict=False)) | options
        connection = extra("snowflake.connector", "snowflake").connect(**given)
        self._cleanup.callback(connection.close)
        return connection

    def _execute(self, sql: str) -> list[Row]:
        """The connector cancels a query that is interrupted."""
        zone = {"TIMEZONE": self.options.zone}  # for this statement, so the user's session stays as it was
        with closing(self.client.cursor()) as cursor:
            is_new = "statement_parameters" in inspect.signature(cursor.execute).parameters  # from 5.0
            settings = {"statement_parameters" if is_new else "_statement_params": zone}
            return list(cursor.execute(sql, **settings).fetchall())

    def _said(self, error: Exception) -> str:
        return " ".join(str(error).split())

    def store(self, sql: str) -> str | None:
        return None if self._in_transaction else super().store(sql)

    @cached_property
    def _in_transaction(self) -> bool:
        """Making a table would commit it."""
        with suppress(UndiluteError):
            return self._run("SELECT CURRENT_TRANSACTION()")[0][0] is not None
        return False

    def describe(self, sql: str) -> dict[str, ColumnType]:
        with self._explained(), closing(self.client.cursor()) as cursor:
            return {column.name: _type(column) for column in cursor.describe(sql)}


def _type(column: Any) -> ColumnType:
    if column.type_code == _FIXED:
        return "float" if column.scale else "integer"
    return _TYPES.get(column.type_code, "other")
