"""How many units and days a lift needs, by replaying history as an experiment that has no treatment."""

import math
from dataclasses import dataclass, replace

import numpy as np

from undilute import progress
from undilute.analysis import audits, days, effects
from undilute.analysis.methods import TriggerUse, headline_of, method
from undilute.analysis.metrics import Setup, set_up
from undilute.analysis.prepared import Prepared, prepare
from undilute.analysis.stratify import with_platform_weights
from undilute.analysis.summary import Summariser, Summary
from undilute.analysis.variants import planned_pair
from undilute.engines.base import Engine
from undilute.lab import lifts, replay
from undilute.lab.calibration import Trial, detectable_lift, pairs_of, remove_real_effects, trigger_use
from undilute.lab.power import reached
from undilute.lab.splits import Pair, Splits, define_buckets
from undilute.records import Answer, Finding, Plan
from undilute.spec.models import Experiment
from undilute.spec.values import label_key
from undilute.stats.distributions import normal_bound
from undilute.stats.estimator import Fit
from undilute.stats.inference import Estimate
from undilute.stats.moments import Array, Moments, divide
from undilute.stats.sequential import Bound

_SPLITS = 1_000
_FEWEST_UNITS = 20
_ROUGH_BELOW = 500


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


def plan(
    engine: Engine, experiment: Experiment, lift: float | None, duration: int | None, power: float
) -> Answer:
    experiment = with_platform_weights(engine, experiment)
    analysis = experiment.analysis
    answer = Answer(kind="plan", name=experiment.name)
    answer.settings = {
        "alpha": analysis.alpha,
        "power": power,
        "sequential": analysis.sequential,
        "days": None,
    }
    replayed, tabled = replay.split_metrics(experiment)
    if replayed:
        past = replay.past_of(engine, replayed)
        _from_logs(
            replay.History(engine, replayed, duration, past),
            _goal(experiment, lift, power, past.arms),
            answer,
        )
    if tabled:
        prepared = prepare(engine, tabled, compared=False)
        units, goal = float(prepared.units.sum()), _goal(experiment, lift, power, len(prepared.units))
        answer.findings += audits.audit(prepared) + remove_real_effects(prepared)
        answer.plan += [row for row, _ in _sizes(prepared, goal, units)]
    for row in answer.plan:
        if row.headline and row.metric == experiment.primary:
            answer.settings["planned_units"] = row.units_by_then or row.units
    return answer


def _goal(experiment: Experiment, lift: float | None, power: float, arms: int) -> Goal:
    """With several variants, Holm's correction holds the first winner to α over their number."""
    analysis, splits = experiment.analysis, experiment.assignments.splits if experiment.assignments else []
    planned = {label_key(name) for split in splits for name, share in split.items() if share}
    variants = max(len(planned) or arms, 2) - 1
    bound = Bound(analysis.alpha / variants, 1 if analysis.sequential else None).score(np.ones(1))[0]
    pair = planned_pair(experiment, arms)
    return Goal(lift, power, float(bound), pair * pair.all(1, keepdims=True))


def _from_logs(history: replay.History, goal: Goal, answer: Answer) -> None:
    prepared = history.prepare(history.duration)
    about_the_window = ("late_assignments", "unmatched_events", "incomplete_follow_up")  # which is ours
    answer.findings += history.findings + [
        one for one in audits.audit(prepared) if one.code not in about_the_window
    ]
    answer.settings |= {"days": history.duration, "replayed_days": history.days}
    seen = f"seen in the {history.duration} days from {history.start(history.duration)}"
    answer.units = {seen: int(prepared.units.sum())}
    if prepared.units.sum() < _ROUGH_BELOW:
        message = (
            f"The plan rests on only {prepared.units.sum():,} units, so it is rough. Export more history."
        )
        answer.findings.append(Finding("short_history", "warning", None, message))
    sizes = _sizes(prepared, goal, float(prepared.units.sum()))
    answer.plan += [row for row, _ in sizes]
    if goal.lift is None:
        return
    progress.step("Replaying history day by day")
    prepared = prepared if history.duration == history.days else history.prepare(history.days)
    day_plan = days.plan_days(prepared)
    assert day_plan is not None
    for stage in day_plan.stages():
        prepared.engine.define(stage)
    setups, use = {setup.name: setup for setup in set_up(prepared)}, trigger_use(prepared)
    recent = history.recent_units(day_plan.days)
    rows = [(row, excess) for row, excess in sizes if row.units]
    asked = [method(row.method, setups[row.metric], use, "pooled") for row, _ in rows]
    for (row, excess), summary in zip(
        rows, Summariser(prepared).summarise(asked, days.by_day(day_plan)), strict=True
    ):
        _days(row, summary, goal, excess, recent)


def _noise(summary: Summary, goal: Goal, units: Array) -> Array:
    """The standard error of the lift in an A/A test of this many units, for each view of the summary."""
    own, untriggered = summary.moments
    prepared = summary.source.prepared
    # Where only control's units are left, each stands for its share of its phase.
    stands_for = divide(prepared.census.entered, prepared.by_phase.sum(1)).repeat(summary.method.width)
    scale = divide(units, own.count[:, 0] @ stands_for)[:, None, None] * stands_for
    scale = scale * goal.pair.T.repeat(summary.method.width, 1)

    def both_arms(moments: Moments) -> Moments:
        parts = moments.count, moments.total, moments.products
        return Moments(*(part * scale.reshape(scale.shape + (1,) * (part.ndim - 3)) for part in parts))

    estimate = Estimate(Fit(both_arms(own), summary.design, untriggered and both_arms(untriggered)), 1)
    return divide(estimate.se, estimate.comparison.base.value, np.nan)


def _sizes(prepared: Prepared, goal: Goal, have: float) -> list[tuple[Plan, float]]:
    """Each row for an experiment of `have` units, and its units over what A/A noise alone would ask for."""
    summariser, use, found = Summariser(prepared), trigger_use(prepared), []
    for setup in set_up(prepared):
        progress.step(f"Sizing {setup.name}")
        fitted = summariser.summarise(
            [method(name, setup, use, "pooled") for name in ("raw", headline_of(setup))]
        )
        found += [_size(setup, use, summary, goal, have) for summary in fitted]
    return found


def _size(setup: Setup, use: TriggerUse, summary: Summary, goal: Goal, have: float) -> tuple[Plan, float]:
    prepared, name = summary.source.prepared, summary.method.name
    row = Plan(metric=setup.name, method=name, headline=name != "raw")
    usual = goal.score * _noise(summary, goal, np.array([have]))[0]
    if not (summary.finite and math.isfinite(usual)):
        return replace(
            row,
            unavailable="The metric is 0 or does not vary."
            if summary.finite
            else effects.infinite(setup).message,
        ), 1.0
    row.lift = goal.lift and (goal.lift if goal.lift < 0 else setup.spec.sign * goal.lift)
    sizes = goal.pair * prepared.census.entered[:, None]
    define_buckets([summary], sizes, 0)
    trial = Trial(_SPLITS, sizes, 0, goal.bound)
    row.detectable_lift = detectable_lift(summary, setup, use, trial, setup.spec.sign * usual, goal.power)

    def excess(lift: float) -> float | str:
        treated = lifts.lifted(prepared, setup.outcome, lift, 0)
        if isinstance(treated, str):
            return treated
        if not treated.lift:  # too small to flip a value, and so to change the variance
            return 1.0
        pairs = pairs_of([summary], setup, use, treated.outcome)
        return _excess(pairs, goal, sizes * (usual / treated.lift) ** 2, lift)

    if row.lift is None:
        row.unavailable = None if row.detectable_lift else "No lift reaches this power on so few units."
        return row, 1.0
    factor = excess(row.lift)
    if isinstance(factor, str):
        return replace(row, unavailable=factor), 1.0
    row.units = math.ceil(have * (usual / row.lift) ** 2 * factor)
    return row, factor


def _excess(pairs: list[Pair], goal: Goal, sizes: Array, lift: float) -> float:
    """Try the size out: a lift widens the spread, a cap shrinks the signal and whales bend the test."""
    splits, factor = Splits(pairs), 1.0
    for _ in range(3):
        factor = max(factor, _FEWEST_UNITS / sizes.sum())
        score = reached(np.sign(lift) * splits.scores(_SPLITS, sizes * factor), goal.power)
        change = (goal.score / max(score + goal.score - goal.bound, goal.score / 3)) ** 2
        factor *= change
        if abs(change - 1) < 0.15:
            break
    return float(factor)


def _days(row: Plan, summary: Summary, goal: Goal, excess: float, recent: Array) -> None:
    """Distinct units grow more slowly than days, so read them off the replay rather than extrapolate."""
    units = np.minimum(summary.fit.units, recent)  # a peak at the replay's start may be over
    detectable = goal.score * _noise(summary, goal, units) * math.sqrt(excess)
    lift, worst_from_then = abs(row.lift or 0), np.fmax.accumulate(detectable[::-1])[::-1]
    # Early days know their noise badly, so a day counts only if every later one comes within a tenth.
    suffices = (detectable <= lift) & (worst_from_then <= 1.1 * lift)
    enough = np.flatnonzero(suffices & (summary.fit.evidence.sum((1, 2)) >= _FEWEST_UNITS))
    if len(enough):
        row.days, row.units_by_then = int(enough[0]) + 1, int(units[enough[0]])
    else:
        row.unavailable = (
            f"The days needed lie beyond the {len(units)} days of history, "
            f"which bring {units[-1]:,.0f} units."
        )
