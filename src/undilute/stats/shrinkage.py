"""A prior for a metric's lifts, learned from many noisy ones, and what it makes of each.

Student's t with 2 degrees of freedom is a normal whose variance is scale² over an exponential draw. Given
that draw every step is a normal one, so only the draw, the mean and the scale need grids.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from undilute.stats.moments import Array
from undilute.stats.posterior import Prior

DEGREES = 2
_LOGS = np.linspace(-16, 3, 39)  # of the exponential draw
_CHANCES = _LOGS - np.exp(_LOGS)  # their logarithms, up to a constant
_SCALES, _MEANS, _PRIORS, _DRAWS = 40, np.linspace(-5, 5, 21), 200, 20


@dataclass(frozen=True)
class Shrinkage:
    lifts: Array
    errors: Array

    def _mixture(self, mean: float, scale: float) -> tuple[Array, Array, float]:
        """By lift and draw: its chance, and the share of the lift that is kept. Then the log-likelihood."""
        spread = scale**2 / np.exp(_LOGS)
        variance = spread + self.errors[:, None] ** 2
        logs = _CHANCES - (np.log(variance) + (self.lifts[:, None] - mean) ** 2 / variance) / 2
        weights = np.exp(logs - (best := logs.max(1, keepdims=True)))
        total = weights.sum(1, keepdims=True)
        return weights / total, spread / variance, float((best + np.log(total)).sum())

    def _likely_means(self, scale: float) -> tuple[Array, float]:
        """A grid around the likeliest mean, and its step."""
        mean = float(np.median(self.lifts))
        for _ in range(8):
            chances, kept, _ = self._mixture(mean, scale)
            precision = (chances * (1 - kept)).sum(1) / self.errors**2
            mean = float(precision @ self.lifts / precision.sum())
        error = 1.3 / np.sqrt(precision.sum())
        return mean + error * _MEANS, error

    @cached_property
    def _priors(self) -> Array:
        """Means and scales, each as often as the marginal likelihood makes it. Both start flat."""
        least, most = (
            self.errors.min() / 20,
            max(np.quantile(np.abs(self.lifts), 0.9), np.median(self.errors)) * 2,
        )
        for _ in range(2):  # the second grid is over what the first leaves likely
            grid, logs = [], []
            for scale in np.geomspace(least, most, _SCALES // 2):
                means, step = self._likely_means(scale)
                grid += [(mean, scale) for mean in means]
                logs += [self._mixture(mean, scale)[2] + np.log(scale * step) for mean in means]
            weights, reach = np.exp(logs - np.max(logs)), (most / least) ** (2 / _SCALES)
            likely = np.array(grid)[weights > 1e-4, 1]
            least, most = likely.min() / reach, likely.max() * reach
        # Evenly spaced draws, so that a review has no noise of its own.
        places = (weights.cumsum() / weights.sum()).searchsorted((np.arange(_PRIORS) + 0.5) / _PRIORS)
        return np.asarray(np.array(grid)[places])

    @property
    def prior(self) -> Prior:
        return Prior(float(self._priors[:, 0].mean()), float(np.median(self._priors[:, 1])), DEGREES)

    @cached_property
    def expected(self) -> Array:
        found = np.zeros(len(self.lifts))
        for mean, scale in self._priors:
            chances, kept, _ = self._mixture(mean, scale)
            found += mean + (chances * kept).sum(1) * (self.lifts - mean)
        return found / _PRIORS

    def total(self, chosen: Array, alpha: float) -> tuple[float, float]:
        """The interval for the sum of these true lifts. It allows for the prior being learned."""
        rng, own, totals = np.random.default_rng(0), Shrinkage(self.lifts[chosen], self.errors[chosen]), []
        for mean, scale in self._priors:
            chances, kept, _ = own._mixture(mean, scale)
            draws = (chances.cumsum(1)[:, None, :-1] < rng.random((len(kept), _DRAWS, 1))).sum(2)
            kept = np.take_along_axis(kept, draws, 1)
            totals.append(
                rng.normal(
                    mean + kept * (own.lifts[:, None] - mean), np.sqrt(kept) * own.errors[:, None]
                ).sum(0)
            )
        low, high = np.quantile(totals, [alpha / 2, 1 - alpha / 2])
        return float(low), float(high)
