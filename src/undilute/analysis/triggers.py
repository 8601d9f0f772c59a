"""Coverage, the checks that a trigger must pass, and what the headline falls back to when one fails."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from undilute.analysis import checks
from undilute.analysis.checks import Question
from undilute.analysis.methods import PAPER_ROWS, TriggerUse, row_names
from undilute.analysis.metrics import Setup
from undilute.analysis.prepared import Prepared
from undilute.analysis.summary import Summariser
from undilute.records import Check, Coverage, Finding
from undilute.sql import recipes
from undilute.sql.outcome import ONE, TRIGGERED, Column, Triggering, total
from undilute.sql.recipes import Recipe, Scope
from undilute.sql.tallies import LIVE, Part
from undilute.sql.units import UNITS

_NO_TRIGGER = "The headline does not use the trigger."
_USER_SCOPE = "The headline falls back to user scope."
_NEARLY_ALL = 0.8
_FEWEST_TRIGGERED = 2  # in each arm; with fewer, the noise of triggered units cannot be estimated


@dataclass
class Review:
    uses: dict[str, TriggerUse]
    coverage: Coverage | None = None
    checks: list[Check] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def review(summariser: Summariser, setups: list[Setup]) -> Review:
    prepared = summariser.prepared
    columns = prepared.plan.triggering
    if columns is None:
        return Review({setup.name: TriggerUse() for setup in setups})
    triggered, sessions, fired = _counts(summariser, columns)
    result = Review({setup.name: TriggerUse() for setup in setups})
    setups = [setup for setup in setups if setup.spec.uses_trigger]
    shared = _review_trigger(summariser, columns, triggered, result)
    if shared:
        result.uses |= {setup.name: shared for setup in setups}
    elif setups:
        _review_metrics(summariser, _with_enough(summariser, setups, columns, result), columns, result)
        _weigh_complements(summariser, setups, result)
    firing = prepared.plan.firing
    result.coverage = Coverage(
        prepared.plan.scope,
        float(triggered.sum() / prepared.units.sum()),
        float(fired / sessions) if sessions and firing and not firing.one_row else None,
        {name: use.scope for name, use in result.uses.items()},
    )
    return result


def _weigh_complements(summariser: Summariser, setups: list[Setup], result: Review) -> None:
    pairs = [recipes.outside_share(one.outcome, result.uses[one.name].scope or "user") for one in setups]
    sums = ", ".join(f"SUM({column.sql})" for pair in pairs for column in pair)
    totals = summariser.fetch(f"SELECT {sums} FROM {UNITS}", "each complement's weight").reshape(-1, 2)
    for setup, (own, whole) in zip(setups, totals, strict=True):
        if own and math.isfinite(own / whole):
            result.uses[setup.name] = replace(result.uses[setup.name], outside_weight=float(own / whole))


def _counts(summariser: Summariser, columns: Triggering) -> tuple[np.ndarray, float, float]:
    sums = f"SUM(triggered), SUM({total(columns.sessions, LIVE)}), SUM({columns.fired})"
    rows = summariser.fetch(f"SELECT __arm, {sums} FROM {UNITS} GROUP BY __arm", "coverage")
    triggered = np.bincount(rows[:, 0].astype(int), rows[:, 1], len(summariser.prepared.units))
    return triggered, rows[:, 2].sum(), rows[:, 3].sum()


def _without_trigger(columns: Triggering, reason: str, *, treatment_only: bool = False) -> TriggerUse:
    rows = PAPER_ROWS[1:] if treatment_only else PAPER_ROWS
    return TriggerUse(columns, None, treatment_only, dict.fromkeys(rows, reason))


def _review_trigger(
    summariser: Summariser, columns: Triggering, triggered: np.ndarray, result: Review
) -> TriggerUse | None:
    """What every metric must do instead, if the trigger itself cannot be used."""
    units, alpha = summariser.prepared.units, summariser.prepared.experiment.analysis.alpha
    if not triggered.any() or _always_fires(summariser.prepared, columns, triggered.sum() / units.sum()):
        how = "always" if triggered.any() else "never"
        message = (
            f"The trigger {how} fires, so it tells no part of the data from another. "
            f"{_NO_TRIGGER} Check `when`."
        )
        result.findings.append(Finding(f"trigger_{how}_fires", "warning", None, message))
        return _without_trigger(columns, f"The trigger {how} fires.")
    question = Question(
        "trigger_imbalance", None, "the share of units that trigger", Recipe((TRIGGERED, ONE))
    )
    found = checks.answer(question, summariser.summarise([question.method])[0], alpha)
    result.checks += found
    if not triggered[0] and (triggered[1:] == units[1:]).all():  # no noise, so no test, and no doubt either
        for check in found:
            check.passed = False
    if triggered[0]:
        cause = f"Treatment affects who triggers, or control logs it differently. {_NO_TRIGGER}"
    else:
        cause = (
            f"It is logged in treatment only. {_NO_TRIGGER} `triggered` is the overall effect divided by "
            "treatment's trigger rate, which assumes no effect on the others. Log where control would have "
            "triggered too."
        )
    if finding := checks.failure(found, cause):
        result.findings.append(finding)
        return _without_trigger(
            columns, "The arms trigger at different rates.", treatment_only=not triggered[0]
        )
    if triggered[units > 0].min() < _FEWEST_TRIGGERED:
        message = (
            f"An arm has only {triggered[units > 0].min():.0f} triggered units. {_NO_TRIGGER} Wait for more."
        )
        result.findings.append(Finding("few_triggered", "warning", None, message))
        return _without_trigger(columns, "An arm has too few triggered units.")
    return None


def _always_fires(prepared: Prepared, columns: Triggering, share: float) -> bool:
    """In every row of its source. A log of exposures is like that, but leaves out the units that tell."""
    spec = prepared.experiment
    elsewhere = spec.trigger and any(metric.events != spec.trigger.events for metric in spec.metrics.values())
    if elsewhere and share < _NEARLY_ALL:
        return False
    quiet = f"{total(columns.sessions, LIVE)} > {columns.fired}"
    return not prepared.engine.fetch(f"SELECT 1 FROM {UNITS} WHERE {quiet} LIMIT 1")


def _with_enough(
    summariser: Summariser, setups: list[Setup], columns: Triggering, result: Review
) -> list[Setup]:
    """The metrics whose noise the triggered units can show. The others do without the trigger."""
    sums = [
        f"SUM({column.sql})"
        for setup in setups
        for column in (
            recipes.informative(setup.outcome),
            Column.of(f"{setup.outcome.value()[0].sql} <> 0").given(True),
        )
    ]
    counts = summariser.fetch(
        f"SELECT {', '.join(sums)} FROM {UNITS} GROUP BY __arm", "triggered units by metric"
    )
    for setup, counted, nonzero in zip(setups, counts[:, ::2].min(0), counts[:, 1::2].sum(0), strict=True):
        if counted < _FEWEST_TRIGGERED or not nonzero:
            message = f"Too few triggered units have a value for this metric. {_NO_TRIGGER} Wait for more."
            result.findings.append(Finding("few_triggered", "info", setup.name, message))
            result.uses[setup.name] = _without_trigger(columns, "Too few triggered units have a value.")
    return [setup for setup in setups if not result.uses[setup.name].refused]


def _review_metrics(summariser: Summariser, setups: list[Setup], columns: Triggering, result: Review) -> None:
    analysis, scope = summariser.prepared.experiment.analysis, summariser.prepared.plan.scope
    asked = {setup.name: _questions(setup, columns, scope, analysis.methods) for setup in setups}
    summaries = summariser.by_metric(
        {name: [one.method for one in own.values()] for name, own in asked.items()}
    )
    for name, questions in asked.items():
        found = {
            key: checks.answer(question, summary, analysis.alpha)
            for (key, question), summary in zip(questions.items(), summaries[name], strict=True)
        }
        result.checks += [check for answers in found.values() for check in answers]
        failed = {key for key, answers in found.items() if not all(check.passed for check in answers)}
        result.uses[name] = use = _fall_back(columns, scope, failed)
        then = (
            _NO_TRIGGER
            if use.scope is None
            else _USER_SCOPE
            if use.scope != scope
            else "The headline allows for that."
        )
        result.findings += filter(
            None, (checks.failure(found[key], f"{_CAUSES[key]} {then}") for key in found)
        )


_CAUSES = {
    "before": "The feature seems to act before the trigger is logged; log it earlier.",
    "later": "The effect carries over to later sessions.",
    "rate": "Treatment changes how often units trigger again.",
    "denominator": "Treatment changes how much units do after they trigger.",
}


def _questions(setup: Setup, columns: Triggering, scope: Scope, methods: list[str]) -> dict[str, Question]:
    outcome, known = setup.outcome, setup.known(setup.outcome)
    asked = {
        "before": (
            "effect_outside_trigger",
            "this metric before any trigger",
            recipes.leak(outcome, known, "user"),
        )
    }
    if scope == "session" and Part.LATER in outcome.top:
        compares = "this metric in untriggered sessions after the first trigger"
        asked["later"] = "effect_outside_trigger", compares, recipes.leak(outcome, known, "session")
    if scope == "session" or "model6" in row_names(setup, TriggerUse(columns), methods):
        compares = "the triggered share of triggered units' activity"
        asked["rate"] = "trigger_imbalance", compares, recipes.rate(outcome, known, columns, scope)
    if outcome.rows and (scope == "session" or outcome.has_denominator):
        compares = "triggered units' " + ("denominator" if outcome.has_denominator else "number of sessions")
        asked["denominator"] = "denominator_moved", compares, recipes.denominator(outcome, known, columns)
    return {
        key: Question(code, setup.name, compares, recipe) for key, (code, compares, recipe) in asked.items()
    }


def _fall_back(columns: Triggering, scope: Scope, failed: set[str]) -> TriggerUse:
    if "before" in failed:
        return _without_trigger(columns, "The arms differ outside the triggered part.")
    if scope == "session" and failed:
        return TriggerUse(
            columns, "user", refused=dict.fromkeys(PAPER_ROWS[1:], "A check of session scope failed.")
        )
    refused = (
        dict.fromkeys(("model6", "model7"), "Treatment moved TR, which this row adjusts for.")
        if "rate" in failed
        else {}
    )
    if "denominator" in failed:
        refused |= dict.fromkeys(
            ("diluted", "model7"), "Treatment moved the denominator, which this row takes as fixed."
        )
    return TriggerUse(columns, scope, refused=refused)
