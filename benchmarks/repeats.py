"""Thousands of experiments drawn from one population whose outcomes are known under both arms.

The product's SQL builds each unit's columns once, and the product's estimator analyses every draw.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from undilute.analysis.plan import plan_analysis
from undilute.columns import ZERO
from undilute.engines.connecting import connect
from undilute.estimation.summary import summary_of
from undilute.methods.metric import TriggerUse
from undilute.methods.registry import METHODS, recipe_of
from undilute.metrics.windows import Part
from undilute.spec.load import load
from undilute.stats.estimator import Fit, Fitting
from undilute.stats.inference import Estimate, Tails
from undilute.stats.moments import BASE_NUMERATOR, NUMERATOR, TOUCHED_NUMERATOR, Moments, divide
from undilute.stats.tails.residuals import Extremes, size_coefficients, treated_shares, units_needed


@dataclass(frozen=True)
class Population:
    """One method's columns for every unit."""

    design: Fitting
    columns: np.ndarray
    untriggered: np.ndarray | None
    strata: np.ndarray
    slots: int
    size: np.ndarray  # how the product would rank its residuals

    def scaled(self, by):
        """With each unit's metric multiplied."""
        columns = self.columns.copy()
        columns[:, [NUMERATOR, TOUCHED_NUMERATOR, BASE_NUMERATOR]] *= np.reshape(by, (-1, 1))
        return replace(self, columns=columns)


def populations(spec, tables, rows, change=None, scope=None):
    """By (metric, method). `change` rewrites the column of the touched total, such as to add a lift."""
    experiment, methods = load(spec), {method.name: method for method in METHODS}
    with connect(None, tables, Path(), "UTC") as engine:
        [plan] = plan_analysis(engine, experiment, compared=False).ready
        table = plan.units.table.pooled(only_control=False)
        sessions = table.schema.sessions
        use = sessions and TriggerUse(sessions, scope or experiment.trigger.scope)
        return {
            (metric.name, name): _population(table, replace(metric, trigger=use), methods[name], change)
            for metric in plan.metrics
            for name in rows
        }


def _population(table, metric, method, change):
    summary, outcome = summary_of(table, recipe_of(method, metric)), metric.outcome
    if change:
        outcome = outcome.with_touched(change(outcome.parts[Part.TOUCHED].amount))
    changed = recipe_of(method, replace(metric, outcome=outcome))

    def fetch(columns):
        rows = table.read([table.schema.identity, *columns])
        return rows[np.argsort(rows[:, 0], kind="stable"), 1:]

    own, untriggered = (one and fetch(one.columns) for one in (changed, changed.weighed_by))
    strata = fetch([changed.cell(table) if changed.strata else ZERO])[:, 0].astype(int)
    sizes = size_coefficients(summary.fit, weighted=True)[strata]
    size = np.abs(np.einsum("uvk,uk->uv", sizes[..., :-1], own) + sizes[..., -1]).sum(1)
    design = replace(summary.fitting, offsets=(0.0,) * 6)
    return Population(design, own, untriggered, strata, summary.cells, size)


def _moments(tables, strata, slots, samples):
    """`samples` holds, for each run and arm, the units drawn."""
    count = np.zeros((len(samples), len(tables), slots))
    width = tables[0].shape[1]
    total, products = np.zeros((*count.shape, width)), np.zeros((*count.shape, width, width))
    for run, arms in enumerate(samples):
        for arm, units in enumerate(arms):
            for slot in range(slots):
                values = tables[arm][units[strata[units] == slot] if slots > 1 else units]
                cell = run, arm, slot
                count[cell], total[cell], products[cell] = len(values), values.sum(0), values.T @ values
    return Moments(count, total, products)


def estimate(control, treated, samples, shares, arm=1):
    """The product's estimate for each run. Every arm but control gets the treated outcomes."""
    sides = [control] + [treated] * (len(shares) - 1)
    where = control.strata, control.slots, samples
    untriggered = (
        None if control.untriggered is None else _moments([one.untriggered for one in sides], *where)
    )
    fit = Fit(control.design, _moments([one.columns for one in sides], *where), untriggered)
    most = units_needed(treated_shares(np.array([shares]), arm))

    def extremes(run):
        chosen = [(a, u[np.argsort(-sides[a].size[u])[:most]]) for a in (0, arm) for u in [samples[run][a]]]
        return Extremes(
            np.vstack([sides[a].columns[units] for a, units in chosen]),
            np.concatenate([np.full(len(units), a) for a, units in chosen]),
            np.concatenate([control.strata[units] for _, units in chosen]),
        )

    reach = np.abs(np.vstack([control.columns[:, :2], treated.columns[:, :2]])).max(0)
    return Estimate(fit, arm, Tails(np.array(reach), np.array([shares]), extremes))


def truth(control, treated, fit):
    """The effect and the lift on the whole population, under each run's strata and weights."""
    totals = [
        np.column_stack([np.bincount(control.strata, one.columns[:, c], control.slots) for c in (0, 1)])
        for one in (control, treated)
    ]
    weights = np.ones(fit.slots.shape)
    if not fit.own_shares:
        counts = np.bincount(control.strata, minlength=control.slots)
        merged = (fit.slots[:, :, None] == fit.slots[:, None, :]) @ counts
        weights = divide(np.take_along_axis(fit.loadings, fit.slots, 1), merged)
    before, after = ((weights @ total)[:, 0] / (weights @ total)[:, 1] for total in totals)
    return after - before, (after - before) / np.abs(before)


def draws(rng, population, shares, runs, units=None):
    """Random splits of the whole population or, given `units`, of fresh samples from it."""
    for _ in range(runs):
        drawn = np.arange(population) if units is None else rng.integers(population, size=units)
        arms = np.searchsorted(np.cumsum(shares)[:-1], rng.random(len(drawn)))
        yield [drawn[arms == arm] for arm in range(len(shares))]


def repeat(control, treated, shares, runs, units=None, seed=0, lifts=False):
    """Arrays by run: the estimate, its scores, the truth, and which side of it the 95% interval missed on."""
    rng, found = np.random.default_rng(seed), []
    for done in range(0, runs, 200):
        samples = list(draws(rng, len(control.columns), shares, min(200, runs - done), units))
        one = estimate(control, treated, samples, shares)
        effect, lift = truth(control, treated, one.fit)
        batch = {"effect": one.effect, "truth": effect, "se": one.se, "base": one.comparison.base.value}
        if lifts:
            ends = one.intervals(np.full(len(samples), 1.959964))
            for name, value, (low, high) in (("miss", effect, ends[0].T), ("lift_miss", lift, ends[1].T)):
                batch[name] = (low > value).astype(int) - (high < value)
        elif treated is not control:
            batch["miss"] = one.misses(effect, 1.959964)
        found.append(batch | {"score": one.score(), "welch": one.welch_score()})
    return {name: np.concatenate([batch[name] for batch in found]) for name in found[0]}
