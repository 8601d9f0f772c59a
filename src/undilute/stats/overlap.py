"""Tests on the units that two experiments share. Arrays are phase × arm × the other's phase × its arm.

Two ramps go together merely through time, so each test is within pairs of phases.
"""

from collections.abc import Iterator

import numpy as np

from undilute.stats.distributions import chi_square_p
from undilute.stats.moments import Array, divide

_LEAST_EXPECTED, _FEWEST_UNITS = 10, 100


def _tables(counts: Array, *more: Array) -> Iterator[list[Array]]:
    """For each pair of phases, over the arms that it has."""
    for ours, theirs in np.argwhere(counts.sum((1, 3))):
        own = counts[ours, :, theirs]
        if min((rows := own.any(1)).sum(), (columns := own.any(0)).sum()) > 1:
            yield [one[ours, :, theirs][rows][:, columns] for one in (counts, *more)]


def _degrees(table: Array) -> int:
    return int((table.shape[0] - 1) * (table.shape[1] - 1))


def independence_p(counts: Array) -> float | None:
    statistic, degrees = 0.0, 0
    for [table] in _tables(counts):
        expected = np.outer(table.sum(1), table.sum(0)) / table.sum()
        if expected.min() >= _LEAST_EXPECTED:
            statistic, degrees = (
                statistic + ((table - expected) ** 2 / expected).sum(),
                degrees + _degrees(table),
            )
    return chi_square_p(statistic, degrees) if degrees else None


def interaction_p(counts: Array, totals: Array, squares: Array) -> float | None:
    """Whether each cell's mean is more than its two arms' effects added up."""
    statistic, degrees = 0.0, 0
    for units, total, square in _tables(counts, totals, squares):
        spread = square - divide(total**2, units)
        # A cell that has missed its large values would look sure of itself, so it takes at least the whole's.
        variances = np.maximum(divide(spread, units - 1), spread.sum() / units.sum())
        if units.min() >= _FEWEST_UNITS and variances.min() > 0:
            weights, (rows, columns) = np.sqrt(units / variances).ravel(), units.shape
            design = (
                np.hstack([np.eye(rows).repeat(columns, 0), np.tile(np.eye(columns), (rows, 1))])
                * weights[:, None]
            )
            means = (total / units).ravel() * weights
            left = means - design @ np.linalg.lstsq(design, means)[0]
            statistic, degrees = statistic + left @ left, degrees + _degrees(units)
    return chi_square_p(statistic, degrees) if degrees else None
