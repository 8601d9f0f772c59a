"""What a heavy-tailed metric reports beside its rows: strata, what it used, and warnings of its tail."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from undilute.analysis.checks import spelled_p
from undilute.analysis.effects import Row
from undilute.analysis.methods import headline_of
from undilute.analysis.metrics import Setup
from undilute.analysis.numbers import finite, numbers
from undilute.analysis.summary import Summary
from undilute.errors import listing
from undilute.records import CHECK_ALPHA, Answer, Finding, Frozen, Severity, Stratum
from undilute.spec.load import toml_value
from undilute.spec.models import Experiment
from undilute.stats.distributions import counts_p, normal_bound
from undilute.stats.estimator import Fit
from undilute.stats.inference import Estimate
from undilute.stats.moments import DENOMINATOR, NUMERATOR, Array, divide
from undilute.stats.sequential import Bound
from undilute.stats.strata import FEWEST_UNITS

_FEW = 10


def report(
    setup: Setup, summaries: dict[str, Summary], rows: list[Row], bound: Bound, answer: Answer
) -> set[int]:
    """Also says in which arms the tail speaks against the headline."""
    headline = summaries[headline_of(setup)]
    answer.findings += _concentration(setup, summaries["raw"])
    by_stratum = _by_stratum(setup, summaries)
    if by_stratum:
        answer.strata += _table(setup, by_stratum, headline, bound)
        finest = (
            summaries["population"].fit if setup.stratified and setup.stratified.weights else by_stratum.fit
        )
        answer.findings += merged(setup, finest) + _drift(
            setup, finest, by_stratum.source.prepared.experiment
        )
    if by_stratum or setup.capping:
        answer.frozen.append(_frozen(setup, summaries, by_stratum))
    found = _disagreement(setup, rows, by_stratum) if headline.method.name != "adjusted" else {}
    answer.findings += found.values()
    return {arm for arm, finding in found.items() if finding.severity == "warning"}


def _by_stratum(setup: Setup, summaries: dict[str, Summary]) -> Summary | None:
    """Uncapped values in strata at their own shares."""
    if setup.spec.strata:
        return summaries["adjusted"]
    if setup.spec.focus != "typical":
        return None
    typical = summaries["typical"]
    return replace(typical, method=replace(typical.method, weights=None, untriggered=None), untriggered=None)


def _concentration(setup: Setup, raw: Summary) -> list[Finding]:
    fit = raw.fit
    everyone = fit.everyone.pooled(1)
    means, cross = everyone.mean[0, 0], everyone.cross[0, 0, :2, :2]
    deviation = np.array([1.0, -divide(means[NUMERATOR], means[DENOMINATOR])])
    spread, reach = deviation @ cross @ deviation, raw.reach[NUMERATOR]
    rare_yes = setup.spec.kind == "any" or reach <= 1
    if (
        headline_of(setup) != "adjusted"
        or rare_yes
        or fit.evidence.sum() < 20 * _FEW
        or not 0 < spread < 2 * _FEW * reach**2
    ):
        return []
    squares = np.sort((raw.extremes(0).columns[:, :2] @ deviation) ** 2)[::-1]
    share = squares[:_FEW].sum() / spread
    if share < 0.5:
        return []
    options = '`cap = 0.999` or `focus = "typical"`' if setup.own_history else "`cap = 0.999`"
    message = (
        f"The {_FEW} largest units hold {share:.0%} of this metric's variance. The intervals allow for that. "
        f"If the feature is not aimed at them, {options} answers a nearby question on far less traffic; "
        "`undilute calibrate` shows how much."
    )
    return [Finding("heavy_tail", "info", setup.name, message)]


def _groups(setup: Setup, fit: Fit) -> dict[int, str]:
    """The name of each stratum that is used, after merging."""
    assert setup.stratified is not None
    strata, groups = setup.stratified.strata, {}
    for slot in dict.fromkeys(fit.merged[0].tolist()):
        names = [name for name, place in zip(strata.names, fit.merged[0], strict=True) if place == slot]
        if not strata.ordered or len(names) == 1:
            groups[slot] = " + ".join(names[:3]) + (f" + {len(names) - 3} more" if len(names) > 3 else "")
            continue
        low = None if names[0] == strata.names[0] else names[0].split(" to ")[0]
        high = None if names[-1] == strata.names[-1] else names[-1].split(" to ")[1]
        groups[slot] = (
            f"{low} to {high}"
            if low and high
            else f"up to {high}"
            if high
            else f"over {low}"
            if low
            else "all"
        )
    return groups


def _only(fit: Fit, slots: list[int]) -> Array:
    """Loadings for some strata alone."""
    shares = fit.shares * np.isin(np.arange(fit.shares.shape[1]) % fit.width, slots)
    return divide(shares, shares.sum())


def _each_stratums_weight(fit: Fit) -> Array:
    """A merged stratum's weight is spread evenly over its members."""
    [merged] = fit.merged
    return np.asarray(_over_phases(fit, fit.weights)[merged] / np.bincount(merged)[merged])


def _over_phases(fit: Fit, cells: Array) -> Array:
    return np.asarray(fit.by_phase(cells)[0].sum(0))


def _table(setup: Setup, summary: Summary, headline: Summary, bound: Bound) -> list[Stratum]:
    fit, prepared, table = summary.fit, summary.source.prepared, []
    sums = fit.everyone.total
    totals = _over_phases(fit, sums[..., NUMERATOR] + fit.design.offsets[NUMERATOR] * sums[..., DENOMINATOR])
    for arm, variant in list(enumerate(prepared.variants.labels))[1:]:
        effect = fit.for_arm(arm).compare(arm).effect
        variances = _over_phases(fit, fit.cell_covariance(effect, effect).sum(1))
        for slot, name in _groups(setup, fit).items():
            [found] = numbers(summary.estimate(arm, _only(fit, [slot])), bound, prepared.units.sum())
            shares: dict[str, Any] = {
                "share_of_units": float(_over_phases(fit, fit.shares)[slot]),
                "share_of_total": finite(divide(totals[slot], totals.sum(), np.nan)),
                "share_of_variance": finite(divide(variances[slot], variances.sum(), np.nan)),
                "weight": float(_each_stratums_weight(headline.fit)[fit.merged[0] == slot].sum()),
            }
            table.append(Stratum(metric=setup.name, variant=variant, stratum=name, **shares, **found))
    return table


def merged(setup: Setup, fit: Fit) -> list[Finding]:
    sizes = np.bincount(fit.merged[0])
    names = [name for slot, name in _groups(setup, fit).items() if sizes[slot] > 1]
    who = "triggered units" if fit.design.structural else "units"
    message = (
        f"Strata with under {FEWEST_UNITS} {who} in an arm were merged, giving {listing(names)}. "
        "Use fewer or wider strata to choose for yourself."
    )
    if names and fit.design.weights and not fit.design.typical:
        message = (
            f"Thin strata were merged, giving {listing(names)}. Within those, `population` has the "
            "experiment's mix and not the platform's. Use wider strata, or more traffic."
        )
        return [Finding("strata_merged", "warning", setup.name, message)]
    return [Finding("strata_merged", "info", setup.name, message)] if names else []


def _drift(setup: Setup, fit: Fit, experiment: Experiment) -> list[Finding]:
    assert setup.stratified is not None
    counts, findings = fit.by_phase(fit.moments.count[0]), []  # arm × phase × stratum
    expected = counts.sum(2, keepdims=True) * divide(counts.sum(0), counts.sum((0, 2))[:, None])
    degrees = np.maximum(counts.any(2).sum(0) - 1, 0) @ np.maximum(counts.any(0).sum(1) - 1, 0)
    if (p := counts_p(counts, expected, int(degrees))) < CHECK_ALPHA:
        message = (
            f"The strata's shares differ between the arms ({spelled_p(p)}). Check the randomisation, "
            f"and that {setup.stratified.spec.by!r} is settled before assignment."
        )
        severity: Severity = "invalid" if setup.name in experiment.deciding else "warning"
        findings.append(Finding("strata_drift", severity, setup.name, message))
    if given := setup.stratified.weights:
        units, weights = counts.sum((0, 1)), np.bincount(fit.merged[0], given, counts.shape[2])
        if (p := counts_p(units, weights * units.sum(), int((units > 0).sum()) - 1)) < CHECK_ALPHA:
            shares = units / units.sum()
            slot = int(np.argmax(np.abs(shares - weights)))
            message = (
                f"Stratum {_groups(setup, fit)[slot]!r} holds {shares[slot]:.2%} of the experiment's units "
                f"but {weights[slot]:.2%} of the weight ({spelled_p(p)}). `population` allows for that; "
                "refresh the weights if they are stale."
            )
            findings.append(Finding("strata_drift", "info", setup.name, message))
    return findings


def _frozen(setup: Setup, summaries: dict[str, Summary], by_stratum: Summary | None) -> Frozen:
    keys: dict[str, Any] = {}
    if setup.capping:
        cap = setup.capping.cap
        keys["cap_at"] = cap.high if cap.low is None else [cap.low, cap.high]
    if (stratified := setup.stratified) and by_stratum:
        strata = stratified.spec.model_dump(include={"by", "cuts"}, exclude_none=True)
        if stratified.weights:
            strata["weights"] = stratified.spelled(_rounded(stratified.weights))
        if setup.spec.focus == "typical":
            strata["typical_weights"] = stratified.spelled(
                _rounded(_each_stratums_weight(summaries["typical"].fit))
            )
        keys["strata"] = strata
    toml = "\n".join(f"{key} = {toml_value(value)}" for key, value in keys.items())
    taken = (setup.capping.units, setup.capping.share) if setup.capping else (None, None)
    return Frozen(setup.name, keys, toml, *taken)


def _rounded(weights: Any) -> list[float]:
    return [float(f"{weight:.10g}") for weight in weights]


def _disagreement(setup: Setup, rows: list[Row], by_stratum: Summary | None) -> dict[int, Finding]:
    """By arm: did the tail move differently from what the headline stands for?"""
    findings = {}
    totals = {row.arm: row.estimate for row in rows if row.effect.method == "adjusted"}
    for row in rows:
        total = totals[row.arm]
        if not (row.effect.headline and row.estimate and total):
            continue
        pairs = [("The total", total, "the headline", row.estimate, False)]
        if (
            by_stratum
            and by_stratum.design.strata == "ordered"
            and len(slots := list(_groups(setup, by_stratum.fit))) > 1
        ):
            top, rest = (
                by_stratum.estimate(total.arm, _only(by_stratum.fit, some))
                for some in (slots[-1:], slots[:-1])
            )
            pairs.insert(0, ("The top stratum", top, "the others", rest, True))
        for name, one, other_name, other, independent in pairs:
            if _lifts_differ(one, other, independent):
                message = (
                    f"{name} moved by {one.lift[0]:+.1%} in {row.effect.variant}, and {other_name} by "
                    f"{other.lift[0]:+.1%}. `{row.effect.method}` plays down the largest units; if the "
                    "feature is aimed at them, read `adjusted`."
                )
                # A tail that goes further the same way only adds to what the headline shows.
                further = (one.lift[0] - other.lift[0]) * row.estimate.lift[0] > 0
                shown = row.effect.p is not None and row.effect.p < CHECK_ALPHA
                severity: Severity = "info" if further and shown else "warning"
                findings[row.arm] = Finding("tail_disagrees", severity, setup.name, message)
                break
    return findings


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
