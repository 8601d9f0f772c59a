"""The headline as it stood on each day, and in each half of the experiment."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cache

import numpy as np

from undilute import limits
from undilute.analysis.looks import Look
from undilute.checks.questions import Review, spelled_p
from undilute.estimation.fields import fields
from undilute.estimation.quantiles import QuantileFit
from undilute.estimation.summary import EVERYONE, Grouping, Summary, summarise
from undilute.methods import quantiles
from undilute.methods.metric import MetricPlan
from undilute.methods.recipe import Recipe
from undilute.methods.registry import headline_of, recipe_of
from undilute.metrics.outcome import Outcome, Quantile
from undilute.metrics.windows import earliest
from undilute.records import CHECK_ALPHA, Answer, Difference, Finding, Period
from undilute.spec import values
from undilute.stats.distributions import normal_bound, two_sided_p
from undilute.stats.inference import Estimate
from undilute.stats.moments import divide
from undilute.stats.sequential import Bound
from undilute.units.building import Units
from undilute.units.plan import TIME, UnitPlan
from undilute.units.table import FROM_DAY, UNTIL_DAY, UnitTable, in_half


@dataclass(frozen=True)
class Calendar:
    first_day: date
    days: int

    def summarise(self, table: UnitTable, recipes: list[Recipe]) -> dict[Recipe, Summary]:
        """With a view for each day."""
        days = np.arange(self.days)[:, None]
        grouping = Grouping(
            "each day", (FROM_DAY, UNTIL_DAY), lambda keys: (keys[:, 0] <= days) & (days < keys[:, 1])
        )
        return summarise(table.by_day(self.first_day, self.days), recipes, grouping)

    def quantile_views(
        self, plan: UnitPlan, table: UnitTable, quantile: Quantile
    ) -> Iterator[tuple[UnitTable, Quantile]]:
        """Each day's thresholds are its own, so each day is a table of its own."""
        states = table if quantile.over_rows else table.by_day(self.first_day, self.days).kept()
        for day in range(self.days):
            if quantile.over_rows:
                end = self.start(day + 1, plan)
                yield table.where(plan.entry < end), replace(quantile, among=TIME < end)
            else:
                yield states.where((FROM_DAY < day + 1) & (UNTIL_DAY > day)), quantile

    def start(self, day: int, plan: UnitPlan) -> int:
        return values.instant(self.first_day + timedelta(days=day), plan.span.zone)

    def periods(
        self,
        name: str,
        fitted: Summary | QuantileFit,
        labels: list[str],
        spans: list[tuple[int, int]],
        bound: Bound,
    ) -> list[Period]:
        dates = [[str(self.first_day + timedelta(days=day)) for day in span] for span in spans]
        units = (fitted if isinstance(fitted, Summary) else fitted.summaries[0]).fit.units
        bounds = [bound.before(self.days - 1 - last) for _, last in spans]
        return [
            Period(metric=name, variant=variant, first_day=first, last_day=last, **found)
            for arm, variant in list(enumerate(labels))[1:]
            for (first, last), found in zip(dates, fields(fitted.estimate(arm), bounds, units), strict=True)
        ]


def calendar_of(units: Units) -> Calendar | None:
    """None if the logs do not say when things happened."""
    span, since = units.plan.span, units.enrolled.first
    until = units.plan.ending.last_active and earliest(units.plan.ending.last_active, span.stop)
    if since is None or until is None:
        return None
    if span.wait:
        until = max(until, (units.enrolled.last or 0) + span.wait - span.clock_change)
    first_day = values.day_of(
        since + units.plan.lead if span.start is None else max(since, span.start), span.zone
    )
    days = max((values.day_of(until - 1, span.zone) - first_day).days + 1, 1)
    return Calendar(first_day, days)


def report(units: Units, metrics: list[MetricPlan], look: Look, answer: Answer, review: Review) -> None:
    metrics = [
        one for one in metrics if units.plan.timed_metrics.issuperset(units.experiment.measured([one.name]))
    ]
    calendar = calendar_of(units) if metrics else None
    if calendar is None:
        return
    if units.experiment.analysis.daily:
        limits.at_most(
            limits.DAYS, calendar.days, "days for a daily series", "Set window.start and window.end."
        )
        _daily(units, metrics, calendar, look, answer)
    halved = cache(lambda: units.table.by_half(calendar.first_day, calendar.days))
    for metric in metrics if 1 < calendar.days <= limits.DAYS else ():
        review.findings += _halves(units, metric, halved, calendar, answer)


def _daily(units: Units, metrics: list[MetricPlan], calendar: Calendar, look: Look, answer: Answer) -> None:
    recipes = {one.name: recipe_of(headline_of(one), one) for one in metrics if not one.outcome.quantile}
    summaries = calendar.summarise(units.table, [*recipes.values()]) if recipes else {}
    for metric in metrics:
        bound = look.bound(metric.name)
        if quantile := metric.outcome.quantile:
            answer.daily += _daily_quantile(units, metric, quantile, calendar, bound)
        else:
            spans = [(0, day) for day in range(calendar.days)]
            answer.daily += calendar.periods(
                metric.name, summaries[recipes[metric.name]], units.labels, spans, bound
            )


def _daily_quantile(
    units: Units, metric: MetricPlan, quantile: Quantile, calendar: Calendar, bound: Bound
) -> list[Period]:
    found = []
    for day, (table, own) in enumerate(calendar.quantile_views(units.plan, units.table, quantile)):
        fit = QuantileFit(own, metric, headline_of(metric), table, EVERYONE)
        found += calendar.periods(metric.name, fit, units.labels, [(0, day)], bound)
    return sorted(found, key=lambda one: units.labels.index(one.variant))


def _outcomes_by_half(
    units: Units, outcome: Outcome, halved: Callable[[], UnitTable], calendar: Calendar
) -> tuple[UnitTable, list[Outcome]]:
    growing = [*source.growing for source in units.plan.added]
    names = [{name: in_half(half, name) for name in growing} for half in range(2)]
    if not (quantile := outcome.quantile):
        return halved(), [outcome.renamed(own) for own in names]
    middle = calendar.start(calendar.days // 2, units.plan)
    table, halves = units.table if quantile.over_rows else halved(), []
    for own, among in zip(names, (TIME < middle, TIME >= middle), strict=True):
        half = (
            replace(quantile, among=among)
            if quantile.over_rows
            else replace(quantile, of=quantile.of.renamed(own))
        )
        table, straight = quantiles.straight(table, half)
        halves.append(straight)
    return table, halves


def _halves(
    units: Units, metric: MetricPlan, halved: Callable[[], UnitTable], calendar: Calendar, answer: Answer
) -> list[Finding]:
    if metric.trigger and metric.trigger.scope:  # sessions are not counted by half
        metric = replace(metric, trigger=replace(metric.trigger, scope="user"))
    alpha, middle, method, findings = metric.analysis.alpha, calendar.days // 2, headline_of(metric), []
    table, outcomes = _outcomes_by_half(units, metric.outcome, halved, calendar)
    recipes = [recipe_of(method, replace(metric, outcome=one)) for one in outcomes]
    halves = list(map(summarise(table, recipes).__getitem__, recipes))
    fitted = (
        QuantileFit(one.quantile, metric, method, table, EVERYONE) if one.quantile else half
        for one, half in zip(outcomes, halves, strict=True)
    )
    first, second = (
        calendar.periods(metric.name, half, units.labels, [span], Bound(alpha))
        for half, span in zip(fitted, ((0, middle - 1), (middle, calendar.days - 1)), strict=True)
    )
    answer.halves += first + second
    for arm, (early, late) in enumerate(zip(first, second, strict=True), 1):
        p = _change(early, late, _correlation(halves[0], halves[1], arm), normal_bound(alpha))
        answer.differences.append(Difference(metric.name, early.variant, ["first half", "second half"], p))
        was_real = early.p is not None and early.p < alpha  # or its sign means nothing
        shrank = early.lift and late.lift is not None and late.lift / early.lift < 1
        if p is not None and p < CHECK_ALPHA and was_real and shrank:
            message = (
                f"The lift of {early.variant} went from {early.lift:+.2%} in the first half to "
                f"{late.lift:+.2%} in the second ({spelled_p(p)}). The verdict is for the whole window; if "
                "this is novelty, the lasting effect is smaller."
            )
            findings.append(Finding("effect_fades", "info", metric.name, message))
    return findings


def _correlation(first: Summary, second: Summary, arm: int) -> float:
    """Of the halves' lifts, which share their units."""
    one, other = (Estimate(half.fit, arm) for half in (first, second))
    early, late = (own.comparison.effect / own.comparison.base for own in (one, other))
    shared = one.fit.covariance_with(early, late, first.joint_moments(second))
    spreads = np.sqrt(np.maximum(one.fit.covariance(early, early) * other.fit.covariance(late, late), 0))
    return float(np.clip(np.nan_to_num(divide(shared, spreads)), -1, 1)[0])


def _change(early: Period, late: Period, correlation: float, bound: float) -> float | None:
    """The test of the two lifts as they are shown. Noise is read off the sides that face each other."""
    if early.lift is None or late.lift is None or not (early.lift_ci and late.lift_ci):
        return None
    rises = late.lift > early.lift
    one, other = (
        abs(early.lift_ci[rises] - early.lift) / bound,
        abs(late.lift_ci[not rises] - late.lift) / bound,
    )
    variance = one**2 + other**2 - 2 * correlation * one * other
    return two_sided_p((late.lift - early.lift) / variance**0.5) if variance > 0 else None
