"""Experiments that share units: are their assignments independent, and do their effects add up?"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from undilute.analysis.plan import Plans
from undilute.checks.questions import spelled_p
from undilute.columns import ONE, ZERO, Column, choice, linear
from undilute.estimation.summary import Summary, summary_of
from undilute.methods.registry import headline_of, recipe_of
from undilute.records import CHECK_ALPHA, Answer, Finding
from undilute.stats import overlap
from undilute.stats.moments import DENOMINATOR, NUMERATOR, Array, divide, residual_slopes

KEPT_UNITS = 2_000_000  # of all the experiments together
_CLIPPED = 0.995  # a few whales in one cell would pass for an interaction


@dataclass(frozen=True)
class Sample:
    """The units whose ids hash lowest, so that two experiments keep the same ones."""

    keys: Array
    groups: Array  # phase × arms + arm
    residuals: Array  # of the primary metric's headline
    shape: tuple[int, ...]  # phases and arms


def sample(plans: Plans, most: int) -> Sample | None:
    primary = [
        (plan, one)
        for plan in plans.ready
        for one in plan.metrics
        if one.name == plan.units.experiment.primary
    ]
    units = (primary[0][0] if primary else plans.ready[0]).units
    if not units.plan.assignments.unit or units.plan.unlisted:
        return None
    table, residual = units.table, ZERO
    for _, metric in primary:
        residual = _residual(summary_of(table, recipe_of(headline_of(metric), metric)))
    high, low = (table.schema.identity.scrambled(seed) for seed in (1, 2))
    among = high < 2**31 * most / table.units.sum() if most < table.units.sum() else ONE
    group = table.schema.phase * len(table.units) + table.schema.arm
    highs, lows, groups, residuals = table.read([high, low, group, residual], among).T
    residuals = np.nan_to_num(residuals)
    limit = np.quantile(np.abs(residuals[residuals != 0]), _CLIPPED) if residuals.any() else 1.0
    keys = highs.astype(np.int64) << 31 | lows.astype(np.int64)
    return Sample(
        keys, groups.astype(np.int16), np.clip(residuals / limit, -1, 1).astype(np.float32), table.sizes.shape
    )


def _residual(summary: Summary) -> Column:
    if not summary.finite:
        return ZERO
    fit = summary.fit
    means = fit.everyone.mean
    [slopes] = residual_slopes(fit.theta, divide(means[..., NUMERATOR], means[..., DENOMINATOR]))
    each = [
        linear(slopes[slot], summary.slots.columns, -slopes[slot] @ means[0, slot]) for slot in fit.slots[0]
    ]
    return choice(summary.recipe.cell(summary.table), range(len(each)), each)


class _Test(NamedTuple):
    ours: int
    theirs: int
    independence: float | None
    interaction: float | None


def _tests(samples: list[Sample]) -> Iterator[_Test]:
    everyone, places = np.unique(np.concatenate([one.keys for one in samples]), return_inverse=True)
    own_places = np.split(places.astype(np.int32), np.cumsum([len(one.keys) for one in samples])[:-1])
    for theirs, other in enumerate(samples):
        their_group = np.full(len(everyone), -1, np.int16)
        their_group[own_places[theirs]] = other.groups
        for ours, one in enumerate(samples):
            groups = their_group.take(own_places[ours])
            if ours == theirs or not len(shared := np.flatnonzero(groups >= 0)):
                continue
            shape, values = (*one.shape, *other.shape), one.residuals.take(shared)
            cells = one.groups.take(shared).astype(int) * np.prod(other.shape) + groups.take(shared)
            counts, *sums = (
                np.bincount(cells, own, np.prod(shape)).reshape(shape) for own in (None, values, values**2)
            )
            yield _Test(ours, theirs, overlap.independence_p(counts), overlap.interaction_p(counts, *sums))


def review(experiments: list[tuple[Answer, Sample]]) -> None:
    """Add a finding to each experiment that another disturbs."""
    answers = [answer for answer, _ in experiments]
    tests = [*_tests([one for _, one in experiments])] if len(experiments) > 1 else []
    for test in tests:
        answer, other = answers[test.ours], answers[test.theirs].name or f"experiment {test.theirs + 1}"
        answer.settings.setdefault("shares_units_with", []).append(other)
        # Each pair is here both ways round, which for independence is one test.
        if test.independence is not None and (p := test.independence * len(tests) / 2) < CHECK_ALPHA:
            message = (
                f"A unit's variant here predicts its variant in {other} ({spelled_p(p)}), so each one's "
                "effect is mixed with the other's. Do they share a hash or a seed?"
            )
            answer.findings.append(Finding("assignments_dependent", "warning", None, message))
        elif test.interaction is not None and (p := test.interaction * len(tests)) < CHECK_ALPHA:
            message = (
                f"The effect depends on a unit's variant in {other} ({spelled_p(p)}). It is the average "
                "over that experiment's split, and will change when that one ends."
            )
            answer.findings.append(
                Finding("experiments_interact", "warning", answer.settings["primary"], message)
            )
