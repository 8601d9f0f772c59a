"""Each unit's scores, and each method as a choice of them."""

from dataclasses import dataclass

import numpy as np

from undilute.columns import ONE, ZERO, Column, named, where
from undilute.comparison.reading import Request, Scored, score
from undilute.engines.base import Engine
from undilute.estimation.fields import finite
from undilute.estimation.sums import Slots
from undilute.methods.recipe import Recipe
from undilute.stats.estimator import Fit, Fitting
from undilute.stats.tails import skew
from undilute.stats.tails.skew import Shape
from undilute.units.layout import Layout
from undilute.units.sql.table import SqlRows
from undilute.units.table import Rows

CAUSAL = "difference in the outcome that recommending causes, per unit and item served"
ESTIMANDS = {
    "ips": CAUSAL,
    "rct": "difference in shown minus unshown outcomes; biased unless the design is epi",
    "doubly_robust": CAUSAL,
    "preference": "share of units that prefer this ranker's items minus control's; not a causal effect",
}


@dataclass(frozen=True)
class Scores:
    """A ranker's columns end in its number."""

    scored: Scored
    table: Rows

    @classmethod
    def read(cls, engine: Engine, request: Request) -> Scores:
        scored = score(engine, request)
        return cls(scored, SqlRows(engine, scored.plan.scores))

    @property
    def headline(self) -> str:
        return (
            "preference"
            if self.scored.plan.drafted
            else "doubly_robust"
            if self.scored.plan.predicted
            else "ips"
        )

    def unavailable(self, method: str) -> str | None:
        if self.scored.plan.drafted and method != "preference":
            return "Team draft shows the top items for certain, so it cannot tell what recommending causes."
        if method == "doubly_robust" and not self.scored.plan.predicted:
            return "This row needs `prediction`, a log column that predicts the outcome before the draw."
        return None

    def recipe(self, method: str, arm: int) -> Recipe:
        rival, met = self.scored.plan.rival(arm), named(f"met{arm}") > 0
        if method == "preference":
            # Credits are sums, so a tie may differ in its last digits.
            new, old = named(f"credit{arm}"), named(f"credit{rival}")
            wins, losses = new - old > abs(new) * 1e-9, old - new > abs(new) * 1e-9
            return mean_of(wins - losses, met, losses, ONE)
        if method == "rct":
            (new, has_new), (old, has_old) = _shown_less_unshown(str(arm)), _shown_less_unshown(rival)
            same = named(f"differs{arm}").equals(0) & met
            return mean_of(where(same, 0, new - old), same | (has_new & has_old), old, has_old)
        own = self.causal(method, "own_", rival)
        return mean_of(
            self.causal(method, "", str(arm)), named(f"told{arm}") > 0, own, named(f"doubt{rival}").equals(0)
        )

    def causal(self, method: str, scale: str, ranker: str) -> Column:
        """The score less β times the prediction's own score, which has mean 0.

        β is fitted on every other unit, from Σ score·guess and Σ guess², so the result is exactly unbiased.
        The unit's own spread, its guess² averaged over draws, shrinks β where its prediction is an outlier.
        """
        ips, guess, spread = (named(f"{scale}{name}{ranker}") for name in ("ips", "guess", "spread"))
        if method == "ips":
            return ips
        [[cross, squares]] = self.table.totals([ips * guess, guess * guess]).values
        if finite(cross + squares) is None:  # a prediction that is infinite is no use, and must not hurt
            return ips
        others = spread - guess * guess + squares
        return ips + where(others > 0, (ips * guess - cross) / others) * guess

    def shape(self, value: Column, counted: Column, arm: int | None = None) -> Shape:
        """Of the mean of an `ips` score. `arm` names it if it is a difference from control."""
        if self.scored.plan.drafted:
            return Shape()
        null = [named(f"null_square{arm}"), named(f"null_cube{arm}")] if arm else [ZERO, ZERO]
        terms = [ONE, value, abs(value), value * value, value * value * abs(value), *null]
        [[units, *sums]] = self.table.totals([where(counted, term) for term in terms]).values.tolist()
        return Shape(
            skew.skewness(*sums[4:]), skew.growth(units, *sums[:4]) * (2 if self.scored.amounts else 1)
        )

    def fits(self, recipes: list[Recipe]) -> dict[Recipe, Fit]:
        layout = Layout()
        slots = {one: Slots.of(one, layout) for one in recipes}
        sums = self.table.moments(layout, (), "sums of scores").values
        return {
            one: Fit(Fitting(), own.pool(sums, np.ones((1, 1)), np.zeros(1, int), (1, 1)))
            for one, own in slots.items()
        }


def mean_of(value: Column, counted: Column, base: Column = ZERO, has_base: Column = ZERO) -> Recipe:
    """The mean of a score over the units that are counted, and control's own value where it can be had."""
    return Recipe(
        (where(counted, value), counted),
        base=(where(counted & has_base, base), counted & has_base),
        counted=counted,
    )


def _shown_less_unshown(ranker: str) -> tuple[Column, Column]:
    """The mean outcome of a ranker's shown items minus its unshown ones', and whether it has both."""
    size, listed, shown, gain, shown_gain = (
        named(f"{name}{ranker}") for name in ("size", "listed", "shown", "gain", "shown_gain")
    )
    return size * (shown_gain / shown - (gain - shown_gain) / (listed - shown)), (shown > 0) & (
        listed > shown
    )
