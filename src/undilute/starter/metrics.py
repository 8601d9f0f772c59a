"""The metrics that a table's columns suggest."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from undilute.sources import profiles
from undilute.sources.profiles import Profile, Profiled
from undilute.sources.tables import NUMERIC
from undilute.starter import columns, names
from undilute.starter.layout import Joined, Layout
from undilute.starter.names import rank, words

_MOST = 12  # from one table


@dataclass(frozen=True)
class Guessed:
    name: str
    keys: dict[str, Any]  # its kind comes first
    instead: str = ""  # another kind that may be meant
    rank: float = 0  # as the primary metric
    question: str = ""  # for the user


@dataclass
class Guesses:
    metrics: list[Guessed] = field(default_factory=list)
    covariates: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)  # numbers that might be metrics

    def add(self, metric: Guessed, source: str) -> None:
        if any(other.name == metric.name for other in self.metrics):
            metric = replace(metric, name=f"{source}_{metric.name}")
        self.metrics.append(metric)


def guessed(layout: Layout) -> Guesses:
    found = Guesses()
    if layout.variants and not any(one.file is layout.whole for one in layout.events.values()):
        for metric in _of_assignments(layout, found):
            found.add(metric, "assignments")
    for source, joined in layout.events.items():
        for metric in _of_events(source, joined):
            found.add(replace(metric, keys=metric.keys | {"events": source}), source)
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


def _is_earlier(column: Profile, among: list[Profile]) -> bool:
    """By its name, or as voted_1996 is beside voted_1998."""
    *stem, year = words(column.name) or [""]
    is_year = year.isdigit() and int(year) > 1900
    has_later = any(own[:-1] == stem and own[-1:] > [year] for own in (words(one.name) for one in among))
    return (is_year and has_later) or names.EARLIER.within(column.name)


def _outcomes(layout: Layout, found: Guesses) -> list[Profile]:
    """Of the assignments' numbers. It notes the others."""
    variant, order = layout.variants[0], list(layout.own.columns)
    numbers = _numbers(layout.own, [variant, *layout.units[:1]])
    earlier = [one for one in numbers if _is_earlier(one, numbers)]
    rest = [one for one in numbers if one not in earlier and one.distinct > 1]
    plain = [one for one in rest if not (names.ATTRIBUTE.within(one.name) or names.ARM.within(one.name))]
    named = [one for one in rest if rank(one.name) > (0 if one in plain else 1)]
    # Outcomes are usually added to the right of the variant.
    right = [one for one in plain if order.index(one.name) > order.index(variant)]
    chosen = named if layout.events else [one for one in rest if one in named + right] or plain or rest
    chosen = sorted(sorted(chosen, key=lambda one: -rank(one.name))[:_MOST], key=rest.index)
    found.covariates += [one.name for one in earlier[:_MOST] if not (layout.crowd or layout.lists_orders)]
    found.passed_over += [one.name for one in rest if one not in chosen]
    return chosen


def _of_assignments(layout: Layout, found: Guesses) -> Iterator[Guessed]:
    file, outcomes = layout.own, _outcomes(layout, found)
    if crowd := layout.crowd:
        yield from (_per_member(one, crowd) for one in outcomes if one is not crowd)
    elif layout.lists_orders:
        yield from _of_orders(layout, outcomes)
    elif layout.rows_per_unit < 1.1:
        yield from (_of_one_row(file, one) for one in outcomes)
    elif columns.unit_score(file.columns[layout.units[0]]):
        yield from _of_rows(file, outcomes)
    else:  # a cluster, whose rows are its members
        for one in outcomes:
            keys = {"ratio": [one.name, "1"]} | _direction(one.name)
            yield Guessed(one.name, keys, "mean, to weigh units alike", rank(one.name))
    for column in file.columns.values():
        name = column.name
        if columns.is_time(column) and column.present < 0.9 * file.rows and rank(name):  # like converted_at
            yield Guessed(name, {"any": f"{profiles.quoted(name)} IS NOT NULL"}, "", rank(name))
        yes = [label for label in column.levels if names.YES.has(label.casefold())]
        if yes and column.distinct == 2 and name != layout.variants[0] and not names.ATTRIBUTE.within(name):
            yield Guessed(name, {"any": profiles.equals(column, yes[0])}, "", rank(name))


def _direction(name: str) -> dict[str, Any]:
    return {"better": "lower"} if names.is_slowness(name) or names.HARM.within(name) else {}


def _of_one_row(file: Profiled, column: Profile) -> Guessed:
    name = column.name
    is_amount = rank(name) > 2 and not names.AVERAGED.within(name)
    if is_amount and column.present < file.rows:  # blank for those who bought nothing
        return Guessed(name, {"sum": name}, "mean, to leave out the units with a blank", rank(name))
    return Guessed(name, {"mean": name} | _direction(name), "", rank(name))


def _per_member(column: Profile, crowd: Profile) -> Guessed:
    name = column.name
    if names.AVERAGED.within(name):
        weighted = f"{profiles.quoted(name)} * {profiles.quoted(crowd.name)}"
        return Guessed(name, {"ratio": [weighted, crowd.name]} | _direction(name), "", rank(name) - 0.1)
    if names.COST.within(name):  # of a campaign, and not what its customers spent
        return Guessed(name, {"ratio": [name, crowd.name], "better": "lower"}, "", 0.1)
    return Guessed(name, {"ratio": [name, crowd.name]} | _direction(name), "", rank(name))


def _of_orders(layout: Layout, outcomes: list[Profile]) -> Iterator[Guessed]:
    """Without the arms' sizes, nothing can be said of a visitor."""
    for one in outcomes:
        if layout.totals:
            yield Guessed(one.name, {"sum": one.name}, "", rank(one.name))
        else:
            yield Guessed(f"{one.name}_per_order", {"ratio": [one.name, "1"]}, "sum, once `totals` is given")
    yield (
        Guessed("bought", {"any": "true"}, "", 2)
        if layout.totals
        else Guessed("orders_per_buyer", {"count": "*"})
    )


def _over_rows(column: Profile, name: str) -> Guessed:
    """Where a unit has many. `name` tells what the column holds."""
    value, direction = column.name, _direction(name)
    if names.is_slowness(name) and not column.is_flag:
        return Guessed(f"{name}_p95", {"quantile": [value, 0.95]} | direction, "mean", 0.5)
    if column.is_flag and names.CONVERSION.within(name):
        return Guessed(name, {"any": value} | direction, "sum or mean", rank(name))
    if column.is_flag or names.AVERAGED.within(name):
        return Guessed(name, {"mean": value} | direction, "any, sum or ratio", rank(name))
    return Guessed(name, {"sum": value} | direction, "mean, max or quantile", rank(name))


def _of_rows(file: Profiled, numbers: list[Profile]) -> Iterator[Guessed]:
    event = columns.labelled(file, names.EVENT)
    for column in sorted(numbers, key=lambda one: -rank(one.name))[: _MOST // 2]:
        if event and names.VALUE.are_all(column.name):  # dollars in one row, and milliseconds in the next
            for name in sorted(file.sums_by(column, event), key=lambda name: (-rank(name), name))[:_MOST]:
                metric = _over_rows(column, f"{name}_value" if rank(name) > 2 else name)
                yield replace(metric, keys=metric.keys | {"where": profiles.equals(event, name)})
        else:
            yield _settled(file, _over_rows(column, column.name))
    if event:
        names_of_events = (
            name for name in event.levels if not (names.ENTRY.within(name) or names.is_slowness(name))
        )
        for name in sorted(names_of_events, key=lambda name: (-rank(name), event.levels[name]))[: _MOST // 2]:
            keys = {"any": profiles.equals(event, name)} | _direction(name)
            yield Guessed(f"any_{name}", keys, "count, with this as `where`", rank(name) + 0.1)


def _settled(file: Profiled, metric: Guessed) -> Guessed:
    """Money adds up in one currency, and only where it was paid."""
    conditions = [*_in_one_currency(file), *_paid(file)]
    if not (conditions and names.MONEY.within(metric.name)) or {"usd", "eur"} & {*words(metric.name)}:
        return metric
    where = " AND ".join(conditions)
    question = f"{metric.name!r} counts only the rows where {where}. Check that, or convert the others."
    return replace(metric, keys=metric.keys | {"where": where}, question=question)


def _in_one_currency(file: Profiled) -> Iterator[str]:
    """The commonest."""
    if currency := columns.labelled(file, names.CURRENCY):
        usual = max(currency.levels, key=currency.levels.__getitem__).strip().casefold()
        same = [label for label in currency.levels if label.strip().casefold() == usual]
        if len(same) < len(currency.levels):
            yield profiles.is_one_of(currency, same)


def _paid(file: Profiled) -> Iterator[str]:
    if status := columns.labelled(file, names.STATUS):
        undone = [
            label for label in status.levels if names.HARM.within(label) and not names.NOT.within(label)
        ]
        if 0 < len(undone) < len(status.levels):
            yield profiles.is_none_of(status, undone)


def _of_events(source: str, joined: Joined) -> Iterator[Guessed]:
    file = joined.file
    numbers = [
        one
        for one in _numbers(file, joined.units[:1])
        if (rank(one.name) > 1 or not names.ATTRIBUTE.within(one.name))
        and not (
            names.EARLIER.within(one.name) or names.ARM.within(one.name) or names.MAYBE_ARM.are_all(one.name)
        )
    ]
    quantity = next((one for one in numbers if names.QUANTITY.within(one.name)), None)
    price = next(
        (one for one in numbers if names.PRICE.within(one.name) and "total" not in words(one.name)), None
    )
    if quantity and price:
        numbers.remove(price)
        product = f"{profiles.quoted(quantity.name)} * {profiles.quoted(price.name)}"
        yield _settled(
            file, Guessed("revenue", {"sum": product}, "the price alone, if it is the line's total", 3.5)
        )
    yield from _of_rows(file, numbers)
    repeats = file.columns[joined.units[0]].distinct < file.rows
    if repeats or columns.times(file, of_entry=False) or not numbers:
        yield Guessed(f"{source}_per_unit", {"count": "*"}, 'any = "true"', 1)
