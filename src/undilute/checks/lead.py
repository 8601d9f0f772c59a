"""Triggers that pile up just before assignments.

A service may log its trigger and then, on looking up the variant, the assignment. That request was treated,
and must not pass for history. The search is blind to the arms.
"""

import numpy as np

from undilute.engines.base import Engine
from undilute.records import CHECK_ALPHA, Finding
from undilute.sources import clocks
from undilute.sources.activity import SLOT, Activity
from undilute.spec import values
from undilute.spec.values import MINUTE, SECOND
from undilute.sql import assigned
from undilute.sql.assigned import NEAR
from undilute.sql.logs import Log
from undilute.stats.distributions import counts_p
from undilute.stats.moments import Array, divide

# A pile this narrow is counted. A wider one may be a session that led up to the assignment, so the user says.
COUNTED_WITHIN = 128 * SECOND
_LONGEST = 2**18 * SECOND  # three days, so that a pile of a day has some background behind it
_DENSER = 4  # than the triggers behind it. A user's own daily rhythm can give two or three times.
_BEHIND = 2  # doublings of the lag


def width(
    engine: Engine, own: Log, log: Log, activity: dict[str, Activity], lead: int, *, one_row_each: bool
) -> int:
    """How far before `lead` the pile reaches, with room for its tail, or 0 if there is none."""
    assert own.clock and log.clock
    ticks = clocks.with_tick(engine, own.table, own.clock, SECOND).tick, log.clock.tick
    step = max(SECOND, *ticks, own.clock.declared or 0, log.clock.declared or 0)
    if own.clock.daily or log.clock.daily or step > MINUTE:  # so coarse a clock hides the lag in one step
        return 0
    edges = np.array([0, *(step << doubling for doubling in range(20) if step << doubling <= _LONGEST)])
    for stage in assigned.near_triggers(log, engine.dialect, lead, edges[-1], one_row_each=one_row_each):
        engine.define(stage)
    rows = _by_lag(engine, edges, "COUNT(*)")
    if not rows.any():
        return 0
    entries = activity[own.key]
    behind = [entries.rows @ activity[log.key].until(entries.starts + SLOT / 2 - lead - lag) for lag in edges]
    chances = np.diff(edges), -np.diff(behind)
    # A session's triggers come together, so only units can show that a pile is more than chance.
    if not _end_of_pile(rows, rows, chances):
        return 0
    end = _end_of_pile(rows, _by_lag(engine, edges, "COUNT(DISTINCT __who)"), chances)
    return 2 * int(edges[end])


def _by_lag(engine: Engine, edges: Array, count: str) -> Array:
    cases = " ".join(f"WHEN __lag <= {edge} THEN {place}" for place, edge in enumerate(edges[1:]))
    counts = np.zeros(len(edges) - 1)
    for place, found in engine.fetch(f"SELECT CASE {cases} END, {count} FROM {NEAR} GROUP BY 1"):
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


def finding(pile: int, lead: int) -> Finding:
    if pile <= COUNTED_WITHIN:
        message = (
            "Many triggers are logged just before their unit's assignment, as if by the same request. "
            f"Their events count from a trigger up to {values.spelled_duration(pile + lead)} before it."
        )
        return Finding("trigger_before_assignment", "info", None, message)
    enough = values.spelled_duration(-(-(pile + lead) // MINUTE) * MINUTE)
    message = (
        f"Triggers pile up within {enough} before their unit's assignment. If those requests were treated, "
        f'their effect is missing: give the assignments a `lead`, which "{enough}" would cover. If no '
        'request is treated before its assignment is logged, say so with `lead = "0s"`.'
    )
    return Finding("trigger_before_assignment", "invalid", None, message)
