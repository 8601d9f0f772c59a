"""What a source's time column means: its type, its resolution and its range."""

import re
from dataclasses import dataclass, replace

from undilute.engines.base import Engine
from undilute.engines.dialect import Dialect
from undilute.engines.sql import nested, select, when
from undilute.errors import UndiluteError
from undilute.sources.tables import ColumnType, Table, cleaned
from undilute.spec import values
from undilute.spec.values import DAY, HOUR, MINUTE, SECOND
lazy from undilute.sources.activity import Activity

# A count since 1970 shows its step by its size: these ranges cover the years 1973 to 2286 and do not overlap.
_STEPS = {1e8: 1e6, 1e11: 1e3, 1e14: 1.0, 1e17: 1e-3}
# As a count, 2026020314 would be in 2034 and 202602031405 in 1976.
_YEAR_FIRST = re.compile(r"20\d\d(0[1-9]|1[0-2])([0-2]\d|3[01])([01]\d|2[0-3])([0-5]\d)?")


@dataclass(frozen=True)
class Clock:
    """How a source tells the time."""

    column: str
    kind: ColumnType
    zone: str
    microseconds_per_step: float = 1  # for times given as a count since 1970
    daily: bool = False
    tick: int = 1  # a step of up to a day that all the times are on, in microseconds
    declared: int | None = None  # the source's `resolution`. Times that fall on it were rounded.
    doubted: tuple[int, ...] = ()  # steps on which more times fall than chance explains, longest first

    def start(self, dialect: Dialect) -> str:
        column = dialect.quote(self.column)
        if self.kind not in ("integer", "float"):
            return dialect.microseconds(column, self.kind, self.zone)
        step = self.microseconds_per_step
        if self.kind == "integer" and step >= 1:
            return f"(CAST({column} AS {dialect.bigint}) * {int(step)})"
        count = dialect.without_nan(dialect.as_double(column))
        return f"CAST(FLOOR({count} * {dialect.number(step)}) AS {dialect.bigint})"

    def local(self, dialect: Dialect) -> str:
        if self.kind in ("date", "timestamp"):
            return dialect.quote(self.column)
        return dialect.local_time(self.start(dialect), self.zone)

    def at_midnight(self, dialect: Dialect) -> str:
        return dialect.is_midnight(self.local(dialect))

    def grids(self, step: int, dialect: Dialect) -> list[str]:
        """Each way to fall on this step. Hours may be UTC's or the zone's, half an hour apart in India."""
        origins = sorted({0, values.offset(self.zone) % HOUR % step if step < DAY else 0})
        moments = (f"({self.start(dialect)} + {origin})" for origin in origins)
        return [f"{dialect.remainder(moment, str(min(step, DAY)))} = 0" for moment in moments]

    def on_step(self, step: int, dialect: Dialect) -> str:
        return " OR ".join(self.grids(step, dialect))

    def _end_of_day(self, dialect: Dialect) -> str:
        return f"({dialect.microseconds(dialect.next_day(self.local(dialect)), 'date', self.zone)} - 1)"

    def _rounded_to(self, step: int, otherwise: str, dialect: Dialect) -> str:
        """The end of this step, for a time that falls on its start."""
        ends = when(self.on_step(step, dialect), f"{self.start(dialect)} + {step - 1}", otherwise)
        if step < DAY or self.zone == "UTC":
            return ends
        # Every zone's midnight is on a quarter of UTC's hour, and asking the zone is slow.
        midnight = when(self.at_midnight(dialect), f"{self._end_of_day(dialect)} + {step - DAY}", ends)
        return when(self.on_step(15 * MINUTE, dialect), midnight, otherwise)

    def last(self, dialect: Dialect) -> str:
        """The last moment at which the row could have happened, so that no later event passes for history."""
        if self.daily:
            return self._end_of_day(dialect)
        exact = self.start(dialect) if self.tick == 1 else f"({self.start(dialect)} + {self.tick - 1})"
        return self._rounded_to(self.declared, exact, dialect) if self.declared else exact

    def latest(self, dialect: Dialect) -> str:
        """The same, if every time that looks rounded was."""
        sql = self.last(dialect)
        for step in reversed(self.doubted):
            sql = self._rounded_to(step, sql, dialect)
        return sql


def as_stored(engine: Engine, table: Table, column: str, zone: str) -> Clock:
    """Enough to tell when each row starts, though not how long it may last."""
    kind = table.columns[column]
    if kind in ("text", "boolean", "other"):
        raise UndiluteError(f"{column!r} does not hold dates or times. Cast it in a `query`.")
    clock = Clock(column, kind, zone, daily=kind == "date")
    if kind in ("integer", "float"):
        clock = replace(clock, microseconds_per_step=_step(engine, table, column))
    return clock


def resolved(engine: Engine, table: Table, clock: Clock, activity: Activity, resolution: str | None) -> Clock:
    """A declared resolution has the last word. Otherwise a column of nothing but midnights holds days."""
    column, step = clock.column, values.duration(resolution) if resolution else DAY
    # pandas and spreadsheets store a date as its midnight, which must not pass for a time of day.
    if step == DAY and (clock.daily or activity.all_at_midnight):
        return replace(clock, daily=True)
    if resolution is None:
        return clock
    if clock.daily and step < DAY:
        raise UndiluteError(f"{column!r} holds dates, so its `resolution` cannot be under a day.")
    clock = replace(clock, daily=False, declared=step)
    unrounded = f"{clock.last(engine.dialect)} = {clock.start(engine.dialect)}"
    if step > SECOND and not engine.any_row(table, f"NOT ({unrounded})"):
        raise UndiluteError(f"no time in {column!r} is rounded down to its `resolution` of {resolution}.")
    return clock


def _step(engine: Engine, table: Table, column: str) -> float:
    sql = cleaned(table, column, engine.dialect)
    [(low, high)] = engine.fetch(f"SELECT MIN({sql}), MAX({sql}) FROM {table.sql} AS _source")
    spelled_out = low is not None and all(_YEAR_FIRST.fullmatch(f"{end:.0f}") for end in (low, high))
    for smallest, step in _STEPS.items():
        if low is None or (smallest <= low <= high < 100 * smallest and not spelled_out):
            return step
    raise UndiluteError(
        f"{column!r} holds numbers from {low} to {high}, which are not seconds, milliseconds or microseconds "
        'since 1970. Turn them into dates in a `query` or, in a CSV, set `date_format`, like "%Y%m%d".'
    )


def extreme(engine: Engine, table: Table, clock: Clock, function: str) -> int | None:
    """The MIN or MAX time. It is taken before conversion, so a file's own statistics can answer."""
    column = engine.dialect.quote(clock.column)
    value = f"{function}({cleaned(table, clock.column, engine.dialect)})"
    found = select({column: value}, f"{table.sql} AS _source")
    [(time,)] = engine.fetch(f"SELECT {clock.start(engine.dialect)} FROM {nested(found, 'extreme')}")
    return None if time is None else int(time)


def spelled(time: int | None, zone: str) -> str:
    return "never" if time is None else f"{values.local(time, zone):%Y-%m-%d %H:%M}"
