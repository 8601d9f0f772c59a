"""The analysis, from its plan to its verdicts."""

from dataclasses import replace
from datetime import date, datetime

from undilute import progress
from undilute.analysis import days, segments, steps, strata, verdicts
from undilute.analysis.plan import AnalysisPlan, plan_analysis
from undilute.analysis.verdicts import Instead, Look
from undilute.checks import covariates, denominators, events, split, tails, trigger
from undilute.engines.base import Engine
from undilute.errors import UndiluteError
from undilute.estimation.effects import Estimated, estimated, recipes_of, unavailable
from undilute.estimation.summary import Summary, summarise, summary_of
from undilute.methods.metric import MetricPlan
from undilute.methods.registry import ADJUSTED, RAW, Method, headline_of, recipe_of, row_of
from undilute.records import Answer
from undilute.spec.models import Experiment
from undilute.units.building import Units


def analyse(engine: Engine, experiment: Experiment, as_of: date | datetime | None) -> Answer:
    if experiment.analysis.sequential and not experiment.analysis.planned_units:
        raise UndiluteError(
            "analysis.planned_units: `sequential` needs it, fixed in advance. `undilute plan` prints it."
        )
    plans = plan_analysis(engine, experiment, as_of)
    widest = plans.ready[0].units
    look, review, instead, rows = _look(widest), split.review(widest), Instead(), list[Estimated]()
    answer = _begun(widest, look)
    for plan in plans.ready:
        analysis = _Analysis(plan, look, answer, instead)
        rows += analysis.run()
        if (units := int(plan.units.table.units.sum())) < widest.table.units.sum():
            answer.settings.setdefault("followed", {}).update(dict.fromkeys(plan.units.plan.metrics, units))
        review.add(analysis.review.unlike(review))
    for name, reason in plans.waiting.items():
        rows += (waiting := unavailable(name, widest.labels, reason))
        answer.effects += [row.effect for row in waiting]
    _in_the_specs_order(answer, experiment)
    answer.checks, answer.findings, answer.coverage = review.checks, review.findings, plans.coverage
    verdicts.correct(answer.effects, experiment.primary)
    answer.verdicts = verdicts.invalidated(widest.labels[1:], answer.findings) or verdicts.decide(
        experiment, rows, review.blocked, instead, look
    )
    return answer


def _look(units: Units) -> Look:
    analysis, count = units.experiment.analysis, int(units.table.units.sum())
    waiting, has_end = units.plan.ending.waiting, units.plan.span.end is not None
    if not (waiting or has_end) and analysis.planned_units and count < analysis.planned_units:
        waiting = f"The experiment has {count:,} of its {analysis.planned_units:,} planned units."
    return Look(analysis.alpha, analysis.sequential, analysis.planned_units, waiting, has_end)


def _begun(units: Units, look: Look) -> Answer:
    experiment = units.experiment
    answer = Answer(name=experiment.name, control=units.labels[0], progress=units.plan.ending.progress)
    answer.units = dict(zip(units.labels, units.table.units.tolist(), strict=True))
    answer.settings = {
        "alpha": look.alpha,
        "sequential": look.sequential,
        "primary": experiment.primary,
        "before_end": look.before_end,
        "lower_is_better": [name for name, metric in experiment.metrics.items() if metric.sign < 0],
    }
    return answer


def _in_the_specs_order(answer: Answer, experiment: Experiment) -> None:
    """Everyone comes first, and then each way to segment."""
    metrics = {name: place for place, name in enumerate(experiment.metrics)}
    groupings = [[], *map(list, experiment.analysis.groupings)]
    answer.effects.sort(key=lambda one: (groupings.index(list(one.segment or ())), metrics[one.metric]))


class _Analysis:
    """Of the metrics that share a window."""

    def __init__(self, plan: AnalysisPlan, look: Look, answer: Answer, instead: Instead) -> None:
        self.plan, self.units, self.experiment = plan, plan.units, plan.units.experiment
        self.look, self.answer, self.instead, self.review = look, answer, instead, plan.review

    def run(self) -> list[Estimated]:
        rows = self._everyone()
        for by in self.experiment.analysis.groupings:
            progress.step(f"Comparing within {' × '.join(by)}")
            segments.report(self.plan, by, self.look, self.answer, self.review)
        finite = [metric for metric in self.plan.metrics if rows[metric.name][0].summary]
        self.answer.steps += steps.report(self.units, finite, self.look.bound)
        if self.experiment.analysis.daily:
            progress.step("Replaying each day")
            days.report(self.units, finite, self.look.bound, self.answer, self.review)
        return [*own for own in rows.values()]

    def _everyone(self) -> dict[str, list[Estimated]]:
        """One query gives every metric's rows, its headline without the trigger, and who a mean counts."""
        planned, metrics = self.plan.rows, self.plan.metrics
        untriggered = [recipe_of(headline_of(one), one.untriggered) for one in metrics]
        questions = [found for one in metrics if (found := denominators.who_is_counted(one))]
        summaries = summarise(
            self.units.table, [*recipes_of(planned), *untriggered, *(one.recipe for one in questions)]
        )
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
                metric, own_shares, headline, self.units.labels, self.look.bound
            )
        weighted = (one for one in summaries.values() if one.recipe.weights and not one.recipe.weighed_by)
        finest = next(weighted, own_shares)
        self.review.findings += tails.merged(metric, finest)
        self.review.findings += tails.drift(metric, finest, decides=metric.name in self.experiment.deciding)
        return own_shares

    def _without_trigger(self, metric: MetricPlan, row: Estimated) -> Estimated:
        planned = [(metric, [row_of(RAW, metric), row_of(row.method, metric)])]
        summaries = summarise(self.units.table, recipes_of(planned))
        found = estimated(planned, summaries, self.units.labels, self.look.bound)[metric.name]
        return next(one for one in found if (one.method, one.arm) == (row.method, row.arm))
