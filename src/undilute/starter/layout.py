"""What each of the user's files is: the assignments, a log of events, or a table of attributes."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from undilute.engines.base import Engine
from undilute.errors import UndiluteError, listing, suggestion
from undilute.sources import locations, profiles
from undilute.sources.profiles import Profile, Profiled, profiled
from undilute.spec.models import Source, validated
from undilute.starter import columns, names
from undilute.starter.names import words


@dataclass(frozen=True)
class Joined:
    """Another table, and its columns that may hold the assignments' ids."""

    file: Profiled
    units: list[str]


@dataclass
class Layout:
    own: Profiled
    whole: Profiled  # with the other experiments' rows
    variants: list[str]  # none, for a log with no experiment in it
    units: list[str]
    experiments: list[str] = field(default_factory=list)  # the others that the assignments hold
    events: dict[str, Joined] = field(default_factory=dict)
    attributes: dict[str, Joined] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)  # files that share no id with the assignments

    @property
    def variant(self) -> Profile | None:
        return self.own.columns[self.variants[0]] if self.variants else None


def find(engine: Engine, paths: list[str], reading: dict[str, str], experiment: str | None) -> Layout:
    each = [profiled(engine, validated(Source, {"table": path} | reading)) for path in dict.fromkeys(paths)]
    alike: dict[frozenset[str], list[Profiled]] = {}
    for file in each:
        alike.setdefault(frozenset(file.table.columns), []).append(file)
    files = [*_together(engine, same) for same in alike.values()]
    place = max(range(len(files)), key=lambda place: _assigns(files[place]))
    own, others = _one_experiment(engine, whole := files.pop(place), experiment)
    scores = columns.variant_scores(own)
    variants = columns.best_first(scores)
    layout = Layout(
        own, whole, variants, columns.units(own, own.columns[variants[0]] if variants else None), others
    )
    is_log = layout.units and own.columns[layout.units[0]].distinct < 0.8 * own.rows
    if is_log and columns.times(own, of_entry=False) and max(scores.values(), default=0) < 2:
        layout.variants = []
        layout.events[_name_of(own, layout)] = Joined(own, layout.units)
    for file in files:
        _join(layout, file)
    return layout


def _assigns(file: Profiled) -> float:
    """Where a log repeats the variant, the table with a row per unit is the assignments."""
    has_many = columns.SURE * 2 if columns.experiments(file) else 0
    units = [file.columns[name].distinct / file.rows for name in columns.units(file, None)]
    return max([has_many, *columns.variant_scores(file).values()]) + max(units, default=0)


def _together(engine: Engine, files: list[Profiled]) -> list[Profiled]:
    """Files with the same columns are one for each arm, or parts of one log, or else different logs."""
    if len(files) == 1:
        return files
    paths, first = [file.source.table or "" for file in files], files[0]
    has_arms = max(columns.variant_scores(first).values(), default=0) >= columns.SURE
    if not has_arms and (labels := _labels_of_files(paths)):
        name = "arm of file" if first.table.lookup("variant") else "variant"
        keys = {"query": profiles.stacked(dict(zip(paths, labels, strict=True)), name), "table": None}
    elif pattern := _glob(paths, engine.options.folder):
        keys = {"table": pattern}
    elif has_arms or len({re.sub(r"\d+", "", Path(path).name) for path in paths}) == 1:
        keys = {"query": profiles.stacked(dict.fromkeys(paths), ""), "table": None}
    else:
        return files
    return [profiled(engine, first.source.model_copy(update=keys))]


def _labels_of_files(paths: list[str]) -> list[str] | None:
    named = [words(re.sub(r"(\.\w+)+$", "", path).replace(".", " ")) for path in paths]
    shared = set.intersection(*map(set, named))
    labels = ["_".join(word for word in own if word not in shared) for own in named]
    is_said = any(names.ARM.has(word) or word in ("group", "version") for word in shared)
    is_said |= any(names.CONTROL.within(label) for label in labels) or {"a", "b"} <= set(labels)
    return labels if is_said and all(labels) and len(set(labels)) == len(labels) else None


def _glob(paths: list[str], folder: Path) -> str | None:
    """If they are named alike, and it means just them."""
    if len({re.sub(r"\d+", "", Path(path).name) for path in paths}) > 1:
        return None
    start = os.path.commonprefix(paths)  # noqa: RUF071
    end = os.path.commonprefix([path[len(start) :][::-1] for path in paths])[::-1]  # noqa: RUF071
    exact = locations.find(f"{start}*{end}", folder) == sorted(str(folder / path) for path in paths)
    return f"{start}*{end}" if exact else None


def _one_experiment(engine: Engine, file: Profiled, wanted: str | None) -> tuple[Profiled, list[str]]:
    """By default the largest. Also the names of the others."""
    column = next((file.columns[name] for name in columns.experiments(file)), None)
    if column is None:
        if wanted:
            raise UndiluteError(f"--experiment: no column of {file.table.name} tells experiments apart.")
        return file, []
    known = sorted(column.levels, key=lambda name: -column.levels[name])
    if not (wanted or known):
        raise UndiluteError(
            f"{column.name!r} holds {column.distinct:,} experiments. Name one with --experiment."
        )
    if wanted and known and wanted not in known:
        raise UndiluteError(
            f"--experiment: {wanted!r} is not among {listing(known)}. {suggestion(wanted, known)}"
        )
    chosen = wanted or known[0]
    source = file.source.model_copy(update={"where": profiles.equals(column, chosen)})
    return profiled(engine, source), [name for name in known if name != chosen]


def _join(layout: Layout, file: Profiled) -> None:
    pairs = _shared_ids(layout, file)
    if not pairs:
        layout.unused.append(file.table.name)
        return
    if not (layout.events or layout.attributes):  # the first table that joins settles the unit
        layout.units = list(dict.fromkeys([pairs[0][0], *layout.units]))
    joined = Joined(file, [theirs for ours, theirs in pairs if ours == layout.units[0]])
    if not joined.units:
        layout.unused.append(file.table.name)
    elif _holds_attributes(layout, joined):
        layout.attributes[_name_of(file, layout)] = joined
    else:
        layout.events[_name_of(file, layout)] = joined


def _shared_ids(layout: Layout, file: Profiled) -> list[tuple[str, str]]:
    """Small whole numbers overlap by chance, so names count too."""

    def ids(table: Profiled) -> list[Profile]:
        typed = (one for one in table.columns.values() if columns.may_be_id(table, one))
        found = [one for one in typed if columns.is_named_id(one) or one.distinct > 2 * columns.MOST_ARMS]
        return sorted(found, key=lambda one: (-columns.unit_score(one), -one.distinct))[:8]

    scores = {}
    for ours, theirs in ((one, other) for one in ids(layout.own) for other in ids(file)):
        if shared := layout.own.shared(ours, file, theirs):
            evidence: float = (words(ours.name) == words(theirs.name)) + (
                ours.kind == "text" or (ours.high or 0) > 1e5
            )
            evidence += min(columns.unit_score(ours), 2) / 4 + min(columns.unit_score(theirs), 2) / 2
            overlap = shared / min(ours.distinct, theirs.distinct) + shared / max(
                ours.distinct, theirs.distinct
            )
            scores[ours.name, theirs.name] = evidence + overlap + ours.distinct / layout.own.rows
    return sorted((pair for pair in scores if scores[pair] > 2), key=lambda pair: -scores[pair])


def _holds_attributes(layout: Layout, joined: Joined) -> bool:
    """A row per unit, with no outcome, and no time that falls in the experiment."""
    file, unit = joined.file, joined.file.columns[joined.units[0]]
    others = [
        one for one in file.columns.values() if one is not unit and not columns.is_row_number(file, one)
    ]
    kinds = names.CONVERSION, names.MONEY, names.ACTIVITY, names.SLOWNESS, names.EVENT
    told = [one.name for one in others if not (names.EARLIER.within(one.name) or columns.is_time(one))]
    if unit.distinct < unit.present or any(kind.within(name) for kind in kinds for name in told):
        return False
    entries = [layout.own.columns[name].moments for name in columns.times(layout.own, of_entry=True)]
    began = min((moments[0] for moments in entries if moments), default=None)
    for column in filter(columns.is_time, others):
        is_older = began is not None and column.moments is not None and column.moments[1] < began
        if not (is_older or names.NOT_NOW.within(column.name) or names.ATTRIBUTE.within(" ".join(told))):
            return False
    return bool(others)


def _name_of(file: Profiled, layout: Layout) -> str:
    name = re.split(r"[-_]?[.*]", Path(file.source.table or "").name)[0] or "events"
    taken = [*layout.events, *layout.attributes]
    return f"{name}_{len(taken) + 1}" if name in taken else name
