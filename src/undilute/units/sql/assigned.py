"""From rows of assignments to one row per unit: its arm, its moment of assignment and its attributes."""

from dataclasses import replace

from undilute.engines.dialect import Dialect
from undilute.engines.sql import Stage, flag, nested, same, select, when
from undilute.sources import logs
from undilute.sources.logs import Log
from undilute.sources.variants import Variants
from undilute.units.plan import Status, UnitPlan
from undilute.units.sql.render import first_reason


def in_time(log: Log, stop: int | None) -> str:
    return f"(__start IS NULL OR __start < {stop})" if log.clock and stop is not None else "TRUE"


def complete(log: Log) -> str:
    needed = [name for name, held in (("__unit", log.unit), ("__start", log.clock)) if held]
    return " AND ".join(f"{name} IS NOT NULL" for name in needed) or "TRUE"


def usable(log: Log, variants: Variants, stop: int | None, dialect: Dialect, *, raw: bool = False) -> Stage:
    rows, arm = logs.rows(log, dialect, raw=raw), variants.arm(dialect)
    conditions = [one for one in (f"{arm} IS NOT NULL", complete(log), in_time(log, stop)) if one != "TRUE"]
    sql = select({"*": "*", "__arm": arm}, rows, f"WHERE {' AND '.join(conditions)}")
    return Stage("_usable", "The rows that can assign a unit. Arm 0 is control.", sql, (rows,))


def flat_values(plan: UnitPlan) -> dict[str, str]:
    """The name of each expression that is read from a unit's one row, by its SQL."""
    named = {sql: f"{one.prefix}_value{place}" for one in plan.flat for place, sql in enumerate(one.values)}
    return {sql: name for sql, name in named.items() if sql != "1"}


def own_columns(plan: UnitPlan) -> dict[str, str]:
    """What a unit's one row gives to the unit table."""
    columns = {one.name: one.sql for one in plan.sources.attributes}
    columns |= {name: sql for sql, name in flat_values(plan).items()}
    return columns | {f"{one.prefix}_where": flag(one.where) for one in plan.flat if one.where}


def assigned(plan: UnitPlan, rows: Stage, dialect: Dialect) -> Stage:
    log, since = plan.assignments, _since(plan)
    numbered = not log.unit or (dialect.numbers_units and bool(plan.added))
    columns = {"__key": dialect.row_id() if numbered else "__unit", "__arm": "__arm"}
    columns |= same("__unit") if log.unit else {}
    columns |= {"__since": f"CAST({since} AS {dialect.bigint})"} if since else {}
    columns |= {"__phase": _phase(plan), "__status": _status(plan)}
    if plan.one_row_each:
        columns |= (
            {"__several": "0"} | own_columns(plan) | ({"__fired": flag(log.fired)} if log.fired else {})
        )
        inputs = [rows]
    else:
        columns |= same("__several", *own_columns(plan))
        inputs = [_earliest(plan, rows, dialect)]
    source = str(inputs[0])
    if plan.pile and plan.firing:
        near = near_triggers(plan.firing, rows, dialect, plan.lead, plan.pile, one_row_each=plan.one_row_each)
        firsts = select({"__who": "__who", "__piled": "MIN(__at)"}, near, "GROUP BY __who")
        source, inputs = f"{source} LEFT JOIN {nested(firsts, 'pile')} ON __unit = __who", [*inputs, near]
    about = "One row per unit. Status 0 is analysed."
    return Stage(
        "_assigned", about, select(columns, source), tuple(inputs), bool(plan.added) or not plan.one_row_each
    )


def _since(plan: UnitPlan) -> str | None:
    if not plan.assignments.clock:
        return None if plan.span.start is None else str(plan.span.start)
    logged = f"(__start - {plan.lead})" if plan.lead else "__start"
    return f"COALESCE(__piled, {logged})" if plan.pile else logged


def _phase(plan: UnitPlan) -> str:
    return " + ".join(flag(f"__start >= {start}") for start in plan.phases[1:]) or "0"


def _status(plan: UnitPlan) -> str:
    reasons, span = {} if plan.one_row_each else {Status.TIED: "__tied"}, plan.span
    if plan.phases:
        closed = zip(*(plan.variants.planned == 0).nonzero(), strict=True)
        strays = (f"({_phase(plan)} = {phase} AND __arm = {arm})" for phase, arm in closed)
        reasons[Status.UNPLANNED] = " OR ".join([f"__start < {plan.phases[0]}", *strays])
    if plan.timed and span.wait and plan.matured is not None:
        reasons[Status.STILL_FOLLOWED] = f"{_since(plan)} + {span.wait - span.clock_change} > {plan.matured}"
    return first_reason(reasons)


def near_triggers(
    log: Log, rows: Stage, dialect: Dialect, lead: int, within: int, *, one_row_each: bool
) -> Stage:
    own = logs.fired_rows(replace(log, stage=f"{log.stage}__near", id=None), dialect)
    entry, grouping = ("__start", "") if one_row_each else ("MIN(__start)", " GROUP BY __unit")
    sql = f"""SELECT __who, __at, __entry - __at AS __lag
FROM (SELECT __unit, {entry} - {lead} AS __entry FROM {rows}{grouping}) AS _entered
JOIN (SELECT __unit AS __who, __start AS __at, __time AS __last FROM {own}) AS _fired
  ON __unit = __who
WHERE __last < __entry AND __entry - __at <= {within}"""
    return Stage("_near", "Each trigger that shortly precedes its unit's assignment.", sql, (rows, own))


def _earliest(plan: UnitPlan, rows: Stage, dialect: Dialect) -> Stage:
    differ, source = "MIN(__arm) <> MAX(__arm)", str(rows)
    columns = {"__unit": "__unit", "__arm": "MIN(__arm)", "__tied": differ, "__several": flag(differ)}
    for one in plan.sources.attributes:
        columns[one.name] = (
            f"AVG({when(dialect.finite(one.sql), one.sql)})" if one.numeric else f"MIN({one.sql})"
        )
    if plan.assignments.clock:
        firsts = {"__whose": "__unit", "__first": "MIN(__start)", "__moved": flag(differ)}
        source += f" JOIN {nested(select(firsts, rows, 'GROUP BY __unit'), 'firsts')}"
        source += " ON __unit = __whose AND __start = __first"
        columns |= {"__start": "MIN(__start)", "__several": "MAX(__moved)"}
    about = "Each unit's earliest rows. Among those, a number is their mean and a label the smallest."
    return Stage("_earliest", about, select(columns, source, "GROUP BY __unit"), (rows,))
