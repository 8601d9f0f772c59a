"""A ratio can rise because its denominator fell: fewer small orders make the average order larger."""

from dataclasses import dataclass

from undilute.analysis.metrics import Setup
from undilute.analysis.summary import Summary
from undilute.records import CHECK_ALPHA, Finding
from undilute.stats.distributions import normal_bound
from undilute.stats.estimator import Fit
from undilute.stats.inference import Welch
from undilute.stats.moments import DENOMINATOR, NUMERATOR, divide


@dataclass(frozen=True)
class _Part:
    lift: float
    score: float


def review(setup: Setup, adjusted: Summary) -> tuple[dict[str, str], list[Finding]]:
    """Why the ratio cannot show a win, by variant, and a finding for each that moved its denominator."""
    experiment, labels = adjusted.source.prepared.experiment, adjusted.source.prepared.variants.labels
    # Activity that dips by chance takes both parts down, which must not cost a flat guardrail its pass.
    bound = normal_bound(experiment.analysis.alpha if setup.name == experiment.primary else CHECK_ALPHA)
    blocked, findings = {}, []
    for arm in range(1, len(labels)):
        fit = adjusted.fit.for_arm(arm)
        top, bottom = _part(fit, NUMERATOR, arm), _part(fit, DENOMINATOR, arm)
        if not abs(bottom.score) > bound:
            continue
        parts = f"its numerator's total moved by {top.lift:+.2%} and its denominator's by {bottom.lift:+.2%}"
        holds_up = (
            setup.spec.sign * ((1 + top.lift) - (1 + bottom.lift) * (1 + (setup.spec.guardrail or 0))) > 0
        )
        loses = holds_up and bottom.score < -bound and setup.spec.sign * top.score < -bound
        if loses:
            blocked[labels[arm]] = f"{setup.name} holds up only by losing its denominator: {parts}."
        advice = "Judge the numerator's total instead." if loses else "Read the ratio beside both."
        message = f"Treatment changed what this ratio is taken over. In {labels[arm]}, {parts}. {advice}"
        findings.append(Finding("denominator_moved", "warning" if loses else "info", setup.name, message))
    return blocked, findings


def _part(fit: Fit, column: int, arm: int) -> _Part:
    control = fit.part(column, 0)
    test = Welch(fit, fit.part(column, arm) - control)
    return _Part(float(divide(test.effect, abs(control.value))[0]), float(test.welch_score()[0]))
