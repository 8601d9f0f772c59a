"""What a source's time column means: its type, its resolution and its range."""

from dataclasses import replace

from undilute.engines.base import Engine
from undilute.errors import UndiluteError
from undilute.spec import values
from undilute.spec.values import SECOND
from undilute.sql.logs import Clock, cleaned
from undilute.sql.table import Table, flag, nested

# A count since 1970 shows its step by its size: these ranges cover the years 1973 to 2286 and do not overlap.
_STEPS = {1e8: 1e6, 1e11: 1e3, 1e14: 1.0, 1e17: 1e-3}
_TICKS = (3_600 * SECOND, 60 * SECOND, SECOND, 1_000)
# With fewer rows, round times may be chance, or typed by hand.
_ENOUGH_ROWS = 200


def read(engine: Engine, table: Table, column: str, zone: str) -> Clock:
    kind = table.columns[column]
    if kind in ("text", "boolean", "other"):
        raise UndiluteError(f"{column!r} does not hold dates or times. Cast it in a `query`.")
    clock = Clock(column, kind, zone, daily=kind == "date")
    if kind in ("integer", "float"):
        clock = replace(clock, microseconds_per_step=_step(engine, table, column))
    # pandas and spreadsheets store a date as its midnight, which must not pass for a time of day.
    midnight = clock.at_midnight(engine.dialect)
    if clock.daily or _all_rows(engine, table, midnight):
        return replace(clock, daily=True)
    rows, dated = _sample(engine, table, flag(midnight))
    return replace(clock, partly_daily=rows >= _ENOUGH_ROWS and dated > rows / 5)


def _all_rows(engine: Engine, table: Table, condition: str) -> bool:
    """Stops at the first row that says no, which is usually the first row."""
    return not engine.fetch(f"SELECT 1 FROM {table.sql} AS source WHERE NOT ({condition}) LIMIT 1")


def _step(engine: Engine, table: Table, column: str) -> float:
    sql = cleaned(table, column, engine.dialect)
    [(low, high)] = engine.fetch(f"SELECT MIN({sql}), MAX({sql}) FROM {table.sql} AS source")
    for smallest, step in _STEPS.items():
        if low is None or smallest <= low <= high < 100 * smallest:
            return step
    raise UndiluteError(
        f"{column!r} holds numbers from {low} to {high}, which are not seconds, milliseconds or microseconds "
        'since 1970. Turn them into dates in a `query` or, in a CSV, set `date_format`, like "%Y%m%d".'
    )


def with_resolution(engine: Engine, table: Table, clock: Clock, finest: int = 1) -> Clock:
    """The clock, knowing whether its times are rounded to a step longer than `finest`."""
    start = clock.start(engine.dialect)
    for tick in () if clock.daily else (tick for tick in _TICKS if tick > finest):
        if _all_rows(engine, table, f"{start} % {tick} = 0") and (
            tick <= SECOND or _sample(engine, table, "1")[0] >= _ENOUGH_ROWS
        ):
            return replace(clock, tick=tick)
    return clock


def _sample(engine: Engine, table: Table, marker: str) -> tuple[int, int]:
    """How many of the first rows were read, and how many have the marker."""
    first = nested(f"SELECT {marker} AS flagged FROM {table.sql} AS source LIMIT 10000", "first_rows")
    [(rows, flagged)] = engine.fetch(f"SELECT COUNT(*), COALESCE(SUM(flagged), 0) FROM {first}")
    return rows, flagged


def extreme(engine: Engine, table: Table, clock: Clock, function: str) -> int | None:
    """The MIN or MAX time. It is taken before conversion, so a file's own statistics can answer."""
    column = engine.dialect.quote(clock.column)
    found = (
        f"SELECT {function}({cleaned(table, clock.column, engine.dialect)}) AS {column} FROM {table.sql} AS "
        "source"
    )
    [(time,)] = engine.fetch(f"SELECT {clock.start(engine.dialect)} FROM {nested(found, 'extreme')}")
    return None if time is None else int(time)


def spelled(time: int | None, zone: str) -> str:
    return "never" if time is None else f"{values.local(time, zone):%Y-%m-%d %H:%M}"
