"""Ask the engine for the sums that some methods need, and turn them into fits and estimates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from undilute.analysis.cells import (
    ARM,
    FIRST_GROUP,
    LARGEST_SUM,
    STRATUM,
    Cells,
    Slots,
    pool,
    precision_slots,
    shifts_needed,
)
from undilute.analysis.prepared import Prepared
from undilute.sql import summaries
from undilute.sql.outcome import Column
from undilute.sql.recipes import Recipe
from undilute.sql.summaries import COUNT, Layout
from undilute.sql.units import UNITS
from undilute.stats.estimator import Design, Fit
from undilute.stats.inference import Estimate, Tails
from undilute.stats.moments import COUNTED, FIRST_COVARIATE, Array, Moments, divide
from undilute.stats.residuals import Extremes, size_coefficients, treated_shares, units_needed

# Up to this many units, one query for all their columns is cheaper than a ranking for each method.
_FEW_UNITS = 4_096


class Gaps(Exception):
    """The table was taken to be complete, and is not."""


@dataclass(frozen=True)
class Strata:
    sql: str
    names: tuple[str, ...]
    ordered: bool


@dataclass(frozen=True)
class Method:
    """A row of the result, or a check."""

    name: str
    estimand: str
    recipe: Recipe
    strata: Strata | None = None
    weights: tuple[float, ...] | None = None
    untriggered: Recipe | None = None  # what `typical` takes its weights from
    theta: str = "pooled"
    watches_tail: bool = True  # off for checks, which look at the tail only before they fire
    unavailable: str | None = None

    @property
    def width(self) -> int:
        """The number of its strata."""
        return len(self.strata.names) if self.strata else 1


def _everyone(keys: Array) -> Array:
    return np.ones((1, len(keys)), bool)


@dataclass(frozen=True)
class Grouping:
    """Whole-number keys that split the cells further, and the views of them: a batch item each."""

    name: str = "everyone"
    table: str = UNITS
    keys: tuple[str, ...] = ()
    views: Callable[[Array], Array] = _everyone  # from cells × keys to views × cells
    splits_units: bool = False  # each view holds a part of the units, with its own mix of strata


EVERYONE = Grouping()


@dataclass(eq=False)
class Summary:
    """One method's sums."""

    source: "Summariser"
    method: Method
    grouping: Grouping
    cells: Cells
    slots: Slots
    untriggered: Slots | None
    reach: Array  # the largest |numerator| and |denominator| of any unit
    finite: bool
    neighbours: list[Column]  # of all the methods that were summed together

    @cached_property
    def design(self) -> Design:
        method, recipe, weights = self.method, self.method.recipe, self.method.weights
        if weights and self.grouping.splits_units:
            units = np.bincount(
                self.cells.keys[:, STRATUM] % len(weights), self.cells.sums[:, COUNT], len(weights)
            )
            weights = tuple(divide(np.array(weights), units).tolist())
        return Design(
            form=recipe.form,
            theta=method.theta,
            required=recipe.required,
            structural=recipe.structural,
            strata="none" if method.strata is None else "ordered" if method.strata.ordered else "labels",
            phases=self.source.phases,
            weights=weights,
            per_unit=self.grouping.splits_units,
            typical=method.untriggered is not None,
            counted_only=recipe.counted_only,
            offsets=tuple(self.slots.shifts[:COUNTED]),
        )

    @property
    def strata(self) -> int:
        """In all the phases together."""
        return self.method.width * self.source.phases

    @cached_property
    def moments(self) -> tuple[Moments, Moments | None]:
        """For each view: the method's own moments, and those that `typical` takes its weights from."""
        return self._moments_of(self.grouping.views(self.cells.keys[:, FIRST_GROUP:]))

    def _moments_of(self, views: Array) -> tuple[Moments, Moments | None]:
        where = views, self.cells.keys[:, ARM], (len(self.source.prepared.units), self.strata)
        untriggered = pool(self.cells, self.untriggered, *where) if self.untriggered else None
        return pool(self.cells, self.slots, *where), untriggered

    def _fitted(self, own: Moments, untriggered: Moments | None) -> Fit:
        return Fit(own, self.design, untriggered)

    @cached_property
    def fit(self) -> Fit:
        return self._fitted(*self.moments)

    def estimate(self, arm: int, loadings: Array | None = None) -> Estimate:
        tails = Tails(self.reach, self.source.prepared.by_phase, self.extremes, lambda _: self.never_negative)
        return Estimate(self.fit, arm, tails, loadings)

    @cached_property
    def never_negative(self) -> bool:
        negative = " OR ".join(f"{column.sql} < 0" for column in self.method.recipe.compared)
        query = f"SELECT 1 FROM {self.grouping.table} WHERE {negative} LIMIT 1"
        return not self.source.prepared.engine.fetch(query)

    def extremes(self, view: int) -> Extremes:
        keys, columns, views = self._largest
        return Extremes(columns[views[view]], keys[views[view], ARM], keys[views[view], STRATUM])

    @cached_property
    def _largest(self) -> tuple[Array, Array, Array]:
        """The candidates' cell keys, their columns, and the views that each is in."""
        keys, table, dialect = (
            cell_keys(self.method, self.grouping, self.source.phases),
            self.grouping.table,
            self.source.dialect,
        )
        few = self.cells.sums[:, COUNT].sum() <= _FEW_UNITS
        names = summaries.column_names(self.neighbours if few else self.slots.columns)
        own = [names[column.sql] for column in self.slots.columns]
        sql = summaries.unit_columns(table, keys, names, dialect)
        if not few:
            units = self.source.prepared.by_phase
            most = max(units_needed(treated_shares(units, arm)) for arm in range(1, units.shape[1]))
            within = FIRST_GROUP if self.grouping.keys else STRATUM
            sql = summaries.largest(
                sql, self.size(own, "k1", weighted=bool(self.grouping.keys)), (ARM, within), most
            )
        rows = self.source.fetch(sql, "largest residuals")
        found, columns = (
            rows[:, : len(keys)].astype(int),
            rows[:, [len(keys) + int(name[1:]) for name in own]],
        )
        return (
            found,
            np.where(np.abs(columns) < LARGEST_SUM**0.5, columns, 0.0),
            self.grouping.views(found[:, FIRST_GROUP:]),
        )

    def size(self, names: Sequence[str], stratum: str, *, weighted: bool) -> str:
        """SQL that ranks units by their residual under a fit to all the cells."""
        fit = self._fitted(*self._moments_of(_everyone(self.cells.keys))) if self.grouping.keys else self.fit
        sizes = [
            " + ".join(
                f"ABS({summaries.linear(zip(terms[:-1], names, strict=True), terms[-1])})" for terms in both
            )
            for both in size_coefficients(fit, weighted=weighted)
        ]
        cases = " ".join(f"WHEN {place} THEN {size}" for place, size in enumerate(sizes))
        return f"CASE {stratum} {cases} END" if len(sizes) > 1 else sizes[0]


def cell_keys(method: Method, grouping: Grouping, phases: int) -> tuple[str, ...]:
    stratum = method.strata.sql if method.strata else "0"
    return "__arm", f"(__phase * {method.width} + {stratum})" if phases > 1 else stratum, *grouping.keys


class Summariser:
    def __init__(self, prepared: Prepared) -> None:
        self.prepared, self.dialect = prepared, prepared.engine.dialect
        self.phases = prepared.plan.phases.count
        self._answers: dict[str, Array] = {}

    def fetch(self, sql: str, name: str) -> Array:
        if sql not in self._answers:
            self._answers[sql] = np.array(self.prepared.engine.fetch(sql, name), float)
        return self._answers[sql]

    def by_metric(
        self, methods: dict[str, list[Method]], grouping: Grouping = EVERYONE
    ) -> dict[str, list[Summary]]:
        """All the metrics' sums at once, since they share the scan."""
        summaries = iter(self.summarise([method for own in methods.values() for method in own], grouping))
        return {name: [next(summaries) for _ in own] for name, own in methods.items()}

    def summarise(self, methods: Sequence[Method], grouping: Grouping = EVERYONE) -> list[Summary]:
        """Methods with the same strata share one query."""
        found: dict[int, Summary] = {}
        for keys in dict.fromkeys(cell_keys(method, grouping, self.phases) for method in methods):
            places = [
                i for i, method in enumerate(methods) if cell_keys(method, grouping, self.phases) == keys
            ]
            found |= zip(places, self._together([methods[i] for i in places], grouping, keys), strict=True)
        return [found[place] for place in range(len(methods))]

    def _together(self, methods: list[Method], grouping: Grouping, keys: tuple[str, ...]) -> list[Summary]:
        shifts: dict[Recipe, Array] = {}
        # Sum the columns as they are and, in the rare case that this lost precision, again about their means.
        for attempt in range(2):
            layout, slots, reach = lay_out(methods, shifts)
            rulers = {} if attempt else {recipe: precision_slots(recipe, layout) for recipe in slots}
            cells = Cells.fetch(
                self.prepared.engine, layout, grouping.table, keys, f"sums for {grouping.name}"
            )
            broken = cells.discard_infinite()
            if self.prepared.plan.trusting and (
                broken.any() or cells.sums[:, COUNT].sum() != self.prepared.units.sum()
            ):
                raise Gaps
            shifts = {recipe: shifts_needed(cells.sums.sum(0)[ruler]) for recipe, ruler in rulers.items()}
            if not any(shift.any() for shift in shifts.values()):
                break
        return [
            self._summary(method, grouping, cells, slots, broken, reach.get(method.recipe))
            for method in methods
        ]

    def _summary(
        self,
        method: Method,
        grouping: Grouping,
        cells: Cells,
        slots: dict[Recipe, Slots],
        broken: Array,
        reach: Array | None,
    ) -> Summary:
        own = slots[method.recipe]
        squares = np.diagonal(own.products)
        farthest = np.sqrt(
            cells.sums[:, squares[:2]].sum(0) if reach is None else cells.sums[:, reach].max(0)
        )
        untriggered = slots[method.untriggered] if method.untriggered else None
        neighbours = [column for one in slots.values() for column in one.columns]
        finite = not broken[squares[:FIRST_COVARIATE]].any()
        return Summary(self, method, grouping, cells, own, untriggered, farthest, finite, neighbours)


def lay_out(
    methods: Sequence[Method], shifts: dict[Recipe, Array]
) -> tuple[Layout, dict[Recipe, Slots], dict[Recipe, Array]]:
    """The sums to ask for, each recipe's slots in them, and the slots of the largest values."""
    layout = Layout()
    recipes = dict.fromkeys(
        recipe for method in methods for recipe in (method.recipe, method.untriggered) if recipe
    )
    slots = {recipe: Slots.of(recipe, layout, shifts.get(recipe)) for recipe in recipes}
    watched = [method.recipe for method in methods if method.watches_tail]
    return (
        layout,
        slots,
        {r: np.array([layout.largest_square(column) for column in slots[r].columns[:2]]) for r in watched},
    )
