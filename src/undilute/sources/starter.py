"""A commented first spec, from the names and types in the user's files. Every guess is marked as one."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from undilute import output
from undilute.engines.base import Engine
from undilute.engines.connecting import connect
from undilute.engines.dialect import Dialect
from undilute.errors import UndiluteError
from undilute.sources.tables import NUMERIC, TIMES, Needs, Table
from undilute.spec.load import toml_key, toml_value
from undilute.spec.models import Assignments, Source
from undilute.spec.values import label
lazy from undilute.sources import clocks, locations

_VARIANT = "variant", "variation", "^arm$", "treat", "bucket", "group", "condition", "segment", "cohort"
_UNIT = "^unit(.?id)?$", "user", "customer", "visitor", "buyer", "account", "member", "household", "^id$"
_TIME = "assign|expos|enrol", "^(?!created|signup|updated).*_at$", "time", "date", "^ts$", "^day$", "_at$"
_OUTCOME = "revenue|amount|spend|price|value|sales|click|conver|success|visit|purchase|order"
_TRIGGER = "eligible|trigger|exposed|fired"
_SAMPLE = 20_000


@dataclass(frozen=True)
class _File:
    path: str
    table: Table
    labels: dict[str, list[str]]  # of the columns that have few
    times: list[str]

    def guess(self, patterns: tuple[str, ...], among: list[str] | None = None) -> str | None:
        columns = list(self.table.columns) if among is None else among
        # A column that is just the word, or its id, beats one like user_country or age_group.
        shapes = "^(?:{})(.?id)?$", "(?:{}).*id$", "{}"
        wanted = (re.compile(shape.format(word), re.IGNORECASE) for word in patterns for shape in shapes)
        return next((name for pattern in wanted for name in columns if pattern.search(name)), None)

    @property
    def variant(self) -> str | None:
        fewest_first = sorted(self.labels, key=lambda name: len(self.labels[name]))
        return self.guess(_VARIANT, [name for name in fewest_first if len(self.labels[name]) > 1])

    @property
    def time(self) -> str | None:
        texts = [name for name, kind in self.table.columns.items() if kind == "text"]
        return self.guess((*_TIME, ""), self.times) or self.guess(("assigned", "_at$", "time"), texts)

    def measures(self) -> list[str]:
        numeric = [name for name, kind in self.table.columns.items() if kind in NUMERIC]
        others = self.variant, self.guess(_UNIT), self.guess(("session",)), *self.times
        return [
            name
            for name in numeric
            if name not in others
            and not re.search(f"(_|[a-z](?-i:(?=I))|^)id$|{_TRIGGER}", name, re.IGNORECASE)
        ]


def write_starter(paths: list[str], target: Path) -> str:
    if target.exists():
        raise UndiluteError(f"{target} exists, and init overwrites nothing. Name another file with --output.")
    with connect(None, None, Path(), "UTC") as engine:
        found = _joined([_look(engine, path, target.parent) for path in paths], target.parent)
    own = next((file for file in found if file.variant), found[0])
    is_past = not own.variant and bool(own.time and own.guess(_UNIT))  # a log with no experiment in it
    events: dict[str, _File] = {}
    for place, file in enumerate(file for file in found if file is not own or is_past):
        name = re.split(r"[-_]?[.*]", Path(file.path).name)[0] or "events"
        events[f"{name}_{place + 1}" if name in events else name] = file
    lines = [
        "# A starter spec. Every value is a guess from the columns' names, so check each one.",
        "",
        *(_past_units(own) if is_past else _assignments(own)),
    ]
    lines += _window(bool(own.time) and not is_past) if events else []
    for name, file in events.items():
        lines += [
            f"[events.{toml_key(name)}]",
            *_source(file),
            *_key("session", file.guess(("session",)), "unique within a unit"),
            "",
        ]
    lines += _trigger(events) + _metrics(own, events)
    text = "\n".join(lines)
    output.write(target, text)
    return text


def _look(engine: Engine, path: str, folder: Path) -> _File:
    source = Source(table=path)
    table = engine.open(source, [])
    table = engine.typed(table, source, Needs(lenient=True).add((name, "value") for name in table.columns))
    labels = {}
    for name in (name for name, kind in table.columns.items() if kind in ("text", *NUMERIC)):
        column = engine.dialect.quote(name)
        rows = engine.fetch(
            f"SELECT DISTINCT {column} FROM (FROM {table.sql} LIMIT {_SAMPLE}) WHERE {column} IS NOT NULL "
            "LIMIT 11"
        )
        if len(rows) <= 10:
            labels[name] = sorted(label(value) for (value,) in rows)
    return _File(Path(os.path.relpath(path, folder)).as_posix(), table, labels, _times(engine, table))


def _times(engine: Engine, table: Table) -> list[str]:
    """Dates and times, and counts since 1970 that are named like times."""
    found = []
    for name, kind in table.columns.items():
        if kind in TIMES or re.search(r"(_at|time|timestamp|(^|_)ts)(_ms)?$", name, re.IGNORECASE):
            with suppress(UndiluteError):
                found.append(clocks.as_stored(engine, table, name, "UTC").column)
    return found


def _joined(found: list[_File], folder: Path) -> list[_File]:
    """Files with the same columns are one source, if they are named alike and a glob means just them."""
    alike: dict[object, list[_File]] = {}
    for file in found:
        alike.setdefault((*file.table.columns, re.sub(r"\d+", "", Path(file.path).name)), []).append(file)
    joined = []
    for same in alike.values():
        paths = [file.path for file in same]
        start = _shared_start(paths)
        end = _shared_start([path[len(start) :][::-1] for path in paths])[::-1]
        pattern = f"{start}*{end}"
        exact = len(same) > 1 and locations.find(pattern, folder) == sorted(
            str(folder / path) for path in paths
        )
        joined += [replace(same[0], path=pattern)] if exact else same
    return joined


def _shared_start(texts: list[str]) -> str:
    alike = takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in alike)


def _key(key: str, value: object, comment: str) -> list[str]:
    return [f'# {key} = "…"  # {comment}' if value is None else f"{key} = {toml_value(value)}  # {comment}"]


def _source(file: _File) -> list[str]:
    columns = f"# Columns: {toml_value(list(file.table.columns)[:40])[1:-1]}"
    return [
        columns,
        f"table = {toml_value(file.path)}",
        *_key("unit", file.guess(_UNIT), "what was randomised"),
        *_key("time", file.time, "when the row happened"),
    ]


def _assignments(file: _File) -> list[str]:
    labels = file.labels.get(file.variant or "", [])
    control = Assignments(table=file.path).control_among(labels)
    lines = ["[assignments]", *_source(file), *_key("variant", file.variant, "which variant the unit got")]
    lines += _key("control", control, f"one of {toml_value(labels)[1:-1] or 'the labels'}")
    return [
        *lines,
        f"# split = {toml_value(dict.fromkeys(labels or ['control', 'treatment'], 50))}  # as planned; "
        "equal if left out",
        "",
    ]


def _past_units(file: _File) -> list[str]:
    unit, sql = file.guess(_UNIT) or "", Dialect()
    units = (
        f"SELECT DISTINCT {sql.quote(unit)} FROM {sql.literal(file.path)} WHERE {sql.quote(unit)} IS NOT NULL"
    )
    advice = "# No column of variants was found. Without one, run `undilute calibrate` or `undilute plan`."
    return ["[assignments]", advice, f"query = {toml_value(units)}", f"unit = {toml_value(unit)}", ""]


def _window(assignment_is_timed: bool) -> list[str]:
    history = ("" if assignment_is_timed else "# ") + 'history = "28d"  # earlier events reduce the noise'
    start = "# start = 2026-02-01" + ("" if assignment_is_timed else "  # history needs this")
    return ["[window]", start, "# end = 2026-02-15  # exclusive", history, ""]


def _trigger(events: dict[str, _File]) -> list[str]:
    for name, file in events.items():
        if column := file.guess((_TRIGGER,)):
            when = f"# when = {toml_value(column)}  # true where it fired or, in control, would have"
            return [
                "# For a feature that few units meet:",
                "# [trigger]",
                f"# events = {toml_value(name)}",
                when,
                "",
            ]
    return []


def _metrics(own: _File, events: dict[str, _File]) -> list[str]:
    metrics: dict[str, list[str]] = {}
    for source, file in events.items():
        reads = f"events = {toml_value(source)}"
        for column in file.measures()[:5]:
            kind = "mean" if len(file.labels.get(column, [0] * 3)) <= 2 else "sum"
            metrics[f"{source}_{column}" if column in metrics else column] = [
                reads,
                f"{kind} = {toml_value(column)}  # or sum, count, any, mean, ratio",
            ]
        metrics[f"{source}_per_unit"] = [reads, 'count = "*"']
    if not events:
        likely = [name for name in own.measures() if re.search(_OUTCOME, name, re.IGNORECASE)]
        hint = '# covariates = ["…"]  # columns that were known before assignment'
        metrics = {
            column: [f"mean = {toml_value(column)}", hint] for column in (likely or own.measures())[:10]
        }
    metrics = metrics or {"rows": ['count = "*"']}
    lines = [line for name, keys in metrics.items() for line in (f"[metrics.{toml_key(name)}]", *keys, "")]
    return [
        *lines,
        "[analysis]",
        f"# primary = {toml_value(next(iter(metrics)))}  # the metric that decides",
        "",
    ]
