"""The smallest lift that is found often enough, by trying lifts on random splits.

The normal approximation is only the first guess: a lift widens the spread, and whales bend the test.
"""

import math

import numpy as np

from undilute.columns import Column
from undilute.estimation.summary import Summary
from undilute.lab.lifts import NoSuchLift, lifted
from undilute.lab.splits import Splits, Trial
from undilute.methods.metric import MetricPlan
from undilute.methods.registry import Method, recipe_of
from undilute.stats.distributions import normal_bound
from undilute.stats.moments import Array

_TRIES = 8
_CLOSE = 0.04  # in normal scores, which is about a point of power


def largest_lift(sign: float) -> float:
    return 100.0 if sign > 0 else 0.99


def reached(scores: Array, power: float) -> float:
    """The score that is passed with this power, smoothed over its neighbouring quantiles."""
    return float(np.quantile(scores, (1 - power) * np.linspace(0.5, 1.5, 11)).mean())


def detectable(
    method: Method,
    metric: MetricPlan,
    summary: Summary,
    bucket: Column,
    trial: Trial,
    guess: float,
    power: float,
) -> float | None:
    """The size of the smallest lift in the direction of `guess`, if the metric has room for one."""
    sign, bound = math.copysign(1, guess), trial.bound
    low, high = (0.0, -normal_bound(2 * (1 - power))), None  # each a lift, and the score that it reached
    size = min(abs(guess), most := largest_lift(sign))
    for _ in range(_TRIES if guess else 0):
        try:
            treated = lifted(summary.table, metric, sign * size, trial.seed)
        except NoSuchLift:
            most, size = size, (low[0] + size) / 2
            continue
        scores = sign * Splits({summary: recipe_of(method, treated.metric)}, bucket).scores(trial)
        point, previous = (abs(treated.lift) or size, reached(scores, power)), low
        low, high = (point, high) if point[1] < bound else (low, point)
        (start, below), (end, above) = (previous, point) if high is None else (low, high)
        following = start + (end - start) * (bound - below) / max(above - below, 1e-9)
        if abs(point[1] - bound) < _CLOSE and abs(following / point[0] - 1) < 0.05:
            return following
        if high is None and size >= most:
            return None
        size = min(following, 4 * size, most)
    return None if high is None else size
