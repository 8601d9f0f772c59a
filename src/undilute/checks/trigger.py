"""The checks that a trigger must pass, and what each metric falls back to when one fails."""

import math
from dataclasses import replace

import numpy as np

from undilute.checks import denominators
from undilute.checks.questions import Question, Review, failure, spelled_p
from undilute.columns import ONE, TRIGGERED, total
from undilute.estimation.effects import Estimated
from undilute.estimation.summary import summarise, summary_of
from undilute.methods.metric import Assumption, MetricPlan, TriggerUse
from undilute.methods.recipe import Recipe, plain
from undilute.methods.registry import OUTSIDE, methods_of
from undilute.metrics.windows import Part
from undilute.records import Check, Coverage, Finding, Severity
from undilute.stats.distributions import normal_bound, two_sided_p
from undilute.stats.moments import Array
from undilute.units.building import Units
from undilute.units.table import Sessions
lazy from undilute.methods import trigger
lazy from undilute.methods.trigger import Split, among_triggered

_IMBALANCE, _LEAK = "trigger_imbalance", "effect_outside_trigger"
_NO_TRIGGER = "The headline does not use the trigger."
_NEARLY_ALL = 0.8
_FEWEST_TRIGGERED = 2  # in each arm; with fewer, the noise of triggered units cannot be estimated
_UNEQUAL_RATES = 0.01
_CAUSES = {
    "before": "The feature seems to act before the trigger is logged; log it earlier.",
    "later": "The effect carries over to later sessions.",
    "rate": "Treatment changes how often units trigger again.",
    "denominator": "Treatment changes how much units do after they trigger.",
}


def review(
    units: Units, metrics: list[MetricPlan], found: Review
) -> tuple[list[MetricPlan], Coverage | None]:
    """The same metrics, each knowing how far it may rely on the trigger."""
    table, sessions = units.table, units.table.schema.sessions
    if sessions is None:
        return metrics, None
    keys, sums = table.totals(
        [TRIGGERED, total(sessions.by_part.values()), sessions.fired], [table.schema.arm]
    )
    triggered, (_, every, fired) = np.bincount(keys[:, 0], sums[:, 0], len(table.units)), sums.sum(0)
    shared = _review_trigger(units, sessions, triggered, fired == every, found)
    using = [
        replace(one, trigger=shared or TriggerUse(sessions, units.plan.scope))
        for one in metrics
        if one.spec.uses_trigger
    ]
    if using and not shared:
        using = _weighed(units, _checked(units, _with_enough(units, using, found), found))
    by_name = {one.name: one for one in (*metrics, *using)}
    return list(by_name.values()), Coverage(
        units.plan.scope,
        float(triggered.sum() / table.units.sum()),
        float(fired / every) if every and not units.plan.fires_in_one_row else None,
        {name: one.trigger.scope if one.trigger else None for name, one in by_name.items()},
    )


def _dropped(sessions: Sessions, reason: str) -> TriggerUse:
    return TriggerUse(sessions, None, {"comparable": reason})


def _few_triggered(cause: str, severity: Severity, metric: str | None = None) -> Finding:
    return Finding("few_triggered", severity, metric, f"{cause} {_NO_TRIGGER} Wait for more.")


def _review_trigger(
    units: Units, sessions: Sessions, triggered: Array, in_every_row: bool, found: Review
) -> TriggerUse | None:
    """What every metric must do instead, if the trigger itself cannot be used."""
    sizes, spec = units.table.units, units.experiment
    # A log of exposures fires in every row, but leaves out the units that tell.
    elsewhere = spec.trigger and any(one.sources - {spec.trigger.events} for one in spec.metrics.values())
    if not triggered.any() or (
        in_every_row and not (elsewhere and triggered.sum() < _NEARLY_ALL * sizes.sum())
    ):
        how, code = (
            ("always", "trigger_always_fires") if triggered.any() else ("never", "trigger_never_fires")
        )
        message = (
            f"The trigger {how} fires, so it tells no part of the data from another. {_NO_TRIGGER} Check "
            "`when`."
        )
        found.findings.append(Finding(code, "warning", None, message))
        return _dropped(sessions, f"The trigger {how} fires.")
    question = Question(_IMBALANCE, None, "the share of units that trigger", Recipe((TRIGGERED, ONE)))
    checks = question.answer(units, summary_of(units.table, question.recipe))
    if not triggered[0] and (triggered[1:] == sizes[1:]).all():  # no noise, so no test, and no doubt either
        checks = [replace(check, passed=check.effect is None) for check in checks]
    cause = f"Treatment affects who triggers, or control logs it differently. {_NO_TRIGGER}"
    if not triggered[0]:
        cause = (
            f"It is logged in treatment only. {_NO_TRIGGER} `triggered` is the overall effect divided by "
            "treatment's trigger rate, which assumes no effect on the others. Log where control would have "
            "triggered too."
        )
    found.add(Review(checks, failed := failure(checks, cause)))
    if failed:
        broken: Assumption = "comparable" if triggered[0] else "contained"
        return TriggerUse(sessions, None, {broken: "The arms trigger at different rates."}, not triggered[0])
    if (fewest := triggered[sizes > 0].min()) < _FEWEST_TRIGGERED:
        found.findings.append(_few_triggered(f"An arm has only {fewest:.0f} triggered units.", "warning"))
        return _dropped(sessions, "An arm has too few triggered units.")
    return None


def _with_enough(units: Units, metrics: list[MetricPlan], found: Review) -> list[MetricPlan]:
    """A metric whose noise the triggered units cannot show does without the trigger."""
    pairs = [
        (Split.of(one).informative, one.outcome.value()[0].differs(0).given(TRIGGERED)) for one in metrics
    ]
    counts = units.table.totals(
        [column for pair in pairs for column in pair], [units.table.schema.arm]
    ).values
    kept = []
    for metric, counted, nonzero in zip(metrics, counts[:, ::2].min(0), counts[:, 1::2].sum(0), strict=True):
        if metric.trigger and (counted < _FEWEST_TRIGGERED or not nonzero):
            found.findings.append(
                _few_triggered("Too few triggered units have a value for this metric.", "info", metric.name)
            )
            metric = replace(
                metric, trigger=_dropped(metric.trigger.sessions, "Too few triggered units have a value.")
            )
        kept.append(metric)
    return kept


def _checked(units: Units, metrics: list[MetricPlan], found: Review) -> list[MetricPlan]:
    asked = [
        _questions(one) if len(units.labels) > 1 and one.trigger and one.trigger.scope else {}
        for one in metrics
    ]
    summaries, kept = summarise(units.table, [one.recipe for own in asked for one in own.values()]), []
    for metric, questions in zip(metrics, asked, strict=True):
        assert metric.trigger is not None
        answers = {key: one.answer(units, summaries[one.recipe]) for key, one in questions.items()}
        use = _fall_back(
            metric.trigger, {key for key, own in answers.items() if not all(one.passed for one in own)}
        )
        then = (
            "The headline allows for that."
            if use.scope == units.plan.scope
            else "The headline falls back to user scope."
        )
        for key, checks in answers.items():
            found.add(Review(checks, failure(checks, f"{_CAUSES[key]} {then if use.scope else _NO_TRIGGER}")))
        kept.append(replace(metric, trigger=use))
    return kept


def _questions(metric: MetricPlan) -> dict[str, Question]:
    split, outcome, name = Split.of(metric), metric.outcome, metric.name
    before = plain(outcome, (TRIGGERED, *metric.known), (Part.BEFORE,))
    asked = {"before": Question(_LEAK, name, "this metric before any trigger", before)}
    if Part.LATER in outcome.parts:
        # A leak would be in triggered units' later sessions. Over all units it is as diluted as the effect.
        later = among_triggered(outcome.kind.pooled(outcome.totals((Part.LATER,))), split)
        asked["later"] = Question(
            _LEAK, name, "this metric in untriggered sessions after the first trigger", later
        )
    if split.scope == "session" or any("rate" in method.assumes for method in methods_of(metric)):
        compares = "the triggered share of triggered units' activity"
        asked["rate"] = Question(_IMBALANCE, name, compares, among_triggered((split.rate, ONE), split))
    if outcome.has_rows and (split.scope == "session" or outcome.kind.has_size):
        asked["denominator"] = denominators.after_trigger(split)
    return asked


def _fall_back(use: TriggerUse, failed: set[str]) -> TriggerUse:
    if "before" in failed:
        return _dropped(use.sessions, "The arms differ outside the triggered part.")
    if use.scope == "session" and failed:
        return TriggerUse(use.sessions, "user", {"contained": "A check of session scope failed."})
    reasons: dict[Assumption, str] = {
        "rate": "Treatment moved TR, which this row adjusts for.",
        "denominator": "Treatment moved the denominator, which this row takes as fixed.",
    }
    return replace(use, broken=use.broken | {key: reason for key, reason in reasons.items() if key in failed})


def _weighed(units: Units, metrics: list[MetricPlan]) -> list[MetricPlan]:
    columns = [column for one in metrics for column in trigger.outside_weight(Split.of(one))]
    weights = [
        own / whole if own else 0.0
        for own, whole in units.table.totals(columns).values.reshape(-1, 2).tolist()
    ]
    return [
        replace(one, trigger=replace(one.trigger, outside_weight=weight))
        if one.trigger and math.isfinite(weight)
        else one
        for one, weight in zip(metrics, weights, strict=True)
    ]


def doubt(metric: MetricPlan, headline: Estimated, rows: list[Estimated], checks: list[Check]) -> str | None:
    """Why a verdict should do without the trigger, though the headline may keep it.

    These checks have only the plain comparison's power, so a hint is all the warning that there will be.
    """
    then = f"so {metric.name} is judged without the trigger."
    for row in rows if headline.rests_on_trigger else ():
        if row.method is OUTSIDE and row.arm == headline.arm and row.estimate:
            score = metric.spec.sign * row.estimate.score()[0]
            if score < -normal_bound(metric.analysis.alpha):
                return f"It looks worse outside the trigger ({spelled_p(two_sided_p(score))}), {then}"
    for check in checks if headline.rests_on_trigger else ():
        is_rate = (check.code, check.metric, check.variant) == (_IMBALANCE, None, headline.effect.variant)
        if is_rate and check.p is not None and check.p < _UNEQUAL_RATES:
            return f"The arms may trigger at different rates ({spelled_p(check.p)}), {then}"
    return None
