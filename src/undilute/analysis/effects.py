"""The result's rows: every method of every metric, for every variant and view."""

from dataclasses import dataclass
from typing import Any

from undilute.analysis.methods import OTHER_QUESTIONS, headline_of
from undilute.analysis.metrics import Setup
from undilute.analysis.numbers import numbers
from undilute.analysis.summary import Summary
from undilute.errors import listing
from undilute.records import Effect, Finding
from undilute.stats.inference import Estimate
from undilute.stats.sequential import Bound


@dataclass(frozen=True)
class Row:
    """A record, with the estimate that further tests can be asked of."""

    effect: Effect
    estimate: Estimate | None


def infinite(setup: Setup) -> Finding:
    message = (
        f"{listing(setup.spec.expressions)} holds an infinite or overflowing value. Fix it, "
        "or leave it out with `where`."
    )
    return Finding("infinite_values", "warning", setup.name, message)


def rows_of(
    setup: Setup, summaries: list[Summary], bound: Bound, segments: list[dict[str, str] | None]
) -> list[Row]:
    """`summaries` begin with `raw`, and have a batch item for each of `segments`."""
    prepared, rows = summaries[0].source.prepared, []
    broken = None if summaries[0].finite else infinite(setup).message
    for arm, variant in list(enumerate(prepared.variants.labels))[1:]:
        for summary in summaries:
            method = summary.method
            reason = broken or method.unavailable or (None if summary.finite else infinite(setup).message)
            estimate = None if reason else summary.estimate(arm)
            found = (
                numbers(estimate, bound, prepared.units.sum())
                if estimate
                else [{"unavailable": reason}] * len(segments)
            )
            if summary is summaries[0]:
                raw = found
            for segment, fields, plain in zip(segments, found, raw, strict=True):
                about: dict[str, Any] = {
                    "metric": setup.name,
                    "variant": variant,
                    "segment": segment,
                    "method": method.name,
                }
                effect = Effect(
                    **about, headline=method.name == headline_of(setup), estimand=method.estimand, **fields
                )
                if effect.se and plain.get("se") and method.name not in OTHER_QUESTIONS:
                    effect.variance_reduction = 1 - (effect.se / plain["se"]) ** 2
                rows.append(Row(effect, estimate))
    return rows
