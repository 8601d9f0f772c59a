"""`ratio`: one total over another, with errors clustered by unit."""

from undilute.columns import ONE, Column, Pair
from undilute.metrics.kind import MetricKind, Tallies, Tally, Totals


class Ratio(MetricKind):
    key, missing, estimand, has_size = "ratio", "add 0 to both sides", "ratio of totals", True

    def tallies(self, *values: Column) -> Tallies:
        both = values[0].present() & values[1].present()
        return Tallies(*(Tally("count" if value == ONE else "sum", value).only(both) for value in values))

    def value(self, totals: Totals) -> Pair:
        return totals.amount, totals.size

    def touched(self, part: Totals, rest: Totals, whole: Totals) -> Pair:
        return part.amount, part.size


class RatioOf(Ratio):
    """Of two other metrics' totals. It tallies no rows of its own."""

    key = "ratio_of"


KINDS = Ratio(), RatioOf()
