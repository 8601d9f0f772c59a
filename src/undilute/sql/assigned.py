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


class Status(IntEnum):
    ANALYSED = 0
    TIED = 1  # in several variants, and no earliest
    STILL_FOLLOWED = 2
    UNPLANNED = 3  # entered before the first phase, or in an arm that its phase plans at 0


@dataclass(frozen=True)
class Period:
    """The window in microseconds. `stop` is the earlier of its end and the end of `as_of`."""

    zone: str
    start: int | None = None
    end: int | None = None
    as_of: int | None = None
    history: int | None = None
    follow: int | None = None
    lead: int = 0  # treatment may begin this long before the assignment is logged
    led: int = 0  # a trigger up to this long before that is the unit's moment of assignment
    complete: int | None = None  # the sources that decide have every row before this
    clock_change: int = 0  # the slack that keeps whole days whole when the clocks change

    @classmethod
    def of(cls, window: Window, as_of: date | datetime | None) -> "Period":
        zone = window.timezone
        start, end = (values.instant(value, zone) if value else None for value in (window.start, window.end))
        look = values.just_after(as_of, zone) if as_of else None
        history, follow = (
            values.duration(text) if text else None for text in (window.history, window.follow)
        )
        return cls(zone, start, end, look, history, follow)

    @property
    def stop(self) -> int | None:
        return min((limit for limit in (self.end, self.as_of) if limit is not None), default=None)

    @property
    def matured(self) -> int | None:
        """A unit whose `follow` runs past this is left out."""
        return min((limit for limit in (self.stop, self.complete) if limit is not None), default=None)


@dataclass(frozen=True)
class Phases:
    """When each phase starts, and the arms that it plans at 0. An experiment without any has one."""

    starts: tuple[int, ...] = ()
    closed: tuple[tuple[int, ...], ...] = ()

    @property
    def count(self) -> int:
        return max(len(self.starts), 1)

    @property
    def sql(self) -> str:
        return " + ".join(flag(f"__start >= {start}") for start in self.starts[1:]) or "0"

    @property
    def unplanned(self) -> str:
        conditions = [f"__start < {self.starts[0]}"]
        for phase, arms in enumerate(self.closed):
            if arms:
                conditions.append(f"({self.sql} = {phase} AND __arm IN ({', '.join(map(str, arms))}))")
        return " OR ".join(conditions)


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
    phases: Phases,
    attributes: list[Attribute],
    own: dict[str, str] | None,
    key: str,
    *,
    kept: bool,
) -> list[Stage]:
    """`own` holds further columns if there is one row per unit, and is None if rows must be grouped."""
    stages = [] if own is not None else _earliest_rows(log, attributes)
    since = _since(log, period)
    reasons = {Status.TIED: "__tied"} if own is None else {}
    if phases.starts:
        reasons[Status.UNPLANNED] = phases.unplanned
    if since is not None and period.follow and period.matured is not None:
        reasons[Status.STILL_FOLLOWED] = f"{since} + {period.follow - period.clock_change} > {period.matured}"
    cases = " ".join(f"WHEN {condition} THEN {int(reason)}" for reason, condition in reasons.items())
    columns = {"__key": key, "__arm": "__arm"} | (same("__unit") if log.unit else {})
    columns |= {} if since is None else {"__since": f"CAST({since} AS BIGINT)"}
    columns |= {"__phase": phases.sql} if phases.count > 1 else {}
    columns["__status"] = f"CASE {cases} ELSE 0 END" if reasons else "0"
    if own is None:
        columns |= same("__several", *(attribute.name for attribute in attributes))
    else:
        columns |= {"__several": "0"} | {one.name: one.sql for one in attributes} | own
    source = stages[-1].name if stages else USABLE
    if period.led:
        source += f" LEFT JOIN {LED} ON __unit = __who"
    return [*stages, Stage(ASSIGNED, select(columns, source), kept)]


def _since(log: Log, period: Period) -> str | None:
    if not log.clock:
        return None if period.start is None else str(period.start)
    logged = f"(__start - {period.lead})" if period.lead else "__start"
    return f"COALESCE(__led, {logged})" if period.led else logged


def near_triggers(log: Log, dialect: Dialect, lead: int, within: int, *, one_row_each: bool) -> list[Stage]:
    """Each trigger that shortly precedes its unit's assignment, with its `__lag`."""
    own = rows(replace(log, stage=f"{log.stage}_near", id=None), dialect)
    fired = select({"__who": "__unit", "__at": "__start", "__last": "__time"}, own.name, f"WHERE {log.fired}")
    entries = select({"__unit": "__unit", "__entry": f"__start - {lead}"}, USABLE)
    if not one_row_each:
        entries = select({"__unit": "__unit", "__entry": f"MIN(__start) - {lead}"}, USABLE, "GROUP BY __unit")
    columns = same("__who", "__at") | {"__lag": "__entry - __at"}
    joined = f"{nested(entries, 'entries')} JOIN {nested(fired, 'fired')} ON __unit = __who"
    return [
        own,
        Stage(NEAR, select(columns, joined, f"WHERE __last < __entry AND __entry - __at <= {within}")),
    ]


def leading_triggers(log: Log, dialect: Dialect, period: Period, *, one_row_each: bool) -> list[Stage]:
    firsts = select({"__who": "__who", "__led": "MIN(__at)"}, NEAR, "GROUP BY __who")
    near = near_triggers(log, dialect, period.lead, period.led, one_row_each=one_row_each)
    return [*near, Stage(LED, firsts)]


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
