"""The user's files as sources. Several may be one: a file for each arm, or the parts of a log."""

import re
from itertools import takewhile
from pathlib import Path

from undilute.engines.base import Engine
from undilute.sources import locations, profiles, workbooks
from undilute.sources.profiles import Profiled, profiled
from undilute.spec.models import Source, validated
from undilute.starter import columns, names
from undilute.starter.names import words


def sources(engine: Engine, paths: list[str], reading: dict[str, str]) -> list[Profiled]:
    alike: dict[frozenset[str], list[Profiled]] = {}
    for path in dict.fromkeys(paths):
        for file in _sheets(engine, validated(Source, {"table": path} | reading)):
            alike.setdefault(frozenset(file.table.columns), []).append(file)
    return [*_together(engine, same) for same in alike.values()]


def _sheets(engine: Engine, source: Source) -> list[Profiled]:
    """Sheets with the same columns are one source. One with a single column, or no rows, holds notes."""
    path = engine.options.folder / (source.table or "")
    is_book = not source.sheet and path.is_file() and locations.format_of(str(path)) == "workbook"
    alike: dict[frozenset[str], list[str]] = {}
    for name in workbooks.sheets(str(path)) if is_book else ():
        table = engine.open(source.model_copy(update={"sheet": name}), [])
        if len(table.columns) > 1 and profiles.has_rows(engine, table):
            alike.setdefault(frozenset(table.columns), []).append(name)
    sheets: list[str | list[str] | None] = [same if len(same) > 1 else same[0] for same in alike.values()]
    return [profiled(engine, source.model_copy(update={"sheet": one})) for one in sheets or [source.sheet]]


def _together(engine: Engine, files: list[Profiled]) -> list[Profiled]:
    """Files with the same columns are one for each arm, or parts of one log, or else different logs."""
    if len({file.source.table for file in files}) == 1:
        return files
    paths, first = [file.source.table or "" for file in files], files[0]
    has_arms = max(columns.variant_scores(first).values(), default=0) >= columns.SURE
    if not has_arms and (labels := _labels_of_files(paths)):
        name = "arm of file" if first.table.lookup("variant") else "variant"
        keys = {"query": profiles.stacked(dict(zip(paths, labels, strict=True)), name), "table": None}
    elif pattern := _glob(paths, engine.options.folder):
        keys = {"table": pattern}
    elif has_arms or len({_undated(path) for path in paths}) == 1:
        keys = {"query": profiles.stacked(dict.fromkeys(paths), ""), "table": None}
    else:
        return files
    return [profiled(engine, first.source.model_copy(update=keys))]


def _labels_of_files(paths: list[str]) -> list[str] | None:
    named = [words(re.sub(r"(\.\w+)+$", "", path).replace(".", " ")) for path in paths]
    shared = set.intersection(*map(set, named))
    labels = ["_".join(word for word in own if word not in shared) for own in named]
    is_said = any(names.ARM.has(word) or word in ("group", "version") for word in shared)
    is_said |= any(names.CONTROL.within(label) or names.AS_BEFORE.has(label) for label in labels) or {
        "a",
        "b",
    } <= set(labels)
    return labels if is_said and all(labels) and len(set(labels)) == len(labels) else None


def _glob(paths: list[str], folder: Path) -> str | None:
    """If they are named alike, and it means just them."""
    if len({_undated(path) for path in paths}) > 1:
        return None
    start = _shared_start(paths)
    end = _shared_start([path[len(start) :][::-1] for path in paths])[::-1]
    exact = locations.find(f"{start}*{end}", folder) == sorted(str(folder / path) for path in paths)
    return f"{start}*{end}" if exact else None


def _undated(path: str) -> tuple[str, ...]:
    return tuple(word for word in words(Path(path).name.replace(".", " ")) if not names.PART.has(word))


def _shared_start(texts: list[str]) -> str:
    alike = takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in alike)
