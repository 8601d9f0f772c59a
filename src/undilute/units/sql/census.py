"""Counts of the units and rows that a plan leaves out, from its own stages."""

import numpy as np

from undilute.columns import ZERO, Column, total
from undilute.engines.base import Engine
from undilute.engines.sql import Stage
from undilute.errors import listing
from undilute.metrics.windows import LIVE, Part
from undilute.sources import clocks
from undilute.sources.activity import slot_of
from undilute.stats.moments import Array
from undilute.units.census import Enrolled, RowCounts
from undilute.units.plan import LeftOut, SourcePlan, Status
from undilute.units.sql import render
from undilute.units.sql.events import Placed
from undilute.units.sql.units import Stages


def enrolled(engine: Engine, stages: Stages) -> Enrolled:
    plan = stages.plan
    by_status = np.zeros((len(Status), *plan.variants.planned.shape), int)
    if plan.one_row_each and not plan.timed:  # nothing can leave a unit out
        by_status[Status.ANALYSED] = plan.variants.rows
        return Enrolled(by_status)
    times = "MIN(__since), MAX(__since)" if plan.timed else "NULL, NULL"
    rows = engine.fetch(
        f"SELECT __status, __phase, __arm, COUNT(*), SUM(__several), {times} FROM {stages.assigned} GROUP "
        "BY 1, 2, 3",
        stages.assigned,
    )
    several, moments = 0, []
    for status, phase, arm, units, moved, first, last in rows:
        by_status[status, phase, arm], several = units, several + int(moved)
        moments += [int(first), int(last)] if status == Status.ANALYSED and plan.timed else []
    return Enrolled(by_status, several, min(moments, default=None), max(moments, default=None))


def entries(
    engine: Engine, stages: Stages, length: int, start: int | None = None, end: int | None = None
) -> Array:
    """Rows of a moment, an arm, and the planned units that entered it within `length` of that moment."""
    logged = f"(__since + {stages.plan.lead})"
    among = f"__status IN ({int(Status.ANALYSED)}, {int(Status.STILL_FOLLOWED)})"
    among += "" if start is None else f" AND {logged} >= {start} AND {logged} < {end}"
    slot = slot_of(logged, length)
    sql = f"SELECT {slot}, __arm, COUNT(*) FROM {stages.assigned} WHERE {among} GROUP BY 1, 2"
    return np.array(engine.fetch(sql, stages.assigned), np.int64).reshape(-1, 3) * [length, 1, 1]


def row_counts(engine: Engine, source: SourcePlan, totals: Stage) -> dict[LeftOut, RowCounts]:
    def summed(prefix: str, name: str, parts: tuple[Part, ...]) -> Column:
        columns = source.by_part(prefix, name)
        return abs(total(Column("fill", column, ZERO) for part, column in columns.items() if part in parts))

    names = [
        (source.log.stage, "rows"),
        *((one.prefix, name) for one in source.log.measures for name in ("amount", "size")),
    ]
    columns = [summed(*name, parts) for parts in (tuple(Part), LIVE) for name in names]
    sums = ", ".join(f"COALESCE(SUM({render.value(column, engine.dialect)}), 0)" for column in columns)
    counts = dict.fromkeys(LeftOut, RowCounts.of(np.zeros((2, len(names))), source))
    for reason, *found in engine.fetch(
        f"SELECT __left_out, {sums} FROM {totals} GROUP BY __left_out", totals
    ):
        counts[LeftOut(reason)] = RowCounts.of(np.array(found, float).reshape(2, -1), source)
    return counts


def nothing_counts(
    engine: Engine, stages: Stages, placed: Placed, rows: dict[LeftOut, int], since: int | None
) -> str:
    log, span = placed.source.log, stages.plan.span
    if not sum(rows.values()):
        return f"{log.key}: {log.table.name} has no rows."
    if rows[LeftOut.UNMATCHED] == sum(rows.values()) or not log.clock:
        theirs, ours = (
            listing(
                unit
                for (unit,) in engine.fetch(f"SELECT DISTINCT __unit FROM {one} ORDER BY __unit LIMIT 3", one)
            )
            for one in (placed.rows, stages.usable)
        )
        return (
            f"{log.key}: no event belongs to an assigned unit. Its ids look like {theirs}; "
            f"the assignments' like {ours}. Check `unit`."
        )
    first, last = (clocks.extreme(engine, log.table, log.clock, end) for end in ("MIN", "MAX"))
    since = since if span.start is None else span.start
    return (
        f"{log.key}: no event falls in the experiment. Events run from {clocks.spelled(first, span.zone)} "
        f"to {clocks.spelled(last, span.zone)}; the experiment from "
        f"{'the beginning' if since is None else clocks.spelled(since, span.zone)} to "
        f"{'the end of the logs' if span.stop is None else clocks.spelled(span.stop, span.zone)}. "
        "Check the window and its time zone."
    )
