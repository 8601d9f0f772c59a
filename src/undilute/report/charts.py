"""Which charts a result gets."""

from collections.abc import Iterable, Iterator
from functools import partial

from undilute.records import Answer, Effect, Numbers
from undilute.report import drawing, words
from undilute.report.drawing import Chart, Mark, bars
from undilute.report.tables import grouped, heading, headlines, sign_of


def charts(answer: Answer) -> list[Chart]:
    kinds = (
        _lifts,
        _funnels,
        _segments,
        _triggered,
        _savings,
        _strata,
        _days,
        _scores,
        _units_needed,
        _durations,
        _totals,
    )
    return [chart for kind in kinds for chart in kind(answer)]


def _intervals(
    topic: str, title: str, rows: Iterable[tuple[str, Numbers, bool]], sign: int, *, lifts: bool = True
) -> Iterator[Chart]:
    return drawing.intervals(topic, title, drawing.marks(rows, lifts=lifts), sign, lifts=lifts)


def _lifts(answer: Answer) -> Iterator[Chart]:
    """A row without a lift has its effect drawn, and so does what a ranker causes."""
    level, rows = f"with its {words.level(answer)} interval", headlines(answer)
    lifted = [row for row in rows if row.lift is not None and not answer.rankers]
    for sign, own in grouped(lifted, lambda row: sign_of(answer, row.metric)).items():
        named = ((heading(answer, row.metric, row.variant), row, True) for row in own)
        yield from _intervals("effects", f"Lift, {level}", named, sign)
    for metric, own in grouped((row for row in rows if row not in lifted), lambda row: row.metric).items():
        named = ((row.variant, row, True) for row in own)
        yield from _intervals(
            "effects", f"Effect on {metric}, {level}", named, sign_of(answer, metric), lifts=False
        )


def _everyone(answer: Answer) -> list[Effect]:
    return [effect for effect in answer.effects if effect.segment is None]


def _triggered(answer: Answer) -> Iterator[Chart]:
    names = {"triggered": "Where it fired", "adjusted": "Overall", "raw": "Overall, unadjusted"}
    for (metric, variant), rows in grouped(_everyone(answer), lambda row: (row.metric, row.variant)).items():
        found = {row.method: row for row in rows if row.lift is not None}
        if "triggered" in found:
            lines = ((label, found[one], one == "adjusted") for one, label in names.items() if one in found)
            yield from _intervals("trigger", heading(answer, metric, variant), lines, sign_of(answer, metric))


def _funnels(answer: Answer) -> Iterator[Chart]:
    for metric, steps in grouped(answer.steps, lambda row: row.metric).items():
        rows = [
            (f"{row.step}. {row.label} · {row.variant}", row.share, row.variant != answer.control)
            for row in steps
            if row.share is not None
        ]
        yield from bars("steps", f"{metric}: units that reach each step", rows, words.percent)


def _savings(answer: Answer) -> Iterator[Chart]:
    rows = [
        (f"{heading(answer, row.metric, row.variant)} · {row.method}", worth, row.headline)
        for row in _everyone(answer)
        if (worth := words.worth(row.variance_reduction)) and abs(worth - 1) > 0.02
    ]
    rows += [
        (f"{row.metric} · {row.method}", row.traffic_multiple, row.headline)
        for row in answer.calibration
        if row.traffic_multiple
    ]
    topic = "calibration" if answer.calibration else "methods"
    yield from bars(topic, "What each method is worth, in traffic", rows, words.multiple)


def _units_needed(answer: Answer) -> Iterator[Chart]:
    with_curves = {row.metric for row in answer.durations}
    for metric, plans in grouped(answer.plan, lambda row: row.metric).items():
        rows = [
            (row.method, size, row.headline) for row in plans if (size := row.units or row.detectable_lift)
        ]
        if metric in with_curves:
            continue
        if any(row.units for row in plans):
            yield from bars("plan", f"Units needed for {metric}", rows, words.count)
        else:
            yield from bars("size", f"Smallest lift for {metric}", rows, words.percent)


def _durations(answer: Answer) -> Iterator[Chart]:
    sought = {row.metric: row.lift for row in answer.plan}
    for metric, rows in grouped(answer.durations, lambda row: row.metric).items():
        title = f"{metric}: the smallest lift that is found"
        yield Chart("durations", title, 2.8, partial(drawing.curves, rows, sought[metric]))


def _segments(answer: Answer) -> Iterator[Chart]:
    """On the scale of the test between them, which is the effect's unless only lifts compare."""
    primary = answer.settings.get("primary")
    rows = (row for row in answer.effects if row.segment and row.headline and primary in (None, row.metric))
    for (metric, variant, *_), own in grouped(
        rows, lambda row: (row.metric, row.variant, *(row.segment or ()))
    ).items():
        lifts = not any(row.ci for row in own)
        title = f"{'Lift in' if lifts else 'Effect on'} {heading(answer, metric, variant)}"
        named = ((words.segment(row.segment or {}), row, True) for row in own)
        yield from _intervals("segments", title, named, sign_of(answer, metric), lifts=lifts)


def _strata(answer: Answer) -> Iterator[Chart]:
    for (metric, variant), rows in grouped(answer.strata, lambda row: (row.metric, row.variant)).items():
        title = f"{heading(answer, metric, variant)} by stratum"
        yield from _intervals(
            "strata", title, ((row.stratum, row, True) for row in rows), sign_of(answer, metric)
        )


def _days(answer: Answer) -> Iterator[Chart]:
    for (metric, variant), rows in grouped(answer.daily, lambda row: (row.metric, row.variant)).items():
        if drawn := [row for row in rows if row.lift_ci]:
            lower = " (lower is better)" if sign_of(answer, metric) < 0 else ""
            title = f"{heading(answer, metric, variant)}: lift so far{lower}"
            yield Chart("days", title, 2.2, partial(drawing.series, drawn))


def _scores(answer: Answer) -> Iterator[Chart]:
    for row in answer.calibration:
        if row.headline and row.score_quantiles:
            title = f"{row.metric}: with no change, scores should follow the curve"
            yield Chart("calibration", title, 2.4, partial(drawing.histogram, row))


def _totals(answer: Answer) -> Iterator[Chart]:
    by_metric = grouped(answer.review, lambda row: row.metric)
    for row in (row for row in answer.priors if row.total is not None):
        marks = [
            Mark("Total", row.total or 0, row.total_ci),
            Mark("Naive total", row.naive_total, None, strong=False),
        ]
        yield from drawing.intervals("totals", row.metric, marks, sign_of(answer, row.metric), lifts=True)
        title = f"{row.metric}: each lift, with its luck taken out"
        yield Chart("priors", title, 3.2, partial(drawing.shrunk, by_metric[row.metric]))
