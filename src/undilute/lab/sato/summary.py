"""What a study found, as records, tables and a plot."""

import os
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from undilute import output
from undilute.records import FORMAT
from undilute.report import terminal, words
from undilute.report.tables import Line, Section, grouped
lazy from undilute.report import drawing


@dataclass
class Recommender:
    name: str
    causal_effect: float
    outcome_when_shown: float


@dataclass
class Evaluation:
    """One way of testing `new` against `old`. Bias and spread are at the largest size."""

    new: str
    old: str
    method: str
    truth: float
    bias: float
    bias_error: float
    spread: float
    wrong_signs: list[float]  # at each size
    users_multiple: float | None


@dataclass(repr=False)
class Study:
    market: str
    users: int
    items: int
    runs: int
    sizes: list[int]
    recommenders: list[Recommender]
    evaluations: list[Evaluation]
    inputs: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT} | asdict(self)

    @property
    def _pairs(self) -> dict[str, list[Evaluation]]:
        return grouped(self.evaluations, lambda one: f"{one.new} against {one.old}")

    def __repr__(self) -> str:
        lines = [
            Line([one.name, f"{one.causal_effect:.4f}", f"{one.outcome_when_shown:.4f}"])
            for one in self.recommenders
        ]
        title = f"The {self.market} market: {self.users:,} users and {self.items:,} items"
        sections = [Section("study", title, ["Recommender", "Causal effect", "Outcome when shown"], lines)]
        for pair, found in self._pairs.items():
            lines = [
                Line(
                    [
                        one.method,
                        f"{one.bias:+.4f} ± {one.bias_error:.4f}",
                        f"{one.spread:.4f}",
                        f"{one.wrong_signs[-1]:.1%}",
                        words.multiple(one.users_multiple),
                    ]
                )
                for one in found
            ]
            sections.append(
                Section(
                    "study",
                    f"{pair}: a true difference of {found[0].truth:+.4f}",
                    ["", "Bias", "Spread", "Wrong signs", "Worth"],
                    lines,
                )
            )
        sections[-1].notes.append(
            f"Over {self.runs:,} runs of {self.sizes[-1]:,} users. Worth: how many times the users AB-total "
            "needs for the same rate of wrong signs, where the two curves have a rate in common."
        )
        return terminal.tables(sections)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Wrong signs against users, for each pair."""
        figure = drawing.draw(
            [
                drawing.Chart("study", pair, 3.2, partial(self._curves, found))
                for pair, found in self._pairs.items()
            ]
        )
        if path is not None:
            output.write(path, drawing.image(figure, Path(path).suffix[1:].lower()), self.inputs)
        return figure

    def _curves(self, found: list[Evaluation], axes: Axes) -> None:
        for one, marker in zip(found, "sxv^oD*", strict=True):
            axes.plot(self.sizes, one.wrong_signs, marker=marker, markersize=4, linewidth=1, label=one.method)
        axes.set(xscale="log", xlabel="users", ylabel="wrong signs", ylim=(0, None))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_major_formatter("{x:.0%}")
        axes.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
