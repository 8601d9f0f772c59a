"""Do we ship? One decision and one sentence for each variant."""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from undilute.analysis.checks import spelled_p
from undilute.analysis.effects import Row
from undilute.records import Check, Decision, Effect, Finding, Verdict
from undilute.spec.models import Experiment
from undilute.stats.inference import Estimate
from undilute.stats.moments import Array
from undilute.stats.multiple import benjamini_hochberg, holm
from undilute.stats.sequential import Bound


@dataclass(frozen=True)
class Look:
    """When the data is looked at, and so what may be concluded."""

    alpha: float
    sequential: bool = False
    planned_units: int | None = None
    before_end: bool = False
    units: float = 0

    @property
    def bound(self) -> Bound:
        """For the intervals that are shown."""
        return Bound(self.alpha, self.planned_units if self.sequential else None)

    @property
    def peeking(self) -> bool:
        """An early look with intervals that are right only once."""
        return self.before_end and not self.sequential

    @property
    def undecided(self) -> Decision:
        return "keep_running" if self.before_end else "inconclusive"


def correct(effects: list[Effect], primary: str | None) -> None:
    """Holm across the variants of the primary metric; Benjamini–Hochberg across every other headline."""
    tested = [effect for effect in effects if effect.headline and effect.p is not None]
    deciding = [effect for effect in tested if effect.metric == primary and effect.segment is None]
    others = [effect for effect in tested if effect.metric != primary or effect.segment is not None]
    for family, correction in ((deciding, holm), (others, benjamini_hochberg)):
        for effect, p in zip(family, correction([effect.p or 0.0 for effect in family]), strict=True):
            effect.p_adjusted = p


def invalidated(variants: list[str], findings: list[Finding]) -> list[Verdict]:
    codes = dict.fromkeys(finding.code for finding in findings if finding.severity == "invalid")
    reason = f"The data cannot be trusted until {' and '.join(codes)} is explained."
    return [Verdict(variant, "invalid", reason) for variant in variants if codes]


def leaking_guardrails(experiment: Experiment, checks: list[Check]) -> dict[tuple[str, str], Finding]:
    """By metric and variant. A guardrail is there for unexpected harm, so a hint of it is enough."""
    found = {}
    for check in checks:
        metric = experiment.metrics.get(check.metric or "")
        if check.code != "effect_outside_trigger" or metric is None or metric.guardrail is None:
            continue
        worse = metric.sign * (check.effect or 0) < 0
        if check.passed and worse and check.p is not None and check.p < experiment.analysis.alpha:
            message = (
                f"{check.variant} looks worse in {check.compares} ({spelled_p(check.p)}), so its guardrail "
                "is judged on `raw`. If the feature can act outside the trigger, give the metric "
                "`trigger = false`."
            )
            found[check.metric or "", check.variant] = Finding(check.code, "warning", check.metric, message)
    return found


def decide(
    experiment: Experiment,
    rows: list[Row],
    blocked: set[tuple[str, str]],
    leaking: Container[tuple[str, str]],
    look: Look,
) -> list[Verdict]:
    """`blocked` pairs a metric with a variant that chose its units; `leaking`, with one to judge on `raw`."""
    primary = [row for row in rows if row.effect.headline and row.effect.metric == experiment.primary]
    guarding = {}
    for row in rows:
        key = row.effect.metric, row.effect.variant
        judged = row.effect.method == "raw" if key in leaking else row.effect.headline
        if judged and experiment.metrics[row.effect.metric].guardrail is not None:
            guarding[key] = row
    p_values = [row.effect.p_adjusted for row in primary]
    if look.peeking:
        p_values = list(holm([_anytime_p(row, look) for row in primary]))
    verdicts = []
    for row, p in zip(primary, p_values, strict=True):
        guardrails = {
            metric: None if (metric, variant) in blocked else _guardrail(experiment, other, look)
            for (metric, variant), other in guarding.items()
            if variant == row.effect.variant
        }
        sign = experiment.metrics[row.effect.metric].sign
        moved = (row.effect.metric, row.effect.variant) in blocked
        verdicts.append(verdict(row.effect, sign, p, look, guardrails, blocked=moved))
    return verdicts


def _anytime_p(row: Row, look: Look) -> float:
    if row.estimate is None or row.effect.p is None or look.planned_units is None:
        return 1.0
    return Bound(look.alpha, look.planned_units).p(row.estimate.score()[0], look.units)


def _guardrail(experiment: Experiment, row: Row, look: Look) -> bool | None:
    """One-sided tests of the lift against its margin: True if better, False if worse, else None."""
    metric, anytime = experiment.metrics[row.effect.metric], look.sequential or look.peeking
    if row.estimate is None or metric.guardrail is None or (anytime and look.planned_units is None):
        return None
    bound = Bound(look.alpha, look.planned_units) if anytime else Bound(2 * look.alpha)
    clear = _past_margin(row.estimate, metric.guardrail, bound.score(np.array([look.units]))) * metric.sign
    return True if (clear > 0).all() else False if (clear < 0).all() else None


def _past_margin(estimate: Estimate, margin: float, score: Array) -> Array:
    """Numbers whose signs show which side of the margin the lift may be on."""
    [effects], [lifts] = estimate.intervals(score)
    if not np.isnan(lifts).any():
        return np.asarray(lifts - margin)
    # The lift is unbounded, so set each end of the effect's interval against each of control's.
    base, arms = estimate.comparison.base, (estimate.comparison.control, estimate.comparison.variant)
    noise = score * np.sqrt(np.maximum(estimate.fit.covariance(base, base), 0.0))
    if np.isnan(estimate.se[0]) and all(arm.value[0] in (0, 1) for arm in arms):
        # Each arm is all yes or all no, and Wilson's interval says how many exceptions it could hide.
        noise = score**2 / (min(estimate.counted(0), estimate.counted(estimate.arm)) + score**2)
        effects = estimate.effect + noise * [-1, 1]
    return np.asarray(effects[:, None] - margin * np.maximum(base.value + noise * [-1, 1], 0.0))


def strict_guardrails(experiment: Experiment) -> list[Finding]:
    return [
        Finding(
            "guardrail_needs_a_gain",
            "warning",
            name,
            f"A guardrail of {metric.guardrail:+.2%} fails unless this metric improves, since "
            f'{metric.better} is better. To allow a loss that large, write "{-100 * metric.guardrail:+g}%".',
        )
        for name, metric in experiment.metrics.items()
        if metric.guardrail and metric.sign * metric.guardrail > 0
    ]


def verdict(
    effect: Effect,
    sign: int,
    p: float | None,
    look: Look,
    guardrails: dict[str, bool | None],
    *,
    blocked: bool = False,
) -> Verdict:
    significant = p is not None and p < look.alpha and not blocked
    better = sign * (effect.effect or 0) > 0
    failed = [name for name, passed in guardrails.items() if passed is False]
    unproven = [name for name, passed in guardrails.items() if passed is None]
    moved = f"{effect.metric} is {'better' if better else 'worse'} ({_size(effect)})"
    decision = look.undecided
    if significant and not better:
        decision, reason = "do_not_ship", f"{moved}."
    elif failed:
        decision, reason = "do_not_ship", f"The guardrail on {' and '.join(failed)} is broken."
    elif blocked:
        reason = f"Treatment changed which units {effect.metric} averages, so it cannot decide."
    elif effect.p is None:
        reason = f"{effect.metric} cannot be tested: {effect.unavailable}"
    elif look.peeking:
        reason = (
            "The experiment has not ended, and only `sequential = true` allows a win before it does "
            f"({_size(effect)} so far)."
        )
    elif not significant:
        corrected = ", once all variants are allowed for" if effect.p < look.alpha else ""
        reason = f"No change in {effect.metric} can be told from noise{corrected} ({_size(effect)})."
    elif unproven:
        reason = f"{moved}, but the guardrail on {' and '.join(unproven)} is not shown to hold."
    else:
        decision, reason = "ship", f"{moved}{', and every guardrail holds' if guardrails else ''}."
    return Verdict(effect.variant, decision, reason)


def _size(effect: Effect) -> str:
    if effect.lift is not None and effect.lift_ci:
        return f"{effect.lift:+.2%}, between {effect.lift_ci[0]:+.2%} and {effect.lift_ci[1]:+.2%}"
    between = f", between {effect.ci[0]:+.3g} and {effect.ci[1]:+.3g}" if effect.ci else ""
    return f"{effect.effect or 0:+.3g}{between}"
