"""The charts. Shape and position say everything that colour does."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from functools import partial
from statistics import NormalDist
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from undilute.errors import UndiluteError
from undilute.records import Answer, Calibration, Effect, Numbers, Period
from undilute.report import words
from undilute.report.sections import grouped, shown_rows

INK, GREY, BLUE = "#1b2430", "#7b8491", "#1f5fbf"
_WIDTH = 5.0
_MOST_CHARTS = 6  # of one kind
_MOST_ROWS = 40
_STYLE: Any = {
    "text.parse_math": False,  # a label like $x$ is text
    "svg.fonttype": "none",
    "svg.hashsalt": "undilute",
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass(frozen=True)
class Chart:
    topic: str
    title: str
    height: float
    draw: Callable[[Axes], None]


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, in its own fonts
        yield


def _short(label: str, most: int = 26) -> str:
    text = words.printable(label)
    return text if len(text) <= most else text[: most - 1] + "…"


def charts(answer: Answer) -> list[Chart]:
    kinds = _lifts, _funnels, _triggered, _savings, _segments, _strata, _days, _scores, _units_needed
    return [chart for kind in kinds for chart in list(kind(answer))[:_MOST_CHARTS]]


def draw(some: list[Chart]) -> Figure:
    with styled():
        figure = Figure(figsize=(_WIDTH, sum(chart.height for chart in some) or 1), layout="constrained")
        if some:
            panels = figure.subfigures(
                len(some), 1, squeeze=False, height_ratios=[chart.height for chart in some]
            )
            for chart, panel in zip(some, panels.flat, strict=True):
                panel.suptitle(_short(chart.title, 52), x=0.01, ha="left", fontsize=11, fontweight="bold")
                chart.draw(panel.subplots())
        return figure


def together(answer: Answer) -> Figure:
    return draw(charts(answer))


def image(figure: Figure, kind: str) -> bytes:
    if kind not in ("png", "svg", "pdf"):
        raise UndiluteError("A plot's file name must end in .png, .svg or .pdf.")
    buffer = io.BytesIO()
    with styled():
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type")) if kind == "svg" else None
        figure.savefig(buffer, format=kind, dpi=160, metadata=blank)
    return buffer.getvalue()


def _percent_ticks(axis: Any) -> None:
    axis.set_major_locator(MaxNLocator(5))
    axis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{value * 100:+.4g}%" if abs(value) > 1e-12 else "0")
    )


def _intervals(
    topic: str, title: str, rows: list[tuple[str, Numbers, bool]], *, lifts: bool = True
) -> Iterator[Chart]:
    """Each row is a label, its numbers, and whether it is a headline. Without `lifts`, effects are drawn."""
    drawn = [
        (label, point, row.lift_ci if lifts else row.ci, strong)
        for label, row, strong in rows
        if (point := row.lift if lifts else row.effect) is not None
    ][:_MOST_ROWS]

    def draw(axes: Axes) -> None:
        axes.axvline(0, color=INK, linewidth=0.8)
        for place, (_, point, ends, strong) in enumerate(drawn):
            colour = BLUE if strong else GREY
            if ends:
                axes.plot(ends, [place, place], color=colour, linewidth=2.5 if strong else 1.2)
            axes.plot(
                point,
                place,
                "o" if strong else "D",
                color=colour,
                markersize=7 if strong else 5,
                markerfacecolor=colour if strong else "white",
            )
        axes.set_yticks(range(len(drawn)), [label for label, *_ in drawn])
        axes.set_ylim(len(drawn) - 0.5, -0.5)
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)
        if lifts:
            _percent_ticks(axes.xaxis)
        else:
            axes.locator_params(axis="x", nbins=5)

    if drawn:
        tall = any("\n" in label for label, *_ in drawn)
        yield Chart(topic, title, 0.8 + (0.45 if tall else 0.3) * len(drawn), draw)


def _name(answer: Answer, row: Any) -> str:
    return _short(row.metric) + (f"\n{_short(row.variant)}" if len(answer.units) > 2 else "")


def _metrics(answer: Answer) -> list[list[Effect]]:
    everyone = (effect for effect in answer.effects if effect.segment is None)
    return list(grouped(everyone, lambda effect: (effect.metric, effect.variant)).values())


def _lifts(answer: Answer) -> Iterator[Chart]:
    headlines = [shown_rows(rows)[0] for rows in _metrics(answer)]
    yield from _intervals(
        "effects",
        f"Lift, with its {words.level(answer)} interval",
        [(_name(answer, row), row, True) for row in headlines],
    )
    for metric, rows in grouped(
        (row for row in headlines if row.lift is None), lambda row: row.metric
    ).items():
        title = f"Effect on {_short(metric, 16)}, with its {words.level(answer)} interval"
        yield from _intervals(
            "effects", title, [(_short(row.variant), row, True) for row in rows], lifts=False
        )


def _triggered(answer: Answer) -> Iterator[Chart]:
    names = {"triggered": "Where it fired", "adjusted": "Overall", "raw": "Overall, unadjusted"}
    for rows in _metrics(answer):
        by_method = {row.method: row for row in rows if row.lift is not None}
        if "triggered" in by_method:
            lines: list[tuple[str, Numbers, bool]] = [
                (label, by_method[method], method == "adjusted")
                for method, label in names.items()
                if method in by_method
            ]
            yield from _intervals("trigger", _name(answer, rows[0]).replace("\n", ", "), lines)


def _bars(
    topic: str, title: str, rows: list[tuple[str, float, bool]], spell: Callable[[Any], str]
) -> Iterator[Chart]:
    def draw(axes: Axes) -> None:
        labels, values, strong = zip(*rows[:_MOST_ROWS], strict=True)
        bars = axes.barh(
            range(len(labels)),
            values,
            color=[BLUE if one else "white" for one in strong],
            edgecolor=GREY,
            height=0.6,
        )
        axes.bar_label(bars, [spell(value) for value in values], padding=3)
        axes.set_yticks(range(len(labels)), labels)
        axes.set(xticks=[], xlim=(0, 1.3 * max(values) or 1), ylim=(len(labels) - 0.5, -0.5))
        axes.spines["bottom"].set_visible(False)

    if rows:
        yield Chart(topic, title, 0.5 + 0.28 * len(rows[:_MOST_ROWS]), draw)


def _funnels(answer: Answer) -> Iterator[Chart]:
    for metric, steps in grouped(answer.steps, lambda row: row.metric).items():
        rows = [
            (
                f"{row.step}. {_short(row.label, 20)} · {_short(row.variant, 12)}",
                row.share,
                row.variant != answer.control,
            )
            for row in steps
            if row.share is not None
        ]
        yield from _bars("steps", f"{metric}: units that reach each step", rows, words.percent)


def _savings(answer: Answer) -> Iterator[Chart]:
    rows = [
        (
            f"{_short(row.metric, 16)} · {row.method}"
            + (f" · {_short(row.variant, 10)}" if len(answer.units) > 2 else ""),
            worth,
            row.headline,
        )
        for rows in _metrics(answer)
        for row in rows
        if (worth := words.worth(row.variance_reduction)) and abs(worth - 1) > 0.02
    ]
    rows += [
        (f"{_short(row.metric, 16)} · {row.method}", row.traffic_multiple, row.headline)
        for row in answer.calibration
        if row.traffic_multiple
    ]
    yield from _bars(
        "calibration" if answer.calibration else "effects",
        "What each method is worth, in traffic",
        rows,
        words.multiple,
    )


def _units_needed(answer: Answer) -> Iterator[Chart]:
    for metric, plans in grouped(answer.plan, lambda row: row.metric).items():
        rows = [
            (row.method, row.units or row.detectable_lift or 0, row.headline)
            for row in plans
            if row.units or row.detectable_lift
        ]
        by_units = any(row.units for row in plans)
        yield from _bars(
            "plan",
            f"{'Units needed' if by_units else 'Smallest lift'} for {metric}",
            rows,
            words.count if by_units else words.percent,
        )


def _segments(answer: Answer) -> Iterator[Chart]:
    primary = answer.settings.get("primary")
    headlines = (
        row for row in answer.effects if row.segment and row.headline and primary in (None, row.metric)
    )
    for (by, _), rows in grouped(
        headlines, lambda row: (tuple(row.segment or ()), _name(answer, row))
    ).items():
        title = _name(answer, rows[0]).replace("\n", ", ") + f" by {' × '.join(by)}"
        yield from _intervals(
            "segments", title, [(_short(words.segment(row.segment or {})), row, True) for row in rows]
        )


def _strata(answer: Answer) -> Iterator[Chart]:
    for name, rows in grouped(answer.strata, lambda row: _name(answer, row).replace("\n", ", ")).items():
        yield from _intervals(
            "strata", f"{name} by stratum", [(_short(row.stratum), row, True) for row in rows]
        )


def _days(answer: Answer) -> Iterator[Chart]:
    for name, rows in grouped(answer.daily, lambda row: _name(answer, row).replace("\n", ", ")).items():
        if drawn := [row for row in rows if row.lift_ci]:
            yield Chart("days", f"{name}: lift so far", 2.2, partial(_series, drawn))


def _series(rows: list[Period], axes: Axes) -> None:
    days = date2num([date.fromisoformat(row.last_day) for row in rows])  # type: ignore[no-untyped-call]
    low, high = zip(*(row.lift_ci or (0, 0) for row in rows), strict=True)
    axes.fill_between(days, low, high, color=BLUE, alpha=0.15, linewidth=0)
    axes.plot(days, [row.lift or 0 for row in rows], "o-", color=BLUE, markersize=3)
    axes.axhline(0, color=INK, linewidth=0.8)
    # The first days' intervals are too wide to share a scale with the rest.
    settled = len(rows) // 4
    bottom, top = min(0, *low[settled:]), max(0, *high[settled:])
    axes.set_ylim(bottom - 0.15 * (top - bottom), top + 0.15 * (top - bottom))
    locator = AutoDateLocator(minticks=2, maxticks=6)  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    _percent_ticks(axes.yaxis)


def _scores(answer: Answer) -> Iterator[Chart]:
    for row in answer.calibration:
        if row.headline and row.score_quantiles:
            yield Chart(
                "calibration",
                f"{row.metric}: A/A z-scores against the normal curve",
                2.4,
                partial(_histogram, row),
            )


def _histogram(row: Calibration, axes: Axes) -> None:
    edges = [edge / 2 for edge in range(-9, 10)]
    grid = [point / 20 for point in range(-90, 91)]
    axes.hist(
        [max(min(z, 4.4), -4.4) for z in row.score_quantiles],
        edges,
        density=True,
        color=BLUE,
        alpha=0.35,
        label=row.method,
    )
    axes.plot(grid, [NormalDist().pdf(z) for z in grid], color=INK, label="normal")
    axes.set(yticks=[], xlim=(-4.5, 4.5))
    axes.spines["left"].set_visible(False)
    axes.legend(frameon=False)
