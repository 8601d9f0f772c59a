"""What a stratified or capped metric reports beside its rows: each stratum, and the settings that it used."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from undilute.estimation import strata
from undilute.estimation.fields import fields, finite
from undilute.estimation.summary import Summary
from undilute.methods.metric import MetricPlan
from undilute.records import Frozen, Stratum
from undilute.spec.load import toml_value
from undilute.stats.moments import DENOMINATOR, NUMERATOR, divide
from undilute.stats.sequential import Bound


def table(
    metric: MetricPlan, summary: Summary, headline: Summary, labels: list[str], bound: Bound
) -> Iterator[Stratum]:
    fit, sums = summary.fit, summary.fit.everyone.total
    totals = strata.over_phases(
        fit, sums[..., NUMERATOR] + fit.fitting.offsets[NUMERATOR] * sums[..., DENOMINATOR]
    )
    for arm, variant in list(enumerate(labels))[1:]:
        effect = fit.for_arm(arm).compare(arm).effect
        variances = strata.over_phases(fit, fit.cell_covariance(effect, effect).sum(1))
        for slot, name in strata.names(summary).items():
            [found] = fields(strata.within(summary, arm, [slot]), bound, summary.table.units.sum())
            found["share_of_units"] = float(strata.over_phases(fit, fit.shares)[slot])
            found["share_of_total"] = finite(divide(totals[slot], totals.sum(), np.nan))
            found["share_of_variance"] = finite(divide(variances[slot], variances.sum(), np.nan))
            found["weight"] = float(strata.each_weight(headline.fit)[fit.merged[0] == slot].sum())
            yield Stratum(metric=metric.name, variant=variant, stratum=name, **found)


def frozen(metric: MetricPlan, headline: Summary) -> Frozen:
    keys: dict[str, Any] = {}
    if metric.capping:
        cap = metric.capping.cap
        keys["cap_at"] = cap.high if cap.low is None else [cap.low, cap.high]
    if (stratified := metric.stratified) and headline.recipe.strata:
        own = keys["strata"] = {"by": stratified.by}
        if stratified.strata.cuts is not None:
            keys["strata"]["cuts"] = list(stratified.strata.cuts)
        if stratified.weights:
            own["weights"] = stratified.spelled(_rounded(stratified.weights))
        if headline.recipe.weighed_by:
            own["typical_weights"] = stratified.spelled(_rounded(strata.each_weight(headline.fit)))
    toml = "\n".join(f"{key} = {toml_value(value)}" for key, value in keys.items())
    taken = (metric.capping.units, metric.capping.share) if metric.capping else (None, None)
    return Frozen(metric.name, keys, toml, *taken)


def _rounded(weights: Iterable[float]) -> list[float]:
    return [float(f"{weight:.10g}") for weight in weights]
