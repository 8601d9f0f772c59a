"""Normal, t and chi-square tails.

Importing SciPy takes longer than a small analysis, so large samples use series that match it to 1e-10.
"""

import math
from statistics import NormalDist

import numpy as np
lazy from scipy import special

from undilute.stats.moments import Array

LARGE_SAMPLE = 1_000


def two_sided_p(score: float) -> float:
    return math.erfc(abs(score) / math.sqrt(2))


def normal_bound(alpha: float) -> float:
    """The normal score that leaves `alpha` in both tails together."""
    return -NormalDist().inv_cdf(max(alpha / 2, 1e-300))


def normal_score(t: Array, degrees: Array) -> Array:
    """The normal score with the same tail as Student's t, by Hill's (1970) series."""
    a = degrees - 0.5
    y, b = a * np.log1p(t**2 / degrees), 48 * a**2
    series = (((-0.4 * y - 3.3) * y - 24) * y - 85.5) / (0.8 * y**2 + 100 + b)
    score = ((series + y + 3) / b + 1) * np.sqrt(y)
    small = (degrees < LARGE_SAMPLE) & (score < 30)
    if small.any():
        score[small] = -special.ndtri(special.stdtr(degrees[small], -np.abs(t[small])))
    return np.asarray(np.sign(t) * score)


def t_bound(score: Array, degrees: Array) -> Array:
    """The t value with the same tail as a normal score, by Fisher's expansion."""
    z, z2 = score, score**2
    terms = (
        (z2 + 1) / 4,
        ((5 * z2 + 16) * z2 + 3) / 96,
        (((3 * z2 + 19) * z2 + 17) * z2 - 15) / 384,
        ((((79 * z2 + 776) * z2 + 1482) * z2 - 1920) * z2 - 945) / 92160,
    )
    bound = z * (1 + sum(term / degrees ** (order + 1) for order, term in enumerate(terms)))
    small = degrees < LARGE_SAMPLE
    if small.any():
        bound[small] = -special.stdtrit(degrees[small], special.ndtr(-np.minimum(z[small], 30)))
    return np.asarray(bound)


def far_bound(bound: float, growth: float) -> float:
    """How far an interval reaches from 0, in standard errors, if the variance grows with the effect.

    It is the m with m² = bound² × (1 + growth × m), as in Wilson's interval.
    """
    half = bound**2 * growth / 2
    return half + math.hypot(half, bound)


def widened(centre: float, end: float, side: float, scale_error: float) -> float:
    """An interval's end, once a factor of the whole may be off by this share. It never passes 0."""
    return centre + side * math.hypot(max(side * (end - centre), 0.0), min(scale_error, 0.9) * end)


def chi_square_p(statistic: float, degrees: int) -> float:
    if degrees == 1:
        return two_sided_p(math.sqrt(max(statistic, 0.0)))
    return float(special.chdtrc(degrees, max(statistic, 0.0)))


def counts_p(observed: Array, expected: Array, degrees: int) -> float:
    """The likelihood-ratio test of counts, which holds up in a small arm better than Pearson's."""
    seen = observed > 0
    if (expected[seen] <= 0).any():
        return 0.0
    statistic = 2 * (observed[seen] * np.log(observed[seen] / expected[seen])).sum()
    return chi_square_p(float(statistic), degrees) if degrees > 0 else 1.0
