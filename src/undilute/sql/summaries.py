"""The two queries that leave the engine: sums per cell, and the units with the largest residuals."""

from collections.abc import Iterable, Iterator, Sequence

from undilute.sql.dialect import Dialect
from undilute.sql.outcome import Column
from undilute.sql.table import group_by, nested, number, select

ZERO, COUNT = 0, 1  # the first two slots of every row of sums
_WIDEST_QUERY = 1_000  # PostgreSQL allows 1,664 columns


class Layout:
    """Which sums are asked for, and the slot of each. A sum that is known or repeated is not computed."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._products: dict[tuple[str, str], int] = {}
        self._slots = {"0": ZERO, "COUNT(*)": COUNT}

    @property
    def width(self) -> int:
        return len(self._slots)

    def _name(self, column: Column) -> str:
        return self._names.setdefault(column.sql, f"c{len(self._names)}")

    def _slot(self, aggregate: str) -> int:
        return self._slots.setdefault(aggregate, len(self._slots))

    def total(self, column: Column) -> int:
        if column.sql in ("0", "1"):
            return COUNT if column.sql == "1" else ZERO
        return self._slot(f"SUM({self._name(column)})")

    def product(self, one: Column, other: Column) -> int:
        pair = (one.sql, other.sql) if one.sql < other.sql else (other.sql, one.sql)
        if pair not in self._products:
            self._products[pair] = self._product(one, other)
        return self._products[pair]

    def _product(self, one: Column, other: Column) -> int:
        if "0" in (one.sql, other.sql):
            return ZERO
        if (
            one.support
            and other.support
            and one.support[0] == other.support[0]
            and one.support != other.support
        ):
            return ZERO
        for factor, rest in ((one, other), (other, one)):
            if factor.sql == "1" or (factor.yes_no and factor.sql == rest.sql) or _covers(factor, rest):
                return self.total(rest)
        return self._slot("SUM({} * {})".format(*sorted([self._name(one), self._name(other)])))

    def largest_square(self, column: Column) -> int:
        """The square is being computed for its sum anyway."""
        if column.sql in ("0", "1"):
            return ZERO  # a constant has no tail
        return self._slot("MAX({0} * {0})".format(self._name(column)))

    def queries(self, table: str, keys: Sequence[str], dialect: Dialect) -> Iterator[str]:
        """Each gives the keys and then some sums, with the cells in the same order."""
        named, inner = [f"k{i}" for i in range(len(keys))], unit_columns(table, keys, self._names, dialect)
        aggregates = list(self._slots)[COUNT:]
        for start in range(0, len(aggregates), _WIDEST_QUERY):
            columns = ", ".join([*named, *aggregates[start : start + _WIDEST_QUERY]])
            order = f"ORDER BY {', '.join(named)}"
            yield f"SELECT {columns}\nFROM {nested(inner, 'unit_columns')}\n{group_by(named)} {order}"


def _covers(indicator: Column, other: Column) -> bool:
    """Whether the column is exactly the indicator of the units that the other is non-zero for."""
    support = indicator.support
    return support is not None and support == other.support and indicator.sql == indicator_of(support).sql


def indicator_of(support: tuple[str, str]) -> Column:
    return Column(Column.of(" = ".join(support)).sql, yes_no=True, support=support)


def linear(terms: Iterable[tuple[float, str]], constant: float) -> str:
    return " + ".join([*(f"{number(factor)} * {name}" for factor, name in terms if factor), number(constant)])


def column_names(columns: Iterable[Column]) -> dict[str, str]:
    """A name for each distinct column, by its SQL."""
    return {sql: f"c{i}" for i, sql in enumerate(dict.fromkeys(column.sql for column in columns))}


def unit_columns(table: str, keys: Sequence[str], names: dict[str, str], dialect: Dialect) -> str:
    """Each unit's keys, as k0, k1 and so on, and then its columns."""
    named = {f"k{i}": sql for i, sql in enumerate(keys)}
    return select(named | {name: dialect.as_double(sql) for sql, name in names.items()}, table)


def largest(units: str, size: str, within: Sequence[int], most: int) -> str:
    """The largest of `unit_columns` for each value of some keys."""
    place = f"row_number() OVER (PARTITION BY {', '.join(f'k{i}' for i in within)} ORDER BY {size} DESC)"
    ranked = select({"*": "*", "place": place}, nested(units, "unit_columns"))
    return f"SELECT * FROM {nested(ranked, 'ranked')} WHERE place <= {most}"
