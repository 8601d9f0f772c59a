"""Ask a table for the sums that some recipes need, and turn them into fits and estimates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from undilute.columns import ONE, Column, choice, linear, total
from undilute.estimation.sums import (
    ARM,
    CELL,
    FIRST_GROUP,
    LARGEST_SUM,
    Slots,
    discard_infinite,
    precision_slots,
    shifts_needed,
)
from undilute.methods.recipe import Recipe
from undilute.stats.estimator import Fit, Fitting
from undilute.stats.inference import Estimate, Tails
from undilute.stats.moments import COUNTED, FIRST_COVARIATE, Array, Moments, divide
from undilute.stats.tails.residuals import Extremes, size_coefficients, treated_shares, units_needed
from undilute.units.layout import COUNT, Layout
from undilute.units.table import Grouped, UnitTable

# Up to this many units, one query for all their columns is cheaper than a ranking for each recipe.
_FEW_UNITS = 4_096


def _everyone(keys: Array) -> Array:
    return np.ones((1, len(keys)), bool)


@dataclass(frozen=True)
class Grouping:
    """Whole-number keys that split the sums further, and the views of them: a batch item each."""

    name: str = "everyone"
    keys: tuple[Column, ...] = ()
    views: Callable[[Array], Array] = _everyone  # from rows × keys to views × rows
    splits_units: bool = False  # each view holds a part of the units, with its own mix of strata


EVERYONE = Grouping()


@dataclass(frozen=True)
class _Fetched:
    """The sums of all the recipes that have the same cells."""

    table: UnitTable
    grouping: Grouping
    by: tuple[Column, ...]
    sums: Grouped
    broken: Array  # the slots that were infinite
    slots: dict[Recipe, Slots]
    largest: dict[Recipe, Array]  # the slots of the largest squares of the numerator and denominator


@dataclass(eq=False)
class Summary:
    """One recipe's sums."""

    recipe: Recipe
    fetched: _Fetched

    def __post_init__(self) -> None:
        self.table, self.grouping, self.slots = (
            self.fetched.table,
            self.fetched.grouping,
            self.fetched.slots[self.recipe],
        )
        self.keys, self.sums = self.fetched.sums
        self.cells = self.recipe.width * self.table.phases
        squares = np.diagonal(self.slots.products)
        self.finite = not self.fetched.broken[squares[:FIRST_COVARIATE]].any()
        largest = self.fetched.largest.get(self.recipe)
        # The largest |numerator| and |denominator| of any unit, or a bound on them.
        self.reach = np.sqrt(
            self.sums[:, squares[:2]].sum(0) if largest is None else self.sums[:, largest].max(0)
        )

    @cached_property
    def fitting(self) -> Fitting:
        recipe, weights = self.recipe, self.recipe.weights
        if weights and self.grouping.splits_units:
            units = np.bincount(self.keys[:, CELL] % len(weights), self.sums[:, COUNT], len(weights))
            weights = tuple(divide(np.array(weights), units).tolist())
        return Fitting(
            form=recipe.form,
            theta=recipe.theta,
            required=recipe.required,
            structural=recipe.structural,
            strata="none" if recipe.strata is None else "labels" if recipe.strata.cuts is None else "ordered",
            phases=self.table.phases,
            weights=weights,
            per_unit=self.grouping.splits_units,
            typical=recipe.weighed_by is not None,
            counted_only=recipe.counted_only,
            offsets=tuple(self.slots.shifts[:COUNTED]),
            covariate_shifts=tuple(self.slots.shifts[FIRST_COVARIATE:]),
        )

    @cached_property
    def moments(self) -> list[Moments]:
        """For each view: the recipe's own moments, and then any that give its weights."""
        return self._moments_of(self.grouping.views(self.keys[:, FIRST_GROUP:]))

    def _moments_of(self, views: Array) -> list[Moments]:
        return [self._pooled(self.fetched.slots[one], self.sums, views) for one in self.recipe.summed]

    def _pooled(self, slots: Slots, sums: Array, views: Array) -> Moments:
        places = self.keys[:, ARM] * self.cells + self.keys[:, CELL]
        return slots.pool(sums, views, places, (len(self.table.units), self.cells))

    def joint_moments(self, other: Summary) -> Moments:
        """Of its columns followed by those of another summary, which has the same cells."""
        layout, shifts = Layout(), np.concatenate([self.slots.shifts, other.slots.shifts])
        slots = Slots.of_columns(self.slots.columns + other.slots.columns, shifts, layout)
        discard_infinite(sums := self.table.moments(layout, self.fetched.by).values)
        return self._pooled(slots, sums, self.grouping.views(self.keys[:, FIRST_GROUP:]))

    def totals_by(self, keys: Sequence[Column]) -> Grouped:
        """The count of units and the total of each column, by arm, cell and these keys."""
        found = self.table.totals([ONE, *self.slots.columns], [*self.fetched.by[:FIRST_GROUP], *keys])
        discard_infinite(found.values)
        return found

    @cached_property
    def fit(self) -> Fit:
        return Fit(self.fitting, *self.moments)

    def estimate(self, arm: int, loadings: Array | None = None) -> Estimate:
        tails = Tails(self.reach, self.table.sizes, self.extremes, lambda _: self.never_negative)
        return Estimate(self.fit, arm, tails, loadings)

    @cached_property
    def never_negative(self) -> bool:
        amount, size = self.recipe.compared
        return not self.table.has((amount < 0) | (size < 0))

    def extremes(self, view: int) -> Extremes:
        keys, columns, views = self._largest
        return Extremes(columns[views[view]], keys[views[view], ARM], keys[views[view], CELL])

    @cached_property
    def _largest(self) -> tuple[Array, Array, Array]:
        """The candidates' keys, their columns, and the views that each is in."""
        by, table, grouped = self.fetched.by, self.table, bool(self.grouping.keys)
        if self.sums[:, COUNT].sum() <= _FEW_UNITS:
            asked = list(
                dict.fromkeys([*by, *(one for slots in self.fetched.slots.values() for one in slots.columns)])
            )
            rows = table.read(asked)
        else:
            asked = list(dict.fromkeys([*by, *self.slots.columns]))
            most = max(units_needed(treated_shares(table.sizes, arm)) for arm in range(1, len(table.units)))
            rows = table.largest(
                asked, self.size(weighted=grouped), most, [by[ARM], by[FIRST_GROUP if grouped else CELL]]
            )
        keys, columns = (rows[:, list(map(asked.index, some))] for some in (by, self.slots.columns))
        columns = np.where(np.abs(columns) < LARGEST_SUM**0.5, columns, 0.0)
        return keys.astype(int), columns, self.grouping.views(keys[:, FIRST_GROUP:])

    def size(self, *, weighted: bool) -> Column:
        """Ranks units by their residual under a fit to all of them."""
        fit = Fit(self.fitting, *self._moments_of(_everyone(self.keys))) if self.grouping.keys else self.fit
        sizes = [
            total(abs(linear(terms[:-1], self.slots.columns, terms[-1])) for terms in both)
            for both in size_coefficients(fit, weighted=weighted)
        ]
        return choice(self.fetched.by[CELL], range(len(sizes)), sizes)


def summarise(
    table: UnitTable, recipes: Sequence[Recipe], grouping: Grouping = EVERYONE
) -> dict[Recipe, Summary]:
    """Recipes with the same strata share one query."""
    fetched = {cell: _fetch(table, alike, grouping) for cell, alike in by_cell(table, recipes).items()}
    return {recipe: Summary(recipe, fetched[recipe.cell(table)]) for recipe in dict.fromkeys(recipes)}


def summary_of(table: UnitTable, recipe: Recipe) -> Summary:
    return summarise(table, [recipe])[recipe]


def by_cell(table: UnitTable, recipes: Sequence[Recipe]) -> dict[Column, list[Recipe]]:
    alike: dict[Column, list[Recipe]] = {}
    for recipe in dict.fromkeys(recipes):
        alike.setdefault(recipe.cell(table), []).append(recipe)
    return alike


def _fetch(table: UnitTable, recipes: list[Recipe], grouping: Grouping) -> _Fetched:
    by, shifts = (table.schema.arm, recipes[0].cell(table), *grouping.keys), dict[Recipe, Array]()
    # Sum the columns as they are and, in the rare case that this lost precision, again about their means.
    while True:
        layout = Layout()
        slots = {one: Slots.of(one, layout, shifts.get(one)) for recipe in recipes for one in recipe.summed}
        watched = (recipe for recipe in recipes if recipe.watches_tail)
        largest = {one: np.array(list(map(layout.largest_square, slots[one].columns[:2]))) for one in watched}
        rulers = {} if shifts else {recipe: precision_slots(recipe, layout) for recipe in slots}
        sums = table.moments(layout, by, f"sums for {grouping.name}")
        broken = discard_infinite(sums.values)
        shifts = {recipe: shifts_needed(sums.values.sum(0)[ruler]) for recipe, ruler in rulers.items()}
        if not any(shift.any() for shift in shifts.values()):
            return _Fetched(table, grouping, by, sums, broken, slots, largest)
