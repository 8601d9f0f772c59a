"""What a fit's covariates and strata predict for each unit, and whether two arms differ in it.

These take a fit with one batch item.
"""

import math

import numpy as np

from undilute.stats.estimator import Fit
from undilute.stats.moments import (
    COVARIATES,
    DENOMINATOR,
    NUMERATOR,
    ROUNDING,
    Array,
    divide,
    residual_slopes,
)


def _residual(fit: Fit, theta: Array) -> Array:
    totals = fit.everyone.total[0].sum(0)
    return residual_slopes(theta[0], divide(totals[NUMERATOR], totals[DENOMINATOR]))


def prediction(fit: Fit, arm: int) -> tuple[Array, Array]:
    """For each stratum, the slopes on the covariates and the constant."""
    residual, pair = _residual(fit, fit.for_arm(arm).theta), fit.moments[0, [0, arm]]
    # Each arm counts as in its whole phase. By the stratum's own counts, an effect would pass for imbalance.
    weights = fit.by_phase(pair.count).sum(2).repeat(fit.width, 1) * (pair.count > 0)
    levels = divide((weights * (pair.mean * residual).sum(-1)).sum(0), weights.sum(0))
    return -residual[:, COVARIATES], levels


def score(fit: Fit, arm: int, slopes: Array, levels: Array) -> float:
    """The z score of the arms' difference in the prediction, within phases."""
    pair = fit.moments[0, [0, arm]]
    counts = fit.by_phase(pair.count)  # arm × phase × stratum
    means = fit.by_phase((pair.mean[..., COVARIATES] * slopes).sum(-1) + levels)
    within = np.einsum("sx,asxy,sy->as", slopes, pair.cross[..., COVARIATES, COVARIATES], slopes)
    arms, units = counts.sum(2), counts.sum((0, 2))
    gaps = means - divide((counts * means).sum((0, 2)), units)[:, None]
    squares = (fit.by_phase(within) + counts * gaps**2).sum((0, 2))
    control, treated = divide((counts * gaps).sum(2), arms)
    weights = units * arms.all(0)
    if not weights @ squares > ROUNDING * units.sum() * pair.squares[..., NUMERATOR].sum():
        return 0.0
    return float(weights @ (treated - control) / math.sqrt(weights**2 @ divide(squares, arms.prod(0))))


def leaves_nothing(fit: Fit) -> bool:
    """Whether the covariates explain all of a metric that varies, the arms' difference too."""
    cross = fit.everyone.cross[0]
    before, after = (
        np.einsum("si,sij,sj->", slopes, cross, slopes)
        for slopes in (_residual(fit, 0 * fit.theta), _residual(fit, fit.theta))
    )
    return bool(before > ROUNDING * fit.everyone.squares[..., NUMERATOR].sum() and after < 1e-9 * before)
