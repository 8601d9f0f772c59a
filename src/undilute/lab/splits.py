"""Many random splits of the same units, through the product's own estimator.

Units are hashed into buckets in the engine, and a split assigns buckets, so a thousand splits are one
matrix product. The largest units get a bucket each, which lets the tail-aware test see them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from undilute.columns import Column, where
from undilute.estimation.summary import Summary
from undilute.estimation.sums import Slots, discard_infinite
from undilute.lab.lifts import unit_draw
from undilute.methods.recipe import Recipe
from undilute.stats.estimator import Fit
from undilute.stats.inference import Estimate, Tails
from undilute.stats.moments import DENOMINATOR, NUMERATOR, Array, Moments, divide
from undilute.stats.tails.residuals import Extremes, treated_shares, units_needed
from undilute.units.layout import COUNT, Layout

BUCKETS = 4096
_CELLS_AT_ONCE = 4_000_000  # splits × rows of sums


@dataclass(frozen=True)
class Trial:
    splits: int
    sizes: Array  # of control and treatment, in each phase
    seed: int
    bound: float  # the normal score that is significant

    @property
    def largest(self) -> int:
        return units_needed(treated_shares(self.sizes, 1))


@dataclass(frozen=True)
class Drawn:
    """One method on a run of splits."""

    estimate: Estimate
    truth: Array  # the method's own estimand on each split's units, under that split's weights


def buckets(summaries: list[Summary], trial: Trial) -> Column:
    table = summaries[0].table
    draw = unit_draw(table, trial.seed)
    if table.units.sum() <= BUCKETS:
        return draw
    sizes = dict.fromkeys(summary.size(weighted=True) for summary in summaries)
    largest = {int(one) for size in sizes for one in table.largest([draw], size, trial.largest)[:, 0]}
    return where(draw.is_in(sorted(largest)), draw + BUCKETS, draw % BUCKETS)


class Splits:
    """The bucket sums of one metric's methods: each under control, with its recipe under treatment."""

    def __init__(self, methods: dict[Summary, Recipe], bucket: Column) -> None:
        layout, widest = Layout(), max(methods, key=lambda summary: summary.recipe.width)
        # For each recipe that a method needs summed, control's slots and treatment's.
        self.slots = {
            summary: [
                [Slots.of(one, layout, summary.fetched.slots[own].shifts) for one in (own, other)]
                for own, other in zip(summary.recipe.summed, treated.summed, strict=True)
            ]
            for summary, treated in methods.items()
        }
        keys, self.sums = widest.table.moments(
            layout, (widest.recipe.cell(widest.table), bucket), "sums for each bucket"
        )
        discard_infinite(self.sums)
        self.cell, self.phase = keys[:, 0], keys[:, 0] // widest.recipe.width
        found, self.bucket_of = np.unique(
            np.column_stack([self.phase, keys[:, 1]]), axis=0, return_inverse=True
        )
        self.phase_of_bucket = found[:, 0]
        self.units = np.bincount(self.phase, self.sums[:, COUNT], widest.table.phases)
        self.alone = np.flatnonzero((keys[:, 1] >= BUCKETS) & (self.sums[:, COUNT] == 1))

    def run(self, trial: Trial) -> Iterator[list[Drawn]]:
        """Each method on each run of splits.

        Units are repeated or left out at random, so that on average each phase and arm has its size.
        """
        rng, at_once = np.random.default_rng(trial.seed), max(_CELLS_AT_ONCE // len(self.bucket_of), 10)
        share = treated_shares(trial.sizes, 1)[self.phase_of_bucket]
        repeats = divide(trial.sizes.sum(1), self.units)[self.phase_of_bucket]
        for done in range(0, trial.splits, at_once):
            draws = rng.random((min(at_once, trial.splits - done), len(share)))
            if np.allclose(repeats, 1):
                arms = draws >= share, draws < share
            else:
                copies = np.floor(repeats + draws).astype(int)
                treated = rng.binomial(copies, share)
                arms = copies - treated, treated
            weights = [arm.take(self.bucket_of, 1).astype(float) for arm in arms]
            yield [self._drawn(summary, weights, trial) for summary in self.slots]

    def scores(self, trial: Trial) -> Array:
        """The first method's test scores. A split without a test scores 0."""
        return np.asarray(
            np.nan_to_num(np.concatenate([drawn[0].estimate.score() for drawn in self.run(trial)]))
        )

    def _drawn(self, summary: Summary, weights: list[Array], trial: Trial) -> Drawn:
        cells, own = self.cell if summary.recipe.strata else self.phase, self.slots[summary][0]
        moments = (
            Moments.joined(
                [
                    one.pool(self.sums, arm, cells, (1, summary.cells))
                    for one, arm in zip(both, weights, strict=True)
                ],
                axis=1,
            )
            for both in self.slots[summary]
        )
        columns, most = np.stack([self.sums[self.alone][:, one.totals] for one in own]), trial.largest

        def extremes(split: int) -> Extremes:
            copies = np.minimum([weight[split, self.alone] for weight in weights], most).astype(int)
            arms, places = np.divmod(np.repeat(np.arange(copies.size), copies.ravel()), len(self.alone) or 1)
            return Extremes(columns[arms, places], arms, cells[self.alone[places]])

        reach = np.maximum(summary.reach, np.abs(columns[..., :2]).max((0, 1), initial=0))
        estimate = Estimate(Fit(summary.fitting, *moments), 1, Tails(reach, trial.sizes, extremes))
        loadings, fit = weights[0] + weights[1], estimate.fit  # with one cell, a common factor cancels below
        if summary.cells > 1:
            loadings *= np.take_along_axis(divide(fit.loadings, fit.everyone.count), fit.slots[:, cells], 1)
        totals = (loadings @ self.sums[:, one.totals[: DENOMINATOR + 1]] for one in own)
        control, treated = (divide(one[:, NUMERATOR], one[:, DENOMINATOR]) for one in totals)
        return Drawn(estimate, (treated - control) * estimate.comparison.stretch)
