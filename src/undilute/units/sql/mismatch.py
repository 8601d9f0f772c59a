"""Why no row of a source counts, with examples from its own stages."""

from undilute.engines.base import Engine
from undilute.errors import listing
from undilute.sources import clocks
from undilute.units.plan import LeftOut
from undilute.units.sql.events import Placed
from undilute.units.sql.units import Stages


def nothing_counts(
    engine: Engine, stages: Stages, placed: Placed, rows: dict[LeftOut, int], since: int | None
) -> str:
    log, span = placed.source.log, stages.plan.span
    if not sum(rows.values()):
        return f"{log.key}: {log.table.name} has no rows{log.table.period}."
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
        f"{log.key}: no event falls in the experiment. Events{log.table.period} run from "
        f"{clocks.spelled(first, span.zone)} to {clocks.spelled(last, span.zone)}; the experiment from "
        f"{'the beginning' if since is None else clocks.spelled(since, span.zone)} to "
        f"{'the end of the logs' if span.stop is None else clocks.spelled(span.stop, span.zone)}. "
        "Check the window and its time zone."
    )
