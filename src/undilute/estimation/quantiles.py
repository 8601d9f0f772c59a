"""A method's estimate of a quantile: each arm is adjusted at a threshold of its own."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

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
from undilute.stats.inference import FEW_TRIGGERED, Estimate
from undilute.stats.leverage import Hidden
from undilute.stats.moments import DENOMINATOR, NUMERATOR, Array, divide
from undilute.stats.quantiles import QuantileEstimate, Reading
from undilute.units.table import UnitTable


class _Share(NamedTuple):
    """An arm's adjusted share above its threshold."""

    fit: Fit
    share: Quantity
    level: Array  # at which to read the arm's own quantile function
    se: Array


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
        view, thresholds = self.grouping.keys[0] if self.grouping.keys else ZERO, []
        for values in self._read({arm: quantiles.around(own) for arm, own in levels.items()}).values():
            thresholds.append(
                choice(view, self.views, list(map(constant, quantiles.threshold(values).tolist())))
            )
        table, outcomes = columns.above(self.table, self.quantile, thresholds)
        recipes = [recipe_of(self.method, replace(self.metric, outcome=one)) for one in outcomes]
        return list(map(summarise(table, recipes, self.grouping).__getitem__, recipes))

    def _share(self, summary: Summary, arm: int, variant: int) -> _Share:
        """Of one arm, in the comparison of this variant."""
        fit, level = summary.fit.for_arm(variant), self.quantile.level
        share, totals = fit.ratio(NUMERATOR, arm), fit.moments.total[:, arm].sum(1)
        variance = np.maximum(fit.covariance(share, share), 0)
        # Only the units in the tail fit θ, so there are few of them long after there are many that trigger.
        few = np.flatnonzero(fit.evidence.sum((1, 2)) * min(level, 1 - level) <= FEW_TRIGGERED)
        if fit.fitting.structural and fit.fitting.theta == "pooled" and len(few):
            hidden = Hidden.of(fit, few, summary.extremes)
            share, variance = hidden.restored(share), variance + hidden.variance(share)
        # If adjusting puts more of the arm's values above the threshold, its quantile is higher.
        moved = share.value - divide(totals[:, NUMERATOR], totals[:, DENOMINATOR])
        return _Share(fit, share, level + moved, np.sqrt(variance))

    @cached_property
    def summaries(self) -> list[Summary]:
        found = self._summaries({arm: np.full(len(self.views), self.quantile.level) for arm in self.arms})
        recipe = found[0].recipe
        # A trigger leaves so little noise, and a ramp or weights can move a value so far, that the first
        # thresholds are too rough.
        if recipe.structural or recipe.weights or self.table.phases > 1:
            found = self._summaries(
                {arm: self._share(one, arm, arm or 1).level for arm, one in enumerate(found)}
            )
        return found

    def estimate(self, arm: int) -> QuantileEstimate:
        shares = {one: self._share(self.summaries[one], one, arm) for one in (0, arm)}
        found = self._read({one: Reading.levels(own.level, own.se) for one, own in shares.items()})
        before, after = (Reading.of(own.level, own.se, found[one]) for one, own in shares.items())
        (control, variant), joint = shares.values(), self.summaries[0].joint_moments(self.summaries[arm])
        shared = control.fit.covariance_with(control.share, variant.share, joint)
        summary = self.summaries[arm]
        test = summary.estimate(arm) if summary.recipe.structural else Estimate(summary.fit, arm)
        return QuantileEstimate(before, after, divide(shared, control.se * variant.se), test)
