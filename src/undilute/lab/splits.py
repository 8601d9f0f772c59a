"""Many random splits of the same units, through the product's own estimator.

Units are hashed into buckets in the engine, and a split assigns buckets, so a thousand splits are one
matrix product. The largest units get a bucket each, which lets the tail-aware test see them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from undilute.analysis.cells import FIRST_GROUP, STRATUM, Cells, Slots, pool
from undilute.analysis.summary import EVERYONE, Summary, cell_keys
from undilute.lab.lifts import unit_draw
from undilute.sql import summaries
from undilute.sql.recipes import Recipe
from undilute.sql.summaries import COUNT, Layout
from undilute.sql.table import Stage, nested, select
from undilute.sql.units import UNITS
from undilute.stats.estimator import Fit
from undilute.stats.inference import Estimate, Tails
from undilute.stats.moments import DENOMINATOR, NUMERATOR, Array, Moments, divide
from undilute.stats.residuals import Extremes, treated_shares, units_needed

BUCKETS = 4096
_CELLS_AT_ONCE = 4_000_000  # splits × cells


@dataclass(frozen=True)
class Pair:
    """A method under control, and the same method's columns under treatment."""

    summary: Summary
    treated: Recipe
    treated_untriggered: Recipe | None = None


@dataclass(frozen=True)
class Batch:
    estimate: Estimate
    truth: Array  # the method's own estimand on each split's units, under that split's weights


def define_buckets(fitted: list[Summary], sizes: Array, seed: int) -> None:
    prepared = fitted[0].source.prepared
    engine, draw = prepared.engine, unit_draw(prepared, seed)
    source, bucket = UNITS, draw
    if prepared.units.sum() > BUCKETS:
        largest = dict.fromkeys(_largest(summary, draw, _needed(sizes)) for summary in fitted)
        engine.define(Stage("_largest", "\nUNION\n".join(largest), kept=True))
        source += f" LEFT JOIN _largest ON {draw} = __large"
        bucket = f"COALESCE(__large + {BUCKETS}, {draw} % {BUCKETS})"
    engine.define(Stage("_buckets", select({f"{UNITS}.*": f"{UNITS}.*", "__bucket": bucket}, source)))


def _needed(sizes: Array) -> int:
    return units_needed(treated_shares(sizes, 1))


def _largest(summary: Summary, draw: str, most: int) -> str:
    names = summaries.column_names(summary.slots.columns)
    keys = draw, cell_keys(summary.method, EVERYONE, summary.source.phases)[STRATUM]
    units = nested(summaries.unit_columns(UNITS, keys, names, summary.source.dialect), "unit_columns")
    size = summary.size([names[column.sql] for column in summary.slots.columns], "k1", weighted=True)
    return (
        "SELECT __large FROM "
        f"{nested(f'SELECT k0 AS __large FROM {units} ORDER BY {size} DESC, k0 LIMIT {most}', 'ranked')}"
    )


class Splits:
    """The bucket sums of one metric's methods."""

    def __init__(self, pairs: list[Pair]) -> None:
        prepared, layout = pairs[0].summary.source.prepared, Layout()
        self.pairs = pairs
        self.slots = [self._slots(pair, layout) for pair in pairs]
        widest = max((pair.summary.method for pair in pairs), key=lambda method: method.width)
        strata = cell_keys(widest, EVERYONE, prepared.plan.phases.count)[STRATUM]
        self.cells = Cells.fetch(
            prepared.engine, layout, "_buckets", ("0", strata, "__bucket"), "sums for each bucket"
        )
        self.cells.discard_infinite()
        phases = self.cells.keys[:, STRATUM] // widest.width
        self.unstratified = replace(self.cells, keys=np.column_stack([self.cells.keys[:, 0], phases]))
        buckets, self.bucket_of = np.unique(
            np.column_stack([phases, self.cells.keys[:, FIRST_GROUP]]), axis=0, return_inverse=True
        )
        self.phase_of = buckets[:, 0]
        self.units = np.bincount(phases, self.cells.sums[:, COUNT], prepared.plan.phases.count)
        own_bucket = self.cells.keys[:, FIRST_GROUP] >= BUCKETS
        self.alone = np.flatnonzero(own_bucket & (self.cells.sums[:, COUNT] == 1))

    @staticmethod
    def _slots(pair: Pair, layout: Layout) -> list[tuple[Slots, Slots]]:
        """Control's and treatment's slots, for the method and then for `typical`'s weights."""
        both = [(pair.summary.slots, pair.summary.method.recipe, pair.treated)]
        if pair.summary.untriggered and pair.summary.method.untriggered and pair.treated_untriggered:
            both.append((pair.summary.untriggered, pair.summary.method.untriggered, pair.treated_untriggered))
        return [
            (Slots.of(one, layout, own.shifts), Slots.of(other, layout, own.shifts))
            for own, one, other in both
        ]

    def run(self, splits: int, sizes: Array, seed: int) -> Iterator[list[Batch]]:
        """For each run of splits, a batch per method.

        Units are repeated or left out at random, so that on average each phase and arm has its `sizes`.
        """
        rng = np.random.default_rng(seed)
        at_once = max(_CELLS_AT_ONCE // len(self.bucket_of), 10)
        share, repeats = (
            one[self.phase_of] for one in (treated_shares(sizes, 1), divide(sizes.sum(1), self.units))
        )
        for done in range(0, splits, at_once):
            shape = min(at_once, splits - done), len(self.phase_of)
            if np.allclose(repeats, 1):
                treated = rng.random(shape) < share
                control = ~treated
            else:
                copies = np.floor(repeats + rng.random(shape)).astype(int)
                treated = rng.binomial(copies, share)
                control = copies - treated
            weights = (
                control.take(self.bucket_of, 1).astype(float),
                treated.take(self.bucket_of, 1).astype(float),
            )
            yield [
                self._batch(pair, slots, weights, sizes)
                for pair, slots in zip(self.pairs, self.slots, strict=True)
            ]

    def scores(self, splits: int, sizes: Array, seed: int = 0) -> Array:
        """The first method's test scores. A split without a test scores 0."""
        scores = [batches[0].estimate.score() for batches in self.run(splits, sizes, seed)]
        return np.asarray(np.nan_to_num(np.concatenate(scores)))

    def _cells(self, summary: Summary) -> Cells:
        return self.cells if summary.method.strata else self.unstratified

    def _moments(self, summary: Summary, slots: tuple[Slots, Slots], weights: tuple[Array, Array]) -> Moments:
        cells = self._cells(summary)
        arms = [
            pool(cells, own, weight, cells.keys[:, 0], (1, summary.strata))
            for own, weight in zip(slots, weights, strict=True)
        ]
        return Moments.joined(arms, axis=1)

    def _batch(
        self, pair: Pair, slots: list[tuple[Slots, Slots]], weights: tuple[Array, Array], sizes: Array
    ) -> Batch:
        summary = pair.summary
        own, *untriggered = (self._moments(summary, one, weights) for one in slots)
        fit = Fit(own, summary.design, *untriggered)
        columns = np.stack([self.cells.sums[self.alone][:, one.totals] for one in slots[0]])
        strata = self._cells(summary).keys[self.alone, STRATUM]

        most = _needed(sizes)

        def extremes(split: int) -> Extremes:
            copies = np.minimum([weight[split, self.alone] for weight in weights], most).astype(int)
            arms, places = np.divmod(np.repeat(np.arange(copies.size), copies.ravel()), len(self.alone) or 1)
            return Extremes(columns[arms, places], arms, strata[places])

        reach = np.maximum(summary.reach, np.abs(columns[..., :2]).max((0, 1), initial=0))
        estimate = Estimate(fit, 1, Tails(reach, sizes, extremes))
        return Batch(
            estimate,
            self._truth(summary, slots[0], weights[0] + weights[1], estimate.fit)
            * estimate.comparison.stretch,
        )

    def _truth(self, summary: Summary, slots: tuple[Slots, Slots], copies: Array, fit: Fit) -> Array:
        loadings = copies  # without strata, a common factor cancels below
        if summary.strata > 1:
            strata = fit.slots[:, self._cells(summary).keys[:, STRATUM]]
            loadings = copies * np.take_along_axis(divide(fit.loadings, fit.everyone.count), strata, 1)
        control, treated = (loadings @ self.cells.sums[:, one.totals[: DENOMINATOR + 1]] for one in slots)
        return divide(treated[:, NUMERATOR], treated[:, DENOMINATOR]) - divide(
            control[:, NUMERATOR], control[:, DENOMINATOR]
        )
