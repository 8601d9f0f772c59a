"""The result as a person reads it in a terminal: the verdict, then the numbers, then the findings."""

import io
import sys
from collections.abc import Iterator

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from undilute.records import Answer
from undilute.report import words
from undilute.report.sections import Section, sections
from undilute.report.words import printable

_STYLES = {
    "ship": "bold green",
    "do_not_ship": "bold red",
    "invalid": "bold red",
    "warning": "yellow",
    "info": "dim",
}
_SEVERITIES = ("invalid", "warning", "info")
_WIDTH = 80
_LONGEST_BRIEF = 30  # lines of segments


def text(answer: Answer, *, details: bool = False) -> str:
    return _captured(_parts(answer, _WIDTH, details))


def tables(some: list[Section]) -> str:
    return _captured(part for section in some for part in (*lay_out(section, _WIDTH), "")).rstrip()


def _captured(parts: Iterator[RenderableType]) -> str:
    file = io.StringIO()
    for part in parts:
        Console(file=file, width=_WIDTH, color_system=None, force_jupyter=False).print(part, crop=False)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def console() -> Console:
    """Standard output, where a character that its encoding lacks is no reason to fail."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    return Console()


def show(answer: Answer, console: Console, *, details: bool = False) -> None:
    for part in _parts(answer, console.width, details):
        console.print(part, crop=False)


def _parts(answer: Answer, width: int, details: bool) -> Iterator[RenderableType]:
    if answer.verdicts:
        labels = [verdict.decision.replace("_", " ").upper() for verdict in answer.verdicts]
        yield _labelled(
            [
                (label, _STYLES.get(v.decision, "bold"), f"{v.variant}: {v.reason}")
                for label, v in zip(labels, answer.verdicts, strict=True)
            ]
        )
        yield ""
    yield Text.assemble(
        (printable(f"{answer.name}. " if answer.name else ""), "bold"), printable(words.subtitle(answer))
    )
    every = sections(answer)
    shown = [
        one
        for one in every
        if details or (one.brief and (one.topic != "segments" or len(one.lines) <= _LONGEST_BRIEF))
    ]
    for section in shown:
        yield ""
        yield from lay_out(section, width)
    if answer.findings:
        yield ""
        ordered = sorted(answer.findings, key=lambda finding: _SEVERITIES.index(finding.severity))
        yield _labelled(
            [
                (
                    f.severity,
                    _STYLES[f.severity],
                    f"{f.code}{f' ({f.metric})' if f.metric else ''}: {f.message}",
                )
                for f in ordered
            ]
        )
    if hidden := dict.fromkeys(
        one.topic for one in every if one not in shown and one.topic not in ("frozen", "daily")
    ):
        yield Text(f"\nMore on {', '.join(hidden)}: --details, or the report (--html, to_html()).", "dim")


def _labelled(entries: list[tuple[str, str, str]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, style, message in entries:
        grid.add_row(Text(label, style), Text(printable(message)))
    return grid


def lay_out(section: Section, width: int) -> Iterator[RenderableType]:
    """Numbers are never cut short. A name that is too long takes a line of its own."""
    yield Text(printable(section.title), "bold underline")
    rows = [
        [printable(cell) for cell in cells]
        for cells in (section.columns, *(line.cells for line in section.lines))
    ]
    widths = [
        max(map(cell_len, column)) for column in zip(*(row for row in rows if len(row) > 1), strict=True)
    ]
    gap = 2 if sum(widths[1:]) + 2 * len(widths) + min([*widths[:1], 10]) <= width else 1
    styles = ["dim", *("bold" if line.strong or len(line.cells) == 1 else "" for line in section.lines)]
    for row, style in zip(rows, styles, strict=True):
        if len(row) > 1:
            numbers = "".join(
                " " * (gap + size - cell_len(cell)) + cell
                for cell, size in zip(row[1:], widths[1:], strict=True)
            )
            room = max(min(widths[0], width - cell_len(numbers)), 0)
            name = (
                row[0] + " " * (room - cell_len(row[0]))
                if cell_len(row[0]) <= room
                else f"{row[0]}\n{' ' * room}"
            )
            yield Text(name + numbers, style)
        elif row:
            yield Text(row[0], style)
    for note in section.notes:
        yield Text(printable(note), "" if section.topic == "trigger" else "dim")
    for line in section.code.splitlines():
        yield Text(printable(line), no_wrap=True, overflow="ignore")
