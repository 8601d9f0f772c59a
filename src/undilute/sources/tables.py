"""What we know of a source's columns, and how we need them read."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Literal

from undilute.errors import UndiluteError, suggestion
lazy from undilute.engines.dialect import Dialect

# `timestamp` has no zone; `instant` has one.
ColumnType = Literal["integer", "float", "boolean", "text", "date", "timestamp", "instant", "other"]
NUMERIC = ("integer", "float", "boolean")
TIMES = ("date", "timestamp", "instant")
# How text is read: as a time, an id or label, whichever type fits, a number, or as it is.
Role = Literal["time", "label", "value", "number", "text"]
ROLES: tuple[Role, ...] = ("time", "label", "value", "number", "text")


@dataclass(frozen=True)
class Table:
    sql: str  # what follows FROM
    name: str  # what the user calls it
    columns: dict[str, ColumnType]
    is_file: bool = False
    period: str = ""  # in words, where only some days are read

    def lookup(self, name: str) -> str | None:
        """The column's own spelling. Letter case and outer spaces do not count."""
        if name in self.columns:
            return name
        matches = [column for column in self.columns if column.strip().casefold() == name.strip().casefold()]
        return matches[0] if len(matches) == 1 else None

    def find(self, name: str) -> str:
        column = self.lookup(name)
        if column is None:
            raise UndiluteError(f"{self.name} has no column {name!r}. {suggestion(name, self.columns)}")
        return column

    def read_as(self, name: str, role: Role) -> str:
        """The column that holds this one as `role` reads it."""
        column = self.find(name)
        return twin(column, role) if twin(column, role) in self.columns else column


def type_named(name: str, patterns: dict[str, ColumnType]) -> ColumnType:
    """From an engine's own name for a type."""
    return next((kind for pattern, kind in patterns.items() if re.fullmatch(pattern, name)), "other")


def twin(column: str, role: Role) -> str:
    """Each use of a text column reads it in its own way, so that 1.10 is a label here and a number there."""
    return f"{column} as {role}"


@dataclass(frozen=True)
class Period:
    """The days outside which a source's rows do not matter."""

    column: str
    first: date | None
    stop: date | None

    def __str__(self) -> str:
        return (f" from {self.first}" if self.first else "") + (f" before {self.stop}" if self.stop else "")


@dataclass
class Needs:
    """How the plan uses a source's columns, which decides how their text is read."""

    roles: dict[str, set[Role]] = field(default_factory=dict)
    spare: set[str] = field(default_factory=set)  # passed on as they come, though no number depends on them
    lenient: bool = False  # leave an unclear column as text, when it is only being looked at
    period: Period | None = None
    two_scans: bool = False  # are enough: one for its times, and one that adds it up

    def add(self, uses: Iterable[tuple[str, Role]]) -> Needs:
        for column, role in uses:
            self.roles.setdefault(column, set()).add(role)
        return self

    @property
    def uses(self) -> list[tuple[str, Role]]:
        return [(name, role) for name in sorted(self.roles) for role in ROLES if role in self.roles[name]]

    @property
    def columns(self) -> list[str]:
        return sorted(self.roles.keys() | self.spare)


def cleaned(table: Table, name: str, dialect: Dialect) -> str:
    """NaN is missing."""
    column = dialect.quote(name)
    return dialect.without_nan(dialect.as_double(column)) if table.columns[name] == "float" else column


def operand(table: Table, name: str, dialect: Dialect) -> str:
    return dialect.operand(dialect.quote(name), table.columns[name])


def with_operands(table: Table, names: Iterable[str], dialect: Dialect) -> Table:
    """Where these columns hold NaN they are missing, and so not larger than every number."""
    floats = {name: operand(table, name, dialect) for name in names if table.columns[name] == "float"}
    listed = (f"{floats.get(name, dialect.quote(name))} AS {dialect.quote(name)}" for name in table.columns)
    return (
        replace(table, sql=f"(SELECT {', '.join(listed)} FROM {table.sql} AS _source)") if floats else table
    )
