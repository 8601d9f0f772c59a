"""How many units and days a lift needs, by replaying history as an experiment that has no treatment."""

import math
from dataclasses import dataclass, replace
from functools import cache
from itertools import starmap

import numpy as np

from undilute import progress
from undilute.analysis import spending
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
from undilute.records import Answer, Duration, Plan
from undilute.sources.variants import planned_arms, planned_pair
from undilute.spec.models import Experiment
from undilute.spelling import counted
from undilute.stats.distributions import normal_bound
from undilute.stats.estimator import Fit
from undilute.stats.inference import Estimate
from undilute.stats.moments import NUMERATOR, Array, Moments, divide, residual_slopes
from undilute.stats.sequential import Anytime, Bound, Looks
from undilute.units.plan import UnitPlan
from undilute.units.table import UnitTable

_SPLITS = 1_000
_FEWEST_UNITS = 20
_FORTNIGHT = 14
_EVEN = 1 / np.maximum.outer(*[np.arange(1, _FORTNIGHT + 1)] * 2)  # the covariance of a running mean
_LONGEST_TRIED = 28  # days. Past it, looks are taken to cost what they do then.


@dataclass(frozen=True)
class Goal:
    lift: float | None
    power: float
    bound: float  # the normal score that is significant at the planned size
    pair: Array  # control's and the smallest variant's shares of each phase's units
    spent: float | None  # the α that daily looks share. `bound` is then that of one look.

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
    # A duration is an end in the making, unless `planned_units` has already settled on a sequence.
    spends = experiment.spends_alpha or bool(
        analysis.sequential is True and duration and not analysis.planned_units
    )
    answer = Answer(kind="plan", name=experiment.name)
    answer.settings = {
        "alpha": analysis.alpha,
        "power": wanted,
        "sequential": bool(analysis.sequential),
        "spends_alpha": spends,
        "primary": experiment.primary,
        "days": None,
    }
    for some, names, replayed in replay.parts_of(experiment):
        own = Answer(settings={})
        if replayed:
            history = replay.History(engine, some, duration)
            _from_logs(history, _goal(experiment, lift, wanted, spends, history.past.arms), own)
        else:
            [found] = plan_analysis(engine, some, compared=False).ready
            rehearsal, goal = (
                rehearse(found),
                _goal(experiment, lift, wanted, spends, len(found.units.labels)),
            )
            own.findings, own.coverage = rehearsal.findings, found.coverage
            own.plan = [one.row for one in _sizes(rehearsal, goal)]
            for row in own.plan:  # with no days to replay, as for a fortnight of units that come once
                _allow_for_looks(row, _cost(Looks(_FORTNIGHT, _EVEN), goal, np.diagonal(_EVEN) ** -0.5)[0])
        answer.plan += [row for row in own.plan if row.metric in names]
        answer.durations += [row for row in own.durations if row.metric in names]
        answer.findings += [one for one in own.findings if one not in answer.findings]
        answer.coverage = answer.coverage or own.coverage
        if own.units and (not answer.units or experiment.primary in names):
            answer.units, answer.settings = own.units, answer.settings | own.settings
    for row in answer.plan:
        if row.headline and row.metric == experiment.primary:
            answer.settings["planned_units"] = row.units_by_then or row.units
    return answer


def _goal(experiment: Experiment, lift: float | None, wanted: float, spends: bool, arms: int) -> Goal:
    """With several variants, Holm's correction holds the first winner to α over their number."""
    analysis, variants = experiment.analysis, len(planned_arms(experiment, arms)[0]) - 1
    alpha = analysis.alpha / variants
    bound = Anytime(alpha, 1) if analysis.sequential and not spends else Bound(alpha)
    return Goal(lift, wanted, bound.at(1), planned_pair(experiment, arms), alpha if spends else None)


def _from_logs(history: replay.History, goal: Goal, answer: Answer) -> None:
    found, rehearsal = history.replay(history.duration)
    answer.findings, answer.coverage = (
        history.findings + history.rough(rehearsal),
        history.past.coverage or found.coverage,
    )
    answer.settings |= {"days": history.duration, "replayed_days": history.days}
    seen = f"seen in the {counted(history.duration, 'day')} from {history.start(history.duration)}"
    answer.units = {seen: int(rehearsal.entered.sum())}
    sizes = _sizes(rehearsal, goal)
    answer.plan += [one.row for one in sizes]
    progress.step("Replaying history day by day")
    if history.duration < history.days:
        found, rehearsal = history.replay(history.days)
    calendar, metrics = calendar_of(found.units), {metric.name: metric for metric in rehearsal.metrics}
    assert calendar is not None
    recent = history.recent_units(calendar.days)
    for one in (one for one in sizes if one.row.units or (one.row.detectable_lift and not goal.lift)):
        summaries = _by_day(calendar, found.units.plan, rehearsal.table, metrics[one.row.metric], one.method)
        answer.durations += _days(one, summaries, goal, rehearsal.entered, recent, history.duration)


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


def _cost(looks: Looks, goal: Goal, precision: Array) -> tuple[float, float | None]:
    """The lift that daily looks need, over that of one look, and the day on which they stop on average."""
    if goal.spent is None:
        return 1.0, None
    drift, low, high = goal.score * precision / (precision[-1] or 1), 1.0, 2.0
    for _ in range(12):
        power, stops = looks.outlook(goal.spent, drift * (cost := (low + high) / 2))
        low, high = (cost, high) if power < goal.power else (low, cost)
    return cost, stops


def _allow_for_looks(row: Plan, cost: float) -> None:
    row.units = row.units and math.ceil(row.units * cost**2)
    row.detectable_lift = row.detectable_lift and float(row.detectable_lift * cost)


def _covariance(summaries: list[Summary], days: int) -> Array:
    """Of the days' estimates, as `analyze` will find it."""
    if len(summaries) > 1:
        return np.eye(days)
    fit = summaries[0].fit
    value = fit.ratio(NUMERATOR, 0).value[:, None]
    slopes = residual_slopes(fit.theta, value) * fit.loadings[..., None]
    return spending.covariance(summaries[0], np.nan_to_num(slopes[:, None]))


def _days(
    sized: _Sized, summaries: list[Summary], goal: Goal, entered: Array, recent: Array, duration: int
) -> list[Duration]:
    """Distinct units grow more slowly than days, so read them off the replay rather than extrapolate."""
    row, evidence = sized.row, np.concatenate([one.fit.evidence.sum((1, 2)) for one in summaries])
    # A peak at the replay's start may be over.
    units = np.minimum(np.concatenate([one.fit.units for one in summaries]), recent)
    pairs = zip(summaries, np.split(units, len(summaries)), strict=True)
    noise = np.concatenate([_noise(one, goal, entered, own) for one, own in pairs])
    covariance = _covariance(summaries, len(units)) if goal.spent else np.eye(len(units))

    @cache
    def cost(days: int) -> tuple[float, float | None]:
        return _cost(Looks(days, covariance[:days, :days]), goal, np.nan_to_num(divide(1.0, noise[:days])))

    costs = np.array([cost(min(day + 1, _LONGEST_TRIED))[0] for day in range(len(units))])
    _allow_for_looks(row, costs[min(duration, len(costs)) - 1])
    detectable = np.where(
        evidence >= _FEWEST_UNITS, goal.score * noise * costs * math.sqrt(sized.excess), np.nan
    )
    if row.lift:
        worst_from_then = np.fmax.accumulate(detectable[::-1])[::-1]
        # Early days know their noise badly, so a day counts only if every later one comes within a tenth.
        enough = np.flatnonzero((detectable <= abs(row.lift)) & (worst_from_then <= 1.1 * abs(row.lift)))
        if len(enough):
            row.days, row.units_by_then = int(enough[0]) + 1, int(units[enough[0]])
            row.expected_days = cost(row.days)[1]
        else:
            row.unavailable = (
                f"The days needed lie beyond the {counted(len(units), 'day')} of history, "
                f"which bring {units[-1]:,.0f} units."
            )
    elif row.detectable_lift and np.isfinite(known := detectable[min(duration, len(costs)) - 1]):
        detectable *= row.detectable_lift / known  # which was tried out on random splits
    return [
        Duration(row.metric, row.method, int(day) + 1, int(units[day]), float(detectable[day]))
        for day in np.flatnonzero(detectable > 0)
    ]
