"""The analysis, from its plan to its verdicts."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from undilute import progress
from undilute.analysis.looks import Look, Schedule
from undilute.analysis.plan import AnalysisPlan, Plans
from undilute.analysis.verdicts import Instead
from undilute.checks import covariates, denominators, events, split, tails, trigger
from undilute.checks.questions import Key
from undilute.errors import UndiluteError
from undilute.estimation.effects import Estimated, estimated, estimated_by, recipes_of, unavailable
from undilute.estimation.summary import Summary, summarise, summary_of
from undilute.methods.metric import MetricPlan
from undilute.methods.registry import ADJUSTED, RAW, Method, headline_of, recipe_of
from undilute.records import Answer
from undilute.spec.models import Bins, Experiment
from undilute.stats.posterior import Prior
from undilute.units.building import Units
lazy from undilute.analysis import beliefs, days, looks, pairs, segments, spending, steps, strata, verdicts


def analyse(plans: Plans, priors: Mapping[str, Prior]) -> Answer:
    widest = plans.ready[0].units
    experiment = widest.experiment
    look, review, instead, rows = _look(plans), split.review(widest), Instead(), list[Estimated]()
    answer, groupings = _begun(widest, look, priors), segments.groupings(widest)
    for plan in plans.ready:
        analysis = _Analysis(plan, look, answer, instead, priors)
        rows += analysis.run(groupings)
        if (units := int(plan.units.table.units.sum())) < widest.table.units.sum():
            answer.settings.setdefault("followed", {}).update(dict.fromkeys(plan.units.plan.metrics, units))
        review.add(analysis.review.unlike(review))
    for name, reason in plans.waiting.items():
        rows += (waiting := unavailable(name, widest.labels, reason))
        answer.effects += [row.effect for row in waiting]
    _in_the_specs_order(answer, experiment)
    answer.checks, answer.findings, answer.coverage = review.checks, review.findings, plans.coverage
    conclude(answer, experiment, rows, look, review.blocked, instead)
    return answer


def conclude(
    answer: Answer,
    experiment: Experiment,
    rows: list[Estimated],
    look: Look,
    blocked: dict[Key, str],
    instead: Instead,
) -> None:
    verdicts.correct(answer.effects, experiment.primary)
    decided, answer.guardrails = verdicts.decide(experiment, rows, blocked, instead, look)
    answer.verdicts = verdicts.invalidated(list(answer.units)[1:], answer.findings) or decided
    if experiment.primary:
        answer.best = pairs.best(answer, experiment.metrics[experiment.primary].sign)


def _look(plans: Plans) -> Look:
    units = plans.ready[0].units
    experiment, count = units.experiment, int(units.table.units.sum())
    analysis, schedule = experiment.analysis, Schedule.of(units.plan.ending, units.enrolled.first)
    waiting, has_end = looks.waiting(units.plan.ending, schedule), units.plan.span.end is not None
    if not (waiting or has_end) and analysis.planned_units and count < analysis.planned_units:
        waiting = f"The experiment has {count:,} of its {analysis.planned_units:,} planned units."
    bounds = {}
    if experiment.spends_alpha and schedule:
        progress.step("Replaying the earlier looks")
        bounds = {**spending.bounds(plan.units, plan.metrics, schedule) for plan in plans.ready}
    elif analysis.sequential and not analysis.planned_units:
        raise UndiluteError(
            "analysis.planned_units: `sequential` needs it, fixed in advance, unless it can spend α from "
            "window.start to window.end. `undilute plan` prints it."
        )
    return Look(analysis.alpha, bool(analysis.sequential), analysis.planned_units, waiting, has_end, bounds)


def _begun(units: Units, look: Look, priors: Mapping[str, Prior]) -> Answer:
    experiment = units.experiment
    answer = Answer(name=experiment.name, control=units.labels[0], progress=units.plan.ending.progress)
    answer.units = dict(zip(units.labels, units.table.units.tolist(), strict=True))
    answer.settings = settings(experiment, look, priors) | {"waiting": units.plan.ending.waiting}
    return answer


def settings(experiment: Experiment, look: Look, priors: Mapping[str, Prior]) -> dict[str, Any]:
    metrics = {name: experiment.metrics[name] for name in experiment.chosen}
    return {
        "alpha": look.alpha,
        "sequential": look.sequential,
        "spends_alpha": bool(look.spending),
        "primary": experiment.primary,
        "before_end": look.before_end,
        "lower_is_better": [name for name, metric in metrics.items() if metric.sign < 0],
        "shares": [name for name, metric in metrics.items() if metric.is_share],
        "priors": {name: asdict(prior) for name, prior in priors.items() if name in metrics},
        "yearly_units": experiment.analysis.yearly_units,
    }


def _in_the_specs_order(answer: Answer, experiment: Experiment) -> None:
    """Everyone comes first, and then each way to segment."""
    metrics = {name: place for place, name in enumerate(experiment.metrics)}
    groupings = [[], *map(list, experiment.analysis.groupings)]
    answer.effects.sort(key=lambda one: (groupings.index(list(one.segment or ())), metrics[one.metric]))


class _Analysis:
    """Of the metrics that share a window."""

    def __init__(
        self, plan: AnalysisPlan, look: Look, answer: Answer, instead: Instead, priors: Mapping[str, Prior]
    ) -> None:
        self.plan, self.units, self.experiment = plan, plan.units, plan.units.experiment
        self.look, self.answer, self.instead, self.review = look, answer, instead, plan.review
        self.priors = priors

    def run(self, groupings: list[dict[str, Bins | None]]) -> list[Estimated]:
        rows, analysis = self._everyone(), self.experiment.analysis
        for by in groupings:
            progress.step(f"Comparing within {' × '.join(by)}")
            segments.report(self.plan, by, self.look, self.answer, self.review)
        finite = [metric for metric in self.plan.metrics if rows[metric.name][0].summary]
        primary = [metric for metric in finite if metric.name == self.experiment.primary]
        self.answer.steps += steps.report(self.units, finite, self.look)
        for metric in primary:
            self._pairs(metric)
        self._beliefs(rows)
        if analysis.daily or self.look.before_end:  # a peek says whether the effect is steady
            progress.step("Replaying each day")
            days.report(
                self.units, finite if analysis.daily else primary, self.look, self.answer, self.review
            )
        return [*own for own in rows.values()]

    def _pairs(self, metric: MetricPlan) -> None:
        """By a row that assumes no more than any variant's verdict does."""
        judged = [row for row, _ in self.instead.values() if row.effect.metric == metric.name]
        method = ADJUSTED if any(row.method is ADJUSTED for row in judged) else headline_of(metric)
        if metric.trigger and (
            metric.trigger.treatment_only or not all(row.rests_on_trigger for row in judged)
        ):
            metric = metric.untriggered
        self.answer.pairs = pairs.corrected(
            [*pairs.compared(self.units, metric, method, self.look.bound(metric.name))]
        )

    def _beliefs(self, rows: dict[str, list[Estimated]]) -> None:
        metrics, size = self.experiment.metrics, self.units.table.units.sum()
        for effect in (one for one in self.answer.effects if one.headline and one.metric in rows):
            bound = self.look.bound(effect.metric).at(size)
            beliefs.add_chances(effect, metrics[effect.metric].sign, bound, self.priors.get(effect.metric))
        if yearly := self.experiment.analysis.yearly_units:
            for row in (*own for name, own in rows.items() if metrics[name].adds_up):
                if row.method.same_question or (
                    row.effect.headline
                    and row.summary
                    and not row.summary.recipe.weighed_by
                    and row.effect.ci
                ):
                    beliefs.add_yearly(row.effect, yearly)

    def _everyone(self) -> dict[str, list[Estimated]]:
        """One query gives every metric's rows, its headline without the trigger, and who a mean counts."""
        planned, metrics = self.plan.rows, self.plan.metrics
        untriggered = [recipe_of(headline_of(one), one.untriggered) for one in metrics]
        questions = [found for one in metrics if (found := denominators.who_is_counted(one))]
        pooled = {one.name: its for one in metrics if (its := denominators.rows_of_mean(self.units, one))}
        asked = [*untriggered, *(one.recipe for one in questions), *pooled.values()]
        summaries = summarise(self.units.table, [*recipes_of(planned), *asked])
        rows = estimated(planned, summaries, self.units.labels, self.look.bound)
        self.review.add(denominators.review_means(self.units, questions, summaries))
        self.review.add(
            covariates.review(
                self.units, list(zip(metrics, map(summaries.__getitem__, untriggered), strict=True))
            )
        )
        for metric in metrics:
            own = rows[metric.name]
            self.answer.effects += [row.effect for row in own]
            self.review.findings += events.of_metric(self.units, metric, own)
            if metric.name in pooled and (summary := summaries[pooled[metric.name]]).finite:
                self.review.add(denominators.review_ratio(self.units, metric, summary))
            if by_method := {row.method: row.summary for row in own if row.summary}:
                self._beside_rows(metric, by_method, own)
        return rows

    def _beside_rows(
        self, metric: MetricPlan, summaries: dict[Method, Summary], rows: list[Estimated]
    ) -> None:
        method, findings = headline_of(metric), self.review.findings
        if metric.outcome.kind.is_ratio:
            self.review.add(denominators.review_ratio(self.units, metric, summaries[ADJUSTED]))
        if method is ADJUSTED and not (metric.outcome.kind.yes_no or metric.outcome.quantile):
            findings += tails.heavy_tail(metric, summaries[RAW])
        by_stratum = self._strata(metric, summaries) if summaries[method].recipe.strata else None
        if by_stratum or metric.capping:
            self.answer.frozen.append(strata.frozen(metric, summaries[method]))
        adjusted = [row for row in rows if row.method is ADJUSTED]
        for headline, total in zip((row for row in rows if row.method is method), adjusted, strict=True):
            judged, found = (
                headline,
                tails.disagreement(headline, total, by_stratum) if method is not ADJUSTED else None,
            )
            findings += filter(None, [found])
            if found and found.severity == "warning":
                judged = total
                self.instead[total.key] = (
                    total,
                    f"The largest units moved differently, so {metric.name} is judged on `adjusted`.",
                )
            if metric.name in self.experiment.deciding and (
                doubt := trigger.doubt(metric, headline, rows, self.review.checks)
            ):
                self.instead[total.key] = self._without_trigger(metric.untriggered, judged), doubt

    def _strata(self, metric: MetricPlan, summaries: dict[Method, Summary]) -> Summary:
        """Report the strata. The summary returned has uncapped values, in strata at their own shares."""
        headline, table = summaries[headline_of(metric)], self.units.table
        own_shares = summary_of(table, replace(summaries[ADJUSTED].recipe, strata=headline.recipe.strata))
        if not metric.outcome.quantile:  # which is no average of its strata's
            self.answer.strata += strata.table(
                metric, own_shares, headline, self.units.labels, self.look.bound(metric.name)
            )
        weighted = (one for one in summaries.values() if one.recipe.weights and not one.recipe.weighed_by)
        finest = next(weighted, own_shares)
        self.review.findings += tails.merged(metric, finest)
        self.review.findings += tails.drift(metric, finest, decides=metric.name in self.experiment.deciding)
        return own_shares

    def _without_trigger(self, metric: MetricPlan, row: Estimated) -> Estimated:
        bound = self.look.bound(metric.name)
        found = estimated_by(self.units.table, metric, row.method, self.units.labels, bound)
        return next(one for one in found if one.arm == row.arm)
