"""ClickHouse, through clickhouse-connect."""

import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from typing import Any

import pyarrow.ipc

from undilute.engines.base import Row
from undilute.engines.dialect import Dialect, extreme_of_present, with_backslashes
from undilute.engines.remote import Remote
from undilute.errors import UndiluteError, extra
from undilute.sources.tables import ColumnType, Table, type_named
from undilute.spec.models import Source

_TYPES: dict[str, ColumnType] = {
    "Bool": "boolean",
    r"U?Int\d+|Decimal.*, 0[)]": "integer",
    r"B?Float\d+|Decimal.*|Nothing": "float",
    "String|UUID": "text",
    "Date(32)?": "date",
    "DateTime.*": "instant",
}
_CODED = re.compile("Enum|FixedString|IPv")
# These make it read SQL as other engines do. Without the first, an outer join fills in 0 for NULL.
_STANDARD = {"join_use_nulls": "1", "prefer_column_name_to_alias": "1", "cast_keep_nullable": "1"}
# The defaults that we count on, which a profile may have changed.
_EXACT = {
    "count_distinct_implementation": "uniqExact",
    "join_default_strictness": "ALL",
    "enable_positional_arguments": "1",
    "aggregate_functions_null_for_empty": "0",
    "empty_result_for_aggregation_by_empty_set": "0",
    "limit": "0",
}
_EVERY_COLUMN = "asterisk_include_materialized_columns", "asterisk_include_alias_columns"
_AS_ARROW = {"output_format_arrow_string_as_string": 1}
_ROOMY = {"max_query_size": 2**26, "max_ast_elements": 2**22, "max_expanded_ast_elements": 2**24}


def _clause(settings: dict[str, str]) -> str:
    listed = ", ".join(f"{name} = {value}" for name, value in settings.items())
    return f"\nSETTINGS {listed}" if listed else ""


class ClickHouseDialect(Dialect):
    name = "clickhouse"
    double = "Float64"
    string = "String"
    settings = _clause(_STANDARD)
    instant, zoned = "DateTime64(6, 'UTC')", "instant"
    bit_or = "groupBitOr"
    _first_group = r"'\\1'"

    def quote(self, name: str) -> str:
        return with_backslashes(name, '"')

    def _quoted(self, text: str) -> str:
        return with_backslashes(text)

    def rows(self, names: list[str], rows: list[list[str]]) -> str:
        listed = ", ".join(f"tuple({', '.join(row)})" for row in rows)
        columns = ", ".join(f"_one.{place} AS {name}" for place, name in enumerate(names, 1))
        return f"SELECT {columns} FROM (SELECT arrayJoin([{listed}]) AS _one)"

    def series(self, rows: int) -> str:
        return f"numbers({rows})"

    def without_nan(self, sql: str) -> str:
        return f"if(isNaN({sql}), NULL, {sql})"

    def finite(self, sql: str) -> str:
        return f"isFinite({sql})"

    def operand(self, column: str, kind: ColumnType) -> str:
        """Unless it is Nullable, its aggregate over no rows is 0. Decimals mix with no other numbers."""
        if kind == "float":
            return self.without_nan(self.as_double(column))
        return column if kind == "other" else f"toNullable({column})"

    def bit_and(self, sql: str, bits: int) -> str:
        return f"bitAnd({sql}, {bits})"

    def extreme(self, function: str, values: list[str]) -> str:
        return extreme_of_present(function, [self.as_double(value) for value in values])

    def scramble(self, sql: str, seed: int) -> str:
        return f"toInt64(sipHash64(toString({sql}), '{seed}') % 2147483648)"

    def made_of(self, text: str, characters: str) -> str:
        return f"match({text}, '^[{characters}]*$')"

    def microseconds(self, sql: str, kind: ColumnType, zone: str) -> str:
        if kind != "instant":
            sql = f"toString({sql})"
        return f"toUnixTimestamp64Micro(toDateTime64({sql}, 6, {self.literal(zone)}))"

    def local_time(self, microseconds: str, zone: str) -> str:
        return f"fromUnixTimestamp64Micro(toInt64({microseconds}), {self.literal(zone)})"

    def in_zone(self, instant: str, zone: str) -> str:
        return f"toTimeZone({instant}, {self.literal(zone)})"

    def is_midnight(self, local_time: str) -> str:
        return f"{local_time} = toStartOfDay({local_time})"

    def next_day(self, sql: str) -> str:
        return f"(toDate32({sql}) + 1)"

    def days_since(self, day: date, local_time: str) -> str:
        return f"(toInt32(toDate32({local_time})) - {(day - date(1970, 1, 1)).days})"

    def row_id(self) -> str:
        return "toInt64(row_number() OVER ())"

    def following(self, sql: str, window: str) -> str:
        return f"leadInFrame(toNullable({sql})) OVER ({window} ROWS BETWEEN CURRENT ROW AND 1 FOLLOWING)"

    def quantiles(self, sql: str, levels: list[float]) -> str:
        return f"quantilesExactInclusive({', '.join(map(repr, levels))})({sql})"


class ClickHouse(Remote):
    title, dialect = "ClickHouse", ClickHouseDialect()

    def _connected(self, url: str) -> Any:
        client = extra("clickhouse_connect", "clickhouse").get_client(dsn=url, send_receive_timeout=86_400)
        self._cleanup.callback(client.close)
        return client

    def _prepare(self) -> None:
        """Settings go with each query, so the user's client stays as it was."""
        rows = self._raw("SELECT name, value, readonly FROM system.settings", {})
        found, self._may_set = (
            {name: value for name, value, _ in rows},
            {name for name, _, locked in rows if not locked},
        )
        # A limit that is set to `break` would cut an answer short, and say nothing.
        loud = {name: "throw" for name in found if "overflow_mode" in name}
        wanted = {name: value for name, value in (_STANDARD | _EXACT | loud).items() if found[name] != value}
        if locked := [f"{name} = {value}" for name, value in wanted.items() if name not in self._may_set]:
            raise UndiluteError(
                f"ClickHouse: this user may not set {', '.join(locked)}. Put that in the user's profile, or "
                "give it readonly = 2."
            )
        self._theirs = {name: found[name] for name in _STANDARD if name in wanted}
        self._settings: dict[str, Any] = wanted | {
            name: _ROOMY[name] for name in _ROOMY.keys() & self._may_set
        }
        if "session_timezone" in self._may_set:  # for times that users' expressions write
            self._settings["session_timezone"] = self.options.zone
        if not self.client.get_client_setting("session_id"):  # temporary tables live in a session
            self._settings["session_id"] = str(uuid.uuid4())

    def _raw(self, sql: str, settings: dict[str, Any]) -> Sequence[Any]:
        """`query` would add the client's `query_limit`."""
        answer = self.client.raw_query(sql, settings=settings | _AS_ARROW, fmt="Arrow")
        columns = pyarrow.ipc.open_file(answer).read_all().columns if answer else []
        return list(zip(*(column.to_pylist() for column in columns), strict=True))

    def _execute(self, sql: str) -> list[Row]:
        query = str(uuid.uuid4())
        try:
            if sql.startswith(("CREATE", "DROP")):
                self.client.command(sql, settings=self._settings | {"query_id": query})
                return []
            return list(self._raw(sql, self._settings | {"query_id": query}))
        except KeyboardInterrupt:
            with suppress(Exception):  # from another session, since the query holds ours
                kill = f"KILL QUERY WHERE query_id = '{query}' SYNC"
                self.client.command(kill, settings={"session_id": str(uuid.uuid4())})
            raise

    def _said(self, error: Exception) -> str:
        return re.split(r" In scope |\. \(version", str(error).rpartition("DB::Exception: ")[2])[0]

    def _create(self, name: str, sql: str) -> None:
        self._run(f"CREATE TEMPORARY TABLE {name} ENGINE = Memory AS {sql}")

    def describe(self, sql: str) -> dict[str, ColumnType]:
        return {
            name: type_named(_bare(kind), _TYPES) for name, kind, *_ in self._run(f"DESCRIBE (\n{sql}\n)")
        }

    def _found(self, source: Source, expected: list[str]) -> Table:
        """A user's query or view means what it does under the user's own settings."""
        table = super()._found(source, expected)
        settings = self._theirs | {
            name: "1" for name in _EVERY_COLUMN if source.table and name in self._may_set
        }
        rows = f"SELECT * FROM {table.sql} AS _source{_clause(settings)}"
        return self._table(f"(SELECT *{self._as_text(rows)} FROM ({rows}))", table.name)

    def _as_text(self, rows: str) -> str:
        """An Enum would arrive as its number, and a FixedString as bytes."""
        described = self._run(f"DESCRIBE (SELECT * FROM ({rows}))")
        coded = (self.dialect.quote(name) for name, kind, *_ in described if _CODED.match(_bare(kind)))
        casts = ", ".join(f"CAST({column} AS Nullable(String)) AS {column}" for column in coded)
        return f" REPLACE ({casts})" if casts else ""


def _bare(name: str) -> str:
    while wrapped := re.fullmatch(r"(?:Nullable|LowCardinality)\((.*)\)", name):
        name = wrapped[1]
    return name
