"""How each metric's estimates on different days go together, which sets its bounds when α is spent."""

import numpy as np

from undilute.analysis.days import Calendar
from undilute.analysis.looks import Schedule
from undilute.columns import Column
from undilute.estimation.summary import Summary
from undilute.methods.metric import MetricPlan
from undilute.methods.registry import headline_of, recipe_of
from undilute.stats.inference import Estimate
from undilute.stats.moments import Array, divide
from undilute.stats.sequential import Looks, Spending
from undilute.units.building import Units
from undilute.units.table import FROM_DAY, UNTIL_DAY

_BUCKETS, _FEW_UNITS = 512, 20_000


def bounds(units: Units, metrics: list[MetricPlan], schedule: Schedule) -> dict[str, Spending]:
    """A metric's rows all take its headline's."""
    alpha, plan = units.experiment.analysis.alpha, units.plan
    dated = plan.timed_metrics | {one.name for one in plan.flat if plan.assignments.clock}
    recipes = {
        one.name: recipe_of(headline_of(one), one)
        for one in metrics
        if schedule.day > 1
        and dated.issuperset(units.experiment.measured([one.name]))
        and not one.outcome.quantile
    }
    found = dict.fromkeys((one.name for one in metrics), schedule.spending(alpha))
    if recipes and plan.timed:
        summaries = Calendar(schedule.first_day, schedule.day).summarise(units.table, [*recipes.values()])
        for name, recipe in recipes.items():
            summary = summaries[recipe]
            if summary.finite:
                estimates = [Estimate(summary.fit, arm) for arm in range(1, len(units.labels))]
                slopes = sum(np.nan_to_num(one.quantity.by_mean) for one in estimates)
                found[name] = schedule.spending(
                    alpha, Looks(schedule.days, covariance(summary, np.asarray(slopes)))
                )
    return found


def covariance(summary: Summary, slopes: Array) -> Array:
    """Of the days' estimates, up to each one's scale. `slopes` are theirs on the means of the summary's fit.

    Each unit's influences on two days would have to be multiplied. Random buckets of units have the same
    products on average, need only sums, and miss no whale or rare buyer as a sample would.
    """
    fit, days = summary.fit, np.arange(len(slopes))
    per_unit = divide(slopes, fit.moments.count[..., None])
    # With a leading term for the count of units, which takes the means out.
    terms = np.concatenate([-(per_unit * fit.moments.mean).sum(-1, keepdims=True), per_unit], -1)
    by_cell = np.take_along_axis(terms, fit.slots[:, None, :, None], 2)
    bucket, influences = buckets(summary.table.schema.identity, summary.table.units.sum()), []
    for edge, sign in ((FROM_DAY, 1), (UNTIL_DAY, -1)):
        keys, sums = summary.totals_by([bucket, edge])
        arm, cell, which, since = keys.astype(int).T
        names, places = np.unique(which, return_inverse=True)
        for day in days:
            own = np.flatnonzero(since <= day)
            added = np.einsum("ij,ij->i", by_cell[day, arm[own], cell[own]], sums[own])
            influences.append(sign * np.bincount(places[own], added, len(names)))
    by_day = np.reshape(influences, (2, len(days), -1)).sum(0)
    return np.asarray(by_day @ by_day.T)


def buckets(identity: Column, units: int) -> Column:
    """Few units each get their own, which is exact, and so the same on every engine."""
    return identity.scrambled(0) if units <= _FEW_UNITS else identity.scrambled(0) % _BUCKETS
