"""Treatment can move what a metric is taken over: fewer small orders make the average order larger."""

from dataclasses import dataclass, replace
from itertools import compress

from undilute.checks.questions import Question, Review, failure
from undilute.columns import ONE, TRIGGERED
from undilute.estimation.batches import batched
from undilute.estimation.summary import Summary
from undilute.methods.metric import MetricPlan
from undilute.methods.recipe import Recipe, useful
from undilute.methods.registry import ADJUSTED
from undilute.metrics.windows import LIVE
from undilute.records import CHECK_ALPHA, Finding
from undilute.stats.distributions import normal_bound
from undilute.stats.estimator import Fit
from undilute.stats.inference import Welch
from undilute.stats.moments import DENOMINATOR, NUMERATOR, divide
from undilute.units.building import Units
lazy from undilute.methods.trigger import Split, among_triggered

_CODE = "denominator_moved"


def after_trigger(split: Split) -> Question:
    what = "denominator" if split.metric.outcome.kind.has_size else "number of sessions"
    return Question(
        _CODE, split.metric.name, f"triggered units' {what}", among_triggered((split.size(LIVE), ONE), split)
    )


def who_is_counted(metric: MetricPlan) -> Question | None:
    """A mean leaves out units without a value, and treatment can change who those are."""
    if not metric.outcome.kind.skips_empty or metric.outcome.value()[1] == ONE:
        return None
    adjusted = ADJUSTED.recipe(metric)
    among = TRIGGERED if adjusted.structural else ONE
    recipe = replace(adjusted, compared=(adjusted.counted, ONE), touched=None, counted=ONE, informative=among)
    recipe = replace(recipe, strata=None, watches_tail=False)
    return Question(_CODE, metric.name, "the share of units with a value", recipe)


def rows_of_mean(units: Units, metric: MetricPlan) -> Recipe | None:
    """A mean's total over its rows, since treatment can take the small ones from every unit."""
    outcome = metric.outcome
    kind, totals = outcome.kind, outcome.totals()
    one_row = units.plan.one_row_each and not metric.spec.events
    if one_row or outcome.quantile or kind.pooled(totals) == kind.value(totals):
        return None
    return Recipe(kind.pooled(totals), useful(*metric.known), watches_tail=False)


def review_means(units: Units, questions: list[Question], summaries: dict[Recipe, Summary]) -> Review:
    """A plain z test picks the suspects, which are worth the full one. They are shown only if they fail."""
    suspects, review = set[Summary](), Review()
    for batch in batched(summary for one in questions if (summary := summaries[one.recipe]).finite):
        for arm in range(1, len(units.labels)):
            gap = batch.fit.for_arm(arm).compare(arm).effect
            unequal = gap.value**2 > normal_bound(CHECK_ALPHA) ** 2 * batch.fit.covariance(gap, gap)
            suspects.update(compress(batch.members, unequal))
    advice = (
        "Treatment changes who is averaged, so this metric cannot decide a verdict. Use a `sum` or an "
        "`any`, which count every unit."
    )
    for question in (one for one in questions if summaries[one.recipe] in suspects):
        checks = question.answer(units, summaries[question.recipe])
        reason = f"Treatment changed which units {question.metric} averages, so it cannot decide."
        if blocked := {(str(one.metric), str(one.variant)): reason for one in checks if not one.passed}:
            review.add(Review(checks, failure(checks, advice), blocked))
    return review


@dataclass(frozen=True)
class _Change:
    lift: float
    score: float


def review_ratio(units: Units, metric: MetricPlan, adjusted: Summary) -> Review:
    experiment, sign, review = units.experiment, metric.spec.sign, Review()
    # Activity that dips by chance takes both parts down, which must not cost a flat guardrail its pass.
    bound = normal_bound(experiment.analysis.alpha if metric.name == experiment.primary else CHECK_ALPHA)
    # A unit's mean gains nothing by a chance dip in its rows, so only a plain one counts.
    moved = bound if metric.outcome.kind.is_ratio else normal_bound(CHECK_ALPHA)
    what = "ratio" if metric.outcome.kind.is_ratio else "mean"
    for arm, variant in list(enumerate(units.labels))[1:]:
        fit = adjusted.fit.for_arm(arm)
        amount, size = _change(fit, NUMERATOR, arm), _change(fit, DENOMINATOR, arm)
        if not abs(size.score) > moved:
            continue
        if metric.outcome.quantile:
            message = (
                f"In {variant}, the number of rows moved by {size.lift:+.2%}, so this quantile may have "
                "moved by which rows there are. Read it beside their count."
            )
            review.findings.append(Finding(_CODE, "info", metric.name, message))
            continue
        parts = f"its numerator's total moved by {amount.lift:+.2%} and its denominator's by {size.lift:+.2%}"
        holds_up = sign * ((1 + amount.lift) - (1 + size.lift) * (1 + (metric.spec.guardrail or 0))) > 0
        loses = holds_up and size.score < -bound and sign * amount.score < -bound
        if loses:
            review.blocked[metric.name, variant] = (
                f"{metric.name} holds up only by losing its denominator: {parts}."
            )
        advice = "Judge the numerator's total instead." if loses else f"Read the {what} beside both."
        message = f"Treatment changed what this {what} is taken over. In {variant}, {parts}. {advice}"
        review.findings.append(Finding(_CODE, "warning" if loses else "info", metric.name, message))
    return review


def _change(fit: Fit, column: int, arm: int) -> _Change:
    control = fit.part(column, 0)
    test = Welch(fit, fit.part(column, arm) - control)
    return _Change(float(divide(test.effect, abs(control.value))[0]), float(test.welch_score()[0]))
