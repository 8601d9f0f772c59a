"""Whether adjusting can be trusted: the covariates must be settled before assignment, and equal by arm.

Without the trigger's columns, `adjusted` minus `raw` is the arms' difference in what the covariates and
strata predict. It has mean 0 if the randomisation is sound and treatment moved none of them.
"""

import numpy as np

from undilute.analysis import checks
from undilute.analysis.checks import Question
from undilute.analysis.metrics import Setup
from undilute.analysis.prepared import Prepared
from undilute.analysis.summary import EVERYONE, Summary, cell_keys
from undilute.errors import listing
from undilute.records import CHECK_ALPHA, Check, Finding, Severity
from undilute.sql import summaries
from undilute.sql.outcome import ONE, Column
from undilute.sql.recipes import Recipe
from undilute.stats import balance
from undilute.stats.distributions import normal_bound
from undilute.stats.moments import COVARIATES, Array


def review(setups: list[Setup], untriggered: dict[str, Summary]) -> tuple[list[Check], list[Finding]]:
    """`untriggered` holds each metric's headline without the trigger."""
    adjusting = [setup for setup in setups if setup.known(setup.outcome) or setup.stratified]
    found: list[Check] = []
    findings = []
    for setup in adjusting:
        summary = untriggered[setup.name]
        prepared, deciding = summary.source.prepared, summary.source.prepared.experiment.deciding
        decides = setup.name in deciding
        if _explains_itself(setup, summary):
            findings.append(_own_covariate(setup, "invalid" if decides else "warning"))
            continue
        among = sum((other.name in deciding) == decides for other in adjusting) * (len(prepared.units) - 1)
        answers = _imbalances(setup, summary, among)
        found += answers
        if finding := checks.failure(answers, _consequence(setup, prepared)):
            # Treatment cannot move history, so there the randomisation is in doubt, for every metric.
            finding.severity = "invalid" if decides or not _columns(setup, prepared) else "warning"
            findings.append(finding)
    return found, findings


def _columns(setup: Setup, prepared: Prepared) -> list[str]:
    """The user's own columns that the metric is adjusted by."""
    by = setup.stratified.spec.by if setup.stratified else None
    named = [*setup.covariates, *([by] if by and prepared.bound.assignments.table.lookup(by) else [])]
    return list(dict.fromkeys(named))


def _explains_itself(setup: Setup, summary: Summary) -> bool:
    prepared = summary.source.prepared
    log, named = prepared.bound.assignments, _columns(setup, prepared)
    read = next((measure.columns for measure in log.measures if measure.name == setup.name), None)
    if read and read <= set(map(log.table.lookup, named)):
        return True
    return bool(named) and balance.leaves_nothing(summary.fit)


def _own_covariate(setup: Setup, severity: Severity) -> Finding:
    message = (
        "This metric is among its own covariates or strata, so adjusting removes its effect. Use only "
        "columns that were settled before assignment."
    )
    return Finding("own_covariate", severity, setup.name, message)


def _imbalances(setup: Setup, summary: Summary, among: int) -> list[Check]:
    """A z test from the sums at hand picks the suspects. Only those are worth a query for the full test."""
    prepared = summary.source.prepared
    for arm in range(1, len(prepared.units)):
        slopes, levels = balance.prediction(summary.fit, arm)
        if abs(balance.score(summary.fit, arm, slopes, levels)) > normal_bound(CHECK_ALPHA / among):
            recipe = Recipe((_predicted(summary, slopes, levels), ONE))
            compares = "what this metric's covariates predict"
            question = Question("history_imbalance", setup.name, compares, recipe, among=among)
            [own] = summary.source.summarise([question.method])
            answers = checks.answer(question, own, prepared.experiment.analysis.alpha)
            if not all(check.passed for check in answers):
                return answers
    return []


def _predicted(summary: Summary, slopes: Array, levels: Array) -> Column:
    names = [column.sql for column in summary.slots.columns[COVARIATES]]
    cases = " ".join(
        f"WHEN {cell} THEN {summaries.linear(zip(slopes[slot], names, strict=True), levels[slot])}"
        for cell, slot in enumerate(np.ravel(summary.fit.slots))
    )
    cell = cell_keys(summary.method, EVERYONE, summary.source.prepared.plan.phases.count)[1]
    return Column(f"CASE {cell} {cases} END")


def _consequence(setup: Setup, prepared: Prepared) -> str:
    causes = ["the randomisation is broken", "an earlier test used the same split"]
    if setup.outcome.has_history and prepared.bound.assignments.clock:
        causes.append("treatment begins before the assignment is logged, which `lead` settles")
    if named := _columns(setup, prepared):
        causes.append(f"treatment moved one of {listing(named)}, which must then go")
    return (
        f"Either {', or '.join(causes)}. Until you know which, neither `adjusted` nor `raw` can be trusted."
    )
