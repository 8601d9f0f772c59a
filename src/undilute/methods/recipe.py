"""The columns that a method hands to the estimator, each in its role."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from undilute.columns import ONE, ZERO, Column, Pair
from undilute.metrics.outcome import Outcome
from undilute.metrics.windows import LIVE, Parts
from undilute.units.table import UnitTable


@dataclass(frozen=True)
class Stratification:
    stratum: Column  # each unit's, from 0
    names: tuple[str, ...]
    cuts: tuple[float, ...] | None = None  # between ordered strata


@dataclass(frozen=True)
class Recipe:
    compared: Pair
    covariates: tuple[Column, ...] = ()  # with few units, the later ones are dropped
    touched: Pair | None = None  # what treatment could change, if not all of it
    base: Pair | None = None  # what a lift is relative to, if not the compared pair
    counted: Column = ONE  # the units that have a value
    informative: Column = ONE  # the units that the covariates do not explain by construction
    triggered: Column = ZERO  # set if it rests on the trigger
    required: int = 0  # leading covariates that stay however few the units
    structural: int = 0  # of those, how many explain the uninformative units
    counted_only: bool = False  # units without a value take no part in the fit
    form: Literal["plain", "rebased", "diluted", "complier"] = "plain"
    theta: str = "pooled"
    strata: Stratification | None = None
    weights: tuple[float, ...] | None = None  # of the strata, if not their own shares
    weighed_by: Recipe | None = None  # or else what gives their precision weights
    watches_tail: bool = True  # off for checks, which look at the tail only before they fire

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        """In the order of the roles in `stats.moments`."""
        pairs = self.compared, self.touched or self.compared, self.base or self.compared
        paired = (column for amount, size in pairs for column in (amount.scaled_by(size), size))
        return (*paired, self.counted, self.informative, self.triggered, *self.covariates)

    @property
    def summed(self) -> list[Recipe]:
        """The recipes whose sums it needs."""
        return [self, self.weighed_by] if self.weighed_by else [self]

    @property
    def width(self) -> int:
        return len(self.strata.names) if self.strata else 1

    def cell(self, table: UnitTable) -> Column:
        """Each phase has its own run of strata."""
        return table.schema.phase * self.width + (self.strata.stratum if self.strata else ZERO)


def useful(*columns: Column) -> tuple[Column, ...]:
    return tuple(dict.fromkeys(column for column in columns if not column.is_constant))


def plain(outcome: Outcome, covariates: tuple[Column, ...] = (), parts: Parts = LIVE) -> Recipe:
    amount, size = outcome.value(parts)
    return Recipe((amount, size), useful(*covariates), counted=size if outcome.kind.skips_empty else ONE)
