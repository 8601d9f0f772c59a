"""The same methods within segments, and whether the effect differs between them."""

import numpy as np

from undilute.analysis import levels
from undilute.analysis.prepared import Prepared
from undilute.analysis.summary import Grouping
from undilute.records import Difference, Effect, Finding
from undilute.sql.table import Stage, select
from undilute.sql.units import UNITS
from undilute.stats.distributions import chi_square_p

MOST_SEGMENTS = 100
# Where a column has more than a dozen values, those too rare to compare are pooled.
_MANY, _RARE = 12, 30


def group(
    prepared: Prepared, by: tuple[str, ...]
) -> tuple[Grouping, list[dict[str, str] | None], list[Finding]]:
    engine, name = prepared.engine, " × ".join(by)
    labels = [prepared.bound.segments[column].name for column in by]
    counts = levels.count(engine, labels, name)
    kept = sorted(
        [values for values, units in counts.items() if len(counts) <= _MANY or units >= _RARE][:MOST_SEGMENTS]
    )
    segments: list[dict[str, str] | None] = [dict(zip(by, values, strict=True)) for values in kept]
    findings = []
    if pooled := len(counts) - len(kept):
        segments.append(dict.fromkeys(by, levels.OTHER))
        units = sum(counts.values()) - sum(counts[values] for values in kept)
        message = (
            f"{pooled:,} rare values of {name}, with {units:,} units, are pooled as {levels.OTHER}. "
            "Group them yourself to see more."
        )
        findings.append(Finding("segments_pooled", "info", None, message))
    engine.define(_numbered(prepared, labels, kept))
    grouping = Grouping(
        name,
        "_segments",
        ("__segment",),
        lambda keys: keys[:, 0] == np.arange(len(segments))[:, None],
        splits_units=True,
    )
    return grouping, segments, findings


def _numbered(prepared: Prepared, labels: list[str], kept: list[tuple[str, ...]]) -> Stage:
    dialect, source, place = prepared.engine.dialect, UNITS, "0"
    if kept:
        rows = ", ".join(f"({i}, {', '.join(map(dialect.literal, values))})" for i, values in enumerate(kept))
        names = [f"__value{i}" for i in range(len(labels))]
        matches = " AND ".join(
            f"{levels.filled(label, dialect)} = {name}" for label, name in zip(labels, names, strict=True)
        )
        source += f" LEFT JOIN (VALUES {rows}) AS listed (__place, {', '.join(names)}) ON {matches}"
        place = f"COALESCE(__place, {len(kept)})"
    return Stage("_segments", select({f"{UNITS}.*": f"{UNITS}.*", "__segment": place}, source))


def differences(effects: list[Effect], by: tuple[str, ...], bound: float) -> list[Difference]:
    """Cochran's Q on the headline effects. `bound` is the normal score that their intervals were drawn at."""
    groups: dict[tuple[str, str], list[Effect]] = {}
    for effect in effects:
        if effect.headline:
            groups.setdefault((effect.metric, effect.variant), []).append(effect)
    return [
        Difference(metric, variant, list(by), _q_test(group, bound))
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
