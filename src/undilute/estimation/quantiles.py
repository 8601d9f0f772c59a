"""A method's estimate of a quantile: each arm is adjusted at a threshold of its own."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from undilute.columns import ZERO, Column, choice, constant
from undilute.estimation.summary import Grouping, Summary, summarise
from undilute.methods import quantiles as columns
from undilute.methods.metric import MetricPlan
from undilute.methods.recipe import Recipe
from undilute.methods.registry import Method, recipe_of
from undilute.metrics.outcome import Quantile
from undilute.stats import quantiles
from undilute.stats.delta import Quantity
from undilute.stats.estimator import Fit
from undilute.stats.inference import FEW_TRIGGERED, Estimate
from undilute.stats.leverage import Hidden
from undilute.stats.moments import DENOMINATOR, NUMERATOR, Array, divide
from undilute.stats.quantiles import QuantileEstimate, Reading
from undilute.units.table import ByGroup, UnitTable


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

    def _key(self, arm: int, view: int) -> tuple[int, ...]:
        return (arm, view)[: 1 + len(self.grouping.keys)]

    def _read(
        self, levels: dict[int, Array], fit: Fit | None = None, value: Column | None = None
    ) -> dict[int, Array]:
        """Each arm's quantile function at view × level, with cells weighted as in the fit, or NaN."""
        by, places = (
            (self.table.schema.arm, *self.grouping.keys),
            [(arm, view) for arm in levels for view in self.views],
        )
        asked = {
            self._key(arm, view): np.clip(np.nan_to_num(levels[arm][view]), 0, 1) for arm, view in places
        }
        if fit and self._reweighs:
            found = self._mixtures(asked, fit)
        else:
            found = self.rows.quantiles_by(value or self.value, by, asked)
        rows = {key: found.get(key, np.nan * own) for key, own in asked.items()}
        return {arm: np.array([rows[self._key(arm, view)] for view in self.views]) for arm in levels}

    @cached_property
    def _recipe(self) -> Recipe:
        return recipe_of(self.method, self.metric)

    @property
    def _reweighs(self) -> bool:
        """Whether an arm's own mix of cells is not the one that is compared."""
        return bool(self._recipe.weights) or self.table.phases > 1

    @cached_property
    def _by_cell(self) -> ByGroup:
        cells = range(self._recipe.width * self.table.phases)
        keys = ((*self._key(arm, view), cell) for arm in self.arms for view in self.views for cell in cells)
        by = self.table.schema.arm, *self.grouping.keys, self._recipe.cell(self.table)
        return self.rows.quantiles_by(self.value, by, dict.fromkeys(keys, quantiles.FINE))

    def _mixtures(self, asked: ByGroup, fit: Fit) -> ByGroup:
        found, sizes = {}, self._first[0].moments[0].total[..., DENOMINATOR]
        for arm, view in ((arm, view) for arm in self.arms for view in self.views):
            key = self._key(arm, view)
            weights = (
                divide(fit.loadings[view], fit.moments.count[view, arm])[fit.slots[view]] * sizes[view, arm]
            )
            cells = [
                cell for cell, weight in enumerate(weights) if weight > 0 and (*key, cell) in self._by_cell
            ]
            if key in asked and cells:
                own = np.array([self._by_cell[*key, cell] for cell in cells])
                found[key] = quantiles.mixed(own, weights[cells], asked[key])
        return found

    def _of_view(self, values: Array) -> Column:
        view = self.grouping.keys[0] if self.grouping.keys else ZERO
        return choice(view, self.views, list(map(constant, values.tolist())))

    def _gap(self, arm: int, value: Array) -> Array:
        """How far the arm's nearest other value is."""
        low, high = (self._of_view(np.nan_to_num(one)) for one in quantiles.beside(value))
        below, above = (
            self._read({arm: np.full((len(self.views), 1), level)}, value=self.value.only(among))[arm][:, 0]
            for level, among in ((1.0, self.value < low), (0.0, self.value > high))
        )
        return np.asarray(np.fmin(value - below, above - value))

    def _summaries(self, levels: dict[int, Array], fit: Fit | None = None) -> list[Summary]:
        """For each arm: every unit's share above that arm's value at this level."""
        found = self._read({arm: quantiles.around(own) for arm, own in levels.items()}, fit)
        thresholds = [self._of_view(quantiles.threshold(values)) for values in found.values()]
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
        if self._reweighs:
            totals = (fit.loadings[..., None] * fit.moments.mean[:, arm]).sum(1)
        moved = share.value - divide(totals[:, NUMERATOR], totals[:, DENOMINATOR])
        return _Share(fit, share, level + moved, np.sqrt(variance))

    @property
    def _levels(self) -> dict[int, Array]:
        return {arm: np.full(len(self.views), self.quantile.level) for arm in self.arms}

    @cached_property
    def _first(self) -> list[Summary]:
        return self._summaries(self._levels)

    @cached_property
    def summaries(self) -> list[Summary]:
        fit = self._first[0].fit
        found = self._summaries(self._levels, fit) if self._reweighs else self._first
        if (
            self._recipe.structural
        ):  # a trigger leaves so little noise that the first thresholds are too rough
            found = self._summaries(
                {arm: self._share(one, arm, arm or 1).level for arm, one in enumerate(found)}, fit
            )
        return found

    def estimate(self, arm: int) -> QuantileEstimate:
        shares = {one: self._share(self.summaries[one], one, arm) for one in (0, arm)}
        found = self._read(
            {one: Reading.levels(own.level, own.se) for one, own in shares.items()}, shares[arm].fit
        )
        before, after = (Reading.of(own.level, own.se, found[one]) for one, own in shares.items())
        if (before.tied | after.tied).any():
            before, after = (
                replace(own, gap=self._gap(one, own.value)) for one, own in ((0, before), (arm, after))
            )
        (control, variant), joint = shares.values(), self.summaries[0].joint_moments(self.summaries[arm])
        shared = control.fit.covariance_with(control.share, variant.share, joint)
        summary = self.summaries[arm]
        test = summary.estimate(arm) if summary.recipe.structural else Estimate(summary.fit, arm)
        return QuantileEstimate(before, after, divide(shared, control.se * variant.se), test)
