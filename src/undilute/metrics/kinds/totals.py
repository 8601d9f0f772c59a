"""`sum` and `count`: a total for each unit, which is 0 without rows."""

from undilute.columns import ONE, Column, Pair
from undilute.metrics.kind import MetricKind, Tallies, Tally, Totals


class Sum(MetricKind):
    key = "sum"
    missing: str | None = "count as 0"
    counts_repeats = True

    def tallies(self, *values: Column) -> Tallies:
        return Tallies(Tally("sum", values[0]))

    def value(self, totals: Totals) -> Pair:
        return totals.amount, ONE


class Count(Sum):
    key, missing, any_type = "count", None, True

    def tallies(self, *values: Column) -> Tallies:
        return Tallies(Tally("count", values[0]))


KINDS = Sum(), Count()
