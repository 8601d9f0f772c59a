"""The metrics that a table's columns suggest."""

from dataclasses import dataclass, field
from typing import Any

from undilute.sources import profiles
from undilute.sources.profiles import Profile, Profiled
from undilute.sources.tables import NUMERIC
from undilute.starter import columns, names
from undilute.starter.layout import Joined, Layout
from undilute.starter.names import words

_MOST = 12  # from one table


@dataclass(frozen=True)
class Guessed:
    name: str
    keys: dict[str, Any]  # its kind comes first
    instead: str = ""  # another kind that may be meant
    rank: float = 0  # as the primary metric


@dataclass
class Guesses:
    metrics: list[Guessed] = field(default_factory=list)
    covariates: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)  # numbers that might be metrics


def guessed(layout: Layout) -> Guesses:
    found = Guesses()
    if layout.variants:
        _of_assignments(layout, found)
    for name, joined in layout.events.items():
        _of_events(name, joined, found)
    found.metrics = found.metrics or [Guessed("rows", {"count": "*"})]
    return found


def _numbers(file: Profiled, taken: list[str]) -> list[Profile]:
    return [
        one
        for one in file.columns.values()
        if one.kind in NUMERIC
        and one.name not in taken
        and one.present
        and not (columns.is_time(one) or columns.is_row_number(file, one))
        and not (one.is_whole and not one.is_flag and columns.is_named_id(one))
        and not (one.is_flag and names.TRIGGER.within(one.name))
    ]


def _rank(name: str) -> float:
    kinds = {names.CONVERSION: 4, names.MONEY: 3, names.ACTIVITY: 2, names.SLOWNESS: 0.5, names.HARM: 0.5}
    return next((rank for kind, rank in kinds.items() if kind.within(name)), 0)


def _is_earlier(column: Profile, among: list[Profile]) -> bool:
    """By its name, or as voted_1996 is beside voted_1998."""
    *stem, year = words(column.name) or [""]
    later = (words(one.name) for one in among)
    is_dated = (
        year.isdigit() and int(year) > 1900 and any(own[:-1] == stem and own[-1:] > [year] for own in later)
    )
    return is_dated or names.EARLIER.within(column.name)


def _of_assignments(layout: Layout, found: Guesses) -> None:
    file, variant, unit = layout.own, layout.variants[0], layout.units[:1]
    numbers, order = _numbers(file, [variant, *unit]), list(file.columns)
    earlier = [one for one in numbers if _is_earlier(one, numbers)]
    rest = [one for one in numbers if one not in earlier and one.distinct > 1]
    plain = [one for one in rest if not names.ATTRIBUTE.within(one.name) and not names.ARM.within(one.name)]
    named = [one for one in rest if _rank(one.name) and (one in plain or _rank(one.name) > 1)]
    # Outcomes are usually added to the right of the variant.
    right = [one for one in plain if order.index(one.name) > order.index(variant) and not layout.events]
    chosen = [one for one in rest if one in named or one in right] or ([] if layout.events else plain or rest)
    chosen = sorted(sorted(chosen, key=lambda one: -_rank(one.name))[:_MOST], key=rest.index)
    found.covariates += [one.name for one in earlier[:_MOST]]
    found.passed_over += [one.name for one in rest if one not in chosen]
    repeats = bool(unit) and file.columns[unit[0]].distinct < 0.9 * file.rows
    for column in chosen:
        if not repeats:
            found.metrics.append(
                Guessed(column.name, {"mean": column.name} | _direction(column), "", _rank(column.name))
            )
        elif not columns.unit_score(file.columns[unit[0]]):  # a cluster, whose rows are its members
            keys = {"ratio": [column.name, "1"]} | _direction(column)
            found.metrics.append(Guessed(column.name, keys, "mean, to weigh units alike", _rank(column.name)))
        else:
            found.metrics.append(_over_rows(column))
    for column in filter(columns.is_time, file.columns.values()):
        if column.present < 0.9 * file.rows and _rank(column.name):  # such as converted_at
            happened = f"{profiles.quoted(column.name)} IS NOT NULL"
            found.metrics.append(Guessed(column.name, {"any": happened}, "", _rank(column.name)))
    if repeats and not layout.events:
        found.metrics += _of_each_event(file)


def _is_slowness(name: str) -> bool:
    return (
        names.SLOWNESS.within(name) or words(name)[:2] == ["response", "time"]
    ) and not names.ENJOYMENT.within(name)


def _direction(column: Profile) -> dict[str, Any]:
    return {"better": "lower"} if _is_slowness(column.name) or names.HARM.within(column.name) else {}


def _over_rows(column: Profile) -> Guessed:
    """Where a unit has many."""
    name, rank, direction = column.name, _rank(column.name), _direction(column)
    if _is_slowness(name) and not column.is_flag:
        return Guessed(f"{name}_p95", {"quantile": [name, 0.95]} | direction, "mean", 0.5)
    if column.is_flag and names.CONVERSION.within(name):
        return Guessed(name, {"any": name} | direction, "sum or mean", rank)
    if column.is_flag or names.AVERAGED.within(name):
        return Guessed(name, {"mean": name} | direction, "any, sum or ratio", rank)
    return Guessed(name, {"sum": name} | direction, "mean, max or quantile", rank)


def _of_each_event(file: Profiled) -> list[Guessed]:
    """From a column that names each row's event. The commonest may be the one that every unit has."""
    kinds = (one for one in file.columns.values() if one.kind == "text" and one.levels)
    column = next(
        (one for one in kinds if names.EVENT.are_all(one.name) or words(one.name) == ["type"]), None
    )
    if column is None or column.distinct < 2:
        return []
    events = sorted(column.levels, key=lambda event: (-_rank(event), column.levels[event]))[: _MOST // 2]
    return [
        Guessed(
            event, {"any": profiles.equals(column, event)}, "count, with this as `where`", _rank(event) + 0.1
        )
        for event in events
        if not names.ENTRY.within(event)
    ]


def _of_events(source: str, joined: Joined, found: Guesses) -> None:
    file = joined.file
    numbers = [one for one in _numbers(file, joined.units[:1]) if not _is_earlier(one, [])]
    chosen = [one for one in numbers if _rank(one.name) > 1 or not names.ATTRIBUTE.within(one.name)]
    chosen = [one for one in chosen if not (names.ARM.within(one.name) or names.MAYBE_ARM.are_all(one.name))]
    own = []
    quantity, price = (
        next((one for one in chosen if kind.within(one.name)), None) for kind in (names.QUANTITY, names.PRICE)
    )
    if quantity and price and "total" not in words(price.name):
        chosen.remove(price)
        product = f"{profiles.quoted(quantity.name)} * {profiles.quoted(price.name)}"
        own.append(Guessed("revenue", {"sum": product}, "the price alone, if it is the line's total", 3.5))
    own += [
        *map(_over_rows, sorted(chosen, key=lambda one: -_rank(one.name))[: _MOST // 2]),
        *_of_each_event(file),
    ]
    if file.columns[joined.units[0]].distinct < file.rows or columns.times(file, of_entry=False) or not own:
        own.append(Guessed(f"{source}_per_unit", {"count": "*"}, 'any = "true"', 1))
    for one in own:
        name = f"{source}_{one.name}" if any(other.name == one.name for other in found.metrics) else one.name
        found.metrics.append(Guessed(name, one.keys | {"events": source}, one.instead, one.rank))
