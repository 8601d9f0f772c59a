"""A second executor of `UnitPlan`, for large logs on DuckDB.

DuckDB reads the rows and evaluates users' expressions. The kernel looks up each row's unit, places the row
by the plan's own columns, and adds it into a cell. It knows no rule of time.
"""

from undilute.engines import duck
from undilute.engines.duck import DuckDB
from undilute.units.sql.units import Stages

_USUAL_COLUMNS = 16  # of a source's tallies. Past that, SQL slows with each one.


def applies(engine: DuckDB, stages: Stages) -> bool:
    added = stages.plan.added
    work = sum(engine.rows(one.log.table) * max(len(one.columns) / _USUAL_COLUMNS, 1) for one in added)
    sessions = (one for source in added for one in source.log.measures if one.per_session)
    simple = all(one.aggregates for one in sessions) and not any(
        one.waits_for_next_session for one in stages.placed
    )
    return bool(added) and not stages.plan.unlisted and work >= duck.LARGE and simple
