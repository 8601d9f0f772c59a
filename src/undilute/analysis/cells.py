"""Rows of sums as the engine returns them, and how a recipe finds its moments in them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from undilute.engines.base import Engine
from undilute.sql.outcome import ONE, Column
from undilute.sql.recipes import Recipe
from undilute.sql.summaries import COUNT, ZERO, Layout
from undilute.stats.moments import COUNTED, FIRST_COVARIATE, Array, Moments

ARM, STRATUM, FIRST_GROUP = range(3)
# Sums of squares lose this many times their precision before a column is shifted and summed again.
_TOLERATED_LOSS = 1e4
# Past this, a sum counts as infinite: its own square would be.
LARGEST_SUM = 1e100


@dataclass(frozen=True)
class Cells:
    keys: Array  # arm, stratum, then the grouping's
    sums: Array

    @classmethod
    def fetch(cls, engine: Engine, layout: Layout, table: str, keys: Sequence[str], name: str) -> "Cells":
        parts = [
            np.array(engine.fetch(sql, name), float) for sql in layout.queries(table, keys, engine.dialect)
        ]
        if not len(parts[0]):
            return cls(np.zeros((0, len(keys)), int), np.zeros((0, layout.width)))
        sums = np.hstack([np.zeros((len(parts[0]), 1)), *(part[:, len(keys) :] for part in parts)])
        return cls(parts[0][:, : len(keys)].astype(int), sums)

    def discard_infinite(self) -> Array:
        """Set such sums to 0, which drops a covariate, and say which they were."""
        broken: Array = np.asarray(~(np.abs(self.sums) < LARGEST_SUM).all(0))
        self.sums[:, broken] = 0.0
        return broken


@dataclass(frozen=True)
class Slots:
    """Where a recipe's sums stand in a row of `Cells.sums`."""

    columns: tuple[Column, ...]
    shifts: Array
    totals: Array
    products: Array

    @classmethod
    def of(cls, recipe: Recipe, layout: Layout, shifts: Array | None = None) -> "Slots":
        shifts = np.zeros(len(recipe.columns)) if shifts is None else shifts
        columns = tuple(map(Column.shifted, recipe.columns, shifts.tolist(), _presences(recipe)))
        distinct = list({column.sql: column for column in columns}.values())
        order = [column.sql for column in distinct]
        places = [order.index(column.sql) for column in columns]
        products = np.array([[layout.product(one, other) for other in distinct] for one in distinct])
        return cls(
            columns, shifts, np.array(list(map(layout.total, columns))), products[np.ix_(places, places)]
        )

    def moments(self, sums: Array) -> Moments:
        """From the `used` sums by batch, arm and stratum."""
        totals, products = (self.used.searchsorted(slots) for slots in (self.totals, self.products))
        return Moments(sums[..., COUNT], sums[..., totals], sums[..., products])

    @cached_property
    def used(self) -> Array:
        return np.array(sorted({ZERO, COUNT, *self.totals.tolist(), *self.products.ravel().tolist()}))


def _presences(recipe: Recipe) -> list[Column]:
    """What each column's shift is multiplied by. A numerator moves with its denominator."""
    columns = recipe.columns
    return [
        columns[i + 1] if i < COUNTED and i % 2 == 0 else column.presence or ONE
        for i, column in enumerate(columns)
    ]


def pool(cells: Cells, slots: Slots, weights: Array, arms: Array, shape: tuple[int, int]) -> Moments:
    """Moments by view, arm and stratum, where view v holds cell c `weights[v, c]` times."""
    sums = cells.sums[:, slots.used]
    pooled = np.zeros((len(weights), *shape, sums.shape[1]))
    place = arms * shape[1] + cells.keys[:, STRATUM]
    for cell in (used := set(place.tolist())):
        chosen = place == cell if len(used) > 1 else slice(None)  # a mask would copy the weights
        pooled[:, cell // shape[1], cell % shape[1]] = weights[:, chosen] @ sums[chosen]
    return slots.moments(pooled)


def precision_slots(recipe: Recipe, layout: Layout) -> Array:
    """For each column that may be shifted, the slots of Σc², Σcp and Σp², with p its presence."""
    rulers = np.zeros((len(recipe.columns), 3), int)
    for i, (column, presence) in enumerate(zip(recipe.columns, _presences(recipe), strict=True)):
        if not column.yes_no and (i >= FIRST_COVARIATE or (i < COUNTED and i % 2 == 0)):
            rulers[i] = (
                layout.product(column, column),
                layout.product(column, presence),
                layout.product(presence, presence),
            )
    return rulers


def shifts_needed(sums: Array) -> Array:
    squares, cross, presence = sums.T
    level = cross / np.where(presence > 0, presence, 1.0)
    return np.asarray(np.where((squares - level * cross) * _TOLERATED_LOSS < squares, level, 0.0))
