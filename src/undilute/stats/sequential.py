"""How many standard errors make a result significant: at one look, at any look, or at each day's."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
lazy from scipy import special

from undilute.stats.distributions import normal_bound, two_sided_p
from undilute.stats.moments import Array, divide

_DRAWS = 4_096
_REMEMBERED = 60  # earlier looks. Forgetting one can only raise a bound.
_LEVELS = (0.0, 0.5, 1.0, 1.5, 2.25, 2.6, 3.0, 4.0, 6.0, 9.0)  # each an α, as the score of a single look


@dataclass(frozen=True)
class Bound:
    """For a single look."""

    alpha: float

    def score(self, units: Array) -> Array:
        return np.full(units.shape, normal_bound(self.alpha))

    def at(self, units: float) -> float:
        """The `score` of one look."""
        return float(self.score(np.array([units]))[0])

    def p(self, score: float, units: float) -> float:
        """The smallest α at which this score would be significant."""
        return two_sided_p(score)

    @property
    def one_sided(self) -> Bound:
        """With all of α in the tail that is tested."""
        return replace(self, alpha=2 * self.alpha)

    def before(self, days: int) -> Bound:
        """For the look this many days ago."""
        return self


@dataclass(frozen=True)
class Anytime(Bound):
    """An asymptotic confidence sequence, which stays right however often and however long one looks."""

    planned_units: float

    @cached_property
    def _tuning(self) -> float:
        """ρ² × planned units, which makes the sequence tightest at the planned size: 8.212 at α = .05."""
        tuning = -2 * math.log(self.alpha)
        for _ in range(60):  # the fixed point of u = ln(1 + u) − 2 ln α
            tuning = math.log1p(tuning) - 2 * math.log(self.alpha)
        return tuning

    def score(self, units: Array) -> Array:
        """√[2 (tρ² + 1) / (tρ²) × ln(√(tρ² + 1) / α)] at t units."""
        time = np.maximum(units, 1) * self._tuning / self.planned_units
        return np.asarray(np.sqrt(2 * (time + 1) / time * np.log(np.sqrt(time + 1) / self.alpha)))

    def p(self, score: float, units: float) -> float:
        time = max(units, 1) * self._tuning / self.planned_units
        return min(1.0, math.sqrt(time + 1) * math.exp(-(score**2) * time / (2 * (time + 1))))

    @property
    def one_sided(self) -> Bound:
        """The mixture has no tail to give away."""
        return self


@dataclass(frozen=True, eq=False)
class Looks:
    """The days so far, of `days` in all. By day k, each tail has spent (α / 2)(k / days)²."""

    days: int
    covariance: Array  # of the days' estimates. One with no variance had no test, and so spent nothing.

    @classmethod
    def independent(cls, day: int, days: int) -> Looks:
        """What is safe when the earlier days cannot be replayed."""
        return cls(days, np.eye(day))

    @cached_property
    def correlation(self) -> Array:
        spread = np.sqrt(np.diagonal(self.covariance))
        found = divide(self.covariance, np.outer(spread, spread))
        np.fill_diagonal(found, 1.0)
        return found

    @cached_property
    def scores(self) -> Array:
        """Draws of every day's score, if there is no effect. Day × draw."""
        variances, directions = np.linalg.eigh(self.correlation)
        root = directions * np.sqrt(np.maximum(variances, 0)) @ directions.T
        return np.asarray(root @ np.random.default_rng(0).standard_normal((len(root), _DRAWS)))

    @lru_cache(maxsize=64)  # noqa: B019
    def bounds(self, alpha: float) -> Array:
        """Each day's, such that the chance of first crossing it is that day's share of α."""
        bounds, spent, tested = np.zeros(len(self.covariance)), 0.0, list[int]()
        for day, variance in enumerate(np.diagonal(self.covariance)):
            due = alpha / 2 * ((day + 1) / self.days) ** 2
            bounds[day] = self._bound(day, tested[-_REMEMBERED:], bounds, due - spent)
            if variance > 0:
                spent, tested = due, [*tested, day]
        return bounds

    def _bound(self, day: int, earlier: list[int], bounds: Array, chance: float) -> float:
        """Given the part of the earlier scores that is independent of today's, none has crossed while
        today's is under some ceiling. So P(first crossing) = E[(tail(bound) − tail(ceiling))⁺].
        """
        slopes = self.correlation[earlier, day, None]
        room = bounds[earlier, None] - self.scores[earlier] + slopes * self.scores[day]
        tails = np.sort(special.ndtr(-(room / np.maximum(slopes, 1e-9)).min(0, initial=np.inf)))
        tail = ((chance * _DRAWS + tails.cumsum()) / np.arange(1, _DRAWS + 1)).min()
        return normal_bound(2 * min(tail, 0.5))

    def outlook(self, alpha: float, drift: Array) -> tuple[float, float]:
        """If each day's score has this mean: the chance of a win, and the expected day of stopping."""
        won = np.maximum.accumulate(self.scores + drift[:, None] > self.bounds(alpha)[:, None]).mean(1)
        return float(won[-1]), float(1 + (1 - won[:-1]).sum())


@dataclass(frozen=True)
class Spending(Bound):
    """For one of the daily looks up to a planned end."""

    looks: Looks
    day: int  # from 1

    def score(self, units: Array) -> Array:
        return np.full(units.shape, self.looks.bounds(self.alpha)[self.day - 1])

    @cached_property
    def _levels(self) -> tuple[Array, Array]:
        """This day's bound at several α, and each α as the score of a single look."""
        own = normal_bound(self.alpha)
        levels = np.array(sorted([own, *(one for one in _LEVELS if abs(one - own) > 0.1)]))
        alphas = (self.alpha if one == own else two_sided_p(one) for one in levels)
        return np.maximum.accumulate([self.looks.bounds(one)[self.day - 1] for one in alphas]), levels

    def p(self, score: float, units: float) -> float:
        bounds, levels = self._levels
        return two_sided_p(float(np.interp(abs(score), bounds, levels)) + max(abs(score) - bounds[-1], 0))

    def before(self, days: int) -> Bound:
        return replace(self, day=max(self.day - days, 1))
