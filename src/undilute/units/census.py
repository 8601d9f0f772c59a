"""What was counted and what was left out on the way to the unit table. The checks read this."""

from dataclasses import dataclass

from undilute.stats.moments import Array
from undilute.units.plan import SourcePlan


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
