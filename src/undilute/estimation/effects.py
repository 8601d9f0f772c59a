"""The result's rows: every method of every metric, for every variant and view."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from undilute.columns import ZERO
from undilute.errors import listing
from undilute.estimation.batches import batched
from undilute.estimation.fields import fields
from undilute.estimation.summary import Summary, summarise
from undilute.methods.metric import MetricPlan
from undilute.methods.recipe import Recipe
from undilute.methods.registry import ADJUSTED, RAW, Method, Row, row_of
from undilute.records import Effect
from undilute.stats.inference import Estimate
from undilute.stats.sequential import Bound
from undilute.units.table import UnitTable
lazy from undilute.estimation.quantiles import QuantileFit
lazy from undilute.stats.quantiles import QuantileEstimate

Segments = Sequence[dict[str, str] | None]
Planned = list[tuple[MetricPlan, list[Row]]]  # each metric's rows, with `raw` first


@dataclass(frozen=True)
class Estimated:
    """A record, with what further tests of it need."""

    effect: Effect
    method: Method
    arm: int
    summary: Summary | None
    own_test: Estimate | QuantileEstimate | None = None  # where the summary's is not the row's

    @property
    def key(self) -> tuple[str, str]:
        return self.effect.metric, self.effect.variant

    @property
    def rests_on_trigger(self) -> bool:
        return self.summary is not None and self.summary.recipe.triggered != ZERO

    @property
    def units(self) -> int:
        """In all the arms, which is how far the experiment has come for its metric."""
        return int(self.summary.table.units.sum()) if self.summary else 0

    @property
    def test(self) -> Estimate | QuantileEstimate | None:
        """What its numbers came from."""
        return self.own_test or self.estimate

    @cached_property
    def estimate(self) -> Estimate | None:
        """Of a quantile's tangent, where the row is for a quantile."""
        return self.summary.estimate(self.arm) if self.summary else None


def infinite(metric: MetricPlan) -> str:
    return (
        f"{listing(metric.spec.expressions)} holds an infinite or overflowing value. Fix it, or leave it "
        "out with `where`."
    )


def recipes_of(planned: Planned) -> list[Recipe]:
    return [row.recipe for _, rows in planned for row in rows if row.recipe]


def unavailable(metric: str, labels: list[str], reason: str) -> list[Estimated]:
    """A headline for each variant, of a metric that has no units."""
    about: dict[str, Any] = {"metric": metric, "method": ADJUSTED.name, "headline": True, "estimand": ""}
    about |= {"control_units": 0, "variant_units": 0, "unavailable": reason}
    return [
        Estimated(Effect(**about, variant=labels[arm]), ADJUSTED, arm, None) for arm in range(1, len(labels))
    ]


def estimated(
    planned: Planned,
    summaries: dict[Recipe, Summary],
    labels: list[str],
    bound_of: Callable[[str], Bound],
    segments: Segments = (None,),
) -> dict[str, list[Estimated]]:
    """By metric. Each summary has a view for each of `segments`."""
    alike: dict[Bound, Planned] = {}
    for metric, rows in planned:
        alike.setdefault(bound_of(metric.name), []).append((metric, rows))
    found = {**_estimated(some, summaries, labels, bound, segments) for bound, some in alike.items()}
    return {metric.name: found[metric.name] for metric, _ in planned}


def estimated_by(
    table: UnitTable, metric: MetricPlan, method: Method, labels: list[str], bound: Bound
) -> list[Estimated]:
    """One method's row for each variant."""
    planned = [(metric, [row_of(RAW, metric), row_of(method, metric)])]
    found = _estimated(planned, summarise(table, recipes_of(planned)), labels, bound, (None,))
    return [row for row in found[metric.name] if row.method is method]


def _estimated(
    planned: Planned, summaries: dict[Recipe, Summary], labels: list[str], bound: Bound, segments: Segments
) -> dict[str, list[Estimated]]:
    own = {
        metric.name: [summaries[row.recipe] if row.recipe else None for row in rows]
        for metric, rows in planned
    }
    own = {
        name: [one if one and one.finite and some[0] and some[0].finite else None for one in some]
        for name, some in own.items()
    }
    read_off = {
        (metric.name, row.method): QuantileFit(quantile, metric, row.method, one.table, one.grouping)
        for metric, rows in planned
        for row, one in zip(rows, own[metric.name], strict=True)
        if one and (quantile := metric.outcome.quantile) and row.method.of_quantile == "read off"
    }
    others = (
        one
        for metric, rows in planned
        for row, one in zip(rows, own[metric.name], strict=True)
        if one and (metric.name, row.method) not in read_off
    )
    batches, found = batched(dict.fromkeys(others)), {name: list[Estimated]() for name in own}
    for arm in range(1, len(labels)):
        numbers: dict[Summary, Sequence[dict[str, Any]]] = {}
        for batch in batches:
            numbers |= batch.by_member(fields(batch.estimate(arm), bound, batch.members[0].table.units.sum()))
        for metric, rows in planned:
            quantiles = {}
            for row, one in zip(rows, own[metric.name], strict=True):
                if one and (fit := read_off.get((metric.name, row.method))):
                    quantiles[row.method] = fit.estimate(arm)
                    numbers[one] = fields(quantiles[row.method], bound, one.table.units.sum())
            for row, summary, effect in _effects(
                metric, rows, own[metric.name], numbers, labels[arm], segments
            ):
                found[metric.name].append(
                    Estimated(effect, row.method, arm, summary, quantiles.get(row.method))
                )
    return found


def _effects(
    metric: MetricPlan,
    rows: list[Row],
    summaries: list[Summary | None],
    numbers: dict[Summary, Sequence[dict[str, Any]]],
    variant: str,
    segments: Segments,
) -> Iterator[tuple[Row, Summary | None, Effect]]:
    raw = summaries[0]
    for row, summary in zip(rows, summaries, strict=True):
        about: dict[str, Any] = {"metric": metric.name, "variant": variant, "method": row.method.name}
        about |= {"headline": row.headline, "estimand": row.estimand}
        for view, segment in enumerate(segments):
            if raw is None or summary is None:
                reason = row.unavailable if raw and row.unavailable else infinite(metric)
                yield row, None, Effect(**about, segment=segment, unavailable=reason)
                continue
            effect, plain = (
                Effect(**about, segment=segment, **numbers[summary][view]),
                numbers[raw][view]["se"],
            )
            if effect.se and plain and row.method.same_question:
                effect.variance_reduction = 1 - (effect.se / plain) ** 2
            yield row, summary, effect
