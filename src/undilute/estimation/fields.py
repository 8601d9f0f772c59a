"""From an estimate's arrays to records, where what cannot be had is None with its reason."""

import math
from typing import Any

import numpy as np

from undilute.records import Interval
from undilute.stats.inference import Estimate
from undilute.stats.moments import Array
from undilute.stats.sequential import Bound
lazy from undilute.stats.quantiles import QuantileEstimate

_NOISY_SCALE = (
    "Its weights come from the outcomes and set the effect's scale, so only the lift has an interval. "
    "Frozen `typical_weights` give the effect one too."
)


def finite(value: Any) -> float | None:
    return float(value) + 0.0 if math.isfinite(value) else None


def interval(ends: Array) -> Interval | None:
    low, high = float(ends[0]), float(ends[1])
    return (low, high) if math.isfinite(low) and math.isfinite(high) else None


def fields(
    estimate: Estimate | QuantileEstimate, bound: Bound | list[Bound], units: Array | float
) -> list[dict[str, Any]]:
    """The fields of `records.Numbers` for each batch item. `units` is how far the experiment has come."""
    units = np.broadcast_to(units, estimate.effect.shape)
    if isinstance(bound, list):
        bounds, reach = bound, np.array([one.score(own) for one, own in zip(bound, units, strict=True)])
    else:
        bounds, reach = [bound] * len(units), bound.score(units)
    effects, lifts = estimate.intervals(reach)
    scores, (control, variant) = estimate.score(), estimate.values
    counts = estimate.counts
    records = []
    for item, score in enumerate(scores):
        record: dict[str, Any] = {
            "control_units": int(counts[0][item]),
            "variant_units": int(counts[1][item]),
            "control_value": finite(control[item]),
            "variant_value": finite(variant[item]),
            "effect": finite(estimate.effect[item]),
            "se": finite(estimate.se[item]),
            "ci": interval(effects[item]),
            "p": bounds[item].p(score, units[item]) if math.isfinite(score) else None,
            "score": finite(score),
            "lift": finite(estimate.lift[item]),
            "lift_ci": interval(lifts[item]),
            "tail_aware": item in estimate.tail_tests,
        }
        record["unavailable"] = _reason(record, estimate.enough[item])
        lowest = record["lift_ci"][0] if record["lift_ci"] else record["lift"]
        if lowest is not None and lowest < -1 and estimate.never_negative(item):
            _lose_at_most_all(record)
        if estimate.weighted_by_outcomes and record["ci"]:
            record |= {"ci": None, "unavailable": record["unavailable"] or _NOISY_SCALE}
        records.append(record)
    return records


def _lose_at_most_all(record: dict[str, Any]) -> None:
    if record["lift_ci"]:
        record["lift_ci"] = -1.0, max(record["lift_ci"][1], -1.0)
    if record["lift"] < -1 and record["variant_value"] < 0:
        record |= {"lift": -1.0, "effect": -record["control_value"], "variant_value": 0.0}


def _reason(record: dict[str, Any], enough: bool) -> str | None:
    if not (record["control_units"] and record["variant_units"]):
        return "An arm has no unit with a value."
    if record["effect"] is None:
        has_values = record["variant_value"] is not None and record["control_value"] is not None
        return "An arm has too few triggered units." if has_values else "An arm's denominator is 0."
    if record["se"] is None:
        cause = (
            "Values do not vary within the arms"
            if enough
            else "An arm has too few units to estimate the noise"
        )
        no_lift = " Control is 0, so there is no lift." if record["lift"] is None else ""
        return f"{cause}, so there is no test.{no_lift}"
    if record["ci"] is None:
        return "The units are too few to bound the effect."
    if record["lift"] is None:
        return "Control is 0, so there is no lift."
    return None if record["lift_ci"] else "Control's own interval includes 0, so the lift has no interval."
