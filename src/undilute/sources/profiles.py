"""What a table's values look like, for `init` to guess from."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from undilute.engines.base import Engine
from undilute.engines.dialect import Dialect
from undilute.errors import UndiluteError
from undilute.sources import clocks
from undilute.sources.tables import NUMERIC, TIMES, ColumnType, Needs, Table, cleaned
from undilute.spec.models import Source
from undilute.spec.values import label

FEW = 200  # values, which are listed
_SQL = Dialect()


@dataclass(frozen=True)
class Profile:
    """Of one column."""

    name: str
    kind: ColumnType
    present: int
    distinct: int
    levels: dict[str, int]  # the rows of each value, if there are few
    is_whole: bool = False
    low: float | None = None
    high: float | None = None
    moments: tuple[int, int] | None = None  # the first and last, if it can be read as times

    @property
    def is_flag(self) -> bool:
        return self.kind == "boolean" or (self.is_whole and self.low in (0, 1) and self.high in (0, 1))


@dataclass(frozen=True)
class Profiled:
    source: Source
    table: Table
    rows: int
    columns: dict[str, Profile]
    engine: Engine

    @property
    def title(self) -> str:
        return f"{self.table.name}, sheet {self.source.sheet!r}," if self.source.sheet else self.table.name

    def _text(self, column: Profile) -> str:
        return _SQL.as_text(cleaned(self.table, column.name, _SQL), column.kind)

    def units_by(self, column: Profile, unit: str) -> dict[str, int]:
        counts = f"SELECT {_SQL.quote(column.name)}, COUNT(DISTINCT {_SQL.quote(unit)}) FROM {self.table.sql}"
        return {
            label(value): units
            for value, units in self.engine.fetch(f"{counts} GROUP BY 1")
            if value is not None
        }

    def sticks(self, column: Profile, unit: Profile) -> tuple[int, float]:
        """The units that have several rows, and the share of them that keep one value of the column."""
        one, units = _SQL.quote(column.name), _SQL.quote(unit.name)
        same = f"SELECT MIN({one}) = MAX({one}) AS same FROM {self.table.sql} WHERE {units} IS NOT NULL"
        [(several, share)] = self.engine.fetch(
            f"SELECT COUNT(*), AVG(same::INT) FROM ({same} GROUP BY {units} HAVING COUNT(*) > 1)"
        )
        return several, 1.0 if share is None else share

    def is_only_within(self, flag: Profile, column: Profile) -> bool:
        """Whether it is true in some rows of one value of the column, and in no others."""
        yes, one = f"{_SQL.quote(flag.name)}::INT = 1", _SQL.quote(column.name)
        [(values, rows)] = self.engine.fetch(
            f"SELECT COUNT(DISTINCT {one}), COUNT(*) FROM {self.table.sql} WHERE {yes}"
        )
        return values == 1 and rows >= 20 and rows not in column.levels.values()

    def shared(self, column: Profile, other: Profiled, theirs: Profile) -> int:
        """How many values two columns have in common."""
        each = (
            f"SELECT LOWER(LTRIM({file._text(one)}, '0')) AS id FROM {file.table.sql}"
            for file, one in ((self, column), (other, theirs))
        )
        return int(self.engine.fetch(f"SELECT COUNT(id) FROM ({' INTERSECT '.join(each)})")[0][0])

    def sums_by(self, column: Profile, by: Profile) -> dict[str, float]:
        """For each value of `by` that has any."""
        number = _SQL.as_double(cleaned(self.table, column.name, _SQL), column.kind)
        sums = self.engine.fetch(
            f"SELECT {_SQL.quote(by.name)}, SUM({number}) FROM {self.table.sql} GROUP BY 1"
        )
        return {label(value): total for value, total in sums if value is not None and total}

    def values(self, names: list[str]) -> list[dict[str, Any]]:
        rows = self.engine.fetch(f"SELECT {', '.join(map(_SQL.quote, names))} FROM {self.table.sql}")
        return [dict(zip(names, row, strict=True)) for row in rows]


def profiled(engine: Engine, source: Source) -> Profiled:
    table = engine.open(source, [])
    # A column that some files lack cannot be used, but it must not hide the others.
    names = [name for name in table.columns if engine.is_usable(table, name)]
    table = engine.read(table, source, Needs(lenient=True).add((name, "value") for name in names))
    [(rows,)] = engine.fetch(f"SELECT COUNT(*) FROM {table.sql}")
    if not rows:
        raise UndiluteError(f"{table.name} has no rows.")
    columns = {name: _profile(engine, table, name) for name in names if table.columns[name] != "other"}
    return Profiled(source, table, rows, columns, engine)


def has_rows(engine: Engine, table: Table) -> bool:
    return engine.any_row(table, "TRUE")


def _profile(engine: Engine, table: Table, name: str) -> Profile:
    kind, sql = table.columns[name], cleaned(table, name, _SQL)
    number = _SQL.as_double(sql, kind) if kind in NUMERIC else "NULL::DOUBLE"
    [(present, distinct, whole, low, high)] = engine.fetch(
        f"SELECT COUNT({sql}), COUNT(DISTINCT {sql}), bool_and({number} = FLOOR({number})), MIN({number}), "
        f"MAX({number}) FROM {table.sql}"
    )
    levels = []
    if distinct <= FEW and kind not in TIMES:
        counts = f"SELECT {sql}, COUNT(*) FROM {table.sql} WHERE {sql} IS NOT NULL GROUP BY 1"
        levels = engine.fetch(f"{counts} ORDER BY 1")
    listed = {label(value): rows for value, rows in levels}
    return Profile(
        name, kind, present, distinct, listed, bool(whole), low, high, _moments(engine, table, name)
    )


def _moments(engine: Engine, table: Table, name: str) -> tuple[int, int] | None:
    with suppress(UndiluteError):
        clock = clocks.as_stored(engine, table, name, "UTC")
        first, last = (clocks.extreme(engine, table, clock, end) for end in ("MIN", "MAX"))
        if first is not None and last is not None:
            return first, last
    return None


def equals(column: Profile, value: str) -> str:
    """For a spec."""
    return f"{quoted(column.name)} = {_SQL.literal(value) if column.kind == 'text' else value}"


def is_one_of(column: Profile, values: list[str]) -> str:
    return f"{quoted(column.name)} IN ({', '.join(map(_SQL.literal, values))})"


def is_none_of(column: Profile, values: list[str]) -> str:
    return f"COALESCE({quoted(column.name)}, '') NOT IN ({', '.join(map(_SQL.literal, values))})"


def quoted(name: str) -> str:
    """Always, since a plain name may be one of SQL's own words."""
    return _SQL.quote(name)


def stacked(paths: dict[str, str | None], column: str) -> str:
    """A query for several files as one, each with its label if it has one."""
    labels = {
        path: f", {_SQL.literal(one)} AS {quoted(column)}" if one else "" for path, one in paths.items()
    }
    return " UNION ALL BY NAME ".join(
        f"SELECT *{one} FROM {_SQL.literal(path)}" for path, one in labels.items()
    )


def units_of(source: Source, unit: str) -> str:
    rows = f"({source.query})" if source.query else _SQL.literal(source.table or "")
    return f"SELECT DISTINCT {quoted(unit)} FROM {rows} WHERE {quoted(unit)} IS NOT NULL"
