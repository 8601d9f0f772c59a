"""Regression's bias where a few units fit θ. Each pulls θ towards itself, and hides part of its effect.

Leaving a unit out of its own θ turns its residual e into e / (1 − h), with h its leverage.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from undilute.stats.delta import Quantity
from undilute.stats.estimator import Fit
from undilute.stats.moments import COVARIATES, DENOMINATOR, Array, divide, pseudo_inverse
from undilute.stats.tails.residuals import Extremes


@dataclass(frozen=True)
class Hidden:
    """What units hid from each cell's means of (y, d), and from those means' covariance."""

    shifts: Array
    squares: Array

    @classmethod
    def of(cls, fit: Fit, items: Array, extremes: Callable[[int], Extremes]) -> Hidden:
        """In these batch items."""
        cells = fit.moments.count.shape
        shifts, squares = np.zeros((*cells, 2)), np.zeros((*cells, 2, 2))
        for item in items.tolist():
            shifts[item], squares[item] = _of_item(fit, item, extremes(item))
        return cls(shifts, squares)

    def restored(self, one: Quantity) -> Quantity:
        return one.valued(one.value + (one.by_mean[..., :2] * self.shifts).sum((1, 2, 3)))

    def variance(self, one: Quantity) -> Array:
        slopes = one.by_mean[..., :2]
        return np.asarray(np.einsum("basu,basuv,basv->b", slopes, self.squares, slopes))


def _of_item(fit: Fit, item: int, extremes: Extremes) -> tuple[Array, Array]:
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
