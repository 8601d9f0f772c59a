"""Findings about heavy tails and strata."""

import math
from collections.abc import Iterator

import numpy as np

from undilute.checks.questions import spelled_p
from undilute.errors import listing
from undilute.estimation.effects import Estimated
from undilute.estimation.summary import Summary
from undilute.methods.metric import MetricPlan
from undilute.records import CHECK_ALPHA, Finding, Severity
from undilute.stats.distributions import counts_p, normal_bound
from undilute.stats.inference import Estimate
from undilute.stats.moments import DENOMINATOR, NUMERATOR, divide
lazy from undilute.estimation import strata
lazy from undilute.stats.strata import FEWEST_UNITS

_FEW = 10


def heavy_tail(metric: MetricPlan, raw: Summary) -> Iterator[Finding]:
    everyone = raw.fit.everyone.pooled(1)[0, 0]
    deviation = np.array([1.0, -divide(everyone.mean[NUMERATOR], everyone.mean[DENOMINATOR])])
    spread, reach = deviation @ everyone.cross[:2, :2] @ deviation, raw.reach[NUMERATOR]
    if reach <= 1 or raw.fit.evidence.sum() < 20 * _FEW or not 0 < spread < 2 * _FEW * reach**2:
        return
    share = np.sort((raw.extremes(0).columns[:, :2] @ deviation) ** 2)[-_FEW:].sum() / spread
    options = '`cap = 0.999` or `focus = "typical"`' if metric.own_history else "`cap = 0.999`"
    message = (
        f"The {_FEW} largest units hold {share:.0%} of this metric's variance. The intervals allow for that. "
        f"If the feature is not aimed at them, {options} answers a nearby question on far less traffic; "
        "`undilute calibrate` shows how much."
    )
    if share >= 0.5:
        yield Finding("heavy_tail", "info", metric.name, message)


def merged(metric: MetricPlan, summary: Summary) -> Iterator[Finding]:
    sizes, recipe = np.bincount(summary.fit.merged[0]), summary.recipe
    names = [name for slot, name in strata.names(summary).items() if sizes[slot] > 1]
    message = (
        f"Strata with under {FEWEST_UNITS} {'triggered units' if recipe.structural else 'units'} in an arm "
        f"were merged, giving {listing(names)}. Use fewer or wider strata to choose for yourself."
    )
    if recipe.weights:
        message = (
            f"Thin strata were merged, giving {listing(names)}. Within those, `population` has the "
            "experiment's mix and not the platform's. Use wider strata, or more traffic."
        )
    if names:
        yield Finding("strata_merged", "warning" if recipe.weights else "info", metric.name, message)


def drift(metric: MetricPlan, summary: Summary, *, decides: bool) -> Iterator[Finding]:
    assert metric.stratified is not None
    counts = summary.fit.by_phase(summary.fit.moments.count[0])  # arm × phase × stratum
    expected = counts.sum(2, keepdims=True) * divide(counts.sum(0), counts.sum((0, 2))[:, None])
    degrees = np.maximum(counts.any(2).sum(0) - 1, 0) @ np.maximum(counts.any(0).sum(1) - 1, 0)
    if (p := counts_p(counts, expected, int(degrees))) < CHECK_ALPHA:
        message = (
            f"The strata's shares differ between the arms ({spelled_p(p)}). Check the randomisation, "
            f"and that {metric.stratified.by!r} is settled before assignment."
        )
        yield Finding("strata_drift", "invalid" if decides else "warning", metric.name, message)
    if given := summary.recipe.weights:
        units, weights = counts.sum((0, 1)), np.bincount(summary.fit.merged[0], given, counts.shape[2])
        shares = units / units.sum()
        slot = int(np.argmax(np.abs(shares - weights)))
        if (p := counts_p(units, weights * units.sum(), int((units > 0).sum()) - 1)) < CHECK_ALPHA:
            message = (
                f"Stratum {strata.names(summary)[slot]!r} holds {shares[slot]:.2%} of the experiment's units "
                f"but {weights[slot]:.2%} of the weight ({spelled_p(p)}). `population` allows for that; "
                "refresh the weights if they are stale."
            )
            yield Finding("strata_drift", "info", metric.name, message)


def disagreement(headline: Estimated, adjusted: Estimated, by_stratum: Summary | None) -> Finding | None:
    """Did the tail move differently from what the headline stands for?"""
    if not (headline.estimate and adjusted.estimate):
        return None
    pairs = [("The total", adjusted.estimate, "the headline", headline.estimate, False)]
    if (
        by_stratum
        and by_stratum.fitting.strata == "ordered"
        and len(slots := list(strata.names(by_stratum))) > 1
    ):
        tail, rest = (strata.within(by_stratum, headline.arm, some) for some in (slots[-1:], slots[:-1]))
        pairs.insert(0, ("The top stratum", tail, "the others", rest, True))
    for name, one, other_name, other, independent in pairs:
        if _lifts_differ(one, other, independent):
            effect = headline.effect
            message = (
                f"{name} moved by {one.lift[0]:+.1%} in {effect.variant}, and {other_name} by "
                f"{other.lift[0]:+.1%}. `{effect.method}` plays down the largest units; if the "
                "feature is aimed at them, read `adjusted`."
            )
            # A tail that goes further the same way only adds to what the headline shows.
            further = (one.lift[0] - other.lift[0]) * headline.estimate.lift[0] > 0
            severity: Severity = (
                "info" if further and effect.p is not None and effect.p < CHECK_ALPHA else "warning"
            )
            return Finding("tail_disagrees", severity, effect.metric, message)
    return None


def _lifts_differ(one: Estimate, other: Estimate, independent: bool) -> bool:
    """Whether the gap passes the margins that face it. Of two on the same units, the wider holds both."""
    gap = one.lift[0] - other.lift[0]
    bound = np.array([normal_bound(CHECK_ALPHA)])
    margins = [
        abs(estimate.intervals(bound)[0][0, int(upper)] - estimate.effect[0])
        / max(estimate.comparison.base.value[0], 1e-300)
        for estimate, upper in ((one, gap < 0), (other, gap > 0))
    ]
    return bool(abs(gap) > (math.hypot(*margins) if independent else max(margins)))
