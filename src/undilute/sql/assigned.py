"""From rows of assignments to one row per unit: its arm, its moment of assignment and its attributes."""

from dataclasses import dataclass, replace
from datetime import date, datetime
from enum import IntEnum

from undilute.spec import values
from undilute.spec.models import Window
from undilute.sql.dialect import Dialect
from undilute.sql.logs import Log, rows
from undilute.sql.table import Stage, flag, nested, same, select

ASSIGNED = "_assigned"
USABLE = "_usable"
NEAR, LED = "_near", "_led"
LEAD = 5 * values.SECOND  # how far a request's trigger may come before its assignment


class Status(IntEnum):
    ANALYSED = 0
    TIED = 1  # in several variants, and no earliest
    STILL_FOLLOWED = 2


@dataclass(frozen=True)
class Period:
    """The window in microseconds. `stop` is the earlier of its end and the end of `as_of`."""

    zone: str
    start: int | None
    end: int | None
    as_of: int | None
    history: int | None
    follow: int | None
    clock_change: int = 0  # the slack that keeps whole days whole when the clocks change

    @classmethod
    def of(cls, window: Window, as_of: date | datetime | None) -> "Period":
        zone = window.timezone
        start, end, look = (
            values.instant(value, zone) if value else None for value in (window.start, window.end, as_of)
        )
        if look is not None:
            look = look + 1 if isinstance(as_of, datetime) else values.end_of_day(look, zone)
        history, follow = (
            values.duration(text) if text else None for text in (window.history, window.follow)
        )
        return cls(zone, start, end, look, history, follow)

    @property
    def stop(self) -> int | None:
        return min((limit for limit in (self.end, self.as_of) if limit is not None), default=None)


@dataclass(frozen=True)
class Attribute:
    """A column of the assignments that is read from a unit's earliest row."""

    name: str  # in the unit table
    sql: str
    numeric: bool


def in_time(log: Log, period: Period) -> str:
    return (
        f"(__start IS NULL OR __start < {period.stop})" if log.clock and period.stop is not None else "TRUE"
    )


def arm(spellings: list[list[object]], dialect: Dialect) -> str:
    """Each arm's number, from all the ways in which the data spells its label."""
    cases = [
        f"WHEN {dialect.constant(value)} THEN {index}"
        for index, same in enumerate(spellings)
        for value in same
    ]
    return f"CASE __variant {' '.join(cases)} END"


def usable(log: Log, period: Period, arm_sql: str) -> Stage:
    """The rows that can assign a unit."""
    conditions = [f"{arm_sql} IS NOT NULL"]
    conditions += ["__unit IS NOT NULL"] if log.unit else []
    conditions += [f"__start IS NOT NULL AND {in_time(log, period)}"] if log.clock else []
    return Stage(USABLE, select({"*": "*", "__arm": arm_sql}, log.rows, f"WHERE {' AND '.join(conditions)}"))


def assigned(
    log: Log,
    period: Period,
    attributes: list[Attribute],
    own: dict[str, str] | None,
    key: str,
    *,
    kept: bool,
    led: bool,
) -> list[Stage]:
    """`own` holds further columns if there is one row per unit, and is None if rows must be grouped."""
    stages = [] if own is not None else _earliest_rows(log, attributes)
    since = ("LEAST(__start, COALESCE(__led, __start))" if led else "__start") if log.clock else period.start
    status = str(int(Status.ANALYSED))
    if since is not None and period.follow and period.stop is not None:
        status = (
            f"{flag(f'{since} + {period.follow - period.clock_change} > {period.stop}')} * "
            f"{int(Status.STILL_FOLLOWED)}"
        )
    columns = {"__key": key, "__arm": "__arm"} | (same("__unit") if log.unit else {})
    columns |= {} if since is None else {"__since": f"CAST({since} AS BIGINT)"}
    if own is None:
        columns |= {
            "__status": f"CASE WHEN __tied THEN {int(Status.TIED)} ELSE {status} END",
            **same("__several"),
        }
        columns |= same(*(attribute.name for attribute in attributes))
    else:
        columns |= {"__status": status, "__several": "0"} | {one.name: one.sql for one in attributes} | own
    source = (stages[-1].name if stages else USABLE) + f" LEFT JOIN {LED} ON __unit = __who" * led
    return [*stages, Stage(ASSIGNED, select(columns, source), kept)]


def near_triggers(log: Log, dialect: Dialect, within: int) -> list[Stage]:
    """Each trigger that shortly precedes a row of the assignments, with its `__lag`."""
    own = rows(replace(log, stage=f"{log.stage}_near", id=None), dialect)
    fired = select({"__who": "__unit", "__at": "__start", "__last": "__time"}, own.name, f"WHERE {log.fired}")
    columns = same("__who", "__at") | {"__lag": "__start - __last"}
    joined = f"{USABLE} JOIN {nested(fired, 'fired')} ON __unit = __who"
    return [own, Stage(NEAR, select(columns, joined, f"WHERE __start - __last BETWEEN 1 AND {within}"))]


def leading_triggers(log: Log, dialect: Dialect) -> list[Stage]:
    firsts = select({"__who": "__who", "__led": "MIN(__at)"}, NEAR, "GROUP BY __who")
    return [*near_triggers(log, dialect, LEAD), Stage(LED, firsts)]


def _earliest_rows(log: Log, attributes: list[Attribute]) -> list[Stage]:
    """Among tied rows a number is their mean and a label the smallest, so row order never matters."""
    differ = "MIN(__arm) <> MAX(__arm)"
    columns = {"__unit": "__unit", "__arm": "MIN(__arm)", "__tied": differ, "__several": flag(differ)}
    columns |= {one.name: f"{'AVG' if one.numeric else 'MIN'}({one.sql})" for one in attributes}
    if not log.clock:
        return [Stage("_earliest", select(columns, USABLE, "GROUP BY __unit"))]
    firsts = {"__whose": "__unit", "__first": "MIN(__start)", "__moved": flag(differ)}
    columns |= {"__start": "MIN(__start)", "__several": "MAX(__moved)"}
    joined = f"{USABLE} JOIN _first_rows ON __unit = __whose AND __start = __first"
    return [
        Stage("_first_rows", select(firsts, USABLE, "GROUP BY __unit")),
        Stage("_earliest", select(columns, joined, "GROUP BY __unit")),
    ]
