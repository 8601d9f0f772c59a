"""Files, as DuckDB table functions. DuckDB's sniffer finds a CSV's dialect; we only pass it options."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import date, datetime
from itertools import islice
from typing import Any

from undilute.engines.base import Engine
from undilute.engines.dialect import Dialect
from undilute.engines.sql import select, when
from undilute.errors import UndiluteError
from undilute.sources import json_files, locations
from undilute.sources.arguments import path_sql, struct, unshadowed
from undilute.sources.locations import format_of
from undilute.sources.tables import Table
from undilute.spec.load import toml_key
from undilute.spec.models import Source

_TITLE_LINES = 12
_FEW_ROWS = 5
_SQL = Dialect()


@dataclass(frozen=True)
class TextFile:
    """Files whose values arrive as text."""

    scans: dict[str, str]  # by path
    first_line: int = 1
    delimiter: str = ""

    def load(self, table: Table, columns: list[str], untrimmed: Container[str] = ()) -> str:
        """The needed columns, trimmed. A row of nothing but separators is not a row."""
        text = {
            name: f"NULLIF(TRIM({_SQL.quote(name)}), '')"
            for name, kind in table.columns.items()
            if kind == "text"
        }
        listed = {
            _SQL.quote(name): text[name] if name in text and name not in untrimmed else _SQL.quote(name)
            for name in columns or list(table.columns)[:1]
        }
        if not self.delimiter:
            return select(listed, table.sql)
        # TRIM is slow, and a first value that starts with a visible character settles it.
        starts = f"{_SQL.quote(next(iter(text)))} BETWEEN '!' AND '~'"
        filled = when(starts, "true", f"COALESCE({', '.join(text.values())}) IS NOT NULL")
        return select(listed, table.sql, f"WHERE {filled}")

    def check_quotes(self, engine: Engine) -> None:
        """Tab-separated files are often written without quoting, so two stray quotes can swallow rows."""
        swallowed = "contains(COLUMNS(*)::VARCHAR, chr(9)) AND contains(COLUMNS(*)::VARCHAR, chr(10))"
        for path, scan in self.scans.items() if self.delimiter == "\t" else ():
            if engine.fetch(
                f"SELECT 1 FROM (SELECT {swallowed} FROM {scan}) WHERE greatest(*COLUMNS(*)) LIMIT 1"
            ):
                raise UndiluteError(f"{path} has a quote that runs over other rows. Remove or escape it.")

    def locate(self, engine: Engine, column: str, value: str) -> str:
        """Where a value first stands. Blank lines and line breaks in values are not counted."""
        for path, scan in self.scans.items():
            numbered = f"SELECT row_number() OVER () AS __row, TRIM(COLUMNS(*)::VARCHAR) FROM {scan}"
            found = (
                f"SELECT __row FROM ({numbered}) WHERE {_SQL.quote(column)} = {_SQL.literal(value)} LIMIT 1"
            )
            if column in engine.describe(numbered) and (rows := engine.fetch(found)):
                return f"{path}, line {rows[0][0] + self.first_line - 1}"
        return next(iter(self.scans))


@dataclass(frozen=True)
class Headers:
    """The columns of each of the files that are read together, in lower case."""

    columns: dict[str, set[str]]
    unclear: Container[str] = ()  # keys of JSON that come in several letter cases

    def lacking(self, column: str) -> list[str]:
        return [path for path, names in self.columns.items() if column.casefold() not in names]

    def fault(self, column: str) -> str | None:
        """The rows of a file that lacks a column would pass for ones whose value is missing."""
        if column.casefold() in self.unclear:
            return f"The key {column!r} comes in several letter cases, or both flat and nested. Use one."
        lacking = self.lacking(column)
        if not 0 < len(lacking) < len(self.columns):  # a folder's name or a query may give it to all
            return None
        return (
            f"{lacking[0]} has no column {column!r}, which other files have. If it was renamed, make the "
            f"files alike. Otherwise say what it holds there, as fill = {{ {toml_key(column)} = VALUE }}, "
            'with "" for a missing value.'
        )


@dataclass(frozen=True)
class Scan:
    sql: str
    layout: Headers
    text: TextFile | None = None


def scan(engine: Engine, paths: list[str], source: Source, expected: list[str]) -> Scan:
    """Of files in one format, as `unpacking` leaves them."""
    if format_of(paths[0]) == "parquet":
        return _parquet(engine, paths, source)
    unclear: set[str] = set()
    if format_of(paths[0]) == "json":
        read = {path: json_files.scan(engine, path) for path in paths}
        file = TextFile({path: one.sql for path, one in read.items()})
        unclear = {*one.unclear for one in read.values()}
    else:
        sniffed = {path: _csv(engine, path, expected) for path in paths}
        if len({found[2] for found in sniffed.values()}) > 1:
            raise UndiluteError(f"{source.table} matches files with different separators. Save them alike.")
        _, first_line, delimiter = sniffed[paths[0]]
        file = TextFile({path: found[0] for path, found in sniffed.items()}, first_line, delimiter)
    _check_copies(engine, file.scans)
    if len(paths) == 1 and not source.fill:
        return Scan(file.scans[paths[0]], Headers({}, unclear), file)
    layout = _layout((path, engine.describe(f"FROM {one}")) for path, one in file.scans.items())
    fills = {name: f"CAST({_fill(value)} AS VARCHAR)" for name, value in source.fill.items()}
    parts = (_filled(one, path, layout, fills) for path, one in file.scans.items())
    return Scan(
        f"({' UNION ALL BY NAME '.join(parts)})", replace(_with_fills(layout, source), unclear=unclear), file
    )


def _parquet(engine: Engine, paths: list[str], source: Source) -> Scan:
    def together(some: list[str]) -> str:
        listed = f"read_parquet([{', '.join(map(path_sql, some))}], union_by_name = true"
        own = engine.describe(f"FROM {listed}, hive_partitioning = false)") if "=" in paths[0] else {}
        return f"{listed}{unshadowed(paths[0], own)})"

    if len(paths) == 1 and not source.fill:
        return Scan(together(paths), Headers({}))
    _check_copies(engine, {path: f"read_parquet({path_sql(path)})" for path in paths})
    schemas = f"parquet_schema([{', '.join(map(path_sql, paths))}])"
    listed = engine.fetch(
        f"SELECT file_name, list((name, num_children)) FROM {schemas} GROUP BY 1 ORDER BY 1"
    )
    fields = {path: set(_fields(iter(nodes[1:]), nodes[0][1])) for path, nodes in listed}
    layout = _layout((path, map(".".join, own)) for path, own in fields.items())

    def with_fields(some: list[str]) -> str:
        """A nested field that some files lack gets a column of its own, as in JSON, so that it is checked."""
        nested = {names for path in some for names in fields.get(path, ()) if len(names) > 1}
        own = "".join(
            f", {'.'.join(map(_SQL.quote, names))} AS {_SQL.quote('.'.join(names))}"
            for names in sorted(nested)
            if layout.lacking(".".join(names))
        )
        return f"(SELECT *{own} FROM {together(some)})" if own else together(some)

    alike: dict[tuple[bool, ...], list[str]] = {}
    for path, names in layout.columns.items():
        alike.setdefault(tuple(name.casefold() in names for name in source.fill), []).append(path)
    if not source.fill:
        return Scan(with_fields(paths), layout)
    fills = {name: _fill(value) for name, value in source.fill.items()}
    parts = (_filled(with_fields(some), some[0], layout, fills) for some in alike.values())
    return Scan(f"({' UNION ALL BY NAME '.join(parts)})", _with_fills(layout, source))


def _fields(nodes: Iterator[tuple[str, int | None]], count: int) -> Iterator[tuple[str, ...]]:
    """The names down to each field, from a schema listed depth first. Lists and maps are not opened."""
    for name, children in islice(nodes, count):
        inner = list(_fields(nodes, children or 0))
        yield (name,)
        if children != 1 or inner[0][0] not in ("list", "array", "bag", "key_value", "map"):
            yield from ((name, *names) for names in inner)


def _layout(columns: Iterable[tuple[Any, ...]]) -> Headers:
    return Headers({path: {name.casefold() for name in names} for path, names in columns})


def _with_fills(layout: Headers, source: Source) -> Headers:
    return _layout((path, [*names, *source.fill]) for path, names in layout.columns.items())


def _fill(value: object) -> str:
    if isinstance(value, date):
        return f"{'TIMESTAMP' if isinstance(value, datetime) else 'DATE'} {_SQL.literal(str(value))}"
    return "NULL" if value == "" else _SQL.constant(value)


def _filled(scan: str, path: str, layout: Headers, fills: dict[str, str]) -> str:
    lacked = (
        f", {sql} AS {_SQL.quote(name)}"
        for name, sql in fills.items()
        if name.casefold() not in layout.columns[path]
    )
    return f"SELECT *{''.join(lacked)} FROM {scan}"


def _check_copies(engine: Engine, scans: dict[str, str]) -> None:
    """Parts of only a few rows, or none, may be alike by chance."""
    for one, other in locations.copies(list(scans)):
        if engine.fetch(f"SELECT 1 FROM {scans[one]} LIMIT 1 OFFSET {_FEW_ROWS}"):
            raise locations.twice(one, other)


def _csv(engine: Engine, path: str, expected: list[str]) -> tuple[str, int, str]:
    """A strict scan of the file as text, the line of its first row, and its delimiter."""
    # A sniffed comment character would drop rows that start with it.
    options = f"{path_sql(path)}, header = true, comment = ''"
    wanted = {name.strip().casefold() for name in expected}
    best, best_score = None, (-1, False)
    for delimiter, quote, escape, skip, columns in _dialects(engine, options):
        names = [column["name"] for column in columns]
        score = len(wanted & {name.casefold() for name in names}), len(names) > 1
        if score > best_score:
            best, best_score = (delimiter, quote, escape, skip, names), score
        if (score[0] and score[1]) or (not wanted and score[1]):
            break
    assert best is not None
    delimiter, quote, escape, skip, names = best
    if twice := [name for name in expected if name in names and f"{name}_1" in names[names.index(name) :]]:
        _check_header(engine, options, best, twice)
    # Quotes may first appear past the sniffer's sample.
    quote, escape = (mark if mark in ('"', "\\") else '"' for mark in (quote, escape))
    dialect = (
        f"delim = {_SQL.literal(delimiter)}, quote = {_SQL.literal(quote)}, escape = {_SQL.literal(escape)}"
    )
    typed = struct(dict.fromkeys(names, "VARCHAR"))
    options += f", nullstr = ['', '\\N', 'NULL']{unshadowed(path, names)}"  # as databases export them
    return (
        f"read_csv({options}, {dialect}, skip = {skip}, auto_detect = false, columns = {typed})",
        skip + 2,
        delimiter,
    )


def _check_header(
    engine: Engine, options: str, dialect: tuple[str, str, str, int, list[str]], names: list[str]
) -> None:
    """DuckDB renames a repeated column to name_1, and we would read the first without a word."""
    bare = options.replace("header = true", "header = false")
    [header] = engine.fetch(
        f"FROM read_csv({bare}, delim = {_SQL.literal(dialect[0])}, skip = {dialect[3]}) LIMIT 1"
    )
    if repeated := [name for name in names if header.count(name) > 1]:
        raise UndiluteError(f"The header holds the column {repeated[0]!r} twice. Rename one.")


def _dialects(engine: Engine, options: str) -> Iterator[tuple[str, str, str, int, list[dict[str, str]]]]:
    """What the sniffer reports: as it is, then looking past ragged rows and each line of a title."""
    query = "SELECT Delimiter, Quote, Escape, SkipRows, Columns FROM sniff_csv({}, all_varchar = true{})"
    failure, reported = None, False
    for extra in ["", *(f", ignore_errors = true, skip = {skip}" for skip in range(_TITLE_LINES))]:
        try:
            [found] = engine.fetch(query.format(options, extra))
        except UndiluteError as error:
            if "encoding" in str(error):
                raise
            failure = failure or error
        else:
            reported = True
            yield found
    if failure and not reported:
        raise failure
