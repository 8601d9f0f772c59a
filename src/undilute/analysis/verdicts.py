"""Do we ship? One decision and one sentence for each variant."""

import numpy as np

from undilute import spelling
from undilute.analysis.looks import Look
from undilute.checks.questions import Key
from undilute.estimation.effects import Estimated
from undilute.estimation.fields import interval
from undilute.methods.registry import OUTSIDE
from undilute.records import Effect, Finding, Guardrail, Verdict
from undilute.spec.models import Experiment, Metric
from undilute.stats.inference import Estimate
from undilute.stats.moments import Array
from undilute.stats.multiple import benjamini_hochberg, holm
from undilute.stats.sequential import Bound
lazy from undilute.stats.quantiles import QuantileEstimate

Instead = dict[Key, tuple[Estimated, str]]  # a row that assumes less than the headline, and why it decides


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


def decide(
    experiment: Experiment, rows: list[Estimated], blocked: dict[Key, str], instead: Instead, look: Look
) -> tuple[list[Verdict], list[Guardrail]]:
    judged = {row.key: row for row in rows if row.effect.headline}
    judged |= {key: row for key, (row, _) in instead.items()}
    guardrails = [
        _guardrail(experiment.metrics[metric], row, None if row.key in blocked else look.deciding(metric))
        for (metric, _), row in judged.items()
        if experiment.metrics[metric].guardrail is not None
    ]
    primary = [row for row in judged.values() if row.effect.metric == experiment.primary]
    known = {row.key: p for row in primary if (p := _deciding_p(row, look)) is not None}
    p_values, verdicts = dict(zip(known, holm(list(known.values())), strict=True)), []
    for row in primary:
        keys = [(name, row.effect.variant) for name in experiment.deciding]
        own = {one.metric: one.passed for one in guardrails if one.variant == row.effect.variant}
        metric = experiment.metrics[row.effect.metric]
        size = _size(row.effect, shares=metric.is_share)
        found = verdict(row.effect, metric.sign, p_values.get(row.key), look, size, own, blocked.get(row.key))
        notes = [blocked[key] for key in keys if key in blocked and key != row.key]
        notes += [instead[key][1] for key in keys if key in instead]
        if row.key not in instead and row.rests_on_trigger:
            notes.append(_assumption(row.effect, rows, metric.sign, ships=found.decision == "ship"))
        verdicts.append(Verdict(found.variant, found.decision, " ".join([found.reason, *notes])))
    return verdicts, guardrails


def _assumption(headline: Effect, rows: list[Estimated], sign: int, *, ships: bool) -> str:
    """What the trigger takes for granted, and how wrong that would have to be."""
    assumes = "This assumes no effect outside the trigger, where the feature does not fire"
    key = headline.metric, headline.variant
    outside = next((row.effect for row in rows if row.key == key and row.method is OUTSIDE), None)
    if not ships or outside is None:
        return f"{assumes}."
    if headline.lift is not None and outside.lift_ci:
        gain, ends, spelled = headline.lift, outside.lift_ci, "{:.2%}"
    else:
        gain, ends, spelled = headline.effect or 0.0, outside.ci or (0.0, 0.0), "{:.3g}"
    worst = max(-sign * end for end in ends)
    allowed = f"allows a loss of up to {spelled.format(worst)}" if worst > 0 else "shows none"
    cancels = f"a loss of {spelled.format(abs(gain))} would cancel the gain"
    return f"{assumes}. If it can act there too, {cancels}, and the data {allowed}."


def _deciding_p(row: Estimated, look: Look) -> float | None:
    bound = look.deciding(row.effect.metric)
    return None if bound is None or row.effect.score is None else bound.p(row.effect.score, row.units)


def _guardrail(metric: Metric, row: Estimated, bound: Bound | None) -> Guardrail:
    """One-sided tests of the lift against its margin."""
    found = Guardrail(*row.key, metric.guardrail or 0.0, row.effect.lift, None, None)
    if row.test and bound:
        score = bound.one_sided.score(np.array([row.units]))
        clear = _past_margin(row.test, found.margin, score) * metric.sign
        found.passed = True if (clear > 0).all() else False if (clear < 0).all() else None
        found.lift_ci = interval(row.test.intervals(score)[1][0])
    return found


def _past_margin(estimate: Estimate | QuantileEstimate, margin: float, score: Array) -> Array:
    """Numbers whose signs show which side of the margin the lift may be on."""
    [effects], [lifts] = estimate.intervals(score)
    if not np.isnan(lifts).any():
        return np.asarray(lifts - margin)
    if isinstance(estimate, QuantileEstimate):
        return np.asarray(effects - margin * np.abs(estimate.values[0]))
    # The lift is unbounded, so set each end of the effect's interval against each of control's.
    base, arms = estimate.comparison.base, (estimate.comparison.control, estimate.comparison.variant)
    noise = score * np.sqrt(np.maximum(estimate.fit.covariance(base, base), 0.0))
    if np.isnan(estimate.se[0]) and all(arm.value[0] in (0, 1) for arm in arms):
        # Each arm is all yes or all no, and Wilson's interval says how many exceptions it could hide.
        noise = score**2 / (min(estimate.counted(0), estimate.counted(estimate.arm)) + score**2)
        effects = estimate.effect + noise * [-1, 1]
    return np.asarray(effects[:, None] - margin * np.maximum(base.value + noise * [-1, 1], 0.0))


def verdict(
    effect: Effect,
    sign: int,
    p: float | None,
    look: Look,
    size: str,
    guardrails: dict[str, bool | None],
    blocked: str | None = None,
) -> Verdict:
    """`blocked` says why the metric cannot decide, and `size` how large its effect is."""
    significant = p is not None and p < look.alpha and not blocked
    better = sign * (effect.effect or 0) > 0
    failed = [name for name, passed in guardrails.items() if passed is False]
    unproven = [name for name, passed in guardrails.items() if passed is None]
    moved = f"{effect.metric} is {'better' if better else 'worse'} ({size})"
    decision = look.undecided
    if significant and not better:
        decision, reason = "do_not_ship", f"{moved}."
    elif failed:
        decision, reason = "do_not_ship", f"The guardrail on {' and '.join(failed)} is broken."
    elif blocked:
        reason = blocked
    elif effect.p is None:
        reason = f"{effect.metric} cannot be tested: {effect.unavailable}"
    elif look.peeking:
        reason = f"A look before the end cannot show a win ({size} so far)."
    elif not significant:
        corrected = ", once all variants are allowed for" if effect.p < look.alpha else ""
        reason = f"No change in {effect.metric} can be told from noise{corrected} ({size})."
    elif unproven:
        reason = f"{moved}, but the guardrail on {' and '.join(unproven)} is not shown to hold."
    else:
        decision, reason = "ship", f"{moved}{', and every guardrail holds' if guardrails else ''}."
    if look.waiting and decision == "keep_running":
        reason = f"{look.waiting} {reason}"
    elif look.waiting:
        reason += f" {look.waiting}"
    elif not look.has_end:
        reason += " No end is declared, so this look counts as final."
    return Verdict(effect.variant, decision, reason)


def _size(effect: Effect, *, shares: bool) -> str:
    moved = "from {} to {}".format(
        *spelling.values(effect.control_value, effect.variant_value, shares=shares)
    )
    if effect.lift is not None and effect.lift_ci:
        return f"{moved}: {effect.lift:+.2%}, between {effect.lift_ci[0]:+.2%} and {effect.lift_ci[1]:+.2%}"
    between = f", between {effect.ci[0]:+.3g} and {effect.ci[1]:+.3g}" if effect.ci else ""
    return f"{moved}: {effect.effect or 0:+.3g}{between}"
