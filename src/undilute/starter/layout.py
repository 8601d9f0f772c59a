"""What each of the user's files is: the assignments, a log of events, or a table of attributes."""

import math
import re
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from undilute.engines.base import Engine
from undilute.errors import UndiluteError, listing, suggestion
from undilute.sources import profiles
from undilute.sources.profiles import Profile, Profiled, profiled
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
    is_sure: bool = True  # of the variant
    unused: list[str] = field(default_factory=list)  # files that share no id with the assignments
    totals: dict[str, int] | None = None  # each arm's size, from another file

    @property
    def variant(self) -> Profile | None:
        return self.own.columns[self.variants[0]] if self.variants else None

    @property
    def rows_per_unit(self) -> float:
        unit = self.own.columns[self.units[0]] if self.units else None
        return unit.present / unit.distinct if unit else 1.0

    @property
    def crowd(self) -> Profile | None:
        return None if self.units or self.events else columns.crowd(self.own)

    @property
    def lists_orders(self) -> bool:
        """Then only the units that bought are in it."""
        own = self.own.columns.values()
        orders = (one for one in own if names.ORDER.are_all(one.name) and names.ID.within(one.name))
        amounts = [one for one in own if names.MONEY.within(one.name) and one.low is not None]
        all_paid = any(one.present == self.own.rows and (one.low or 0) > 0 for one in amounts)
        return all_paid and not self.events and any(one.present == self.own.rows for one in orders)


def find(
    engine: Engine, files: list[Profiled], experiment: str | None = None, variant: str | None = None
) -> Layout:
    whole = max(files, key=lambda file: (bool(variant and file.table.lookup(variant)), _assigns(file)))
    own, others = _one_experiment(engine, whole, experiment)
    scores = columns.variant_scores(own)
    if variant:
        scores[_named_variant(own, variant)] = math.inf
    variants = columns.best_first(scores)
    if variants:
        own = _without_unassigned(engine, own, own.columns[variants[0]])
    units = columns.units(own, own.columns[variants[0]] if variants else None)
    layout = Layout(own, whole, variants, units, others)
    layout.is_sure = max(scores.values(), default=0) >= 2
    if units and columns.times(own, of_entry=False):
        _as_log(engine, layout)
    for file in files:
        if file is not whole:
            _join(layout, file)
    return layout


def _named_variant(file: Profiled, name: str) -> str:
    column = file.columns.get(file.table.find(name))
    if column is None or len(column.levels) < 2:
        raise UndiluteError(f"--variant: {name!r} does not hold a few labels.")
    return column.name


def _narrowed(engine: Engine, file: Profiled, condition: str) -> Profiled:
    where = " AND ".join(filter(None, [file.source.where, condition]))
    return profiled(engine, file.source.model_copy(update={"where": where}))


def _without_unassigned(engine: Engine, file: Profiled, variant: Profile) -> Profiled:
    """A label like NA is no arm."""
    strays = [label for label in variant.levels if " ".join(words(label)) in names.UNASSIGNED]
    if not strays or len(variant.levels) - len(strays) < 2:
        return file
    return _narrowed(engine, file, profiles.is_none_of(variant, strays))


def _as_log(engine: Engine, layout: Layout) -> None:
    """A log with no variants is history. One that names them only on some rows is its own events too."""
    whole, variant, unit = layout.whole, layout.variant, layout.whole.columns[layout.units[0]]
    if variant is None or not layout.is_sure:
        if unit.distinct >= 0.8 * unit.present:
            return
        layout.variants = []
    elif whole.columns[variant.name].present == whole.rows or unit.distinct == unit.present:
        return
    elif variant.present < layout.own.rows:
        layout.own = _narrowed(engine, layout.own, f"{profiles.quoted(variant.name)} IS NOT NULL")
    layout.events[_name_of(whole, layout)] = Joined(whole, layout.units)


def _assigns(file: Profiled) -> float:
    """Where a log repeats the variant, the table with a row per unit is the assignments."""
    has_many = columns.SURE * 2 if columns.experiments(file) else 0
    units = [file.columns[name].distinct / file.rows for name in columns.units(file, None)]
    return max([has_many, *columns.variant_scores(file).values()]) + max(units, default=0)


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
    return _narrowed(engine, file, profiles.equals(column, chosen)), [
        name for name in known if name != chosen
    ]


def _join(layout: Layout, file: Profiled) -> None:
    variant, size = layout.variant, columns.crowd(file)
    is_daily = size and "cumulative" not in words(size.name)
    if layout.lists_orders and variant and size and is_daily and variant.name in file.columns:
        layout.totals = {
            arm: int(units) for arm, units in file.sums_by(size, file.columns[variant.name]).items()
        }
        return
    pairs = _shared_ids(layout, file)
    if not pairs:
        layout.unused.append(file.title)
        return
    if not (layout.events or layout.attributes):  # the first table that joins settles the unit
        layout.units = list(dict.fromkeys([pairs[0][0], *layout.units]))
    joined = Joined(file, [theirs for ours, theirs in pairs if ours == layout.units[0]])
    if not joined.units:
        layout.unused.append(file.title)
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
    for ours, theirs in product(ids(layout.own), ids(file)):
        if shared := layout.own.shared(ours, file, theirs):
            overlap = shared / ours.distinct + shared / theirs.distinct
            scores[ours.name, theirs.name] = (
                _likeness(ours, theirs) + overlap + ours.distinct / layout.own.rows
            )
    return sorted((pair for pair in scores if scores[pair] > 2), key=lambda pair: -scores[pair])


def _likeness(ours: Profile, theirs: Profile) -> float:
    cannot_be_chance = ours.kind == "text" or (ours.high or 0) > 1e5
    named_as_units = min(columns.unit_score(ours), 2) / 4 + min(columns.unit_score(theirs), 2) / 2
    return (words(ours.name) == words(theirs.name)) + cannot_be_chance + named_as_units


def _holds_attributes(layout: Layout, joined: Joined) -> bool:
    """A row per unit, with no outcome, and no time that falls in the experiment."""
    file, unit = joined.file, joined.file.columns[joined.units[0]]
    others = [
        one for one in file.columns.values() if one is not unit and not columns.is_row_number(file, one)
    ]
    told = [one.name for one in others if not (names.EARLIER.within(one.name) or columns.is_time(one))]
    if unit.distinct < unit.present or any(names.rank(name) or names.EVENT.within(name) for name in told):
        return False
    entries = [layout.own.columns[name].moments for name in columns.times(layout.own, of_entry=True)]
    began = min((moments[0] for moments in entries if moments), default=None)
    for column in filter(columns.is_time, others):
        is_older = began is not None and column.moments is not None and column.moments[1] < began
        if not (is_older or names.NOT_NOW.within(column.name) or names.ATTRIBUTE.within(" ".join(told))):
            return False
    return bool(others)


def _name_of(file: Profiled, layout: Layout) -> str:
    sheet = file.source.sheet
    own = sheet if isinstance(sheet, str) else Path(file.source.table or "").name
    name = re.split(r"[-_]?[.*]", own)[0] or "events"
    taken = [*layout.events, *layout.attributes]
    return f"{name}_{len(taken) + 1}" if name in taken else name
