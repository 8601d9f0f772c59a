"""One matrix factorisation for every loss that the study needs. No library offers the two uplift losses."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit

from undilute.stats.moments import Array

Slope = Callable[[Array], Array]  # the loss's gradient by each user's score for each item
_STEPS, _RATE = 80, 0.03


def factorise(
    shape: tuple[int, ...], slope: Slope, factors: int, penalty: float, rng: np.random.Generator
) -> Array:
    """Scores U·Vᵀ that minimise the loss plus a ridge penalty, by Adam.

    The first factor is each item's own level.
    """
    sides = [rng.normal(0, 0.03, (count, factors)).astype(np.float32) for count in shape]
    means, squares = ([np.zeros_like(side) for side in sides] for _ in range(2))
    for step in range(1, _STEPS + 1):
        sides[0][:, 0] = 1.0
        by_score = slope(sides[0] @ sides[1].T).astype(np.float32)
        gradients = by_score @ sides[1] + penalty * sides[0], by_score.T @ sides[0] + penalty * sides[1]
        for side, mean, square, gradient in zip(sides, means, squares, gradients, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            side -= _RATE * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.99**step)) + 1e-8)
    sides[0][:, 0] = 1.0
    return np.asarray(sides[0] @ sides[1].T)


def probabilities(happened: Array, factors: int, penalty: float, rng: np.random.Generator) -> Array:
    """A logistic factorisation of a yes/no matrix."""
    level = float(np.log(happened.mean() / (1 - happened.mean())))
    return np.asarray(
        expit(level + factorise(happened.shape, lambda s: expit(level + s) - happened, factors, penalty, rng))
    )


def pairwise(better: Array, worse: Array, rng: np.random.Generator, pairs: int = 64) -> Slope:
    """BPR's loss: a user's items drawn by the weights `better` should outrank those drawn by `worse`."""
    users, items = better.shape
    usable = np.repeat((better.sum(1) > 0) & (worse.sum(1) > 0), pairs)
    ladders = [
        np.cumsum((weights + 1e-12) / (weights + 1e-12).sum(1, keepdims=True)) for weights in (better, worse)
    ]
    rows = np.repeat(np.arange(users), pairs)[usable]

    def slope(scores: Array) -> Array:
        high, low = (
            np.clip(
                np.searchsorted(ladder, rows + rng.random(len(rows))), rows * items, (rows + 1) * items - 1
            )
            for ladder in ladders
        )
        wrong = expit(scores.flat[low] - scores.flat[high])
        return (np.bincount(low, wrong, scores.size) - np.bincount(high, wrong, scores.size)).reshape(
            scores.shape
        )

    return slope
