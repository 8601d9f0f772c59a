"""Titled tables of text, which the terminal and the page both lay out."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from undilute.records import Answer, Calibration, Effect, Numbers, Plan
from undilute.report import words
from undilute.spelling import amount


@dataclass
class Line:
    cells: list[str]  # a single cell is a heading across the table
    strong: bool = False


@dataclass
class Section:
    topic: str  # which chart stands beside it
    title: str
    columns: list[str]
    lines: list[Line]
    notes: list[str] = field(default_factory=list)
    code: str = ""
    brief: bool = True  # shown in the terminal without --details


def grouped[Record, Key: Hashable](
    records: Iterable[Record], key: Callable[[Record], Key]
) -> dict[Key, list[Record]]:
    groups: dict[Key, list[Record]] = {}
    for record in records:
        groups.setdefault(key(record), []).append(record)
    return groups


def reasons(rows: Iterable[tuple[str, str | None]]) -> list[str]:
    by_reason = grouped((row for row in rows if row[1]), lambda row: row[1])
    return [
        f"{', '.join(dict.fromkeys(name for name, _ in named))}: {reason}"
        for reason, named in by_reason.items()
    ]


def method_line(row: Effect | Calibration | Plan, *cells: str) -> Line:
    return Line([("▸ " if row.headline else "  ") + row.method, *cells], row.headline)


def interval_column(answer: Answer) -> str:
    return f"{words.level(answer)} interval"


def lift_cells(row: Numbers) -> list[str]:
    return [words.percent(row.lift, "+"), words.lifts(row.lift_ci), words.p_value(row.p)]


def without_lifts(rows: Iterable[tuple[str, Numbers]]) -> list[str]:
    """A column of lifts has no place for an effect's interval, so that goes under the table."""
    return [
        f"{name}: the effect is {amount(row.effect, '+')}, from {words.span(row.ci)}."
        for name, row in rows
        if row.ci and not row.lift_ci
    ]


def heading(answer: Answer, metric: str, variant: str) -> str:
    return metric if len(answer.units) <= 2 else f"{metric}, {variant}"


def sign_of(answer: Answer, metric: str | None) -> int:
    return -1 if metric in answer.settings.get("lower_is_better", ()) else 1


def headlines(answer: Answer) -> list[Effect]:
    """For everyone, with the primary metric's first."""
    return sorted(answer.headlines, key=lambda one: one.metric != answer.settings.get("primary"))
