"""The few things that engines spell differently, as standard SQL has them. All other SQL is shared."""

from datetime import date

from undilute.engines.sql import number, when
from undilute.errors import UndiluteError
from undilute.sources.tables import ColumnType


class Dialect:
    name: str
    double = "DOUBLE"
    string = "VARCHAR"
    numbers_units = False  # whether row numbers stay put, so that they can stand in for wide ids

    def quote(self, name: str) -> str:
        return '"' + name.replace('"', '""') + '"'

    def qualified(self, name: str) -> str:
        return ".".join(map(self.quote, name.split(".")))

    def literal(self, text: str) -> str:
        if "\0" in text:
            raise UndiluteError(f"{text!r} holds a NUL character. Remove it.")
        return "'" + text.replace("'", "''") + "'"

    def constant(self, value: object) -> str:
        if isinstance(value, str):
            return self.literal(value)
        return number(value) if isinstance(value, float) else str(value)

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

    def next_day(self, sql: str) -> str:
        return f"(CAST({sql} AS DATE) + 1)"

    def days_since(self, day: date, local_time: str) -> str:
        return f"(CAST({local_time} AS DATE) - DATE '{day.isoformat()}')"

    def series(self, rows: int) -> str:
        """What follows FROM, for this many rows of nothing."""
        return f"range({rows})"

    def row_id(self) -> str:
        return "CAST(row_number() OVER () AS INTEGER)"

    def microseconds(self, sql: str, kind: ColumnType, zone: str) -> str:
        """Since 1970. A time without a zone is in this one."""
        raise NotImplementedError

    def local_time(self, microseconds: str, zone: str) -> str:
        raise NotImplementedError

    def quantiles(self, sql: str, levels: list[float]) -> str:
        """An array of exact, interpolated quantiles."""
        raise NotImplementedError

    def scramble(self, sql: str, seed: int) -> str:
        """A whole number in [0, 2³¹) that looks random."""
        raise NotImplementedError
