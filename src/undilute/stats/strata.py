"""Which strata are used, and with what weights."""

import numpy as np

from undilute.stats.moments import (
    COVARIATES,
    DENOMINATOR,
    INFORMATIVE,
    NUMERATOR,
    ROUNDING,
    Array,
    Moments,
    divide,
    regress,
)

# With fewer units than this in an arm, a stratum's own θ and variance are too noisy to keep error rates.
FEWEST_UNITS = 50
_HANDFUL = 5


def merge_thin(moments: Moments, ordered: bool, *, reluctantly: bool = False) -> Array:
    """For each stratum, the stratum that it is counted in. Outcomes play no part."""
    sizes = moments.total[..., INFORMATIVE]
    if reluctantly:  # merging would discard the user's weights, so a handful of triggered units has to do
        sizes = np.minimum(moments.count, sizes * FEWEST_UNITS / _HANDFUL)
    present = moments.count.sum(-1) > 0
    merge = _merge_neighbours if ordered else _merge_labels
    return np.array([merge(size[arms].T) for size, arms in zip(sizes, present, strict=True)])


def _thick(sizes: Array) -> Array:
    return np.asarray(np.all(sizes >= FEWEST_UNITS, axis=-1))


def _merge_neighbours(sizes: Array) -> Array:
    """From the top down, since the tail is what runs thin. What is left at the bottom joins upwards."""
    slots = np.arange(len(sizes))
    top = last_full = len(sizes) - 1
    for stratum in reversed(range(len(sizes))):
        slots[stratum] = top
        if _thick(sizes[stratum : top + 1].sum(0)):
            top, last_full = stratum - 1, top
    slots[: top + 1] = last_full
    return slots


def _merge_labels(sizes: Array) -> Array:
    """Thin labels pool together, and with the smallest other label if that is still too few."""
    slots = np.arange(len(sizes))
    thin = ~_thick(sizes)
    if thin.all() or _thick(sizes[thin].sum(0)):
        slots[thin] = np.argmax(thin)
    else:
        slots[thin] = np.argmin(np.where(thin, np.inf, sizes.sum(1)))
    return slots


def merged_weights(weights: Array, slots: Array) -> Array:
    merged = np.zeros(slots.shape)
    np.add.at(merged, (np.arange(len(slots))[:, None], slots), weights)
    return merged


def precision_weights(moments: Moments, offset: float) -> Array:
    """n × |mean| / residual variance for each stratum, over all arms together. 0 without variance."""
    everyone = moments.pooled(1)[:, 0]
    size = everyone.mean[..., DENOMINATOR]
    value = divide(everyone.mean[..., NUMERATOR], size)
    deviation = np.zeros(everyone.mean.shape)
    deviation[..., NUMERATOR], deviation[..., DENOMINATOR] = 1.0, -value
    with_columns = everyone.cross @ deviation[..., None]
    with_covariates = with_columns[..., COVARIATES, :]
    cross = everyone.cross[..., COVARIATES, COVARIATES]
    varies = np.diagonal(cross, axis1=-2, axis2=-1) > ROUNDING * everyone.squares[..., COVARIATES]
    theta, rank = regress(cross, varies, with_covariates)
    left = (deviation * with_columns[..., 0]).sum(-1) - (theta * with_covariates).sum((-2, -1))
    left = np.where(left > ROUNDING * everyone.squares[..., NUMERATOR], left, 0.0)
    variance = divide(left, np.maximum(everyone.count - 1 - rank, 1) * size**2)
    return divide(everyone.count * np.abs(value + offset), variance)
