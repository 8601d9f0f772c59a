"""Regression's bias where a few units fit θ. Each pulls θ towards itself, and hides part of its effect.

Leaving a unit out of its own θ turns its residual e into e / (1 − h), with h its leverage.
"""

import numpy as np

from undilute.stats.estimator import Fit
from undilute.stats.moments import COVARIATES, DENOMINATOR, Array, divide, pseudo_inverse
from undilute.stats.tails.residuals import Extremes


def hidden(fit: Fit, item: int, extremes: Extremes) -> tuple[Array, Array]:
    """What these units add to each cell's means of (y, d), and to those means' covariance."""
    moments, arms, strata = fit.moments[item], extremes.arms, fit.slots[item, extremes.strata]
    inverse, _ = pseudo_inverse(moments.cross.sum(0)[:, COVARIATES, COVARIATES], fit.usable[item])
    centred = extremes.columns - moments.mean[arms, strata]
    x = centred[:, COVARIATES]
    residuals = centred[:, : DENOMINATOR + 1] - np.einsum("ux,uxv->uv", x, fit.theta[item, strata])
    residuals /= moments.count[arms, strata, None]
    leverage = np.einsum("ux,uxy,uy->u", x, inverse[strata], x)
    # A unit that has a covariate to itself has no residual to restore.
    growth = divide(1.0, (1 - leverage) * (leverage < 1 - 1e-9), 1.0)[:, None]
    shifts, squares = np.zeros((*moments.count.shape, 2)), np.zeros((*moments.count.shape, 2, 2))
    np.add.at(shifts, (arms, strata), residuals * (growth - 1))
    np.add.at(squares, (arms, strata), (residuals * (growth**2 - 1))[:, :, None] * residuals[:, None])
    return shifts, squares
