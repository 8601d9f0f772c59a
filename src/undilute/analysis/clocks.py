"""What a source's time column means: its type, its resolution and its range."""

import re
from dataclasses import replace

import numpy as np

from undilute.engines.base import Engine
from undilute.errors import UndiluteError
from undilute.spec import values
from undilute.spec.values import DAY, SECOND
from undilute.sql.logs import Clock, cleaned
from undilute.sql.table import Table, flag, nested, number, select, when

# A count since 1970 shows its step by its size: these ranges cover the years 1973 to 2286 and do not overlap.
_STEPS = {1e8: 1e6, 1e11: 1e3, 1e14: 1.0, 1e17: 1e-3}
# As a count, 2026020314 would be in 2034 and 202602031405 in 1976.
_YEAR_FIRST = re.compile(r"20\d\d(0[1-9]|1[0-2])([0-2]\d|3[01])([01]\d|2[0-3])([0-5]\d)?")
_MINUTE, _HOUR = 60 * SECOND, 3_600 * SECOND
_TICKS = (DAY, _HOUR, 30 * _MINUTE, 15 * _MINUTE, 10 * _MINUTE, 5 * _MINUTE, _MINUTE, SECOND, 1_000)
# With fewer rows, round times may be chance, or typed by hand.
_ENOUGH_ROWS = 200
_STRAY = 0.01  # of a log's rows
_WRONG_CLOCK = 28 * DAY


def as_stored(engine: Engine, table: Table, column: str, zone: str) -> Clock:
    """Enough to tell when each row starts, though not how long it may last."""
    kind = table.columns[column]
    if kind in ("text", "boolean", "other"):
        raise UndiluteError(f"{column!r} does not hold dates or times. Cast it in a `query`.")
    clock = Clock(column, kind, zone, daily=kind == "date")
    if kind in ("integer", "float"):
        clock = replace(clock, microseconds_per_step=_step(engine, table, column))
    return clock


def read(engine: Engine, table: Table, column: str, zone: str) -> Clock:
    clock = as_stored(engine, table, column, zone)
    # pandas and spreadsheets store a date as its midnight, which must not pass for a time of day.
    if clock.daily or _all_rows(engine, table, clock.at_midnight(engine.dialect)):
        return replace(clock, daily=True)
    return replace(clock, partly_daily=_many_at_midnight(engine, table, clock))


def _many_at_midnight(engine: Engine, table: Table, clock: Clock) -> bool:
    """More than rounding to the hour would explain, as when some of the rows were exported as dates."""
    # Every zone's midnight is on a quarter of UTC's hour, and asking the zone is slow.
    midnight = when(
        f"{clock.start(engine.dialect)} % {15 * _MINUTE} = 0", flag(clock.at_midnight(engine.dialect))
    )
    [(rows, round_times, dated)] = engine.fetch(
        f"SELECT COUNT(*), COUNT(midnight), COALESCE(SUM(midnight), 0) "
        f"FROM {nested(select({'midnight': midnight}, f'{table.sql} AS source'), 'times')}"
    )
    return bool(rows >= _ENOUGH_ROWS and dated > min(rows / 5, max(rows / 100, round_times / 2)))


def _all_rows(engine: Engine, table: Table, condition: str) -> bool:
    """Stops at the first row that says no, which is usually the first row."""
    return not engine.fetch(f"SELECT 1 FROM {table.sql} AS source WHERE NOT ({condition}) LIMIT 1")


def _step(engine: Engine, table: Table, column: str) -> float:
    sql = cleaned(table, column, engine.dialect)
    [(low, high)] = engine.fetch(f"SELECT MIN({sql}), MAX({sql}) FROM {table.sql} AS source")
    spelled_out = low is not None and all(_YEAR_FIRST.fullmatch(f"{end:.0f}") for end in (low, high))
    for smallest, step in _STEPS.items():
        if low is None or (smallest <= low <= high < 100 * smallest and not spelled_out):
            return step
    raise UndiluteError(
        f"{column!r} holds numbers from {low} to {high}, which are not seconds, milliseconds or microseconds "
        'since 1970. Turn them into dates in a `query` or, in a CSV, set `date_format`, like "%Y%m%d".'
    )


def with_resolution(engine: Engine, table: Table, clock: Clock, finest: int = 1) -> Clock:
    """The clock, knowing whether its times are rounded to a step longer than `finest`."""
    start = clock.start(engine.dialect)
    # Hours may be UTC's or the zone's, which in India are half an hour apart.
    shift = values.offset(clock.zone) % _HOUR
    for tick in () if clock.daily else (tick for tick in _TICKS if tick > finest):
        whole = (f"({start} + {origin}) % {tick} = 0" for origin in {0, shift % tick})
        if any(_all_rows(engine, table, condition) for condition in whole) and (
            tick <= SECOND or _has_enough_rows(engine, table)
        ):
            return replace(clock, tick=tick)
    return clock


def _has_enough_rows(engine: Engine, table: Table) -> bool:
    return len(engine.fetch(f"SELECT 1 FROM {table.sql} AS source LIMIT {_ENOUGH_ROWS}")) == _ENOUGH_ROWS


def extreme(engine: Engine, table: Table, clock: Clock, function: str) -> int | None:
    """The MIN or MAX time. It is taken before conversion, so a file's own statistics can answer."""
    column = engine.dialect.quote(clock.column)
    found = (
        f"SELECT {function}({cleaned(table, clock.column, engine.dialect)}) AS {column} FROM {table.sql} AS "
        "source"
    )
    [(time,)] = engine.fetch(f"SELECT {clock.start(engine.dialect)} FROM {nested(found, 'extreme')}")
    return None if time is None else int(time)


def span(engine: Engine, table: Table, clock: Clock, gap: int) -> tuple[int, int, int] | None:
    """The first and last time, but for a few rows that this gap cuts off from the rest, and their count."""
    times = select({"moment": clock.start(engine.dialect)}, f"{table.sql} AS source")
    days = engine.fetch(
        f"SELECT MIN(moment), MAX(moment), COUNT(*) FROM {nested(times, 'times')} "
        f"WHERE moment IS NOT NULL GROUP BY FLOOR(moment / {number(DAY)}) ORDER BY 1"
    )
    if not days:
        return None
    first, last, rows = np.array(days, np.int64).T
    gaps = np.flatnonzero(first[1:] - last[:-1] > gap)
    before = rows.cumsum()[gaps] / rows.sum()
    low = max(gaps[before < _STRAY] + 1, default=0)
    high = min(gaps[before > 1 - _STRAY], default=len(rows) - 1)
    return int(first[low]), int(last[high]), int(rows.sum() - rows[low : high + 1].sum())


def latest(engine: Engine, table: Table, clock: Clock, since: int | None) -> int | None:
    """The last time. A phone with a wrong clock must not end an experiment that began at `since`."""
    last = extreme(engine, table, clock, "MAX")
    if last is None or (since is not None and last - since <= _WRONG_CLOCK):
        return last
    found = span(engine, table, clock, _WRONG_CLOCK)
    return found and found[1]


def spelled(time: int | None, zone: str) -> str:
    return "never" if time is None else f"{values.local(time, zone):%Y-%m-%d %H:%M}"
