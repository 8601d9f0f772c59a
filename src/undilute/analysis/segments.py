"""The same methods within segments, and whether the effect differs between them."""

from collections.abc import Callable

import numpy as np

from undilute.analysis.looks import Look
from undilute.analysis.plan import AnalysisPlan
from undilute.checks import split
from undilute.checks.questions import Review
from undilute.estimation.effects import estimated, recipes_of
from undilute.estimation.summary import Grouping, summarise
from undilute.records import Answer, Difference, Effect, Finding
from undilute.spec.models import Bins
from undilute.spelling import counted, verb
from undilute.stats.distributions import chi_square_p
from undilute.units.building import Units
from undilute.units.table import SEGMENT, UnitTable
lazy from undilute.methods.strata import binned, cuts_of

MOST_SEGMENTS = 100
# Where a column has more than a dozen values, those too rare to compare are pooled.
_MANY, _RARE = 12, 30
_OTHER = "(other)"
_OUT_OF_PROPORTION = (
    "The arms are out of proportion here, so treatment may have chosen who is in this segment."
)


def groupings(units: Units) -> list[dict[str, Bins | None]]:
    """Cut on these units, so that metrics with other windows have the same segments."""
    return [
        {name: bins and Bins(by=name, cuts=cuts_of(units.table, bins)) for name, bins in by.items()}
        for by in units.experiment.analysis.groupings
    ]


def report(
    plan: AnalysisPlan, bins: dict[str, Bins | None], look: Look, answer: Answer, review: Review
) -> None:
    by, name = tuple(bins), " × ".join(bins)
    table, values = _numbered(plan.units, bins, name, review)
    grouping = Grouping(
        name, (SEGMENT,), lambda keys: keys[:, 0] == np.arange(len(values))[:, None], splits_units=True
    )
    wanted = ("always", "if asked") if plan.units.experiment.analysis.methods else ("always",)
    planned = [
        (metric, [row for row in rows if row.method.in_segments in wanted]) for metric, rows in plan.rows
    ]
    summaries = summarise(table, recipes_of(planned), grouping)
    raw, *_ = summaries.values()
    sound = split.in_segments(name, list(map(", ".join, values)), raw.moments[0].count, review)
    segments = [dict(zip(by, own, strict=True)) for own in values]
    unsound = [one for one, passed in zip(segments, sound, strict=True) if not passed]
    rows = estimated(planned, summaries, plan.units.labels, look.bound, segments)
    found = [row.effect for own in rows.values() for row in own]
    found = [_withheld(effect) if effect.segment in unsound else effect for effect in found]
    answer.effects += found
    answer.differences += differences(found, by, lambda name: look.bound(name).at(table.units.sum()))


def _numbered(
    units: Units, by: dict[str, Bins | None], name: str, review: Review
) -> tuple[UnitTable, list[tuple[str, ...]]]:
    table, dates = units.table, units.plan.sources.attributes.dates
    columns = [
        binned(table, bins, dates=one in dates) if bins else (table.schema.segments[one], [])
        for one, bins in by.items()
    ]
    labels, orders = zip(*columns, strict=True)

    def in_order(values: tuple[str, ...]) -> list[int | str]:
        return [order.index(value) if order else value for value, order in zip(values, orders, strict=True)]

    counts = table.counts(labels, name)
    kept = sorted(
        [values for values, units in counts.items() if len(counts) <= _MANY or units >= _RARE][
            :MOST_SEGMENTS
        ],
        key=in_order,
    )
    if pooled := len(counts) - len(kept):
        size = sum(counts.values()) - sum(counts[values] for values in kept)
        message = (
            f"{counted(pooled, 'rare value')} of {name}, with {counted(size, 'unit')}, "
            f"{verb(pooled, 'is', 'are')} pooled as {_OTHER}. Group them yourself to see more."
        )
        review.findings.append(Finding("segments_pooled", "info", None, message))
    return table.numbered(labels, kept), [*kept, (_OTHER,) * len(by)] if pooled else kept


def _withheld(effect: Effect) -> Effect:
    kept = "metric", "variant", "segment", "method", "headline", "estimand", "control_units", "variant_units"
    return Effect(**{name: getattr(effect, name) for name in kept}, unavailable=_OUT_OF_PROPORTION)


def differences(
    effects: list[Effect], by: tuple[str, ...], bound: Callable[[str], float]
) -> list[Difference]:
    """Cochran's Q on the headline effects. `bound` gives the score that a metric's intervals are at."""
    groups: dict[tuple[str, str], list[Effect]] = {}
    for effect in effects:
        if effect.headline:
            groups.setdefault((effect.metric, effect.variant), []).append(effect)
    return [
        Difference(metric, variant, list(by), _q_test(group, bound(metric)))
        for (metric, variant), group in groups.items()
    ]


def _q_test(effects: list[Effect], bound: float) -> float | None:
    """Noise is read off the side of its interval that faces the common effect, so skew counts."""
    table = np.array(
        [(effect.effect, *effect.ci) for effect in effects if effect.ci and effect.effect is not None]
        # `typical` has a scale of its own in each segment, so only its lifts compare.
        or [
            (effect.lift, *effect.lift_ci) for effect in effects if effect.lift_ci and effect.lift is not None
        ]
    )
    if len(table) < 2:
        return None
    estimates, low, high = table.T
    tiny = 1e-6 * (high - low)
    below, above = (np.maximum(side, tiny) / bound for side in (estimates - low, high - estimates))
    # Between two neighbouring estimates the sides are fixed, so the best common effect is a weighted mean.
    weights = np.where(estimates[:, None] < estimates, below, above) ** -2.0
    common = (weights @ estimates / weights.sum(1))[:, None]
    statistic = (((estimates - common) / np.where(common < estimates, below, above)) ** 2).sum(1).min()
    return chi_square_p(float(statistic), len(table) - 1)
