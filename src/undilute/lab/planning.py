"""How many units and days a lift needs, by replaying history as an experiment that has no treatment."""

import math
from dataclasses import dataclass, replace
from itertools import starmap

import numpy as np

from undilute import progress
from undilute.analysis.days import Calendar, calendar_of
from undilute.analysis.plan import plan_analysis
from undilute.analysis.platform import with_platform_weights
from undilute.engines.base import Engine
from undilute.estimation.effects import infinite
from undilute.estimation.summary import Summary, summarise, summary_of
from undilute.lab import power, replay
from undilute.lab.lifts import NoSuchLift, lifted
from undilute.lab.rehearsal import Rehearsal, rehearse
from undilute.lab.splits import Splits, Trial, buckets
from undilute.methods import quantiles
from undilute.methods.metric import MetricPlan
from undilute.methods.registry import RAW, Method, headline_of, recipe_of
from undilute.records import Answer, Plan
from undilute.sources.variants import planned_arms, planned_pair
from undilute.spec.models import Experiment
from undilute.stats.distributions import normal_bound
from undilute.stats.estimator import Fit
from undilute.stats.inference import Estimate
from undilute.stats.moments import Array, Moments, divide
from undilute.stats.sequential import Bound
from undilute.units.plan import UnitPlan
from undilute.units.table import UnitTable

_SPLITS = 1_000
_FEWEST_UNITS = 20


@dataclass(frozen=True)
class Goal:
    lift: float | None
    power: float
    bound: float  # the normal score that is significant at the planned size
    pair: Array  # control's and the smallest variant's shares of each phase's units

    @property
    def score(self) -> float:
        """How many standard errors the effect must be."""
        return self.bound + normal_bound(2 * (1 - self.power))


@dataclass(frozen=True)
class _Sized:
    row: Plan
    method: Method
    excess: float = 1.0  # its units over what A/A noise alone would ask for


def plan(
    engine: Engine, experiment: Experiment, lift: float | None, duration: int | None, wanted: float
) -> Answer:
    experiment, analysis = with_platform_weights(engine, experiment), experiment.analysis
    answer = Answer(kind="plan", name=experiment.name)
    answer.settings = {
        "alpha": analysis.alpha,
        "power": wanted,
        "sequential": analysis.sequential,
        "days": None,
    }
    for some, names, replayed in replay.parts_of(experiment):
        own = Answer(settings={})
        if replayed:
            history = replay.History(engine, some, duration)
            _from_logs(history, _goal(experiment, lift, wanted, history.past.arms), own)
        else:
            [found] = plan_analysis(engine, some, compared=False).ready
            rehearsal, goal = rehearse(found), _goal(experiment, lift, wanted, len(found.units.labels))
            own.findings, own.coverage = rehearsal.findings, found.coverage
            own.plan = [one.row for one in _sizes(rehearsal, goal)]
        answer.plan += [row for row in own.plan if row.metric in names]
        answer.findings += [one for one in own.findings if one not in answer.findings]
        answer.coverage = answer.coverage or own.coverage
        if own.units and (not answer.units or experiment.primary in names):
            answer.units, answer.settings = own.units, answer.settings | own.settings
    for row in answer.plan:
        if row.headline and row.metric == experiment.primary:
            answer.settings["planned_units"] = row.units_by_then or row.units
    return answer


def _goal(experiment: Experiment, lift: float | None, wanted: float, arms: int) -> Goal:
    """With several variants, Holm's correction holds the first winner to α over their number."""
    analysis, variants = experiment.analysis, len(planned_arms(experiment, arms)[0]) - 1
    bound = Bound(analysis.alpha / variants, 1 if analysis.sequential else None).score(np.ones(1))[0]
    return Goal(lift, wanted, float(bound), planned_pair(experiment, arms))


def _from_logs(history: replay.History, goal: Goal, answer: Answer) -> None:
    found, rehearsal = history.replay(history.duration)
    answer.findings, answer.coverage = (
        history.findings + history.rough(rehearsal),
        history.past.coverage or found.coverage,
    )
    answer.settings |= {"days": history.duration, "replayed_days": history.days}
    seen = f"seen in the {history.duration} days from {history.start(history.duration)}"
    answer.units = {seen: int(rehearsal.entered.sum())}
    sizes = _sizes(rehearsal, goal)
    answer.plan += [one.row for one in sizes]
    if goal.lift is None:
        return
    progress.step("Replaying history day by day")
    if history.duration < history.days:
        found, rehearsal = history.replay(history.days)
    calendar, metrics = calendar_of(found.units), {metric.name: metric for metric in rehearsal.metrics}
    assert calendar is not None
    sizes, recent = [one for one in sizes if one.row.units], history.recent_units(calendar.days)
    for one in sizes:
        summaries = _by_day(calendar, found.units.plan, rehearsal.table, metrics[one.row.metric], one.method)
        _days(one, summaries, goal, rehearsal.entered, recent)


def _by_day(
    calendar: Calendar, plan: UnitPlan, table: UnitTable, metric: MetricPlan, method: Method
) -> list[Summary]:
    """Together they have a view for each day."""
    if metric.outcome.quantile is None:
        return [*calendar.summarise(table, [recipe_of(method, metric)]).values()]
    days = starmap(quantiles.straight, calendar.quantile_views(plan, table, metric.outcome.quantile))
    return [summary_of(own, recipe_of(method, replace(metric, outcome=outcome))) for own, outcome in days]


def _noise(summary: Summary, goal: Goal, entered: Array, units: Array) -> Array:
    """The standard error of the lift in an A/A test of this many units, for each view of the summary."""
    # Where only control's units are left, each stands for its share of its phase.
    stands_for = divide(entered, summary.table.sizes.sum(1)).repeat(summary.recipe.width)
    scale = divide(units, summary.moments[0].count[:, 0] @ stands_for)[:, None, None] * stands_for
    scale = scale * goal.pair.T.repeat(summary.recipe.width, 1)
    both_arms = (
        Moments(one.count * scale, one.total * scale[..., None], one.products * scale[..., None, None])
        for one in summary.moments
    )
    estimate = Estimate(Fit(summary.fitting, *both_arms), 1)
    return divide(estimate.se, estimate.comparison.base.value, np.nan)


def _sizes(rehearsal: Rehearsal, goal: Goal) -> list[_Sized]:
    found = []
    for metric in rehearsal.metrics:
        progress.step(f"Sizing {metric.name}")
        recipes = {method: recipe_of(method, metric) for method in (RAW, headline_of(metric))}
        summaries = summarise(rehearsal.table, [*recipes.values()])
        found += [
            _size(method, metric, summaries[recipe], goal, rehearsal.entered)
            for method, recipe in recipes.items()
        ]
    return found


def _size(method: Method, metric: MetricPlan, summary: Summary, goal: Goal, entered: Array) -> _Sized:
    row = Plan(metric=metric.name, method=method.name, headline=method is not RAW)
    usual = goal.score * _noise(summary, goal, entered, np.array([entered.sum()]))[0]
    if not (summary.finite and math.isfinite(usual)):
        return _Sized(
            replace(
                row, unavailable="The metric is 0 or does not vary." if summary.finite else infinite(metric)
            ),
            method,
        )
    trial = Trial(_SPLITS, goal.pair * entered[:, None], 0, goal.bound)
    bucket, excess = buckets([summary], trial), 1.0
    row.detectable_lift = power.detectable(
        method, metric, summary, bucket, trial, metric.spec.sign * usual, goal.power
    )
    if goal.lift is None:
        row.unavailable = None if row.detectable_lift else "No lift reaches this power on so few units."
        return _Sized(row, method)
    row.lift = goal.lift if goal.lift < 0 else metric.spec.sign * goal.lift
    try:
        treated = lifted(summary.table, metric, row.lift, 0)
    except NoSuchLift as reason:
        return _Sized(replace(row, unavailable=str(reason)), method)
    if treated.lift:  # or it is too small to flip a value, and so to change the variance
        splits = Splits({summary: recipe_of(method, treated.metric)}, bucket)
        excess = _excess(
            splits, replace(trial, sizes=trial.sizes * (usual / treated.lift) ** 2), goal, row.lift
        )
    row.units = math.ceil(entered.sum() * (usual / row.lift) ** 2 * excess)
    return _Sized(row, method, excess)


def _excess(splits: Splits, trial: Trial, goal: Goal, lift: float) -> float:
    """Try the size out: a lift widens the spread, a cap shrinks the signal and whales bend the test."""
    factor = 1.0
    for _ in range(3):
        factor = max(factor, _FEWEST_UNITS / trial.sizes.sum())
        score = power.reached(
            np.sign(lift) * splits.scores(replace(trial, sizes=trial.sizes * factor)), goal.power
        )
        change = (goal.score / max(score + goal.score - goal.bound, goal.score / 3)) ** 2
        factor *= change
        if abs(change - 1) < 0.15:
            break
    return float(factor)


def _days(sized: _Sized, summaries: list[Summary], goal: Goal, entered: Array, recent: Array) -> None:
    """Distinct units grow more slowly than days, so read them off the replay rather than extrapolate."""
    row, evidence = sized.row, np.concatenate([one.fit.evidence.sum((1, 2)) for one in summaries])
    # A peak at the replay's start may be over.
    units = np.minimum(np.concatenate([one.fit.units for one in summaries]), recent)
    pairs = zip(summaries, np.split(units, len(summaries)), strict=True)
    noise = np.concatenate([_noise(one, goal, entered, own) for one, own in pairs])
    detectable = goal.score * noise * math.sqrt(sized.excess)
    lift, worst_from_then = abs(row.lift or 0), np.fmax.accumulate(detectable[::-1])[::-1]
    # Early days know their noise badly, so a day counts only if every later one comes within a tenth.
    suffices = (detectable <= lift) & (worst_from_then <= 1.1 * lift)
    enough = np.flatnonzero(suffices & (evidence >= _FEWEST_UNITS))
    if len(enough):
        row.days, row.units_by_then = int(enough[0]) + 1, int(units[enough[0]])
    else:
        row.unavailable = (
            f"The days needed lie beyond the {len(units)} days of history, "
            f"which bring {units[-1]:,.0f} units."
        )
