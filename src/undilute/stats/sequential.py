"""Intervals that stay right however often one looks: asymptotic confidence sequences."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from undilute.stats.distributions import normal_bound, two_sided_p
from undilute.stats.moments import Array


@dataclass(frozen=True)
class Bound:
    """How many standard errors make a result significant. With `planned_units`, at any look."""

    alpha: float
    planned_units: float | None = None

    @cached_property
    def _tuning(self) -> float:
        """ρ² × planned units, which makes the sequence tightest at the planned size: 8.212 at α = .05."""
        tuning = -2 * math.log(self.alpha)
        for _ in range(60):  # the fixed point of u = ln(1 + u) − 2 ln α
            tuning = math.log1p(tuning) - 2 * math.log(self.alpha)
        return tuning

    def score(self, units: Array) -> Array:
        """√[2 (tρ² + 1) / (tρ²) × ln(√(tρ² + 1) / α)] at t units."""
        if self.planned_units is None:
            return np.full(units.shape, normal_bound(self.alpha))
        time = np.maximum(units, 1) * self._tuning / self.planned_units
        return np.asarray(np.sqrt(2 * (time + 1) / time * np.log(np.sqrt(time + 1) / self.alpha)))

    def p(self, score: float, units: float) -> float:
        """The smallest α at which this score would be significant."""
        if self.planned_units is None:
            return two_sided_p(score)
        time = max(units, 1) * self._tuning / self.planned_units
        return min(1.0, math.sqrt(time + 1) * math.exp(-(score**2) * time / (2 * (time + 1))))
