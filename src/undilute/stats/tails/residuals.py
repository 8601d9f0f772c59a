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
    NUMERATOR,
    TOUCHED_DENOMINATOR,
    TOUCHED_NUMERATOR,
    TRIGGERED,
    Array,
    Moments,
    divide,
    regress,
    residual_slopes,
)
lazy from undilute.stats.tails.rerandomise import ADDED, METRIC, MULTIPLIED, Sample, TailTest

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


def treated_shares(arm_shares: Array, arm: int) -> Array:
    """π: this arm's share of itself and control, in each phase. A half where the phase lacks either."""
    pair = arm_shares[:, [0, arm]]
    return np.where(pair.all(1), divide(pair[:, 1], pair.sum(1)), 0.5)


def units_needed(shares: Array) -> int:
    """How many residuals to re-randomise: enough to put about 50 in the smaller arm."""
    return USUAL_UNITS * min(math.ceil(0.19 / np.minimum(shares, 1 - shares).min()), 8)


def _imbalance(shares: Array) -> tuple[Array, Array]:
    """What uneven arms multiply a unit's part of the estimate's skewness and concentration by."""
    spread = shares * (1 - shares)
    return (1 - 2 * shares) / np.sqrt(spread), 1 / spread - 3


def may_matter(largest_share: Array, treated_variance: Array, shares: Array) -> Array:
    """False where no unit is large enough for any limit to be passed.

    `treated_variance` is treatment's share of the effect's variance. A lift skews even equal arms, by
    spreading one of them more.
    """
    skew, concentration = (np.abs(factors).max() for factors in _imbalance(shares))
    treated = treated_variance[:, None]
    lopsided = np.abs(treated**1.5 / np.sqrt(shares) - (1 - treated) ** 1.5 / np.sqrt(1 - shares)).max(1)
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
    slopes[:, 1, TOUCHED_DENOMINATOR] = VALUE_WEIGHT * fit.fitting.offsets[TOUCHED_NUMERATOR]
    coefficients = np.concatenate([slopes, -slopes @ means[..., None]], -1)
    if weighted:
        coefficients *= divide(fit.loadings[0], fit.shares[0])[:, None, None]
    return np.asarray(coefficients[fit.slots[0]])


class Residuals:
    """Each arm's three residuals as linear functions of a unit's centred columns, on the effect's scale."""

    def __init__(self, fit: Fit, arm: int, loadings: Array, shares: Array) -> None:
        """`shares` is π in each of the fit's cells."""
        self.arm, self.shares, self.slots, self.counted_only = (
            arm,
            shares,
            fit.slots,
            fit.fitting.counted_only,
        )
        self.share = divide(np.abs(loadings) @ shares, np.abs(loadings).sum(-1))
        self.precision = 1 / (shares * (1 - shares))
        arms = fit.moments[:, [0, arm]]
        both = arms.pooled(1)[:, 0]
        self.centre, self.units = both.mean, fit.evidence[:, [0, arm]].sum(1)
        size = (loadings * both.mean[..., DENOMINATOR]).sum(-1, keepdims=True)
        self.scale = divide(loadings, both.count * size)

        variables = np.zeros((2, 3, both.mean.shape[-1]))
        variables[:, METRIC, NUMERATOR] = 1.0
        variables[1, ADDED, TOUCHED_DENOMINATOR] = 1.0
        variables[1, MULTIPLIED, TOUCHED_NUMERATOR] = 1.0
        variables[1, MULTIPLIED, TOUCHED_DENOMINATOR] = fit.fitting.offsets[TOUCHED_NUMERATOR]
        self.touched = variables[1, MULTIPLIED]
        self.means = np.einsum("bs,bask,avk->bv", self.scale, arms.total, variables)
        self.touched_means = np.einsum("bs,bsk,vk->bv", self.scale, both.total, variables[1])
        self.change, self.doubt = np.ones(len(size)), np.zeros(len(size))
        if fit.fitting.structural:
            self.change, self.doubt = _touched_change(arms, loadings)
        self.touched_squares = self.precision * self.scale**2 * (both.cross @ self.touched @ self.touched)
        self.yes_no: Array = np.asarray(
            np.isclose(both.squares[..., NUMERATOR], both.total[..., NUMERATOR], rtol=1e-12).all(-1)
        )

        linearised = np.repeat(variables[None], len(size), 0)
        linearised[..., DENOMINATOR] -= self.means[:, None]
        gram = _gram(arms.count, arms.mean - self.centre[:, None], arms.cross)
        self.coefficients = self._residual(linearised, gram, both.count, fit.usable)
        weighted = self.coefficients @ gram
        squares = weighted @ self.coefficients.mT
        self.gap = np.einsum("bsv,s->bv", weighted[:, 1, ..., -1], self.precision)
        self.observed = np.einsum("basuv,as->buv", squares, np.array([1 - shares, shares]) ** -2)
        self.expected = np.einsum("basuv,s->buv", squares, self.precision)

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
        spread = self.expected[item, METRIC, METRIC]
        if not spread > 0:
            return None
        # Each in standard errors of the estimate. Their squares add up to 1 over all the units.
        standard = np.sqrt(self.precision[strata] / spread)
        own, values = (
            residuals[:, METRIC] * standard,
            centred @ self.touched * self.scale[item, strata] * standard,
        )
        # Rounded, with every tie settled, so that row order and the engine cannot change the draws.
        size, shares = np.round(np.abs(own) + VALUE_WEIGHT * np.abs(values), 9), self.shares[strata]
        others = np.round(divide(residuals, np.abs(residuals).max(0, initial=0)), 9).T
        order = np.lexsort((*others, np.round(values, 9), treated, shares, np.round(own, 9) > 0, -size))
        largest = order[: units_needed(self.shares)]
        residuals, own, values, treated, shares = (
            one[largest] for one in (residuals, own, values, treated, shares)
        )
        units = self.units[item, self.scale[item] != 0].sum()

        def test(kept: Array | slice, treated_units: int | None = None) -> TailTest:
            sample = Sample(
                largest=residuals[kept],
                shares=shares[kept],
                treated=treated[kept],
                values=(values / standard[largest])[kept],
                share=float(self.share[item]),
                treated_units=treated_units,
                gap=self.gap[item],
                observed=self.observed[item],
                expected=self.expected[item],
                treated_part=self.means[item] * self.change[item],
                touched=self.touched_means[item] * self.change[item],
                touched_error=float(self.doubt[item]),
                yes_no=bool(self.yes_no[item]),
            )
            return TailTest(sample)

        coarse = _too_coarse(own, values, shares)
        if coarse and (own**2).sum() > 1 - 1e-9 and not np.ptp(shares):  # every unit that matters is at hand
            moved = np.abs(residuals[:, :MULTIPLIED])
            kept = (moved > 1e-9 * moved.max(0)).any(1)
            return test(kept, int(treated[kept].sum()))
        as_fell = residuals[:, METRIC] * (treated - shares) / (shares * (1 - shares))
        if not (
            coarse
            or _too_skewed(own, divide(as_fell, np.sqrt(self.observed[item, METRIC, METRIC])), shares, units)
            or _too_concentrated(own, shares, units)
            or _too_concentrated(divide(values, np.sqrt(self._touched_share(item))), shares, units)
        ):
            return None
        # Draws cost time, so past the usual number keep only residuals that still add skewness.
        further = np.cumsum((own**3 * _imbalance(shares)[0])[::-1])[::-1][USUAL_UNITS::USUAL_UNITS]
        most = USUAL_UNITS * (1 + (np.abs(further) > SKEWNESS_LIMIT / 4).sum())
        return test(slice(most))

    def _touched_share(self, item: int) -> float:
        return float(max(self.touched_squares[item].sum(), 0.0) / self.expected[item, METRIC, METRIC])


def _too_skewed(largest: Array, as_fell: Array, shares: Array, units: float) -> bool:
    """More skewed than normal values would be by chance, and enough to matter with these arms."""
    on_average = abs(largest**3 @ _imbalance(shares)[0])
    matters = on_average > SKEWNESS_LIMIT or abs((as_fell**3).sum()) > OBSERVED_SKEWNESS_LIMIT
    return bool(matters and abs((largest**3).sum()) > 3 * math.sqrt(6) / units)


def _too_coarse(largest: Array, values: Array, shares: Array) -> bool:
    """Tied values are not normal ones, so chance is no excuse: a small arm may hold a single value."""
    informative = values[np.abs(largest) > 1e-9]
    if 2 * len(np.unique(informative)) > len(informative):
        return False
    skew, concentration = _imbalance(shares)
    return bool(
        abs(largest**3 @ skew) > SKEWNESS_LIMIT or largest**4 @ (concentration - 1) > CONCENTRATION_LIMIT
    )


def _too_concentrated(largest: Array, shares: Array, units: float) -> bool:
    fourth = (largest**4).sum()
    excess, chance = fourth - 3 / units, 4 * math.sqrt(24 / units) / units
    return bool(
        excess > chance and excess / fourth * (largest**4 @ _imbalance(shares)[1]) > CONCENTRATION_LIMIT
    )


def _touched_change(arms: Moments, loadings: Array) -> tuple[Array, Array]:
    """The touched share of the denominator in treatment over that in both arms, and its relative error.

    Where treatment makes triggered units do more, a change in each of their rows moves the whole further.
    """
    columns, triggered = [TOUCHED_DENOMINATOR, DENOMINATOR], TRIGGERED
    both, treated = arms.pooled(1)[:, 0], arms[:, 1]
    pooled, own = (
        divide(one.products[..., triggered, columns], one.total[..., [triggered]], np.nan)
        for one in (both, treated)
    )
    weights = loadings * both.mean[..., triggered]
    before = (loadings[..., None] * both.mean[..., columns]).sum(1)
    touched, whole = (before + (weights[..., None] * np.nan_to_num(own - pooled)).sum(1)).T
    # A few triggered units usually miss the large ones, so the spread is at least that of both arms.
    spread = np.fmax(
        *(
            divide(one.squares[..., TOUCHED_DENOMINATOR], one.total[..., triggered]) - mean[..., 0] ** 2
            for one, mean in ((both, pooled), (treated, own))
        )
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
