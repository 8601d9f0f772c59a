"""Whether adjusting can be trusted: the covariates must be settled before assignment, and equal by arm.

Without the trigger's columns, `adjusted` minus `raw` is the arms' difference in what the covariates and
strata predict. It has mean 0 if the randomisation is sound and treatment moved none of them.
"""

from undilute.checks.questions import Question, Review, failure
from undilute.columns import ONE, TRIGGERED, choice, linear
from undilute.errors import listing
from undilute.estimation.summary import Summary, summarise, summary_of
from undilute.methods.metric import MetricPlan
from undilute.methods.recipe import Recipe
from undilute.records import CHECK_ALPHA, Check, Finding
from undilute.stats import balance
from undilute.stats.distributions import normal_bound
from undilute.stats.moments import COVARIATES
from undilute.units.building import Units


def review(units: Units, untriggered: list[tuple[MetricPlan, Summary]]) -> Review:
    """`untriggered` holds each metric's headline without the trigger."""
    adjusting = [
        (one, summary) for one, summary in untriggered if summary.finite and (one.known or one.stratified)
    ]
    deciding, found = set(units.experiment.deciding), Review()
    for metric, summary in adjusting:
        decides, named = metric.name in deciding, _columns(units, metric)
        if _explains_itself(units, metric, named, summary):
            message = (
                "This metric is among its own covariates or strata, so adjusting removes its effect. Use "
                "only columns that were settled before assignment."
            )
            found.findings.append(
                Finding("own_covariate", "invalid" if decides else "warning", metric.name, message)
            )
            continue
        among = sum((other.name in deciding) == decides for other, _ in adjusting) * (len(units.labels) - 1)
        if checks := _imbalances(units, metric, summary, among):
            # Treatment cannot move history, so there the randomisation is in doubt, for every metric.
            advice = _causes(units, metric, named)
            found.add(
                Review(checks, failure(checks, advice, "invalid" if decides or not named else "warning"))
            )
        else:
            found.add(_among_triggered(units, metric))
    return found


def _among_triggered(units: Units, metric: MetricPlan) -> Review:
    """Among all units, a covariate that treatment moved in the few that triggered would pass for balanced."""
    own = [(name, column) for name, columns in metric.covariates.items() for column in columns]
    if not (own and metric.trigger and metric.trigger.scope):
        return Review()
    among = len(own) * len(units.experiment.metrics) * (len(units.labels) - 1)
    questions = [
        Question(
            "history_imbalance",
            metric.name,
            f"triggered units' {name!r}",
            Recipe((column.given(TRIGGERED), TRIGGERED), counted=TRIGGERED, watches_tail=False),
            among,
        )
        for name, column in own
    ]
    summaries = summarise(units.table, [one.recipe for one in questions])
    answers = (check for one in questions for check in one.answer(units, summaries[one.recipe]))
    failed = [check for check in answers if not check.passed]
    advice = "If treatment can move that column, remove it from `covariates`."
    return Review(
        failed, failure(failed, advice, "invalid" if metric.name in units.experiment.deciding else "warning")
    )


def _columns(units: Units, metric: MetricPlan) -> list[str]:
    """The user's own columns that the metric is adjusted by."""
    by = [metric.stratified.by] if metric.stratified else []
    return list(filter(units.plan.assignments.table.lookup, dict.fromkeys([*metric.covariates, *by])))


def _explains_itself(units: Units, metric: MetricPlan, named: list[str], summary: Summary) -> bool:
    log = units.plan.assignments
    read = next((measure.columns for measure in log.measures if measure.name == metric.name), None)
    return bool(named) and (
        bool(read and read <= set(map(log.table.lookup, named))) or balance.leaves_nothing(summary.fit)
    )


def _imbalances(units: Units, metric: MetricPlan, summary: Summary, among: int) -> list[Check]:
    """A z test from the sums at hand picks the suspects. Only those are worth a query for the full test."""
    for arm in range(1, len(units.labels)):
        slopes, levels = balance.prediction(summary.fit, arm)
        if abs(balance.score(summary.fit, arm, slopes, levels)) > normal_bound(CHECK_ALPHA / among):
            by_cell = [
                linear(slopes[slot], summary.slots.columns[COVARIATES], levels[slot])
                for slot in summary.fit.slots[0]
            ]
            recipe = Recipe((choice(summary.recipe.cell(units.table), range(len(by_cell)), by_cell), ONE))
            question = Question(
                "history_imbalance", metric.name, "what this metric's covariates predict", recipe, among
            )
            checks = question.answer(units, summary_of(units.table, recipe))
            if not all(check.passed for check in checks):
                return checks
    return []


def _causes(units: Units, metric: MetricPlan, named: list[str]) -> str:
    causes = ["the randomisation is broken", "an earlier test used the same split"]
    if metric.outcome.has_history and units.plan.assignments.clock:
        causes.append("treatment begins before the assignment is logged, which `lead` settles")
    if named:
        causes.append(f"treatment moved one of {listing(named)}, which must then go")
    return (
        f"Either {', or '.join(causes)}. Until you know which, neither `adjusted` nor `raw` can be trusted."
    )
