"""The options that commands share, and the outputs that they ask for."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from undilute.errors import UndiluteError
lazy from undilute.report import terminal
lazy from undilute.result import Result

Command = Callable[..., None]


def _options(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, and nothing else.")
as_of = click.option("--as-of", metavar="DATE", help="Look at the data as it stood at the end of this day.")
engine_options = _options(
    click.option(
        "--engine", metavar="URL", help="Like postgresql://…, trino://… or sc://…. By default, DuckDB."
    ),
    click.option("--memory", metavar="SIZE", help="Embedded DuckDB's memory limit, like 4GB."),
    click.option("--threads", type=click.IntRange(1, 4096), metavar="N", help="Embedded DuckDB's threads."),
)
output_options = _options(
    as_json,
    click.option("--html", metavar="FILE", help="Write the report."),
    click.option("--csv", metavar="FILE", help="Write the main table."),
    click.option("--plot", metavar="FILE", help="Write the charts, as .png, .svg or .pdf."),
    click.option("--details", is_flag=True, help="Also print checks, strata, days and every segment."),
    click.option("--strict", is_flag=True, help="Exit with 1 if a finding is invalid."),
)
READING = {
    "encoding": "A text file's encoding, if not UTF-8, like windows-1252.",
    "decimal": "A CSV's decimal mark, . or , if the file cannot tell.",
    "date_format": "A CSV's order of day and month, like %d/%m/%Y.",
    "sheet": "A workbook's sheet, if it has several.",
}
reading_options = _options(
    *(click.option(f"--{key.replace('_', '-')}", help=about) for key, about in READING.items())
)
each_files_options = _options(
    *(
        click.option(f"--{file}-{key.replace('_', '-')}", help=f"The same, for the {file} alone.")
        for key in READING
        for file in ("log", "outcomes")
    )
)


def take(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options.pop(name) for name in names}


def take_outputs(options: dict[str, Any]) -> dict[str, Any]:
    return take(options, "as_json", "html", "csv", "plot", "details", "strict")


def deliver(result: Result, *, as_json: bool, details: bool, strict: bool, **files: str | None) -> None:
    paths = [Path(path).resolve() for path in files.values() if path]
    if len(set(paths)) < len(paths):
        raise UndiluteError("--html, --csv and --plot each need a file of their own.")
    writers: dict[str, Callable[[str], object]] = {
        "html": result.to_html,
        "csv": result.to_csv,
        "plot": result.plot,
    }
    for kind, path in files.items():
        if path:
            writers[kind](path)
    if as_json:
        click.echo(result.to_json())
    else:
        terminal.show(result, terminal.console(), details=details)
    exit_if_invalid([result], strict=strict)


def exit_if_invalid(results: list[Result], *, strict: bool) -> None:
    if strict and any(result.is_invalid for result in results):
        sys.exit(1)
