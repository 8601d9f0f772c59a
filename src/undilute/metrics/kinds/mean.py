"""`mean`: each unit's own mean, averaged over the units that have one."""

from undilute.columns import Column, Pair
from undilute.metrics.kind import MetricKind, Tallies, Tally, Totals


class Mean(MetricKind):
    key, missing = "mean", "are skipped"
    has_size = skips_empty = True

    def tallies(self, *values: Column) -> Tallies:
        return Tallies(Tally("sum", values[0]), Tally("count", values[0]))

    def value(self, totals: Totals) -> Pair:
        return totals.amount / totals.size, totals.size > 0

    def touched(self, part: Totals, rest: Totals, whole: Totals) -> Pair:
        return self.diluted(part, whole), part.size / whole.size

    def diluted(self, part: Totals, whole: Totals) -> Column:
        return part.amount / whole.size

    def pooled(self, totals: Totals) -> Pair:
        return totals.amount, totals.size


KINDS = (Mean(),)
