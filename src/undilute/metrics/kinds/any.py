"""`any`: whether it was ever true for the unit."""

from undilute.columns import ONE, TRIGGERED, Column, Pair
from undilute.metrics.kind import MetricKind, Tallies, Tally, Totals


class Ever(MetricKind):
    key, yes_no = "any", True
    missing: str | None = "count as false"

    def tallies(self, *values: Column) -> Tallies:
        return Tallies(Tally("count", ONE.only(values[0].differs(0))))

    def value(self, totals: Totals) -> Pair:
        return totals.amount > 0, ONE

    def touched(self, part: Totals, rest: Totals, whole: Totals) -> Pair:
        return (whole.amount > 0) - (rest.amount > 0), TRIGGERED


KINDS = (Ever(),)
