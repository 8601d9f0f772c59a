"""A layout as the text of a spec. A comment beside each guess gives its alternatives."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date
from itertools import combinations
from typing import Any

import numpy as np

from undilute.sources import profiles
from undilute.sources.profiles import Profiled
from undilute.spec import values
from undilute.spec.load import toml_key, toml_value
from undilute.spec.values import DAY
from undilute.starter import columns, metrics, names
from undilute.starter.layout import Joined, Layout
from undilute.stats import drift

# Shares this far apart were meant so. Nearer ones are left for the split's test to judge.
UNEVEN = 1.25
_HISTORY = 28  # days


@dataclass
class Draft:
    layout: Layout
    control: str | None = None
    end: date | None = None
    phases: list[dict[str, Any]] | None = None
    questions: list[str] = field(default_factory=list)  # what the user must settle

    def text(self) -> str:
        guesses = metrics.guessed(self.layout)
        self.questions = [*self._alike(), *(one.question for one in guesses.metrics if one.question)]
        sections = [
            ["# A first spec, guessed from the files' names and values. Check each line."],
            self._assignments() if self.layout.variants else self._past_units(),
            self._window(),
            *(self._other("events", *pair) for pair in self.layout.events.items()),
            *(self._other("attributes", *pair) for pair in self.layout.attributes.items()),
            self._trigger(),
            *(_metric(one, guesses.covariates) for one in guesses.metrics),
            *(_funnel(name, one.file) for name, one in self.layout.events.items()),
            self._analysis(guesses),
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"

    def _alike(self) -> Iterator[str]:
        for (name, one), (other, two) in combinations(self.layout.events.items(), 2):
            if one.file.columns.keys() == two.file.columns.keys():
                yield f"{name!r} and {other!r} have the same columns. For one log, use a glob."

    @property
    def labels(self) -> list[str]:
        return list(self.layout.variant.levels) if self.layout.variant else []

    def _assignments(self) -> list[str]:
        layout, labels = self.layout, self.labels
        lines = ["[assignments]", *_origin(layout.own, layout.experiments)]
        if where := layout.own.source.where:
            other = " For another experiment, give --experiment." if layout.experiments else ""
            self.questions.append(f"The assignments are the rows where {where}.{other}")
        lines += [
            _guess("unit", layout.units, "what was randomised; without it, each row"),
            _guess("variant", layout.variants, "which variant the unit got"),
            _guess("time", self._entries, "when it was assigned"),
        ]
        control = [self.control] if self.control else columns.controls(labels)
        others = [label for label in labels if label not in control]
        if control:
            lines.append(_guess("control", [*control, *others], "what the others are compared with"))
        else:
            lines.append(f'# control = "…"  # one of {_listed(labels)}')
        if not layout.is_sure:
            self.questions.append(
                "No name or label says which column is the variant. If it is another, give --variant."
            )
        if crowd := layout.crowd:
            self.questions.append(
                f"Each row sums many units, so metrics are per {crowd.name!r}, and the split of those is not "
                "tested. A row for each unit would say more."
            )
        return lines + (self._totals() if layout.lists_orders else self._split())

    def _totals(self) -> list[str]:
        if totals := self.layout.totals:
            self.questions.append("Check `totals`: a visitor who came on several days must count once.")
            return [f"totals = {toml_value(totals)}  # each arm's size, summed from another file"]
        self.questions.append(
            "Only buyers are listed. To compare all units, give each arm's size as `totals`."
        )
        return [f"# totals = {toml_value(dict.fromkeys(self.labels, 0))}  # each arm's size, buyers or not"]

    @property
    def _entries(self) -> list[str]:
        is_assigned = self.layout.variants and not self.layout.lists_orders
        return columns.times(self.layout.own, of_entry=True) if is_assigned else []

    def _split(self) -> list[str]:
        if self.phases:
            self.questions.append(
                "The split changes over time. Check `phases` against the ramp's own records."
            )
            listed = (f"  {toml_value(phase)}," for phase in self.phases)
            return ["phases = [  # fitted to the data, so they could hide lost units", *listed, "]"]
        units = self._units
        if not _is_uneven(units):
            return [f"# split = {toml_value(dict.fromkeys(self.labels, 1))}  # as planned; equal if left out"]
        self.questions.append(
            "The arms are unequal. Check `split` against the plan, or it may hide lost units."
        )
        shares = [int(one) if one.is_integer() else one for one in drift.round_split(units).tolist()]
        return [f"split = {toml_value(dict(zip(self.labels, shares, strict=True)))}  # fitted to the data"]

    @property
    def _units(self) -> Any:
        own, variant = self.layout.own, self.layout.variant
        assert variant is not None
        sizes = own.units_by(variant, self.layout.units[0]) if self.layout.units else variant.levels
        return np.array([sizes.get(label, 0) for label in self.labels], float)

    def _past_units(self) -> list[str]:
        unit, source = self.layout.units[0], self.layout.own.source
        return [
            "[assignments]",
            "# No column of variants was found. If there is one, name it as `variant`, and the file as "
            "`table`.",
            f"query = {toml_value(profiles.units_of(source, unit))}",
            *_reading(self.layout.own),
            _guess("unit", self.layout.units, "what would be randomised"),
        ]

    def _window(self) -> list[str]:
        files = (one.file for one in self.layout.events.values())
        logged = [span for file in files if (span := _moments(file, columns.times(file, of_entry=False)))]
        entered = _moments(self.layout.own, self._entries)
        spans = [*logged, entered] if entered else logged
        if not spans:
            return []
        first, last = min(span[0] for span in spans), max(span[1] for span in spans)
        if not self.layout.variants:
            middle = (first + last) // 2 // DAY * DAY
            return [
                "[window]",
                f"start = {_day(middle)}  # halfway through the log",
                _history(middle - first),
            ]
        lines = ["[window]"]
        if not entered:
            self.questions.append(
                "Give window.start. Until then, events from before the experiment count too."
            )
            lines.append(f"# start = {_day(first)}  # the first day of the experiment")
        lines.append(self._end(last))
        return [*lines, _history(entered[0] - first if entered else 0)] if logged else lines

    def _end(self, last: int) -> str:
        if self.end:
            return f"end = {toml_value(self.end)}  # exclusive"
        self.questions.append("Give window.end, the planned end. Until then, every look counts as the last.")
        return f"# end = {_day(last + DAY)}  # as planned, and exclusive. The data stops before this day."

    def _other(self, section: str, name: str, joined: Joined) -> list[str]:
        file = joined.file
        lines = [
            f"[{section}.{toml_key(name)}]",
            *_origin(file),
            _guess("unit", joined.units, "the same ids"),
        ]
        if section == "attributes":
            return lines
        lines.append(_guess("time", columns.times(file, of_entry=False), "when the row happened"))
        sessions = [one for one in file.columns if names.SESSION.are_all(one) and one != joined.units[0]]
        return lines + ([_guess("session", sessions, "unique within a unit")] if sessions else [])

    def _trigger(self) -> list[str]:
        files = {None: self.layout.own} | {name: one.file for name, one in self.layout.events.items()}
        for source, file in files.items():
            for name, column in file.columns.items():
                if column.is_flag and names.TRIGGER.within(name) and name not in self.layout.variants[:1]:
                    return [
                        "# For a feature that few units meet:",
                        "# [trigger]",
                        *([f"# events = {_listed([source])}"] if source else []),
                        f"# when = {_listed([name])}  # true where it fired or, in control, would have",
                    ]
        return []

    def _analysis(self, guesses: metrics.Guesses) -> list[str]:
        ranked = [one.name for one in sorted(guesses.metrics, key=lambda one: -one.rank)]
        lines = [f"# These may be metrics too: {_listed(guesses.passed_over)}"] if guesses.passed_over else []
        primary = _guess("primary", ranked, "the metric that decides")
        if len(ranked) > 1 and not any(one.rank for one in guesses.metrics):
            self.questions.append("Name the `primary` metric, to get a verdict.")
            primary = f"# {primary}"
        lines += ["[analysis]", primary]
        return lines + self._segments()

    def _segments(self) -> list[str]:
        """A table of attributes is read only if some column of it is used."""
        own, about = self.layout.own, "if settled before assignment"
        tables = (one.file for one in self.layout.attributes.values())
        if theirs := [name for file in tables for name in _labels(file) if not own.table.lookup(name)]:
            return [f"segments = {toml_value(theirs[:1])}{_comment(about, theirs[1:])}"]
        ours = [name for name in _labels(own) if name not in self.layout.variants[:1]]
        return [f"# segments = [{_listed(ours)}]  # {about}"] if ours else []


def _labels(file: Profiled) -> list[str]:
    return [one.name for one in file.columns.values() if one.kind == "text" and 2 <= len(one.levels) <= 30]


def _history(earlier: int) -> str:
    if days := min(round(earlier / DAY), _HISTORY):
        return f'history = "{days}d"  # earlier events reduce the noise'
    return f'# history = "{_HISTORY}d"  # export earlier events too, to reduce the noise'


def _is_uneven(sizes: Any) -> bool:
    """By more than chance explains, too."""
    return bool(sizes.max() > UNEVEN * sizes.min() and sizes.max() - sizes.min() > 4 * sizes.sum() ** 0.5)


def _metric(metric: metrics.Guessed, covariates: list[str]) -> list[str]:
    lines = [f"{key} = {toml_value(value)}" for key, value in metric.keys.items()]
    lines[0] += f"  # or {metric.instead}" if metric.instead else ""
    if metric.keys.get("better") == "lower":
        lines.append('# guardrail = "5%"  # to ship only if it is shown to rise by less')
    if covariates:
        lines.append(f"covariates = {toml_value(covariates)}  # only if known before assignment")
    return [f"[metrics.{toml_key(metric.name)}]", *lines]


def _funnel(source: str, file: Profiled) -> list[str]:
    """The commoner of two events is taken to be the earlier step."""
    event = columns.labelled(file, names.EVENT)
    if event is None or not columns.times(file, of_entry=False):
        return []
    steps = sorted(
        (one for one in event.levels if not names.ENTRY.within(one)), key=lambda one: -event.levels[one]
    )
    return [
        "# The share that does every step, in order:",
        "# [metrics.funnel]",
        f"# events = {_listed([source])}",
        f"# funnel = [{_listed([profiles.equals(event, one) for one in steps])}]",
    ]


def _origin(file: Profiled, experiments: list[str] | None = None) -> list[str]:
    source = file.source
    lines = [f"# Columns: {_listed(list(file.columns), 40)}"]
    lines.append(
        f"table = {toml_value(source.table)}" if source.table else f"query = {toml_value(source.query)}"
    )
    if source.where:
        lines.append(
            "where = "
            f"{toml_value(source.where)}{_comment('the experiment', experiments) if experiments else ''}"
        )
    return lines + _reading(file)


def _reading(file: Profiled) -> list[str]:
    keys = file.source.model_dump(exclude_defaults=True, exclude={"table", "query", "where"})
    return [f"{key} = {toml_value(value)}" for key, value in keys.items()]


def _guess(key: str, ranked: list[str], about: str) -> str:
    if not ranked:
        return f'# {key} = "…"  # {about}'
    return f"{key} = {toml_value(ranked[0])}{_comment(about, ranked[1:])}"


def _comment(about: str, others: list[str]) -> str:
    return f"  # {about}; or {_listed(others)}" if others else f"  # {about}"


def _listed(texts: list[str], most: int = 8) -> str:
    """On one line whatever they hold, so that none can end its comment."""
    return ", ".join(json.dumps(text, ensure_ascii=not text.isprintable()) for text in texts[:most])


def _moments(file: Profiled, times: list[str]) -> tuple[int, int] | None:
    return file.columns[times[0]].moments if times else None


def _day(moment: int) -> date:
    return values.day_of(moment, "UTC")
