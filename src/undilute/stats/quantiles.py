"""From each arm's adjusted share above a threshold to its quantile, and to an interval for their difference.

An arm's value is read off its own quantile function Q, at the level less the adjustment. Its error is the
share's error times Q's slope. Where values are tied Q has steps and no slope, so the test is inverted over
the values that occur. Arrays have a leading axis of views, such as segments.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from undilute.stats.distributions import normal_score
from undilute.stats.inference import SIDES, Estimate, fieller
from undilute.stats.moments import Array, divide

_NEAR = 2.0 ** np.arange(-16, 1)  # offsets of a level, to find the values on either side of it
FINE = np.concatenate([[0.0], 1 / (1 + np.exp(np.linspace(10, -10, 1_001))), [1.0]])  # dense in the tails
_STEP, _FARTHEST = 0.1, 8.0  # of the grid on which Q is known, in standard errors
_GRID = np.linspace(-_FARTHEST, _FARTHEST, round(2 * _FARTHEST / _STEP) + 1)
_MIDDLE, _SLOPE = len(_GRID) // 2, round(2 / _STEP)  # the slope is taken over two standard errors each way
_EDGE = 0.1  # of a tail, which stands for the last value's share of it
_ROUND = np.linspace(0, 2 * math.pi, 120, endpoint=False)
_USUAL = 1.959964  # a normal score
_LEAST_STRETCH = 0.6
_SLACK = 1e-10  # engines differ in a sum's last digits, which must not move a value across a threshold


def around(level: Array) -> Array:
    """The level, then ever lower ones, then ever higher ones, along a new last axis."""
    return np.asarray(np.clip(level[..., None] + np.concatenate([[0.0], -_NEAR, _NEAR]), 0.0, 1.0))


def _sides(values: Array) -> tuple[Array, Array, Array]:
    """Of Q at `around`: the value, and which of those below and above differ from it."""
    value, below, above = np.split(values, [1, 1 + len(_NEAR)], -1)
    slack = _SLACK * np.abs(value)
    return value[..., 0], below < value - slack, above > value + slack


def threshold(values: Array) -> Array:
    """From Q at `around`. Tied values go to the side that leaves the share nearer to the level."""
    value, lower, higher = _sides(np.nan_to_num(values, posinf=1e300, neginf=-1e300))
    rounded = np.array([float(f"{one:.12g}") for one in value.ravel()]).reshape(value.shape)
    return np.asarray(
        rounded + np.where(lower.sum(-1) > higher.sum(-1), -_SLACK, _SLACK) * np.fmax(np.abs(rounded), 1e-290)
    )


def mixed(cells: Array, weights: Array, levels: Array) -> Array:
    """The quantile function of a mixture at these levels, from each cell's at FINE."""
    values, below, up_to = np.unique(cells), 0.0, 0.0
    for cell, weight in zip(cells, weights / weights.sum(), strict=True):
        up_to += weight * np.interp(values, cell, FINE)
        below += weight * np.interp(-values, -cell[::-1], FINE[::-1])
    return np.asarray(np.interp(levels, np.column_stack([below, up_to]).ravel(), values.repeat(2)))


def beside(value: Array) -> tuple[Array, Array]:
    """Whatever lies between these two is tied with the value."""
    return value - _SLACK * np.abs(value), value + _SLACK * np.abs(value)


class Tangent(NamedTuple):
    value: float
    threshold: float
    slope: float
    step: float  # to the next value, if ties leave no slope nearby


def tangent(level: float, values: Array, units: int) -> Tangent:
    """From Q at `around`. The slope is over about two standard errors, or as much further as it takes."""
    values, levels = np.nan_to_num(values, posinf=1e300, neginf=-1e300), around(np.array(level))
    rises, runs = (one[1 + len(_NEAR) :] - one[1 : 1 + len(_NEAR)] for one in (values, levels))
    first = min(int(_NEAR.searchsorted(1.5 * math.sqrt(level * (1 - level) / units))), len(_NEAR) - 1)
    rising = first + int(np.argmax(rises[first:] > _SLACK * abs(values[0])))
    slope, step = (
        float(f"{rises[rising] / runs[rising]:.10g}"),
        float(rises[rising]) if rising > first else 0.0,
    )
    return Tangent(float(values[0]), float(threshold(values)), slope, step)


@dataclass(frozen=True)
class Reading:
    """One arm's quantile function, about the level that the adjustment leads to."""

    level: Array
    se: Array  # of the share
    near: Array  # Q at `around(level)`
    grid: Array  # Q at _GRID standard errors from the level
    gap: Array | float = np.nan  # to the nearest other value, where values are tied

    @staticmethod
    def levels(level: Array, se: Array) -> Array:
        """Where Q must be known."""
        return np.hstack([around(level), level[:, None] + se[:, None] * _GRID])

    @classmethod
    def of(cls, level: Array, se: Array, values: Array) -> Reading:
        """From Q at `levels`."""
        return cls(level, se, *np.hsplit(np.where(np.isnan(level)[:, None], np.nan, values), [-len(_GRID)]))

    @property
    def value(self) -> Array:
        return self.near[:, 0]

    @cached_property
    def error(self) -> Array:
        """Of the value. The slope is taken against the log odds, on which a tail's Q is nearly straight."""
        level = np.clip(self.level, 1e-12, 1 - 1e-12)
        ends = level + _SLOPE * _STEP * self.se * SIDES[:, None]
        low, high = np.clip(ends, level * _EDGE, 1 - (1 - level) * _EDGE)
        run = np.log(high / low * (1 - low) / (1 - high)) * level * (1 - level)
        return np.asarray(
            divide(self.grid[:, _MIDDLE + _SLOPE] - self.grid[:, _MIDDLE - _SLOPE], run) * self.se
        )

    @cached_property
    def tied(self) -> Array:
        window = slice(_MIDDLE - _SLOPE, _MIDDLE + _SLOPE + 1)
        levels = (self.level[:, None] + self.se[:, None] * _GRID)[:, window]
        inside = (levels[:, :-1] >= 0) & (levels[:, 1:] <= 1)
        flat = np.diff(self.grid[:, window]) <= _SLACK * np.abs(self.value[:, None])
        return np.asarray((flat & inside).any(1))

    def bounded(self, margin: Array) -> Array:
        """Whether there are values as far out as the interval needs. A tied end is taken for the scale's."""
        return np.asarray(self.tied | (margin * self.se <= np.minimum(self.level, 1 - self.level)))

    def at(self, errors: Array, side: float) -> Array:
        """Q at these many standard errors, at the grid's next point on this side."""
        places = _MIDDLE + side * np.ceil(side * errors / _STEP - 1e-9)
        return np.take_along_axis(self.grid, np.clip(places, 0, len(_GRID) - 1).astype(int), 1)


class QuantileEstimate:
    """One variant against control. It answers as an `Estimate` does."""

    tail_tests, weighted_by_outcomes = frozenset[int](), False

    def __init__(self, control: Reading, variant: Reading, correlation: Array, shares: Estimate) -> None:
        """`shares` compares the arms at the variant's threshold, and knows how few and skewed units are."""
        self._control, self._variant, self._shares, self.counts = control, variant, shares, shares.counts
        self.values, self.effect = (control.value, variant.value), variant.value - control.value
        self.lift = divide(self.effect, np.abs(control.value), np.nan)
        self.enough: Array = shares.enough
        self._correlation, self._tied = np.clip(correlation, -1, 1), control.tied | variant.tied
        self._shared = self._correlation * control.error * variant.error
        variance = np.maximum(control.error**2 + variant.error**2 - 2 * self._shared, 0.0)
        usual = np.full(len(variance), _USUAL)
        se = np.where(self._tied, np.diff(self._inverted(usual)[0])[:, 0] / (2 * usual), np.sqrt(variance))
        self.se = np.where(self.enough & (se > 0), se, np.nan)

    def never_negative(self, item: int) -> bool:
        return bool(min(one.near[item].min() for one in (self._control, self._variant)) >= 0)

    @cached_property
    def _stretch(self) -> Array:
        """How much further than Welch's the tail-aware interval reaches, below and above."""
        shares, usual = self._shares, np.full(len(self.se), _USUAL)
        ends = (shares.intervals(usual)[0] - shares.effect[:, None]) * SIDES
        return np.asarray(np.fmax(ends / (shares.margin(usual) * shares.se)[:, None], _LEAST_STRETCH))

    def intervals(self, bound: Array) -> tuple[Array, Array]:
        margin, control = self._shares.margin(bound), self._control
        margins = margin[:, None] * self._stretch
        effects = self.effect[:, None] + margins * self.se[:, None] * SIDES
        variances = self.se**2, np.sign(control.value) * (self._shared - control.error**2), control.error**2
        lifts = np.column_stack(
            [
                fieller(self.effect, np.abs(control.value), variances, own)[:, side]
                for side, own in enumerate(margins.T)
            ]
        )
        known = control.bounded(margin) & self._variant.bounded(margin) & np.isfinite(self.se)
        effects, lifts = (
            np.where(known[:, None], np.where(self._tied[:, None], tied, smooth), np.nan)
            for tied, smooth in zip(self._inverted(margin), (effects, lifts), strict=True)
        )
        return effects, lifts

    def _inverted(self, margin: Array) -> tuple[Array, Array]:
        """The effects and lifts over every pair of shares that is within the margin of the estimates."""
        turn = np.arccos(np.nan_to_num(self._correlation))[:, None]
        own, theirs = (np.nan_to_num(margin)[:, None] * np.cos(_ROUND + angle) for angle in (0 * turn, turn))
        # An interval of no width would claim more than the steps can show.
        between = np.where(
            np.abs(self.effect) > _SLACK * np.abs(self._control.value), np.abs(self.effect), np.nan
        )
        half = np.nan_to_num(np.fmin(np.fmin(self._control.gap, self._variant.gap), between)) / 2
        effects, lifts = [], []
        for side in SIDES:
            base = self._control.at(theirs, -side)
            gaps = self._variant.at(own, side) - base
            gaps = side * np.maximum(side * gaps, (side * self.effect + half)[:, None])
            clear = (base * self._control.value[:, None] > 0).all(1)
            effects.append(side * (side * gaps).max(1))
            lifts.append(np.where(clear, side * (side * divide(gaps, np.abs(base))).max(1), np.nan))
        return np.column_stack(effects), np.column_stack(lifts)

    def score(self) -> Array:
        """The normal score of no effect. With ties, it is from the widest margin that leaves 0 out."""
        t = self.effect / self.se / np.where(self.effect > 0, *self._stretch.T)
        if self._tied.any():
            margins = np.arange(0, _FARTHEST + _STEP / 2, _STEP / 2)
            ends = np.array([self._inverted(np.full(len(t), one))[0] for one in margins])
            widest = (margins[:, None] * (ends.prod(-1) > 0)).max(0)
            t = np.where(self._tied, np.sign(t) * widest, t)
        # Where each arm lies wholly on one side of the threshold, the shares have no variance to count from.
        degrees = np.where(
            np.isnan(self._shares.se), np.maximum(sum(self.counts) - 2, 1), self._shares.degrees
        )
        score = normal_score(t / np.sqrt(self._shares.inflation), degrees)
        usual = self._shares.margin(np.full(len(t), _USUAL))
        return np.where(self._control.bounded(usual) & self._variant.bounded(usual), score, 0 * score)
