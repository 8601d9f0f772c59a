"""Triggers that pile up just before assignments.

A service may log its trigger and then, on looking up the variant, the assignment. That request was treated,
and must not pass for history. The search is blind to the arms.
"""

import numpy as np

from undilute.engines.base import Engine
from undilute.engines.sql import Stage
from undilute.records import CHECK_ALPHA
from undilute.sources.activity import SLOT
from undilute.sources.logs import Log
from undilute.spec.values import MINUTE, SECOND
from undilute.stats.distributions import counts_p
from undilute.stats.moments import Array, divide
from undilute.units.sql import assigned

_LONGEST = 2**18 * SECOND  # three days, so that a pile of a day has some background behind it
_DENSER = 4  # than the triggers behind it. A user's own daily rhythm can give two or three times.
_BEHIND = 2  # doublings of the lag


def width(engine: Engine, own: Log, log: Log, usable: Stage, lead: int, one_row_each: bool) -> int:
    """How far before `lead` the pile reaches, with room for its tail, or 0 if there is none."""
    if not (own.clock and own.activity and log.clock and log.activity):
        return 0
    ticks = own.tick or 1, log.clock.tick
    step = max(SECOND, *ticks, own.clock.declared or 0, log.clock.declared or 0)
    if own.clock.daily or log.clock.daily or step > MINUTE:  # so coarse a clock hides the lag in one step
        return 0
    edges = np.array([0, *(step << doubling for doubling in range(20) if step << doubling <= _LONGEST)])
    near = assigned.near_triggers(log, usable, engine.dialect, lead, edges[-1], one_row_each=one_row_each)
    rows = _by_lag(engine, near, edges, "COUNT(*)")
    if not rows.any():
        return 0
    entries = own.activity
    behind = [entries.rows @ log.activity.until(entries.starts + SLOT / 2 - lead - lag) for lag in edges]
    chances = np.diff(edges), -np.diff(behind)
    # A session's triggers come together, so only units can show that a pile is more than chance.
    if not _end_of_pile(rows, rows, chances):
        return 0
    end = _end_of_pile(rows, _by_lag(engine, near, edges, "COUNT(DISTINCT __who)"), chances)
    return 2 * int(edges[end])


def _by_lag(engine: Engine, near: Stage, edges: Array, count: str) -> Array:
    cases = " ".join(f"WHEN __lag <= {edge} THEN {place}" for place, edge in enumerate(edges[1:]))
    counts = np.zeros(len(edges) - 1)
    for place, found in engine.fetch(f"SELECT CASE {cases} END, {count} FROM {near} GROUP BY 1", near):
        counts[place] = found
    return counts


def _end_of_pile(rows: Array, units: Array, chances: tuple[Array, Array]) -> int:
    """The number of bins in the pile. `chances` are the bins' lengths, and how busy the log is in them."""
    end = 0
    for edge in range(1, len(rows) - _BEHIND + 1):
        near, far = slice(end, edge), slice(edge, edge + _BEHIND)
        share = max(float(divide(one[near].sum(), one[end : far.stop].sum(), 1.0)) for one in chances)
        seen, expected = np.array([units[near].sum(), units[far].sum()]), np.array([share, 1 - share])
        dense = rows[near].sum() * (1 - share) > _DENSER * rows[far].sum() * share
        if dense and counts_p(seen, seen.sum() * expected, 1) * len(rows) < CHECK_ALPHA:
            end = edge
    return end
