"""What was counted and what was left out on the way to the unit table. The checks read this."""

from dataclasses import dataclass

import numpy as np

from undilute.columns import ZERO, Column, named, total, where
from undilute.metrics.windows import LIVE, Part
from undilute.stats.moments import Array
from undilute.units.layout import COUNT, Aggregate, Layout
from undilute.units.plan import LeftOut, SourcePlan, Status, UnitPlan
from undilute.units.table import SINCE, Rows
lazy from undilute.units.placing import LEFT_OUT

_STATUS, _PHASE, _ARM = named("__status"), named("__phase"), named("__arm")


@dataclass(frozen=True)
class Enrolled:
    by_status: Array  # status × phase × arm
    several: int = 0  # units that were seen in several variants
    first: int | None = None  # moment of assignment, of the analysed units
    last: int | None = None


@dataclass(frozen=True)
class RowCounts:
    """Of a source's rows that count, or that are left out for one reason."""

    rows: int
    live: int  # of those, the ones that are not history
    sizes: dict[str, Array]  # by metric, of its tallies: (all, live) × (amount, size)


def enrolled(plan: UnitPlan, assigned: Rows) -> Enrolled:
    by_status = np.zeros((len(Status), *plan.variants.planned.shape), int)
    if plan.one_row_each and not plan.timed:  # nothing can leave a unit out
        by_status[Status.ANALYSED] = np.add(plan.variants.rows, plan.unlisted or 0)
        return Enrolled(by_status)
    layout, since = Layout(), SINCE if plan.timed else ZERO
    last, first = (layout.slot(Aggregate("max", (one,))) for one in (since, since * -1))
    several = layout.total(ZERO if plan.one_row_each else named("__several"))
    keys, sums = assigned.moments(layout, (_STATUS, _PHASE, _ARM))
    by_status[tuple(keys.T)], analysed = sums[:, COUNT], sums[keys[:, 0] == Status.ANALYSED]
    waiting = by_status[Status.STILL_FOLLOWED].any()  # with `totals`, all were assigned at one moment
    by_status[Status.STILL_FOLLOWED if waiting else Status.ANALYSED] += np.array(plan.unlisted or 0)
    moved = int(sums[:, several].sum())
    if not (plan.timed and len(analysed)):
        return Enrolled(by_status, moved)
    return Enrolled(by_status, moved, -int(analysed[:, first].max()), int(analysed[:, last].max()))


def entries(plan: UnitPlan, assigned: Rows, length: int, between: tuple[int, int] | None) -> Array:
    """Rows of a moment, an arm, and the planned units that entered it within `length` of that moment."""
    logged, among = SINCE + plan.lead, _STATUS.is_in([int(Status.ANALYSED), int(Status.STILL_FOLLOWED)])
    slot = (logged / float(length)).floor()
    if between:
        inside = (logged >= between[0]) & (logged < between[1])
        slot, among = where(inside, slot), among & inside
    keys, units = assigned.totals([among], [slot, _ARM])
    return np.column_stack([keys[:, 0] * length, keys[:, 1], units[:, 0].astype(int)])[units[:, 0] > 0]


def row_counts(source: SourcePlan, totals: Rows) -> dict[LeftOut, RowCounts]:
    """`totals` has a row for each unit, and one for each reason to leave rows out."""

    def summed(prefix: str, name: str, parts: tuple[Part, ...]) -> Column:
        columns = source.by_part(prefix, name)
        return abs(total(Column("fill", column, ZERO) for part, column in columns.items() if part in parts))

    def by_reason(names: list[tuple[str, str]]) -> Array:
        """Reason × (all, live) × name."""
        columns = [summed(*name, parts) for parts in (tuple(Part), LIVE) for name in names]
        (keys, sums), found = totals.totals(columns, [LEFT_OUT]), np.zeros((len(LeftOut), 2, len(names)))
        found[keys[:, 0]] = sums.reshape(len(keys), 2, len(names))
        return found

    rows = by_reason([(source.log.stage, "rows")])
    # Only rows that could not be placed in time are weighed against the others.
    weighed = rows[[LeftOut.UNTIMED, LeftOut.DOUBTFUL]].any()
    sizes = {
        one.name: by_reason([(one.prefix, "amount"), (one.prefix, "size")])
        for one in (source.log.measures if weighed else ())
    }
    return {
        reason: RowCounts(int(every), int(live), {name: own[reason] for name, own in sizes.items()})
        for reason, (every, live) in zip(LeftOut, rows[..., 0], strict=True)
    }
