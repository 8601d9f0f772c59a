"""What was counted and what was left out on the way to the unit table. The checks read this."""

from dataclasses import dataclass

import numpy as np

from undilute.columns import ZERO, Column, named, total, where
from undilute.metrics.windows import LIVE, Part
from undilute.stats.moments import Array
from undilute.units.layout import COUNT, Aggregate, Layout
from undilute.units.placing import LEFT_OUT
from undilute.units.plan import LeftOut, SourcePlan, Status, UnitPlan
from undilute.units.table import SINCE, Rows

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

    @classmethod
    def of(cls, sums: Array, source: SourcePlan) -> "RowCounts":
        sizes = {one.name: sums[:, 1 + 2 * place :][:, :2] for place, one in enumerate(source.log.measures)}
        return cls(int(sums[0, 0]), int(sums[1, 0]), sizes)


def enrolled(plan: UnitPlan, assigned: Rows) -> Enrolled:
    by_status = np.zeros((len(Status), *plan.variants.planned.shape), int)
    if plan.one_row_each and not plan.timed:  # nothing can leave a unit out
        by_status[Status.ANALYSED] = plan.variants.rows
        return Enrolled(by_status)
    layout, since = Layout(), SINCE if plan.timed else ZERO
    last, first = (layout.slot(Aggregate("max", (one,))) for one in (since, since * -1))
    several = layout.total(ZERO if plan.one_row_each else named("__several"))
    keys, sums = assigned.moments(layout, (_STATUS, _PHASE, _ARM))
    by_status[tuple(keys.T)], analysed = sums[:, COUNT], sums[keys[:, 0] == Status.ANALYSED]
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

    tallies = ((one.prefix, name) for one in source.log.measures for name in ("amount", "size"))
    names = [(source.log.stage, "rows"), *tallies]
    columns = [summed(*name, parts) for parts in (tuple(Part), LIVE) for name in names]
    counts = dict.fromkeys(LeftOut, RowCounts.of(np.zeros((2, len(names))), source))
    for (reason,), sums in zip(*totals.totals(columns, [LEFT_OUT]), strict=True):
        counts[LeftOut(reason)] = RowCounts.of(sums.reshape(2, -1), source)
    return counts
