"""Where a recipe finds its moments in the rows of sums that a table returns."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from undilute.columns import ONE, Column
from undilute.methods.recipe import Recipe
from undilute.stats.moments import (
    BASE_NUMERATOR,
    FIRST_COVARIATE,
    NUMERATOR,
    TOUCHED_NUMERATOR,
    Array,
    Moments,
)
from undilute.units.layout import COUNT, NOTHING, Layout

ARM, CELL, FIRST_GROUP = range(3)  # the keys of a row of sums
# Sums of squares lose this many times their precision before a column is shifted and summed again.
_TOLERATED_LOSS = 1e4
# Past this, a sum counts as infinite: its own square would be.
LARGEST_SUM = 1e100


def discard_infinite(sums: Array) -> Array:
    """Set such sums to 0, which drops a covariate, and say which they were."""
    broken: Array = np.asarray(~(np.abs(sums) < LARGEST_SUM).all(0))
    sums[:, broken] = 0.0
    return broken


@dataclass(frozen=True)
class Slots:
    """Where a recipe's sums stand in a row."""

    columns: tuple[Column, ...]
    shifts: Array
    totals: Array
    products: Array

    @classmethod
    def of(cls, recipe: Recipe, layout: Layout, shifts: Array | None = None) -> Slots:
        shifts = np.zeros(len(recipe.columns)) if shifts is None else shifts
        columns = tuple(
            column - (column.presence or ONE) * shift if shift else column
            for column, shift in zip(recipe.columns, shifts.tolist(), strict=True)
        )
        return cls.of_columns(columns, shifts, layout)

    @classmethod
    def of_columns(cls, columns: tuple[Column, ...], shifts: Array, layout: Layout) -> Slots:
        distinct = {column: place for place, column in enumerate(dict.fromkeys(columns))}
        places = [distinct[column] for column in columns]
        products = np.array([[layout.product(one, other) for other in distinct] for one in distinct])
        return cls(
            columns, shifts, np.array(list(map(layout.total, columns))), products[np.ix_(places, places)]
        )

    @cached_property
    def used(self) -> Array:
        return np.array(sorted({NOTHING, COUNT, *self.totals.tolist(), *self.products.ravel().tolist()}))

    def pool(self, sums: Array, weights: Array, places: Array, shape: tuple[int, int]) -> Moments:
        """Moments by view, arm and cell, where view v holds row r `weights[v, r]` times, at `places[r]`."""
        sums = sums[:, self.used]
        pooled = np.zeros((len(weights), shape[0] * shape[1], sums.shape[1]))
        for place in (used := set(places.tolist())):
            chosen = places == place if len(used) > 1 else slice(None)  # a mask would copy the weights
            pooled[:, place] = weights[:, chosen] @ sums[chosen]
        cells = pooled.reshape(len(weights), *shape, -1)
        totals, products = (self.used.searchsorted(slots) for slots in (self.totals, self.products))
        return Moments(cells[..., COUNT], cells[..., totals], cells[..., products])


def precision_slots(recipe: Recipe, layout: Layout) -> Array:
    """For each column that may be shifted, the slots of Σc², Σcp and Σp², with p its presence."""
    rulers = np.zeros((len(recipe.columns), 3), int)
    for place in (NUMERATOR, TOUCHED_NUMERATOR, BASE_NUMERATOR, *range(FIRST_COVARIATE, len(rulers))):
        column = recipe.columns[place]
        presence = column.presence or ONE
        if not column.yes_no:
            rulers[place] = [
                layout.product(*pair) for pair in ((column, column), (column, presence), (presence, presence))
            ]
    return rulers


def shifts_needed(sums: Array) -> Array:
    squares, cross, presence = sums.T
    level = cross / np.where(presence > 0, presence, 1.0)
    return np.asarray(np.where((squares - level * cross) * _TOLERATED_LOSS < squares, level, 0.0))
