"""A method's estimate of a quantile: each arm is adjusted at a threshold of its own."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from undilute.columns import ZERO, choice, constant
from undilute.estimation.summary import Grouping, Summary, summarise
from undilute.methods import quantiles as columns
from undilute.methods.metric import MetricPlan
from undilute.methods.registry import Method, recipe_of
from undilute.metrics.outcome import Quantile
from undilute.stats import quantiles
from undilute.stats.delta import Quantity
from undilute.stats.estimator import Fit
from undilute.stats.inference import Welch
from undilute.stats.moments import COUNTED, DENOMINATOR, NUMERATOR, Array, divide
from undilute.stats.quantiles import GRID, QuantileEstimate, Reading
from undilute.units.table import UnitTable


class QuantileFit:
    """The grouping has no keys, or one that numbers its views."""

    def __init__(
        self, quantile: Quantile, metric: MetricPlan, method: Method, table: UnitTable, grouping: Grouping
    ) -> None:
        self.quantile, self.metric, self.method, self.grouping = quantile, metric, method, grouping
        self.rows, self.value = columns.values(table, quantile, method.parts(metric))
        self.table, self.arms = table, range(len(table.units))
        self.views = range(len(grouping.views(np.zeros((0, len(grouping.keys))))))

    def _read(self, levels: dict[int, Array]) -> dict[int, Array]:
        """Each arm's quantile function at view × level. NaN where it has no values."""
        keys = {
            (arm, view): (arm, view)[: 1 + len(self.grouping.keys)] for arm in levels for view in self.views
        }
        asked = {key: np.clip(np.nan_to_num(levels[arm][view]), 0, 1) for (arm, view), key in keys.items()}
        found = self.rows.quantiles_by(self.value, (self.table.schema.arm, *self.grouping.keys), asked)
        rows = {place: found.get(key, np.nan * asked[key]) for place, key in keys.items()}
        return {arm: np.array([rows[arm, view] for view in self.views]) for arm in levels}

    def _summaries(self, levels: dict[int, Array]) -> list[Summary]:
        """For each arm: every unit's share above that arm's value at this level."""
        found, view = (
            self._read({arm: quantiles.around(own) for arm, own in levels.items()}),
            (*self.grouping.keys, ZERO)[0],
        )
        thresholds = [
            choice(view, self.views, list(map(constant, quantiles.threshold(own).tolist())))
            for own in found.values()
        ]
        table, outcomes = columns.above(self.table, self.quantile, thresholds)
        recipes = [
            replace(recipe_of(self.method, replace(self.metric, outcome=one)), watches_tail=False)
            for one in outcomes
        ]
        return list(map(summarise(table, recipes, self.grouping).__getitem__, recipes))

    def _level(self, fit: Fit, share: Quantity, arm: int) -> Array:
        """If adjusting puts more of the arm's values above the threshold, its quantile is higher."""
        totals = fit.moments.total[:, arm].sum(1)
        return np.asarray(
            self.quantile.level + share.value - divide(totals[:, NUMERATOR], totals[:, DENOMINATOR])
        )

    @cached_property
    def summaries(self) -> list[Summary]:
        found = self._summaries({arm: np.full(len(self.views), self.quantile.level) for arm in self.arms})
        recipe = found[0].recipe
        # A trigger leaves so little noise, and a ramp or weights can move a value so far, that the first
        # thresholds are too rough.
        if recipe.structural or recipe.weights or self.table.phases > 1:
            fits = [one.fit.for_arm(max(arm, 1)) for arm, one in enumerate(found)]
            found = self._summaries(
                {arm: self._level(fit, fit.ratio(NUMERATOR, arm), arm) for arm, fit in enumerate(fits)}
            )
        return found

    def estimate(self, arm: int) -> QuantileEstimate:
        fits = {one: self.summaries[one].fit.for_arm(arm) for one in (0, arm)}
        shares = {one: fit.ratio(NUMERATOR, one) for one, fit in fits.items()}
        errors = {one: np.sqrt(np.maximum(fits[one].covariance(own, own), 0)) for one, own in shares.items()}
        levels = {one: self._level(fits[one], own, one) for one, own in shares.items()}
        asked = {
            one: np.hstack([quantiles.around(own), own[:, None] + errors[one][:, None] * GRID])
            for one, own in levels.items()
        }
        control, variant = (
            Reading(levels[one], errors[one], *np.hsplit(values + 0 * levels[one][:, None], [-len(GRID)]))
            for one, values in self._read(asked).items()
        )
        joint = self.summaries[0].joint_moments(self.summaries[arm])
        correlation = divide(fits[0].covariance_with(shares[0], shares[arm], joint), errors[0] * errors[arm])
        test = Welch(fits[arm], shares[arm] - fits[arm].ratio(NUMERATOR, 0))
        counts = [
            np.rint((fit.moments.total[:, one, :, COUNTED] * fit.compared).sum(-1))
            for one, fit in fits.items()
        ]
        return QuantileEstimate(control, variant, correlation, test, counts, arm)
