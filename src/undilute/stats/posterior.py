"""What to believe of a lift, from a prior and the row's own test and interval."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from undilute.stats.moments import Array

_STEPS = np.linspace(-8, 8, 321)


@dataclass(frozen=True)
class Prior:
    """For a metric's lifts: normal or, with `degrees`, Student's t."""

    mean: float
    scale: float
    degrees: float | None = None

    def log_density(self, lifts: Array) -> Array:
        """Up to a constant that does not depend on the mean or the scale."""
        squares = ((lifts - self.mean) / self.scale) ** 2
        falls = squares if self.degrees is None else (self.degrees + 1) * np.log1p(squares / self.degrees)
        return np.asarray(-falls / 2 - np.log(self.scale))


@dataclass(frozen=True)
class Evidence:
    """The normal score that the row's test gives each lift, through a few known points."""

    lifts: Array
    scores: Array  # rising with the lift, and 0 at the estimate

    @classmethod
    def normal(cls, lift: float, se: float) -> Evidence:
        return cls(np.array([lift - se, lift + se]), np.array([-1.0, 1.0]))

    @classmethod
    def of(cls, lift: float, ends: tuple[float, float], bound: float, score: float) -> Evidence:
        """`ends` were drawn at `bound`, and `score` is the test of no lift, so skew is kept."""
        points = [(0.0, -score)]
        for point, own in ((ends[0], -bound), (ends[1], bound), (lift, 0.0)):
            # Two points that nearly meet would give rounding error as the slope between them.
            if all(
                (point - other) * (own - theirs) > 0 and abs(own - theirs) > 0.1 for other, theirs in points
            ):
                points.append((point, own))
        return cls(*np.array(sorted(points)).T)

    def score_at(self, lifts: Array) -> Array:
        return _extended(lifts, self.lifts, self.scores)

    def lift_at(self, scores: Array) -> Array:
        return _extended(scores, self.scores, self.lifts)


def _extended(at: Array, known: Array, values: Array) -> Array:
    """Linear between the points, and beyond them at their overall slope."""
    slope = (values[-1] - values[0]) / (known[-1] - known[0])
    return np.asarray(np.interp(at, known, values) + slope * (at - np.clip(at, known[0], known[-1])))


class Posterior(NamedTuple):
    lifts: Array
    chances: Array

    @classmethod
    def of(cls, evidence: Evidence, prior: Prior | None) -> Posterior:
        """On a grid that is fine near the estimate, near the prior's mean, and between them."""
        edges = [evidence.lift_at(_STEPS), evidence.lifts, np.zeros(1)]
        if prior:
            edges.append(prior.mean + prior.scale * np.sinh(_STEPS * 0.75))
            edges.append(np.linspace(prior.mean, edges[0][len(_STEPS) // 2], len(_STEPS)))
        grid = np.unique(np.concatenate(edges))
        lifts, scores = (grid[1:] + grid[:-1]) / 2, evidence.score_at(grid)
        logs = -(((scores[1:] + scores[:-1]) / 2) ** 2) / 2 + (prior.log_density(lifts) if prior else 0)
        weights = np.exp(logs - logs.max()) * np.maximum(np.diff(scores), 0)
        return cls(lifts, weights / weights.sum())

    @property
    def mean(self) -> float:
        return float(self.chances @ self.lifts)

    def chance_to_win(self, sign: int) -> float:
        return min(float(self.chances[sign * self.lifts > 0].sum()), 1.0)

    def expected_loss(self, sign: int) -> float:
        """Of shipping: the harm where there is any, and 0 where there is none."""
        return float(self.chances @ np.maximum(-sign * self.lifts, 0))
