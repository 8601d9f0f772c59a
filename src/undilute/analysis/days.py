"""The headline as it stood on each day, and in each half of the experiment."""

from dataclasses import replace
from datetime import timedelta

import numpy as np

from undilute import limits
from undilute.analysis.checks import spelled_p
from undilute.analysis.methods import TriggerUse, headline_of, method
from undilute.analysis.metrics import Setup
from undilute.analysis.numbers import numbers
from undilute.analysis.prepared import Prepared
from undilute.analysis.summary import Grouping, Summariser, Summary
from undilute.records import CHECK_ALPHA, Answer, Difference, Finding, Period
from undilute.spec import values
from undilute.sql.days import HALVES, STATES, DayPlan
from undilute.sql.outcome import IS_TRIGGERED, Outcome
from undilute.sql.table import number, when
from undilute.sql.tallies import Part
from undilute.stats.moments import DENOMINATOR, NUMERATOR
from undilute.stats.sequential import Bound

BY_HALF = Grouping("each half", HALVES)


def plan_days(prepared: Prepared) -> DayPlan | None:
    """None if the logs do not say when things happened."""
    period, since = prepared.plan.period, prepared.census.first_assigned
    if since is None or prepared.ending.last_active is None:
        return None
    last = min(prepared.ending.last_active, period.stop or prepared.ending.last_active) - 1
    if period.follow:
        last = max(last, (prepared.census.last_assigned or 0) + period.follow - 1 - period.clock_change)
    first_day = values.local(
        since + period.lead if period.start is None else max(since, period.start), period.zone
    ).date()
    days = max((values.local(last, period.zone).date() - first_day).days + 1, 1)
    limits.at_most(limits.DAYS, days, "days for a daily series", "Set window.start and window.end.")
    return DayPlan(prepared.plan, first_day, days)


def by_day(plan: DayPlan) -> Grouping:
    days = np.arange(plan.days)[:, None]
    return Grouping(
        "each day", STATES, ("__from", "__until"), lambda keys: (keys[:, 0] <= days) & (days < keys[:, 1])
    )


def report(
    summariser: Summariser, setups: list[Setup], uses: dict[str, TriggerUse], bound: Bound, answer: Answer
) -> None:
    prepared = summariser.prepared
    timed = {
        measure.name
        for source in prepared.plan.sources
        if source.log.clock
        for measure in source.log.measures
    }
    setups = [setup for setup in setups if setup.name in timed]
    plan = plan_days(prepared) if setups else None
    if plan is None:
        return
    for stage in (*plan.stages(), plan.halves()):
        prepared.engine.define(stage)
    theta = prepared.experiment.analysis.theta
    headlines = [method(headline_of(setup), setup, uses[setup.name], theta) for setup in setups]
    for setup, summary in zip(setups, summariser.summarise(headlines, by_day(plan)), strict=True):
        spans = [(0, day) for day in range(plan.days)]
        answer.daily += _periods(setup, summary, plan, spans, bound, summary.fit.units)
        if plan.days > 1:
            _halves(summariser, setup, uses[setup.name], plan, answer)


def _periods(
    setup: Setup,
    summary: Summary,
    plan: DayPlan,
    spans: list[tuple[int, int]],
    bound: Bound,
    units: np.ndarray,
) -> list[Period]:
    dates = [[str(plan.first_day + timedelta(days=day)) for day in span] for span in spans]
    return [
        Period(metric=setup.name, variant=variant, first_day=first, last_day=last, **found)
        for arm, variant in list(enumerate(summary.source.prepared.variants.labels))[1:]
        for (first, last), found in zip(dates, numbers(summary.estimate(arm), bound, units), strict=True)
    ]


def _halves(summariser: Summariser, setup: Setup, use: TriggerUse, plan: DayPlan, answer: Answer) -> None:
    analysis = summariser.prepared.experiment.analysis
    use = TriggerUse(use.columns, use.scope and "user")  # sessions are not counted by half
    name, bound, middle = headline_of(setup), Bound(analysis.alpha), plan.days // 2
    outcomes = [setup.outcome.renamed(plan.half_names(half)) for half in range(2)]
    halves = summariser.summarise(
        [method(name, setup, use, analysis.theta, outcome) for outcome in outcomes], BY_HALF
    )
    spans = (0, middle - 1), (middle, plan.days - 1)
    first, second = (
        _periods(setup, half, plan, [span], bound, half.fit.units)
        for half, span in zip(halves, spans, strict=True)
    )
    answer.halves += first + second
    for arm, p in enumerate(_change(summariser, setup, use, halves)):
        early, late = first[arm], second[arm]
        answer.differences.append(Difference(setup.name, early.variant, ["first half", "second half"], p))
        was_real = early.p is not None and early.p < analysis.alpha  # or its sign means nothing
        shrank = early.lift and late.lift is not None and late.lift / early.lift < 1
        if p is not None and p < CHECK_ALPHA and was_real and shrank:
            message = (
                f"The lift of {early.variant} went from {early.lift:+.2%} in the first half to "
                f"{late.lift:+.2%} in the second ({spelled_p(p)}). The verdict is for the whole window; if "
                "this is novelty, the lasting effect is smaller."
            )
            answer.findings.append(Finding("effect_fades", "info", setup.name, message))


def _change(
    summariser: Summariser, setup: Setup, use: TriggerUse, halves: list[Summary]
) -> list[float | None]:
    """The halves share their units, so test each unit's own change, relative to the level of each half."""
    arms, relative = range(1, len(summariser.prepared.units)), []
    for half in halves:
        top, bottom = half.fit.everyone.total[0, :, [NUMERATOR, DENOMINATOR]].sum(1)
        whole = top + half.design.offsets[NUMERATOR] * bottom
        if not (whole and bottom):
            return [None for _ in arms]
        y, d = (column.sql for column in half.method.recipe.compared)
        relative.append(f"({y} - {number(whole / bottom)} * {d}) * {number(half.fit.units[0] / abs(whole))}")
    change = f"({relative[1]} - {relative[0]})"
    parts = {Part.TOUCHED: when(IS_TRIGGERED, change, "0"), Part.BEFORE: when(IS_TRIGGERED, "0", change)}
    outcome = Outcome("sum", parts if use.scope else {Part.TOUCHED: change})
    [summary] = summariser.summarise(
        [replace(method("adjusted", setup, use, "pooled", outcome), strata=None)], BY_HALF
    )
    return [numbers(summary.estimate(arm), Bound(0.05), 0)[0]["p"] for arm in arms]
