"""The smallest lift that is found often enough, by trying lifts on random splits.

The normal approximation is only the first guess: a lift widens the spread, and whales bend the test.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from undilute.stats.distributions import normal_bound
from undilute.stats.moments import Array

_TRIES = 8
_CLOSE = 0.04  # in normal scores, which is about a point of power


@dataclass(frozen=True)
class Tried:
    size: float  # of the lift that was made
    scores: Array  # signed so that finding it is positive


def reached(scores: Array, power: float) -> float:
    """The score that is passed with this power, smoothed over its neighbouring quantiles."""
    return float(np.quantile(scores, (1 - power) * np.linspace(0.5, 1.5, 11)).mean())


def detectable(
    attempt: Callable[[float], Tried | None], guess: float, bound: float, power: float, most: float
) -> float | None:
    """None if no lift up to `most` will do. `attempt` gives None where the metric has no room for one."""
    low, high = (0.0, -normal_bound(2 * (1 - power))), None  # each a lift, and the score that it reached
    size = min(guess, most)
    for _ in range(_TRIES):
        tried = attempt(size)
        if tried is None:
            most, size = size, (low[0] + size) / 2
            continue
        point, previous = (tried.size or size, reached(tried.scores, power)), low
        low, high = (point, high) if point[1] < bound else (low, point)
        (start, below), (end, above) = (previous, point) if high is None else (low, high)
        following = start + (end - start) * (bound - below) / max(above - below, 1e-9)
        if abs(point[1] - bound) < _CLOSE and abs(following / point[0] - 1) < 0.05:
            return following
        if high is None and size >= most:
            return None
        size = min(following, 4 * size, most)
    return None if high is None else size
