"""History as if it were assignments: each unit enters at its first event in any source."""

import numpy as np

from undilute.engines.base import Engine
from undilute.engines.sql import nested, select
from undilute.sources.logs import Log
from undilute.sources.tables import Table
from undilute.spec.values import DAY
from undilute.stats.moments import Array
lazy from undilute.sources.clocks import Clock


def _since(engine: Engine, logs: list[Log], start: int) -> str:
    """Every event from this moment on, as `unit` and `entered`."""
    times = [(log, log.clock.start(engine.dialect)) for log in logs if log.clock]
    seen = (
        f"SELECT {log.unit} AS unit, {time} AS entered FROM {log.table.sql} AS _source\n"
        f"WHERE {time} >= {start} AND {log.unit} IS NOT NULL"
        for log, time in times
    )
    return nested("\nUNION ALL\n".join(seen), "seen")


def entries(engine: Engine, logs: list[Log], start: int) -> Log:
    columns = {"unit": "unit", engine.dialect.quote("entered"): "MIN(entered)"}
    firsts = select(columns, _since(engine, logs, start), "GROUP BY unit")
    table = Table(f"({engine.store(firsts) or firsts})", "history", {"unit": "other", "entered": "integer"})
    clock, variant = Clock("entered", "integer", engine.options.zone), engine.dialect.literal("everyone")
    return Log("assignments", "_entries", table, unit="unit", clock=clock, variant=variant)


def last_seen(engine: Engine, logs: list[Log], start: int, stop: int) -> Array:
    """Rows of a number of days before `stop`, and how many units were last seen then."""
    ago = f"FLOOR(({stop - 1} - MAX(entered)) / {engine.dialect.number(DAY)})"
    units = select({"ago": ago}, _since(engine, logs, start), f"WHERE entered < {stop} GROUP BY unit")
    return np.array(engine.fetch(f"SELECT ago, COUNT(*) FROM {nested(units, 'units')} GROUP BY ago"), int)
