"""Margins for a mean that a few large values make lopsided."""

import math
from dataclasses import dataclass

import numpy as np

from undilute.stats.distributions import far_bound
from undilute.stats.inference import Welch
from undilute.stats.moments import Array

_LIMIT = 0.1  # a skewness that moves a 2.5% tail to 3.3%
_NORMAL_CUBE = 2 * math.sqrt(2 / math.pi)  # E|z|³


@dataclass(frozen=True)
class Shape:
    """How a mean of scores departs from the normal. Each part is 0 where it is too small to matter."""

    skewness: float = 0.0  # over draws, if there were no effect
    growth: float = 0.0  # of the variance, as a share, when the effect is one standard error larger

    def __bool__(self) -> bool:
        return bool(self.skewness or self.growth)

    def test(self, welch: Welch, bound: float) -> tuple[float, Array]:
        """The score, and the margins below and above. An effect must show with the skew and without."""
        score = float(welch.welch_score()[0])
        scores, bounds = [score], np.full(2, bound)
        if self.skewness:
            scores.append(_unskewed(score, self.skewness))
            bounds = np.maximum(bounds, [_skewed(bound, self.skewness), -_skewed(-bound, self.skewness)])
        margins = np.array([welch.margin(np.array([one])) for one in bounds])
        far = int(score > 0)
        margins[far] = max(margins[far, 0], far_bound(float(welch.margin(np.array([bound]))[0]), self.growth))
        return float(np.median([0.0, min(scores), max(scores)])), margins


def skewness(square: float, cube: float) -> float:
    """Of a sum, from its terms' second and third moments."""
    found = cube / square / math.sqrt(square) if square else 0.0
    return max(min(found, 3.0), -3.0) if abs(found) > _LIMIT else 0.0


def growth(units: int, total: float, size: float, square: float, cube: float) -> float:
    """If a larger effect means more of the same outcomes. From Σx, Σ|x|, Σx² and Σ|x|³ of the scores."""
    if not square:
        return 0.0
    caused = min((abs(total) + 2 * math.sqrt(square)) / size, 1.0)  # at most, of all that the scores hold
    heaviness = cube / square / math.sqrt(square)
    return caused * heaviness if caused * (heaviness - _NORMAL_CUBE / math.sqrt(units)) > _LIMIT / 2 else 0.0


def _unskewed(score: float, skewness: float) -> float:
    """Hall's (1992) transformation, which takes a studentised mean's skewness out of its score."""
    return ((1 + skewness * score / 3) ** 3 - 1) / skewness + skewness / 6


def _skewed(score: float, skewness: float) -> float:
    """The inverse of `_unskewed`."""
    return 3 * (math.cbrt(1 + skewness * (score - skewness / 6)) - 1) / skewness
