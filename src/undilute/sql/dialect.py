"""The few things that DuckDB, PostgreSQL and Spark spell differently. All other SQL is shared."""

from datetime import date

from undilute.errors import UndiluteError, suggestion
from undilute.sql.table import ColumnType, number, when


class Dialect:
    name = "duckdb"
    double = "DOUBLE"
    string = "VARCHAR"
    numbers_units = True  # whether row numbers stay put, so that they can stand in for wide ids

    def quote(self, name: str) -> str:
        return '"' + name.replace('"', '""') + '"'

    def qualified(self, name: str) -> str:
        return ".".join(map(self.quote, name.split(".")))

    def literal(self, text: str) -> str:
        if "\0" in text:
            raise UndiluteError(f"{text!r} holds a NUL character. Remove it.")
        return "'" + text.replace("'", "''") + "'"

    def constant(self, value: object) -> str:
        return (
            self.literal(value)
            if isinstance(value, str)
            else number(value)
            if isinstance(value, float)
            else str(value)
        )

    def as_double(self, sql: str, kind: ColumnType = "float") -> str:
        return f"CAST({f'CAST({sql} AS INTEGER)' if kind == 'boolean' else sql} AS {self.double})"

    def without_nan(self, sql: str) -> str:
        return f"NULLIF({sql}, CAST('NaN' AS {self.double}))"

    def finite(self, sql: str) -> str:
        return f"ABS({sql}) < CAST('Infinity' AS {self.double})"

    def as_boolean(self, sql: str, kind: ColumnType) -> str:
        if kind in ("integer", "float"):
            return f"({sql} <> 0)"
        return sql if kind == "boolean" else f"CAST({sql} AS BOOLEAN)"

    def as_text(self, sql: str, kind: ColumnType) -> str:
        """A label or id as text, where 7.0 is 7 and a blank is missing."""
        text = f"CAST({sql} AS {self.string})"
        if kind == "float":
            whole = f"CAST(CAST({sql} AS BIGINT) AS {self.string})"
            return when(f"{sql} = FLOOR({sql}) AND ABS({sql}) < 1e18", whole, text)
        return text if kind == "integer" else f"NULLIF(TRIM({text}), '')"

    def without_point_zero(self, sql: str) -> str:
        """pandas saves whole numbers as 7.0 once a column has a gap."""
        pattern = self.literal("^(-?[0-9]+)[.]0+$")
        return when(f"{sql} LIKE '%.0'", f"REGEXP_REPLACE({sql}, {pattern}, {self._first_group})", sql)

    _first_group = r"'\1'"

    def microseconds(self, sql: str, kind: ColumnType, zone: str) -> str:
        if kind == "instant":  # the cast is for nanoseconds, which epoch_us does not take with a zone
            return f"epoch_us(CAST({sql} AS TIMESTAMPTZ))"
        if zone == "UTC":
            return f"epoch_us({sql})"
        return f"epoch_us(timezone({self.literal(zone)}, CAST({sql} AS TIMESTAMP)))"

    def local_time(self, microseconds: str, zone: str) -> str:
        if zone == "UTC":
            return f"make_timestamp({microseconds})"
        return f"timezone({self.literal(zone)}, make_timestamptz({microseconds}))"

    def next_day(self, sql: str) -> str:
        return f"(CAST({sql} AS DATE) + 1)"

    def days_since(self, day: date, local_time: str) -> str:
        return f"(CAST({local_time} AS DATE) - DATE '{day.isoformat()}')"

    def quantiles(self, sql: str, levels: list[float]) -> str:
        return f"quantile_cont({sql}, [{', '.join(map(number, levels))}])"

    def row_id(self) -> str:
        return "CAST(row_number() OVER () AS INTEGER)"

    def scramble(self, sql: str, seed: int) -> str:
        """A whole number in [0, 2³¹) that looks random."""
        return f"CAST(hash(xor(hash({sql}), hash({seed}))) >> 33 AS BIGINT)"


class Postgres(Dialect):
    name = "postgres"
    double = "DOUBLE PRECISION"
    string = "TEXT"
    numbers_units = False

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

    def quantiles(self, sql: str, levels: list[float]) -> str:
        listed = f"CAST(ARRAY[{', '.join(map(number, levels))}] AS {self.double}[])"
        return f"percentile_cont({listed}) WITHIN GROUP (ORDER BY {sql})"

    def scramble(self, sql: str, seed: int) -> str:
        return f"(hashtextextended(CAST({sql} AS TEXT), {seed}) & 2147483647)"


class Spark(Dialect):
    name = "spark"
    string = "STRING"
    numbers_units = False
    _first_group = "'$1'"

    def quote(self, name: str) -> str:
        return "`" + name.replace("`", "``") + "`"

    def literal(self, text: str) -> str:
        return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"

    def microseconds(self, sql: str, kind: ColumnType, zone: str) -> str:
        # The engine sets the session's zone to the experiment's, and this cast uses it.
        return f"unix_micros(CAST({sql} AS TIMESTAMP))"

    def local_time(self, microseconds: str, zone: str) -> str:
        return f"CAST(timestamp_micros({microseconds}) AS TIMESTAMP_NTZ)"

    def days_since(self, day: date, local_time: str) -> str:
        return f"datediff(CAST({local_time} AS DATE), DATE '{day.isoformat()}')"

    def quantiles(self, sql: str, levels: list[float]) -> str:
        return f"percentile({sql}, array({', '.join(map(number, levels))}))"

    def row_id(self) -> str:
        return "monotonically_increasing_id()"

    def scramble(self, sql: str, seed: int) -> str:
        return f"pmod(xxhash64({sql}, {seed}), 2147483648)"


DIALECTS = {dialect.name: dialect for dialect in (Dialect(), Postgres(), Spark())}


def dialect_named(name: str) -> Dialect:
    found = DIALECTS.get(name.lower().replace("postgresql", "postgres"))
    if found is None:
        raise UndiluteError(f"{name!r} is not a dialect. {suggestion(name, DIALECTS)}")
    return found
