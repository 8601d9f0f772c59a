"""The result as a person reads it in a terminal: the verdict, then the numbers, then the findings."""

import io
import sys
from collections.abc import Iterable, Iterator
from itertools import groupby

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from undilute.records import Answer, Finding
from undilute.report import answers, words
from undilute.report.sections import sections
from undilute.report.tables import Line, Section
from undilute.report.words import printable
lazy from undilute.report.index import Entry

_STYLES = {
    "good": "bold green",
    "bad": "bold red",
    "open": "bold",
    "invalid": "bold red",
    "warning": "yellow",
    "info": "dim",
}
_WIDTH = 80
_NAME = 14  # the least room for a name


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


def show_run(entries: list[Entry], console: Console) -> None:
    lines = (
        (one.verdict, f"{one.name}: {one.error or '; '.join(one.headline) or one.verdict.text}")
        for one in entries
    )
    console.print(
        _labelled((Text(verdict.label.upper(), _STYLES[verdict.tone]), text) for verdict, text in lines)
    )


def _parts(answer: Answer, width: int, details: bool) -> Iterator[RenderableType]:
    if statements := answers.opening(answer):
        yield _labelled((Text(one.label.upper(), _STYLES[one.tone]), one.text) for one in statements)
        yield ""
    yield Text.assemble(
        (printable(f"{answer.name}. " if answer.name else ""), "bold"), printable(words.subtitle(answer))
    )
    every = sections(answer)
    shown = [one for one in every if details or one.brief]
    for section in shown:
        yield ""
        yield from lay_out(section, width)
    if answer.findings:
        yield ""
        yield _labelled(map(_finding, answer.worst_findings_first))
    if len(shown) < len(every):
        yield Text("\nMore: --details, or the report (--html, to_html()).", "dim")


def _finding(finding: Finding) -> tuple[Text, str]:
    about = f"{finding.code} ({finding.metric})" if finding.metric else finding.code
    return Text(finding.severity, _STYLES[finding.severity]), f"{about}: {finding.message}"


def _labelled(entries: Iterable[tuple[Text, str]]) -> Table:
    grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, message in entries:
        grid.add_row(label, Text(printable(message)))
    return grid


def lay_out(section: Section, width: int) -> Iterator[RenderableType]:
    """Numbers are never cut short. A name that is too long for its column wraps."""
    yield Text(printable(section.title), "bold underline")
    lines = [(Line(section.columns), "dim"), *((one, "bold" if one.strong else "") for one in section.lines)]
    rows = (line.cells for line, _ in lines if len(line.cells) > 1)
    widths = [max(cell_len(printable(cell)) for cell in column) for column in zip(*rows, strict=True)]
    # Rich has no cell that spans a table, so each run of rows between two headings is a grid.
    for is_row, run in groupby(lines, lambda pair: len(pair[0].cells) > 1):
        if is_row:
            yield _grid(run, widths, width)
        else:
            yield from (Text(printable(cell), "bold") for line, _ in run for cell in line.cells)
    for note in section.notes:
        yield Text(printable(note), "dim" if section.lines else "")
    for line in section.code.splitlines():
        yield Text(printable(line), no_wrap=True, overflow="ignore")


def _grid(lines: Iterable[tuple[Line, str]], widths: list[int], width: int) -> Table:
    names, numbers = widths[0], widths[1:]
    gap = 2 if sum(numbers) + 2 * len(numbers) + min(names, _NAME) <= width else 1
    room = min(names, max(width - sum(numbers) - gap * len(numbers), _NAME))
    columns = (Column(width=size + gap, justify="right") for size in numbers)
    grid = Table.grid(Column(width=room, overflow="fold"), *columns)
    grid.width = room + sum(numbers) + gap * len(numbers)
    for line, style in lines:
        grid.add_row(*(Text(printable(cell)) for cell in line.cells), style=style)
    return grid
