"""Tests and intervals for a comparison: Welch's and Fieller's, or tail-aware where those would be wrong."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from undilute.stats.delta import Quantity
from undilute.stats.distributions import normal_score, t_bound, widened
from undilute.stats.estimator import Fit
from undilute.stats.moments import (
    BASE_DENOMINATOR,
    BASE_NUMERATOR,
    COUNTED,
    DENOMINATOR,
    ROUNDING,
    Array,
    divide,
)
from undilute.stats.tails.residuals import Extremes, Residuals, may_matter, treated_shares
lazy from undilute.stats import leverage
lazy from undilute.stats.tails.rerandomise import TailTest

_NO_EVIDENCE = 1.0
FEW_TRIGGERED = 256
SIDES = np.array([-1.0, 1.0])


@dataclass(frozen=True)
class Tails:
    """How to reach the largest units, should the moments show that they could matter."""

    reach: Array  # the largest |numerator| and |denominator| of any unit, by batch item or for all
    arm_shares: Array  # phase × arm, in any scale
    extremes: Callable[[int], Extremes]
    never_negative: Callable[[int], bool] = lambda _: False


class Welch:
    """The t test of any quantity of a fit."""

    def __init__(self, fit: Fit, quantity: Quantity) -> None:
        self.fit, self.quantity, self.effect = fit, quantity, quantity.value
        cells = np.maximum(fit.cell_covariance(quantity, quantity), 0.0)
        self.by_arm = cells.sum(2)
        noise = self.by_arm.sum(1)
        variance = noise + fit.share_covariance(quantity, quantity)
        self.se = np.sqrt(np.where(noise > fit.rounding(quantity), variance, np.nan))
        self.degrees, self.inflation = fit.small_sample(np.nan_to_num(cells))

    def welch_score(self, null: Array | float = 0.0) -> Array:
        return normal_score((self.effect - null) / (self.se * np.sqrt(self.inflation)), self.degrees)

    def margin(self, bound: Array) -> Array:
        """Half the interval, in standard errors."""
        return np.asarray(t_bound(bound, self.degrees) * np.sqrt(self.inflation))

    def welch_interval(self, margin: Array) -> Array:
        return np.asarray(self.effect[:, None] + (margin * self.se)[:, None] * SIDES)

    def fieller(self, base: Quantity, margin: Array) -> Array:
        variances = self.se**2, self.fit.covariance(self.quantity, base), self.fit.covariance(base, base)
        return fieller(self.quantity.value, base.value, variances, margin)


def fieller(effect: Array, base: Array, variances: tuple[Array, Array, Array], margin: Array) -> Array:
    """The lifts L with (effect − L·base)² ≤ margin² × Var(effect − L·base).

    `variances` are the effect's, its covariance with the base, and the base's.
    """
    products = effect**2, effect * base, base**2
    c, b, a = (product - margin**2 * variance for product, variance in zip(products, variances, strict=True))
    root = np.sqrt(np.maximum(b**2 - a * c, 0.0))
    return np.asarray((b[:, None] + root[:, None] * SIDES) / np.where(a > 0, a, np.nan)[:, None])


class Estimate(Welch):
    """One variant against control, for every item of the batch. What cannot be had is NaN."""

    def __init__(self, fit: Fit, arm: int, tails: Tails | None = None, loadings: Array | None = None) -> None:
        """`loadings` choose some strata, for the effect within them."""
        fit = fit.for_arm(arm)
        if loadings is not None:
            loadings = divide(loadings * fit.compared, (loadings * fit.compared).sum(-1, keepdims=True))
        self.comparison = fit.compare(arm, loadings)
        super().__init__(fit, self.comparison.effect)
        self.arm, self._tails = arm, tails
        self.weighted_by_outcomes = fit.fitting.typical and fit.fitting.weights is None and loadings is None
        self._loadings = fit.loadings if loadings is None else loadings
        self._included = fit.compared if loadings is None else loadings != 0
        self.enough: Array = np.asarray(fit.comparable(arm).any(-1))
        self.se, self._restored = np.where(self.enough, self.se, np.nan), np.zeros(len(self.se))
        if tails and fit.fitting.structural and fit.fitting.theta == "pooled":
            self._leave_own_out(tails)
        if fit.fitting.structural:  # without triggered units to compare, the adjustment leaves a false 0
            self.effect = np.where(self.enough, self.effect, np.nan)
        self.lift = divide(self.effect, self.comparison.base.value * ~self._control_is_zero(), np.nan)

    def _leave_own_out(self, tails: Tails) -> None:
        """Where few units trigger, each is left out of its own θ."""
        few = np.flatnonzero(self.enough & (self.fit.evidence.sum((1, 2)) <= FEW_TRIGGERED))
        if not len(few):
            return
        hidden, was = leverage.Hidden.of(self.fit, few, tails.extremes), self.comparison
        control, variant, effect, base = map(
            hidden.restored, (was.control, was.variant, was.effect, was.base)
        )
        self.comparison = replace(was, control=control, variant=variant, effect=effect, base=base)
        self.quantity, self.effect, self._restored = effect, effect.value, effect.value - self.effect
        self.se = np.sqrt(self.se**2 + hidden.variance(effect))

    @property
    def values(self) -> tuple[Array, Array]:
        return self.comparison.control.value, self.comparison.variant.value

    @property
    def counts(self) -> list[Array]:
        """The units with a value, in control and in the variant."""
        return [self.counted(0), self.counted(self.arm)]

    def never_negative(self, item: int) -> bool:
        return self._tails is not None and self._tails.never_negative(item)

    def counted(self, arm: int) -> Array:
        return np.asarray(np.rint((self.fit.moments.total[:, arm, :, COUNTED] * self._included).sum(-1)))

    def _control_is_zero(self) -> Array:
        """Before adjustment, which would turn a control of nothing into a small number and a huge lift."""
        control, offset = self.fit.moments[:, 0], self.fit.fitting.offsets[BASE_NUMERATOR]
        weights = self._included
        total = (
            (control.total[..., BASE_NUMERATOR] + offset * control.total[..., BASE_DENOMINATOR]) * weights
        ).sum(-1)
        size = np.sqrt((control.squares[..., BASE_NUMERATOR] * control.count * weights).sum(-1))
        return np.asarray((np.abs(total) <= ROUNDING * size) & (self.fit.fitting.form != "complier"))

    @cached_property
    def tail_tests(self) -> dict[int, TailTest]:
        """A re-randomisation test for each batch item where Welch's would be wrong."""
        if self._tails is None:
            return {}
        shares = treated_shares(self._tails.arm_shares, self.arm).repeat(self.fit.width)
        treated = divide(self.by_arm[:, self.arm], self.by_arm.sum(1))
        suspects = np.flatnonzero(
            may_matter(self._largest_share(self._tails.reach), treated, shares)
        ).tolist()
        if not suspects:
            return {}
        residuals = Residuals(self.fit, self.arm, self._loadings, shares)
        tests = {item: residuals.test(item, self._tails.extremes(item)) for item in suspects}
        return {item: test for item, test in tests.items() if test is not None}

    def _largest_share(self, reach: Array) -> Array:
        """A bound on the share of the effect's variance that any one unit holds."""
        moments, arms, reach = self.fit.moments, [0, self.arm], reach.reshape(-1, 1, 1, 2)
        slopes = np.abs(self.comparison.effect.by_mean[:, arms, :, : DENOMINATOR + 1])
        # A constant denominator has a reach of 0, and no unit is any distance from its mean.
        farthest = (reach + np.abs(moments.mean[:, arms, :, : DENOMINATOR + 1])) * np.not_equal(reach, 0)
        counts = moments.count[:, arms]
        per_unit = divide((slopes * farthest).sum(-1).max(1), counts.sum(1))
        control, treated = (self.fit.by_phase(counts[:, side]).sum(2) for side in range(2))
        largest = self.fit.by_phase(per_unit).max(2) * (control + treated)
        return divide(divide(largest**2, control * treated).max(1), self.se**2)

    def score(self) -> Array:
        """The normal score of the test of no effect."""
        scores = self.welch_score()
        for item, test in self.tail_tests.items():
            # The test refits θ. If that turns the sign round, neither sign has been shown.
            agrees = test.score * self.effect[item] * self.comparison.stretch[item] > 0
            scores[item] = test.score if agrees else np.clip(test.score, -_NO_EVIDENCE, _NO_EVIDENCE)
        return scores

    def misses(self, truth: Array, bound: float) -> Array:
        """-1 where the interval lies below the truth, +1 above it, 0 around it.

        Cheaper than finding its ends.
        """
        scores = self.welch_score(truth)
        found = np.sign(scores) * (np.abs(scores) > bound)
        for item, test in self.tail_tests.items():
            side = test.misses(float(truth[item] / self.comparison.stretch[item]), bound)
            if side and self._restored[item]:
                low, high = self._tail_interval(item, test, bound)
                side = int(low > truth[item]) - int(high < truth[item])
            found[item] = side
        return np.asarray(found)

    def intervals(self, bound: Array) -> tuple[Array, Array]:
        """The effects and the lifts that the test does not reject at this normal score."""
        margin = self.margin(bound)
        effects, lifts = self.welch_interval(margin), self.fieller(self.comparison.base, margin)
        lifts[np.isnan(self.lift)] = np.nan
        for item, test in self.tail_tests.items():
            effects[item] = self._tail_interval(item, test, float(bound[item]))
            if not np.isnan(lifts[item]).any():
                lifts[item] = self._lifts_of(item, effects[item], test, bound[item])
        return effects, lifts

    def _tail_interval(self, item: int, test: TailTest, bound: float) -> Array:
        ends = np.array(test.interval(bound)) * self.comparison.stretch[item]
        # An end that faces away from 0 follows what leaving units out of θ has restored.
        low, high = ends + self._restored[item] * ((ends * SIDES > 0) & (self._restored[item] * SIDES > 0))
        # The test refits θ and a ratio's slope, which one extreme unit can pull far from the estimate's.
        return np.array([np.minimum(low, self.effect[item]), np.maximum(high, self.effect[item])])

    @cached_property
    def _base_error(self) -> tuple[Array, Array]:
        """How the base's error follows the effect's, and the relative error that is left."""
        base = self.comparison.base
        shared = self.fit.covariance(base, self.quantity)
        slope = divide(shared, self.se**2)
        return slope, divide(
            np.sqrt(np.maximum(self.fit.covariance(base, base) - slope * shared, 0)), base.value
        )

    def _lifts_of(self, item: int, effects: Array, test: TailTest, bound: float) -> Array:
        """A larger effect leaves less of the pooled value to control, so the lift's base moves with it."""
        slope, error = (one[item] for one in self._base_error)
        if self.fit.fitting.form == "plain":
            sign = np.sign(self.comparison.control.value[item])
            shifts = sign * np.array([test.control_shift(end) for end in effects])
        else:
            shifts = slope * (effects - self.effect[item])
        bases = self.comparison.base.value[item] + shifts
        if not (bases > 0).all():
            return np.full(2, np.nan)
        lift, ends = self.lift[item], effects / bases
        return np.array(
            [widened(lift, end, side, bound * error) for end, side in zip(ends, SIDES, strict=True)]
        )
