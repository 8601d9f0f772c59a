"""The result's rows: every method of every metric, for every variant and view."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from undilute.analysis.batches import batched
from undilute.analysis.methods import OTHER_QUESTIONS, headline_of
from undilute.analysis.metrics import Setup
from undilute.analysis.numbers import numbers
from undilute.analysis.summary import Summary
from undilute.errors import listing
from undilute.records import Effect, Finding
from undilute.stats.inference import Estimate
from undilute.stats.sequential import Bound

Segments = list[dict[str, str] | None]
_Numbers = dict[Summary, Sequence[dict[str, Any]]]


@dataclass(frozen=True)
class Row:
    """A record, with what further tests of it need."""

    effect: Effect
    arm: int
    summary: Summary | None

    @property
    def key(self) -> tuple[str, str]:
        return self.effect.metric, self.effect.variant

    @property
    def rests_on_trigger(self) -> bool:
        return self.summary is not None and self.summary.method.recipe.structural > 0

    @cached_property
    def estimate(self) -> Estimate | None:
        return self.summary.estimate(self.arm) if self.summary else None


def infinite(setup: Setup) -> Finding:
    message = (
        f"{listing(setup.spec.expressions)} holds an infinite or overflowing value. Fix it, "
        "or leave it out with `where`."
    )
    return Finding("infinite_values", "warning", setup.name, message)


def rows_of(
    setups: list[Setup], summaries: dict[str, list[Summary]], bound: Bound, segments: Segments
) -> dict[str, list[Row]]:
    """By metric. Each one's `summaries` begin with `raw`, and have a view for each of `segments`."""
    prepared = summaries[setups[0].name][0].source.prepared
    batches = batched(
        summary
        for own in summaries.values()
        for summary in own
        if own[0].finite and summary.finite and not summary.method.unavailable
    )
    rows: dict[str, list[Row]] = {setup.name: [] for setup in setups}
    for arm in range(1, len(prepared.units)):
        found: _Numbers = {}
        for batch in batches:
            found |= batch.by_member(numbers(batch.estimate(arm), bound, prepared.units.sum()))
        for setup in setups:
            rows[setup.name] += _rows(setup, summaries[setup.name], arm, found, segments)
    return rows


def _rows(
    setup: Setup, summaries: list[Summary], arm: int, found: _Numbers, segments: Segments
) -> Iterator[Row]:
    raw = summaries[0]
    for summary in summaries:
        method = summary.method
        about: dict[str, Any] = {
            "metric": setup.name,
            "variant": summary.source.prepared.variants.labels[arm],
            "method": method.name,
            "headline": method.name == headline_of(setup),
            "estimand": method.estimand,
        }
        for view, segment in enumerate(segments):
            if summary not in found:
                reason = (raw.finite and method.unavailable) or infinite(setup).message
                yield Row(Effect(**about, segment=segment, unavailable=reason), arm, None)
                continue
            effect, plain = Effect(**about, segment=segment, **found[summary][view]), found[raw][view]["se"]
            if effect.se and plain and method.name not in OTHER_QUESTIONS:
                effect.variance_reduction = 1 - (effect.se / plain) ** 2
            yield Row(effect, arm, summary)
