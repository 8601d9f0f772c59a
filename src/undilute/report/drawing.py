"""The shapes of chart. Shape and position say everything that colour does."""

import io
import textwrap
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from functools import partial
from itertools import batched
from statistics import NormalDist
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from undilute.errors import UndiluteError
from undilute.records import Calibration, Duration, Numbers, Period, Reviewed
from undilute.report import words
from undilute.report.tables import grouped

INK, GREY, BLUE = "#1b2430", "#7b8491", "#1f5fbf"
_DIRECTIONS = {1: "Right of 0 is better", -1: "Left of 0 is better"}
_WIDTH = 5.0
_ROWS = 30  # in one chart
_STYLING = threading.RLock()  # Matplotlib's settings are the whole process's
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
    with _STYLING, matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, in its own fonts
        yield


def _wrapped(label: str, width: int = 26) -> str:
    """A label too long for three lines loses its middle, since names that differ often begin alike."""
    text = words.printable(label)
    text = text if len(text) <= 3 * width else f"{text[: 3 * width // 2]}…{text[-width:]}"
    return "\n".join(textwrap.wrap(text, width))


def _height(labels: list[str], least: float) -> float:
    return len(labels) * (least + 0.15 * max(label.count("\n") for label in labels))


def draw(some: list[Chart]) -> Figure:
    titles = [_wrapped(chart.title, 50) for chart in some]
    heights = [chart.height + 0.2 * title.count("\n") for chart, title in zip(some, titles, strict=True)]
    with styled():
        figure = Figure(figsize=(_WIDTH, sum(heights) or 1), layout="constrained")
        if some:
            panels = figure.subfigures(len(some), 1, squeeze=False, height_ratios=heights)
            for chart, title, panel in zip(some, titles, panels.flat, strict=True):
                panel.suptitle(title, x=0.01, ha="left", fontsize=11, fontweight="bold")
                chart.draw(panel.subplots())
        return figure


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


@dataclass(frozen=True)
class Mark:
    label: str
    point: float
    ends: tuple[float, float] | None
    strong: bool = True


def marks(rows: Iterable[tuple[str, Numbers, bool]], *, lifts: bool) -> list[Mark]:
    """Each row is a label, its numbers, and whether it is a headline."""
    return [
        Mark(label, point, row.lift_ci if lifts else row.ci, strong)
        for label, row, strong in rows
        if (point := row.lift if lifts else row.effect) is not None
    ]


def intervals(topic: str, title: str, rows: list[Mark], sign: int, *, lifts: bool) -> Iterator[Chart]:
    def draw(some: tuple[Mark, ...], labels: list[str], axes: Axes) -> None:
        axes.axvline(0, color=INK, linewidth=0.8)
        for place, mark in enumerate(some):
            colour = BLUE if mark.strong else GREY
            if mark.ends:
                axes.plot(mark.ends, [place, place], color=colour, linewidth=2.5 if mark.strong else 1.2)
            shape, face = ("o", colour) if mark.strong else ("D", "white")
            axes.plot(mark.point, place, shape, color=colour, markersize=6, markerfacecolor=face)
        axes.set_yticks(range(len(some)), labels)
        axes.set_ylim(len(some) - 0.5, -0.5)
        axes.set_xlabel(_DIRECTIONS[sign], color=GREY)
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)
        if lifts:
            _percent_ticks(axes.xaxis)
        else:
            axes.locator_params(axis="x", nbins=4)

    for some in batched(rows, _ROWS, strict=False):
        labels = [_wrapped(mark.label) for mark in some]
        yield Chart(topic, title, 1.0 + _height(labels, 0.3), partial(draw, some, labels))


def bars(
    topic: str, title: str, rows: list[tuple[str, float, bool]], spell: Callable[[Any], str]
) -> Iterator[Chart]:
    def draw(labels: list[str], values: list[float], strong: list[bool], axes: Axes) -> None:
        colours = [BLUE if one else "white" for one in strong]
        drawn = axes.barh(range(len(labels)), values, color=colours, edgecolor=GREY, height=0.6)
        axes.bar_label(drawn, [spell(value) for value in values], padding=3)
        axes.set_yticks(range(len(labels)), labels)
        axes.set(xticks=[], xlim=(0, 1.3 * max(values) or 1), ylim=(len(labels) - 0.5, -0.5))
        axes.spines["bottom"].set_visible(False)

    for some in batched(rows, _ROWS, strict=False):
        names, values, strong = map(list, zip(*some, strict=True))
        labels = [_wrapped(name, 32) for name in names]
        yield Chart(topic, title, 0.5 + _height(labels, 0.28), partial(draw, labels, values, strong))


def series(rows: list[Period], axes: Axes) -> None:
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


def histogram(row: Calibration, axes: Axes) -> None:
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
    axes.set(yticks=[], xlim=(-4.5, 4.5), xlabel="Difference, in standard errors")
    axes.spines["left"].set_visible(False)
    axes.legend(frameon=False)


def curves(rows: list[Duration], sought: float | None, axes: Axes) -> None:
    for method, own in grouped(rows, lambda row: row.method).items():
        style: dict[str, Any] = {"color": GREY, "linestyle": "--"} if method == "raw" else {"color": BLUE}
        axes.plot([row.days for row in own], [row.detectable_lift for row in own], label=method, **style)
    if sought:
        axes.axhline(abs(sought), color=INK, linewidth=0.8, linestyle=":", label="the lift you asked about")
    axes.set(xlabel="Days", yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value * 100:.3g}%"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(edgecolor="white", framealpha=1)


def shrunk(rows: list[Reviewed], axes: Axes) -> None:
    for shipped, own in grouped(
        (row for row in rows if row.expected_lift is not None), lambda row: row.shipped
    ).items():
        style: dict[str, Any] = (
            {"color": BLUE, "label": "shipped"}
            if shipped
            else {"color": GREY, "markerfacecolor": "white", "label": "others"}
        )
        axes.plot(
            [row.lift or 0 for row in own],
            [row.expected_lift or 0 for row in own],
            "o",
            markersize=4,
            **style,
        )
    axes.axline((0, 0), slope=1, color=INK, linewidth=0.8, linestyle=":", label="no luck")
    axes.set(xlabel="Lift as measured", ylabel="Expected lift")
    _percent_ticks(axes.xaxis)
    _percent_ticks(axes.yaxis)
    axes.legend(frameon=False)
