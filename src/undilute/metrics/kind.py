"""What a kind of metric must say of itself."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Literal, NamedTuple

from undilute.columns import TRIGGERED, ZERO, Column, Pair, extreme, total
from undilute.metrics import kinds
from undilute.spec.models import Metric

ROWS = Metric(count="*")


@dataclass(frozen=True)
class Tally:
    """One number from many rows. Rows where `of` is missing take no part."""

    function: Literal["sum", "count", "max", "min"]
    of: Column

    @property
    def adds(self) -> bool:
        """Then it is 0 over no rows. Otherwise it is missing."""
        return self.function in ("sum", "count")

    def only(self, condition: Column) -> Tally:
        return Tally(self.function, self.of.only(condition))

    def of_one_row(self) -> Column:
        if self.function == "count":
            return self.of.present()
        return self.of.filled() if self.adds else self.of

    def merged(self, parts: list[Column]) -> Column:
        """Over several parts, from its value in each."""
        return total(parts) if self.adds or not parts else extreme(self.function, *parts).filled()


class Tallies(NamedTuple):
    amount: Tally
    size: Tally | None = None


class Totals(NamedTuple):
    """A unit's tallies, over some parts of its time."""

    amount: Column
    size: Column = ZERO
    rows: Column = ZERO  # of the metric's source, if a unit can have several


class MetricKind(ABC):
    key: str  # in the spec
    missing: str | None  # what becomes of rows with no value, if that is worth a finding
    estimand = "mean"
    any_type = False  # its value need not be a number
    yes_no = False  # whatever the rows hold
    counts_repeats = False  # a row that is there twice changes it
    has_size = False  # it has a tally for its denominator, so it is no total
    skips_empty = False  # a unit with no value is left out
    ordered = False  # what a row adds depends on the rows before it, so a later session is never untouched
    once_per_value = False  # of a unit's rows with one value, only the first is tallied
    keeps_rows = False  # their values are needed again, once their quantiles are known

    @abstractmethod
    def tallies(self, *values: Column) -> Tallies:
        """What to add up, from the metric's expressions for one row."""

    @abstractmethod
    def value(self, totals: Totals) -> Pair:
        """A unit's numerator and denominator."""

    def touched(self, part: Totals, rest: Totals, whole: Totals) -> Pair:
        """What a part adds to a triggered unit's numerator, and its share of the denominator."""
        return part.amount, TRIGGERED

    def diluted(self, part: Totals, whole: Totals) -> Column | None:
        """Deng and Hu's Y = TR × TrX, where the kind has it."""
        return None

    def pooled(self, totals: Totals) -> Pair:
        """The value, but with units weighted by their rows if the kind can be."""
        return self.value(totals)

    @property
    def is_ratio(self) -> bool:
        """Units count by their denominators, which treatment can move."""
        return self.has_size and not self.skips_empty


@cache
def _kinds() -> dict[str, MetricKind]:
    modules = (import_module(f"{kinds.__name__}.{module.name}") for module in iter_modules(kinds.__path__))
    return {kind.key: kind for module in modules for kind in module.KINDS}


def kind_of(metric: Metric) -> MetricKind:
    """How its rows are tallied. `outcomes.defined` applies the rest of its keys."""
    return _kinds()[metric.kind]
