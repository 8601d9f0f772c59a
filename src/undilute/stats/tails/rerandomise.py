"""The tail-aware test: re-randomise the largest residuals, and let the rest act as one normal term.

The statistic is Σwr / √Σw²r², with r the residual under the null and w = (z − π) / (π (1 − π)), where z is
the arm and π is treatment's share in the unit's phase. Its distribution over assignments is known whatever
the shape of r.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from statistics import NormalDist

import numpy as np

from undilute.stats.distributions import far_bound, widened
from undilute.stats.moments import Array

METRIC, ADDED, MULTIPLIED = range(3)
DRAWS = 4096
_ENUMERATED = 8
_WHALES = 0.9  # the largest values that hold this share of the squares
_FEW_WHALES = 0.5  # of treatment's due
_MOST_LOST = 0.5  # of a whale's value
_GRID = (np.arange(DRAWS) + 0.5) / DRAWS
Model = Callable[[float], float]
_KNOTS = np.arange(-2.75, 2.76, 0.25)
_RANKS = np.array([int(NormalDist().cdf(knot) * DRAWS) for knot in _KNOTS])


@dataclass(frozen=True)
class Sample:
    """The three residuals of `residuals.py`, for one comparison."""

    largest: Array  # unit × variable
    shares: Array  # their π
    treated: Array  # their z
    values: Array  # the part of their metric that treatment could multiply, about its mean
    share: float  # the mean π
    treated_units: int | None  # of the largest, if those are all the units and the draws should keep it
    gap: Array  # Σwr, by variable
    observed: Array  # Σw²rr', variable × variable
    expected: Array  # its mean over assignments
    treated_part: Array  # each variable's mean over both arms
    touched: Array  # the same, had every unit been treated
    touched_error: float  # its relative standard error
    yes_no: bool


@lru_cache(maxsize=4)
def _uniforms(units: int) -> tuple[Array, Array]:
    """Fixed draws for each unit, and of the normal term. Each has its exact marginal distribution."""
    # A stride near the golden section spreads the normal term evenly within every combination below.
    noise = np.array([NormalDist().inv_cdf(point) for point in _GRID])[np.arange(DRAWS) * 2531 % DRAWS]
    return np.random.default_rng(0).permuted(np.tile(_GRID.astype(np.float32), (units, 1)), axis=1), noise


@lru_cache(maxsize=4)
def _assignments(shares: tuple[float, ...]) -> tuple[Array, Array]:
    """Draws of who is treated, and of the normal term."""
    uniforms, noise = _uniforms(-(-(len(shares) or 1) // 512) * 512)
    treated, grid = uniforms[: len(shares)] < np.array(shares)[:, None], _GRID
    # The largest few decide the shape, so each combination of them gets its exact share of the draws.
    for unit, share in enumerate(shares[:_ENUMERATED]):
        treated[unit] = grid < share
        grid = np.where(treated[unit], grid / share, (grid - share) / (1 - share))
    return treated.astype(float), noise


@lru_cache(maxsize=4)
def _permutations(treated: int, units: int) -> Array:
    """Draws with the arms' own sizes. A few tied values fall on a lattice, which other sizes would blur."""
    draws = np.tile(np.arange(units) < treated, (DRAWS, 1))
    return np.random.default_rng(0).permuted(draws, axis=1).T.astype(float)


class TailTest:
    def __init__(self, sample: Sample) -> None:
        self.sample, self.share = sample, sample.share
        self._precisions = 1 / (sample.shares * (1 - sample.shares))
        self._se = math.sqrt(sample.expected[METRIC, METRIC])
        # The effect at which the additive test's statistic is 0.
        self._centre = sample.gap[METRIC] / (sample.gap[ADDED] or 1) * sample.touched[ADDED]

    def _draws(self, variables: int) -> tuple[Array, Array, Array]:
        """For each draw: Σwr and Σw²rr' over the largest units, and the normal term."""
        shares, largest = self.sample.shares[:, None], self.sample.largest[:, :variables]
        products = np.hstack([largest[:, :1] * largest, largest[:, 1:] ** 2])
        treated, noise = _assignments(tuple(self.sample.shares.tolist()))
        if self.sample.treated_units is not None:
            treated = _permutations(self.sample.treated_units, len(largest))
        in_control = np.hstack([-largest / (1 - shares), products / (1 - shares) ** 2])
        in_treatment = np.hstack([largest / shares, products / shares**2])
        sums = (in_treatment - in_control).T @ treated + in_control.sum(0)[:, None]
        return sums[:variables], sums[variables:], noise

    @cached_property
    def _forms(self) -> list[list[list[float]]]:
        """The sums of squares as observed, as expected, and as expected outside the largest units."""
        sample = self.sample
        rest = sample.expected - sample.largest.T * self._precisions @ sample.largest
        return [squares.tolist() for squares in (sample.observed, sample.expected, rest)]

    def _score(self, draws: tuple[Array, Array, Array], variable: int, amount: float) -> float:
        """The normal score of the observed statistic, once `amount` of a variable is taken from treatment."""
        seen, expected, rest = (
            form[METRIC][METRIC] - 2 * amount * form[METRIC][variable] + amount**2 * form[variable][variable]
            for form in self._forms
        )
        if not (seen > 0 and expected > 0):
            return 0.0
        observed = (self.sample.gap[METRIC] - amount * self.sample.gap[variable]) / math.sqrt(seen)
        # A trace of noise even when nothing is left breaks ties evenly, which gives mid-p values.
        rest = max(rest, 1e-6 * expected)
        tops, bottoms, noise = draws
        top, bottom = tops[METRIC] + math.sqrt(rest) * noise, bottoms[METRIC] + rest
        if amount:
            top -= amount * tops[variable]
            bottom += amount * (amount * bottoms[variable + 2] - 2 * bottoms[variable])
        if self.sample.treated_units is None:
            # The numerator's variance is known, so the draws' own error in it can be taken out.
            top *= math.sqrt(expected * DRAWS / (top @ top))
        top /= np.sqrt(np.maximum(bottom, rest, out=bottom), out=bottom)
        top.sort()
        return _normal_score(observed, top[_RANKS])

    def _multiplied(self, effect: float) -> float | None:
        """The share of treatment's value that is due to a lift with this effect, if lifts make sense."""
        treated = self.sample.treated_part[MULTIPLIED]
        control = self.sample.touched[MULTIPLIED] - treated
        if self.sample.yes_no or min(treated / (control or math.inf), control / (treated or math.inf)) < 1e-9:
            return None
        # effect = L × (control + treated / (1 + L)), a quadratic in 1 + L.
        b, c = (treated - control - effect) / control, treated / control
        root = math.sqrt(b * b + 4 * c)
        return float(1 - ((root + b) / (2 * c) if b > 0 else 2 / (root - b)))

    @cached_property
    def _typical_whale(self) -> float:
        """The mean residual, with each weighted by its share of the variance."""
        return float(self.sample.largest[:, METRIC] ** 3 @ self._precisions / self._se**2)

    @cached_property
    def _third_moment(self) -> float:
        """Of the estimate, over assignments."""
        cubes = self.sample.largest[:, METRIC] ** 3
        return float(cubes @ ((1 - 2 * self.sample.shares) * self._precisions**2))

    def _converted(self, effect: float) -> float:
        """The score if the effect changes how many units convert, and so the variance, not the amounts."""
        variance = self._se**2 + effect * self._third_moment / self._se**2
        return float((self._centre - effect) / math.sqrt(max(variance, 1e-6 * self._se**2)))

    def _models(self) -> tuple[Model, Model]:
        """Scores by effect, if effects add to each value and if they multiply it."""
        draws = self._draws(3)

        def added(effect: float) -> float:
            return self._score(draws, ADDED, effect / self.sample.touched[ADDED])

        def multiplied(effect: float) -> float:
            return self._score(draws, MULTIPLIED, self._multiplied(effect) or 0.0)

        return added, multiplied

    @cached_property
    def score(self) -> float:
        """The normal score of no effect, where the two models are one."""
        alike, traded = self._score(self._draws(1), METRIC, 0.0), self._traded_score()
        return alike if traded is None else min(alike, max(traded, 0.0))

    def _traded_score(self) -> float | None:
        """The score of no effect on the mean, if what the other units gained was taken from the whales.

        Plain re-randomisation takes both arms' tails to be alike. A treatment that drew few whales cannot
        show that, so its gain must also stand if it shrinks them.
        """
        sample, shares, residuals = self.sample, self.sample.shares, self.sample.largest[:, METRIC]
        order = np.argsort(-sample.values, kind="stable")
        squares = np.maximum(sample.values[order], 0) ** 2
        drew_few = squares @ (sample.treated / shares)[order] < _FEW_WHALES * squares.sum()
        if sample.yes_no or sample.treated_units is not None or not drew_few:
            return None
        whales = order[squares.cumsum() - squares < _WHALES * squares.sum()]
        gained = sample.gap[METRIC] - ((sample.treated - shares) * self._precisions * residuals)[whales].sum()
        if min(gained, sample.gap[METRIC]) <= 0:
            return None
        lost = np.zeros(len(residuals))
        lost[whales] = min(gained / sample.values[whales].sum(), _MOST_LOST) * sample.values[whales]
        in_control, in_treatment = -residuals / (1 - shares), (residuals - lost) / shares
        treated, noise = _assignments(tuple(shares.tolist()))
        top, bottom = np.array([in_treatment - in_control, in_treatment**2 - in_control**2]) @ treated
        rest = max(self._forms[2][METRIC][METRIC], 1e-6 * self._se**2)
        top += in_control.sum() + lost.sum() + math.sqrt(rest) * noise
        top /= np.sqrt(np.maximum(bottom + (in_control**2).sum() + rest, rest))
        return _normal_score(
            sample.gap[METRIC] / math.sqrt(sample.observed[METRIC, METRIC]), np.sort(top)[_RANKS]
        )

    def misses(self, effect: float, bound: float) -> int:
        """Which side of this effect the interval lies on, or 0 if it holds it."""
        models = self._models()
        if abs(models[0](effect)) < bound:
            return 0
        side = 1 if effect > self._centre else -1
        return -side if side * (effect - self._end(side, bound, *models)) > 0 else 0

    def interval(self, bound: float) -> tuple[float, float]:
        """The span of the effects that either model does not reject."""
        models = self._models()
        return self._end(-1, bound, *models), self._end(1, bound, *models)

    def _end(self, side: int, bound: float, added: Model, multiplied: Model) -> float:
        # The test of no effect has the last word on which side of 0 an end falls.
        zero_rejected = -side * self.score > bound
        start = 0.0 if not zero_rejected and side * self._centre < 0 else self._centre

        def reach(model: Model, start: float) -> float:
            limit = 0.0 if zero_rejected else None
            return _crossing(lambda effect: -side * model(effect) - bound, start, side * self._se, limit)

        end = reach(added, start)
        others: list[Model] = (
            [self._converted] if self._multiplied(0.0) is None else [multiplied, self._converted]
        )
        # With only a few buyers in an arm no lift is too large, and their count sets the bound instead.
        ends = (reach(model, end) for model in others if not math.isnan(end))
        end = next((further for further in ends if not math.isnan(further)), end)
        if self.sample.touched_error and side * (end - self._centre) > 0:
            end = widened(self._centre, end, side, bound * self.sample.touched_error)
        if side * self._centre > 0:
            return float(side * np.maximum(side * end, abs(self._centre) + self._far_margin(bound)))
        return end

    def _far_margin(self, bound: float) -> float:
        """Where one arm holds nearly all of the metric, the other says nothing of the whales that it missed.

        The variance then grows with the effect: in step if more units convert, and twice as fast for amounts.
        """
        shares, treated = np.array([1 - self.share, self.share]), self.sample.treated_part[MULTIPLIED]
        means = np.array([self.sample.touched[MULTIPLIED] - treated, treated]) / shares
        se = math.sqrt(self.sample.observed[METRIC, METRIC])
        # 1 if one arm holds it all, and 0 once the other has a third as much.
        alone = max(2 * abs(abs(means[1]) - abs(means[0])) / (np.abs(means).sum() or math.inf) - 1, 0.0)
        if not alone:
            return 0.0
        growth = alone * abs(self._typical_whale) / shares[np.abs(means).argmax()] / se
        return se * far_bound(bound, growth * (1 if self.sample.yes_no else 2))

    def control_shift(self, effect: float) -> float:
        """How far control's value moves from its estimate, if the true effect is this one."""
        return self._treated_effect(self._centre) - self._treated_effect(effect)

    def _treated_effect(self, effect: float) -> float:
        part = self._multiplied(effect)
        return self.share * effect if part is None else float(part * self.sample.treated_part[MULTIPLIED])


def _normal_score(statistic: float, quantiles: Array) -> float:
    """Interpolate between the draws' quantiles, and continue past them at the slope of the last stretch."""
    if quantiles[0] <= statistic <= quantiles[-1]:
        return float(np.interp(statistic, quantiles, _KNOTS))
    edge, inner = (0, 7) if statistic < quantiles[0] else (-1, -8)
    step = (quantiles[edge] - quantiles[inner]) / (_KNOTS[edge] - _KNOTS[inner])
    return float(_KNOTS[edge] + (statistic - quantiles[edge]) / max(step, 0.1))


def _crossing(excess: Model, start: float, step: float, limit: float | None) -> float:
    """The first point past `start` where `excess` reaches 0, or NaN if none is in reach before `limit`."""
    inside, below = start, excess(start)
    if below >= 0:
        return start
    for doubling in range(8):
        outside = start + step * (0.1 - below) * 2**doubling  # scores change by about 1 a step
        at_limit = limit is not None and (outside - limit) * step >= 0
        outside = limit if limit is not None and at_limit else outside
        above = excess(outside)
        if above >= 0:
            break
        if at_limit:
            return math.nan
        inside, below = outside, above
    else:
        return math.nan
    for _ in range(30):  # regula falsi, with the Illinois rule
        point = (inside * above - outside * below) / (above - below)
        value = excess(point)
        if abs(value) < 2e-3:
            break
        if value * above < 0:
            inside, below = outside, above
        else:
            below /= 2
        outside, above = point, value
    return float(point)
