"""`max` and `min`: each unit's extreme, averaged over the units that have one."""

from typing import Literal

from undilute.columns import Column, Pair
from undilute.metrics.kind import MetricKind, Tallies, Tally, Totals


class Extreme(MetricKind):
    missing = "are skipped"
    has_size = skips_empty = True

    def __init__(self, key: Literal["max", "min"]) -> None:
        self.key = self.function = key

    def tallies(self, *values: Column) -> Tallies:
        return Tallies(Tally(self.function, values[0]), Tally("count", values[0]))

    def value(self, totals: Totals) -> Pair:
        return totals.amount, totals.size > 0

    def touched(self, part: Totals, rest: Totals, whole: Totals) -> Pair:
        """An extreme is no sum of its parts: one touched row can set all of it."""
        return self.value(whole)


KINDS = Extreme("max"), Extreme("min")
