"""Residuals under a null hypothesis, and whether the largest of them would mislead Welch's test.

Three variables are regressed on the covariates, over both arms together: the metric, what an additive
effect adds to treatment, and what a multiplicative one does. The residual under any null is then the first
minus a multiple of another, with θ refitted, so it does not depend on who was treated.
"""

import math
from dataclasses import dataclass

import numpy as np

from undilute.stats.estimator import Fit
from undilute.stats.moments import (
    COUNTED,
    COVARIATES,
    DENOMINATOR,
    FIRST_COVARIATE,
    NUMERATOR,
    TOUCHED_DENOMINATOR,
    TOUCHED_NUMERATOR,
    Array,
    Moments,
    divide,
    regress,
    residual_slopes,
)
from undilute.stats.rerandomise import ADDED, METRIC, MULTIPLIED, Sample, TailTest

# Edgeworth: a skewness γ of the estimate moves each 2.5% tail by 8.5% × γ.
SKEWNESS_LIMIT = 0.04
OBSERVED_SKEWNESS_LIMIT = 0.06  # as the arms fell, which is noisier than its mean over assignments
# Σr⁴ / (Σr²)². At 0.1, about ten units hold all of the variance.
CONCENTRATION_LIMIT = 0.1
# A unit that a covariate fits perfectly still matters once treatment multiplies it.
VALUE_WEIGHT = 0.1
USUAL_UNITS = 256


@dataclass(frozen=True)
class Extremes:
    """Candidates for the largest residuals: a few units' columns, arms and strata."""

    columns: Array
    arms: Array
    strata: Array


def units_needed(share: float) -> int:
    """How many residuals to re-randomise: enough to put about 50 in the smaller arm."""
    return USUAL_UNITS * min(math.ceil(0.19 / max(min(share, 1 - share), 1e-6)), 8)


def _imbalance(share: float) -> tuple[float, float]:
    """What uneven arms multiply the estimate's skewness and concentration by."""
    spread = max(share * (1 - share), 1e-12)
    return abs(1 - 2 * share) / math.sqrt(spread), 1 / spread - 3


def may_matter(largest_share: Array, treated_variance: Array, share: float) -> Array:
    """False where no unit is large enough for any limit to be passed.

    `treated_variance` is treatment's share of the effect's variance. A lift skews even equal arms, by
    spreading one of them more.
    """
    skew, concentration = _imbalance(share)
    lopsided = np.abs(
        treated_variance**1.5 / math.sqrt(share or 1)
        - (1 - treated_variance) ** 1.5 / math.sqrt(1 - share or 1)
    )
    skewness = np.sqrt(largest_share) * np.maximum(skew / SKEWNESS_LIMIT, lopsided / OBSERVED_SKEWNESS_LIMIT)
    return np.asarray((skewness > 1) | (largest_share * concentration > CONCENTRATION_LIMIT))


def size_coefficients(fit: Fit, *, weighted: bool) -> Array:
    """By stratum, two linear functions of a unit's columns and 1, whose absolute values sum to its size."""
    means = fit.everyone.mean[0]
    value = divide(
        (fit.loadings[0] * means[:, NUMERATOR]).sum(), (fit.loadings[0] * means[:, DENOMINATOR]).sum()
    )
    slopes = np.zeros((len(means), 2, means.shape[1]))
    slopes[:, 0] = residual_slopes(fit.theta[0], value)
    slopes[:, 1, TOUCHED_NUMERATOR] = VALUE_WEIGHT
    slopes[:, 1, TOUCHED_DENOMINATOR] = VALUE_WEIGHT * fit.design.offsets[TOUCHED_NUMERATOR]
    coefficients = np.concatenate([slopes, -slopes @ means[..., None]], -1)
    if weighted:
        coefficients *= divide(fit.loadings[0], fit.shares[0])[:, None, None]
    return np.asarray(coefficients[fit.slots[0]])


class Residuals:
    """Each arm's three residuals as linear functions of a unit's centred columns, on the effect's scale."""

    def __init__(self, fit: Fit, arm: int, loadings: Array, share: float) -> None:
        self.arm, self.share, self.slots, self.counted_only = arm, share, fit.slots, fit.design.counted_only
        arms = fit.moments[:, [0, arm]]
        both = arms.pooled(1)[:, 0]
        self.centre, self.units = both.mean, fit.evidence[:, [0, arm]].sum(1)
        size = (loadings * both.mean[..., DENOMINATOR]).sum(-1, keepdims=True)
        self.scale = divide(loadings, both.count * size)

        variables = np.zeros((2, 3, both.mean.shape[-1]))
        variables[:, METRIC, NUMERATOR] = 1.0
        variables[1, ADDED, TOUCHED_DENOMINATOR] = 1.0
        variables[1, MULTIPLIED, TOUCHED_NUMERATOR] = 1.0
        variables[1, MULTIPLIED, TOUCHED_DENOMINATOR] = fit.design.offsets[TOUCHED_NUMERATOR]
        self.touched = variables[1, MULTIPLIED]
        self.means = np.einsum("bs,bask,avk->bv", self.scale, arms.total, variables)
        self.touched_means = np.einsum("bs,bsk,vk->bv", self.scale, both.total, variables[1])
        self.change, self.doubt = np.ones(len(size)), np.zeros(len(size))
        if fit.design.structural:
            self.change, self.doubt = _touched_change(arms, loadings)
        self.touched_squares = self.scale**2 * (both.cross @ self.touched @ self.touched)
        self.yes_no: Array = np.asarray(
            np.isclose(both.squares[..., NUMERATOR], both.total[..., NUMERATOR], rtol=1e-12).all(-1)
        )

        linearised = np.repeat(variables[None], len(size), 0)
        linearised[..., DENOMINATOR] -= self.means[:, None]
        gram = _gram(arms.count, arms.mean - self.centre[:, None], arms.cross)
        self.coefficients = self._residual(linearised, gram, both.count, fit.usable)
        weighted = self.coefficients @ gram
        self.totals = weighted[..., -1].sum(2)
        self.squares = (weighted @ self.coefficients.mT).sum(2)

    def _residual(self, variables: Array, gram: Array, count: Array, usable: Array) -> Array:
        """Coefficients by batch, arm, stratum and variable; the last multiplies a constant 1."""
        level = np.einsum("bavk,bsk->basv", variables, self.centre)[..., None]
        slopes = np.broadcast_to(variables[:, :, None], (*level.shape[:-1], variables.shape[-1]))
        coefficients = np.concatenate([slopes, level], -1)
        with_columns = (gram @ coefficients.mT).sum(1)
        among = gram.sum(1)[..., :-1, :-1][..., COVARIATES, COVARIATES]
        theta, _ = regress(among, usable, with_columns[..., :-1, :][..., COVARIATES, :])
        coefficients[..., :-1][..., COVARIATES] -= theta.mT[:, None]
        coefficients[..., -1] -= divide(with_columns[..., -1, :], count[..., None])[:, None]
        return np.asarray(coefficients * self.scale[:, None, :, None, None])

    def test(self, item: int, extremes: Extremes) -> TailTest | None:
        """The tail-aware test, or None where the largest residuals show that Welch's will do."""
        compared = (extremes.arms == 0) | (extremes.arms == self.arm)
        if self.counted_only:
            compared &= extremes.columns[:, COUNTED] > 0
        treated = (extremes.arms[compared] == self.arm).astype(int)
        strata = self.slots[item, extremes.strata[compared]]
        centred = extremes.columns[compared] - self.centre[item, strata]
        coefficients = self.coefficients[item, treated, strata]
        residuals = np.einsum("uvk,uk->uv", coefficients[..., :-1], centred) + coefficients[..., -1]
        values = centred @ self.touched * self.scale[item, strata]
        spread = self.squares[item, :, METRIC, METRIC].sum()
        if not spread > 0:
            return None
        # Rounded, with every tie settled, so that row order and the engine cannot change the draws.
        size = np.abs(residuals[:, METRIC]) + VALUE_WEIGHT * np.abs(values)
        rounded = np.round(size / math.sqrt(spread), 9)
        largest = np.lexsort((treated, residuals[:, METRIC] > 0, -rounded))[: units_needed(self.share)]
        units, own = self.units[item, self.scale[item] != 0].sum(), residuals[largest, METRIC]
        coarse = self._too_coarse(own, spread, values[largest])
        if coarse and (own**2).sum() > (1 - 1e-9) * spread:  # every unit that matters is at hand
            moved = np.abs(residuals[largest, :MULTIPLIED])
            largest = largest[(moved > 1e-9 * moved.max(0)).any(1)]
            return self._test(item, residuals[largest], int(treated[largest].sum()))
        if not (
            coarse
            or self._too_skewed(item, own, treated[largest], units)
            or self._too_concentrated(own, spread, units)
            or self._too_concentrated(values[largest], self.touched_squares[item].sum(), units)
        ):
            return None
        # Draws cost time, so past the usual number keep only residuals that still add skewness.
        further = (
            np.cumsum(own[::-1] ** 3)[::-1][USUAL_UNITS::USUAL_UNITS]
            / spread**1.5
            * _imbalance(self.share)[0]
        )
        largest = largest[: USUAL_UNITS * (1 + (np.abs(further) > SKEWNESS_LIMIT / 4).sum())]
        return self._test(item, residuals[largest])

    def _test(self, item: int, largest: Array, treated_units: int | None = None) -> TailTest:
        sample = Sample(
            largest=largest,
            treated_units=treated_units,
            treated_total=self.totals[item, 1],
            squares=self.squares[item],
            treated_part=self.means[item] * self.change[item],
            touched=self.touched_means[item] * self.change[item],
            touched_error=float(self.doubt[item]),
            yes_no=bool(self.yes_no[item]),
        )
        return TailTest(sample, self.share)

    def _too_skewed(self, item: int, largest: Array, treated: Array, units: float) -> bool:
        """More skewed than normal values would be by chance, and enough to matter with these arms."""
        squares, share = self.squares[item, :, METRIC, METRIC], self.share
        skewness = abs((largest**3).sum()) / squares.sum() ** 1.5
        observed = (
            abs((((treated - share) * largest) ** 3).sum()) / (squares @ [share**2, (1 - share) ** 2]) ** 1.5
        )
        matters = skewness * _imbalance(share)[0] > SKEWNESS_LIMIT or observed > OBSERVED_SKEWNESS_LIMIT
        return bool(matters and skewness > 3 * math.sqrt(6) / units)

    def _too_coarse(self, largest: Array, spread: float, values: Array) -> bool:
        """Tied values are not normal ones, so chance is no excuse: a small arm may hold a single value."""
        informative = values[np.abs(largest) > 1e-9 * math.sqrt(spread)]
        if 2 * len(np.unique(informative)) > len(informative):
            return False
        skew, concentration = _imbalance(self.share)
        return bool(
            abs((largest**3).sum()) / spread**1.5 * skew > SKEWNESS_LIMIT
            or (largest**4).sum() / spread**2 * (concentration - 1) > CONCENTRATION_LIMIT
        )

    def _too_concentrated(self, largest: Array, spread: float, units: float) -> bool:
        excess = (largest**4).sum() / spread**2 - 3 / units if spread > 0 else 0.0
        chance = 4 * math.sqrt(24 / units) / units
        return bool(excess * _imbalance(self.share)[1] > CONCENTRATION_LIMIT and excess > chance)


def _touched_change(arms: Moments, loadings: Array) -> tuple[Array, Array]:
    """The touched share of the denominator in treatment over that in both arms, and its relative error.

    Where treatment makes triggered units do more, a change in each of their rows moves the whole further.
    """
    columns, triggered = [TOUCHED_DENOMINATOR, DENOMINATOR], FIRST_COVARIATE
    both, treated = arms.pooled(1)[:, 0], arms[:, 1]
    pooled, own = (
        divide(one.products[..., triggered, columns], one.total[..., [triggered]], np.nan)
        for one in (both, treated)
    )
    weights = loadings * both.mean[..., triggered]
    before = (loadings[..., None] * both.mean[..., columns]).sum(1)
    touched, whole = (before + (weights[..., None] * np.nan_to_num(own - pooled)).sum(1)).T
    spread = (
        divide(treated.squares[..., TOUCHED_DENOMINATOR], treated.total[..., triggered]) - own[..., 0] ** 2
    )
    noise = np.nansum(weights**2 * divide(np.maximum(spread, 0), treated.total[..., triggered]), 1)
    change = divide(touched * before[:, 1], whole * before[:, 0], 1.0)
    return np.where(change > 0, change, 1.0), divide(np.sqrt(noise), np.abs(touched))


def _gram(count: Array, gap: Array, cross: Array) -> Array:
    """Cross-products of each arm's columns about the pooled means, with a constant 1 as the last column."""
    gap = np.concatenate([gap, np.ones((*count.shape, 1))], -1)
    gram = count[..., None, None] * gap[..., :, None] * gap[..., None, :]
    gram[..., :-1, :-1] += cross
    return np.asarray(gram)
