"""What the engine tells us about the units: counts, sums and cross-products per cell."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# Every method supplies the same columns in the same order, followed by its covariates.
(
    NUMERATOR,
    DENOMINATOR,
    TOUCHED_NUMERATOR,  # the part of the numerator that treatment could multiply
    TOUCHED_DENOMINATOR,  # the part of the denominator that treatment could add an effect to
    BASE_NUMERATOR,  # the metric that a lift is relative to
    BASE_DENOMINATOR,
    COUNTED,  # 1 for a unit that has a value
    INFORMATIVE,  # 1 for a unit that the covariates do not explain by construction
    TRIGGERED,  # 1 for a unit that triggered, where the method uses the trigger
    FIRST_COVARIATE,
) = range(10)
COVARIATES = slice(FIRST_COVARIATE, None)

# A variance this far below the squares that it was computed from is rounding error.
ROUNDING = 1e-12


def divide(top: Array | float, bottom: Array | float, otherwise: float = 0.0) -> Array:
    """top / bottom, and `otherwise` where bottom is 0."""
    zero = np.equal(bottom, 0)
    if not zero.any():
        return np.asarray(np.divide(top, bottom))
    return np.where(zero, otherwise, np.divide(top, np.where(zero, 1.0, bottom)))


@dataclass(frozen=True)
class Moments:
    """Axes are batch × arm × stratum, then columns. Arm 0 is control. Each phase has its own run of strata.

    The sums are of columns already shifted to near zero, so cells pool by addition.
    """

    count: Array
    total: Array
    products: Array

    @classmethod
    def joined(cls, some: Sequence[Moments], axis: int = 0) -> Moments:
        parts = zip(*((one.count, one.total, one.products) for one in some), strict=True)
        return cls(*(np.concatenate(part, axis) for part in parts))

    @cached_property
    def mean(self) -> Array:
        return divide(self.total, self.count[..., None])

    @cached_property
    def cross(self) -> Array:
        """Cross-products about each cell's own means."""
        centred: Array = self.products - self.total[..., :, None] * self.mean[..., None, :]
        return centred

    @cached_property
    def squares(self) -> Array:
        return np.diagonal(self.products, axis1=-2, axis2=-1)

    def __getitem__(self, index: Any) -> Moments:
        return Moments(self.count[index], self.total[index], self.products[index])

    def pooled(self, axis: int) -> Moments:
        if self.count.shape[axis] == 1:
            return self
        return Moments(*(part.sum(axis, keepdims=True) for part in (self.count, self.total, self.products)))

    def over_phases(self, phases: int) -> Moments:
        """Each stratum's sums, whatever the phase."""
        if phases == 1:
            return self
        parts = self.count, self.total, self.products
        return Moments(*(part.reshape(*part.shape[:2], phases, -1, *part.shape[3:]).sum(2) for part in parts))

    def regrouped(self, slots: Array) -> Moments:
        """Add stratum s of batch item b into stratum slots[b, s]."""
        moves = (slots[:, None, None, :] == np.arange(slots.shape[1])[:, None]).astype(float)
        return Moments(
            *(
                (moves @ part.reshape(*self.count.shape, -1)).reshape(part.shape)
                for part in (self.count, self.total, self.products)
            )
        )


def residual_slopes(theta: Array, value: Array) -> Array:
    """What multiplies each column in y − value × d, once both are adjusted by θ."""
    slopes = np.zeros((*theta.shape[:-2], FIRST_COVARIATE + theta.shape[-2]))
    slopes[..., NUMERATOR], slopes[..., DENOMINATOR] = 1.0, -value
    slopes[..., COVARIATES] = value[..., None] * theta[..., DENOMINATOR] - theta[..., NUMERATOR]
    return slopes


def pseudo_inverse(cross: Array, usable: Array) -> tuple[Array, Array]:
    """Of the usable columns' cross-products, and how many of those columns were independent.

    Inverting the correlation matrix makes scale and collinearity irrelevant.
    """
    variance = np.where(usable, np.diagonal(cross, axis1=-2, axis2=-1), 0.0)
    scale = divide(1.0, np.sqrt(np.maximum(variance, 0.0)))[..., None]
    strengths, directions = np.linalg.eigh(scale * cross * scale.mT)
    kept = strengths > 1e-10
    inverse = directions * divide(1.0, strengths * kept)[..., None, :] @ directions.mT
    return scale * inverse * scale.mT, kept.sum(-1)


def regress(cross: Array, usable: Array, targets: Array) -> tuple[Array, Array]:
    """Least-squares coefficients of `targets` on the usable columns, and how many were independent."""
    if not cross.shape[-1]:
        return targets, np.zeros(cross.shape[:-2])
    inverse, rank = pseudo_inverse(cross, usable)
    return inverse @ targets, rank
