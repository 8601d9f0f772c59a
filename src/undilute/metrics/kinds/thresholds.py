"""`at_least` and `quantile`, which both ask on which side of a threshold a value lies."""

from undilute.columns import ONE, TRIGGERED, Column, Pair
from undilute.metrics.kind import MetricKind, Tallies, Totals
from undilute.metrics.kinds.mean import Mean
from undilute.metrics.kinds.ratio import Ratio

_ROUNDING = 1e-11  # sums differ in their last digits with the order of their rows


class AtLeast(MetricKind):
    """Whether a unit's value reaches a number. Without a value, it does not."""

    key, yes_no = "at_least", True

    def __init__(self, inner: MetricKind, least: float) -> None:
        self.inner, self.least, self.missing = inner, least - _ROUNDING * abs(least), inner.missing

    def tallies(self, *values: Column) -> Tallies:
        return self.inner.tallies(*values)

    def value(self, totals: Totals) -> Pair:
        amount, has_value = self.inner.value(totals)
        return (amount >= self.least) & has_value, ONE

    def touched(self, part: Totals, rest: Totals, whole: Totals) -> Pair:
        return self.value(whole)[0] - self.value(rest)[0], TRIGGERED


class UnitAbove(MetricKind):
    """Whether a unit's value is above a threshold, among the units that have one."""

    key = "above"

    def __init__(self, inner: MetricKind, threshold: Column) -> None:
        self.inner, self.threshold, self.missing = inner, threshold, inner.missing
        self.has_size, self.skips_empty = inner.has_size, inner.skips_empty

    def tallies(self, *values: Column) -> Tallies:
        return self.inner.tallies(*values)

    def value(self, totals: Totals) -> Pair:
        amount, has_value = self.inner.value(totals)
        return (amount > self.threshold) & has_value, has_value

    def touched(self, part: Totals, rest: Totals, whole: Totals) -> Pair:
        return self.value(whole)


class RowsAbove(Ratio):
    """The share of rows that are above a threshold."""

    key, missing = "rows above", "are skipped"


class RowQuantile(Mean):
    """Until the thresholds are known, its rows are tallied as for a mean."""

    key, keeps_rows, counts_repeats = "quantile", True, True


KINDS = (RowQuantile(),)
