"""Whether the arms' shares change with the time of entry, and when. Counts are time × arm, in order."""

import math

import numpy as np

from undilute.stats.distributions import chi_square_p, counts_p
from undilute.stats.moments import Array, divide

_LEAST_EXPECTED = 10  # in the smallest arm, for Pearson's test to hold far into its tail
_PLAUSIBLE = 5.3  # the fall in log-likelihood that bounds a 99% set for a change point


def drift_p(counts: Array, days: Array) -> float:
    """One test sees a lasting change at any hour, and the other a few odd days."""
    counts = counts[:, counts.any(0)]
    if min(counts.shape) < 2:
        return 1.0
    return min(2 * _lasting_p(counts), 2 * _by_day_p(counts, days), 1.0)


def _lasting_p(counts: Array) -> float:
    """Kolmogorov and Smirnov's test of each arm's entry times against the others'."""
    units, shares = counts.sum(), counts.sum(0) / counts.sum()
    ahead = counts.cumsum(0) - np.outer(counts.sum(1).cumsum(), shares)
    farthest = (ahead**2 / (units * shares * (1 - shares))).max()
    return 2 * math.exp(-2 * farthest) * (len(shares) - 1)


def _by_day_p(counts: Array, days: Array) -> float:
    shares = counts.sum(0) / counts.sum()
    groups = [np.zeros(len(shares))]
    for day in np.add.reduceat(counts, np.unique(days, return_index=True)[1]):
        if groups[-1].sum() * shares.min() >= _LEAST_EXPECTED:
            groups.append(np.zeros(len(shares)))
        groups[-1] += day
    if len(groups) > 1 and groups[-1].sum() * shares.min() < _LEAST_EXPECTED:
        groups[-2:] = [groups[-2] + groups[-1]]
    expected = np.outer(np.sum(groups, 1), shares)
    degrees = (len(groups) - 1) * (len(shares) - 1)
    return chi_square_p(float(((groups - expected) ** 2 / expected).sum()), degrees) if degrees else 1.0


def _likelihoods(counts: Array) -> Array:
    """Of a change just before each row, less the best."""
    before = counts.cumsum(0) - counts
    fits = sum(
        (side * np.log(divide(side, side.sum(1, keepdims=True)) + (side == 0))).sum(1)
        for side in (before, counts.sum(0) - before)
    )
    return np.asarray(fits - np.max(fits))


def plausible_changes(counts: Array) -> tuple[int, Array]:
    """The likeliest row for a new split to begin at, and whether each row could be it."""
    likelihoods = _likelihoods(counts)
    likelihoods[0] = -np.inf
    return int(likelihoods.argmax()), likelihoods > -_PLAUSIBLE


def changes(counts: Array, days: Array, alpha: float) -> list[int]:
    """The rows at which new splits begin, by cutting at the likeliest until no stretch drifts."""
    if drift_p(counts, days) >= alpha:
        return []
    cut, _ = plausible_changes(counts)
    later = changes(counts[cut:], days[cut:], alpha)
    return [*changes(counts[:cut], days[:cut], alpha), cut, *(cut + row for row in later)]


def round_split(units: Array) -> Array:
    """The roundest percentages that these counts fit."""
    shares, present = 100 * units / units.sum(), units > 0
    rounded = [np.round(shares / step) * step for step in (50, 10, 5, 1, 0.1, 0.01)]
    for split in (rounded[0], present * round(100 / present.sum(), 2), *rounded[1:]):
        whole = abs(split.sum() - 100) < 0.1
        if whole and counts_p(units, units.sum() * split / split.sum(), int(present.sum()) - 1) > 0.01:
            return np.asarray(np.round(split, 2))
    return np.asarray(np.round(shares, 4))
