"""The few things that engines spell differently, as standard SQL has them. All other SQL is shared.

`known.py` has a known answer for each.
"""

from datetime import date

from undilute.engines.sql import when
from undilute.errors import UndiluteError
from undilute.sources.tables import ColumnType


class Dialect:
    name: str  # as SQLGlot has it
    double = "DOUBLE"
    integer, bigint = "INTEGER", "BIGINT"
    string = "VARCHAR"
    timestamp = "TIMESTAMP"  # without a zone
    instant = "TIMESTAMPTZ"
    zoned: ColumnType | None = None  # what `in_zone` gives, where it is needed
    long_number = "DECIMAL(38, 0)"
    infinity = "'Infinity'"
    bit_or = "BIT_OR"  # the aggregate
    fence = ""  # ends a subquery whose columns would otherwise be worked out again at each use
    settings = ""  # ends a statement that is run by hand
    numbers_units = False  # whether row numbers stay put, so that they can stand in for wide ids
    has_quantiles = True  # exact ones, as an aggregate
    widest: int | None = None  # columns of a table
    _first_group = r"'\1'"

    def quote(self, name: str) -> str:
        return '"' + self.stored(name).replace('"', '""') + '"'

    def stored(self, name: str) -> str:
        """The engine's name for a column that we know by this one."""
        return name

    def qualified(self, name: str) -> str:
        return ".".join(map(self.quote, name.split(".")))

    def field(self, column: str, names: list[str]) -> str:
        """Of a struct."""
        return ".".join(map(self.quote, [column, *names]))

    def for_copies(self) -> Dialect:
        """For tables that were read elsewhere, and would be loaded here under the same names."""
        return self

    def literal(self, text: str) -> str:
        if "\0" in text:
            raise UndiluteError(f"{text!r} holds a NUL character. Remove it.")
        return self._quoted(text)

    def _quoted(self, text: str) -> str:
        return "'" + text.replace("'", "''") + "'"

    def number(self, value: float) -> str:
        """An exponent keeps it from being read as a short decimal."""
        text = repr(float(value))
        return f"({text}{'' if 'e' in text else 'e0'})"

    def constant(self, value: object) -> str:
        if isinstance(value, str):
            return self.literal(value)
        return self.number(value) if isinstance(value, float) else str(value)

    def rows(self, names: list[str], rows: list[list[str]]) -> str:
        """A query that gives these values."""
        listed = ", ".join(f"({', '.join(row)})" for row in rows)
        return f"SELECT * FROM (VALUES {listed}) AS _values ({', '.join(names)})"

    def series(self, rows: int) -> str:
        """What follows FROM, for this many rows of nothing."""
        return f"range({rows})"

    # Numbers

    def as_double(self, sql: str, kind: ColumnType = "float") -> str:
        return f"CAST({f'CAST({sql} AS {self.integer})' if kind == 'boolean' else sql} AS {self.double})"

    def as_boolean(self, sql: str, kind: ColumnType) -> str:
        if kind in ("integer", "float"):
            return f"({sql} <> 0)"
        return sql if kind == "boolean" else f"CAST({sql} AS BOOLEAN)"

    def without_nan(self, sql: str) -> str:
        return f"NULLIF({sql}, CAST('NaN' AS {self.double}))"

    def finite(self, sql: str) -> str:
        return f"ABS({sql}) < CAST({self.infinity} AS {self.double})"

    def operand(self, column: str, kind: ColumnType) -> str:
        """For users' expressions: whole numbers cannot overflow, and decimals stay exact for `a + b = c`."""
        if kind == "float":
            return when(f"{self.without_nan(self.as_double(column))} IS NOT NULL", column)
        return f"CAST({column} AS {self.bigint})" if kind == "integer" else column

    def fits_32_bits(self, sql: str) -> str:
        """Dekker's split rounds a double to 24 binary digits. Not every engine has a shorter float."""
        scaled = f"({sql} * {2**29 + 1})"
        return f"{scaled} - ({scaled} - {sql}) = {sql}"

    def factor(self, sql: str) -> str:
        """A value that is about to be multiplied."""
        return sql

    def remainder(self, sql: str, divisor: str) -> str:
        return f"({sql} % {divisor})"

    def bit_and(self, sql: str, bits: int) -> str:
        return f"({sql} & {bits})"

    def extreme(self, function: str, values: list[str]) -> str:
        """GREATEST or LEAST of those that are not NULL."""
        return f"{function}({', '.join(values)})"

    def scramble(self, sql: str, seed: int) -> str:
        """A whole number in [0, 2³¹) that looks random."""
        raise NotImplementedError

    # Text

    def as_text(self, sql: str, kind: ColumnType) -> str:
        """A label or id as text, where 7.0 is 7 and a blank is missing."""
        if kind == "float":
            whole = f"CAST(CAST({sql} AS {self.bigint}) AS {self.string})"
            return when(f"{sql} = FLOOR({sql}) AND ABS({sql}) < 1e18", whole, self._fraction(sql))
        text = f"CAST({sql} AS {self.string})"
        return text if kind == "integer" else f"NULLIF(TRIM({text}), '')"

    def _fraction(self, sql: str) -> str:
        return f"CAST({sql} AS {self.string})"

    def without_point_zero(self, sql: str) -> str:
        """pandas saves whole numbers as 7.0 once a column has a gap."""
        pattern = self.literal("^(-?[0-9]+)[.]0+$")
        return when(f"{sql} LIKE '%.0'", f"REGEXP_REPLACE({sql}, {pattern}, {self._first_group})", sql)

    def made_of(self, text: str, characters: str) -> str:
        return f"TRANSLATE({text}, '{characters}', '') = ''"

    def holds_uuid(self, text: str) -> str:
        return f"{text} LIKE '%________-____-____-____-____________%'"

    # Times

    def microseconds(self, sql: str, kind: ColumnType, zone: str) -> str:
        """Since 1970. A time without a zone is in this one."""
        raise NotImplementedError

    def local_time(self, microseconds: str, zone: str) -> str:
        raise NotImplementedError

    def in_zone(self, instant: str, zone: str) -> str:
        """For users' expressions, on engines where each value brings a zone of its own."""
        return instant

    def day(self, day: date) -> str:
        """To compare with a column of any type of time."""
        return f"DATE '{day.isoformat()}'"

    def is_midnight(self, local_time: str) -> str:
        return f"{local_time} = CAST(CAST({local_time} AS DATE) AS {self.timestamp})"

    def next_day(self, sql: str) -> str:
        return f"(CAST({sql} AS DATE) + 1)"

    def days_since(self, day: date, local_time: str) -> str:
        return f"(CAST({local_time} AS DATE) - {self.day(day)})"

    # Over many rows

    def row_id(self) -> str:
        return f"CAST(row_number() OVER () AS {self.integer})"

    def partition(self, sql: str) -> str:
        """What follows PARTITION BY, for a value of any type."""
        return sql

    def following(self, sql: str, window: str) -> str:
        """The next row's value, or NULL."""
        return f"LEAD({sql}) OVER ({window})"

    def quantiles(self, sql: str, levels: list[float]) -> str:
        """An array of exact, interpolated quantiles."""
        raise NotImplementedError


def with_backslashes(text: str, quote: str = "'") -> str:
    return quote + text.replace("\\", "\\\\").replace(quote, "\\" + quote) + quote


def extreme_of_present(function: str, values: list[str]) -> str:
    """For engines where one NULL makes GREATEST NULL."""
    filled = (f"COALESCE({', '.join(values[place:] + values[:place])})" for place in range(len(values)))
    return f"{function}({', '.join(filled)})"
