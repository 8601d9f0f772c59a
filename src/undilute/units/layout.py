"""Which sums a table is asked for. A sum that is known, or the same as another, is not computed."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from undilute.columns import ONE, ZERO, Column

NOTHING, COUNT = 0, 1  # the first two slots of every row of sums
_NARROW = 32  # columns


class Aggregate(NamedTuple):
    """Of the product of one or two columns. A count is of the units, or of those where a column is not
    NULL, on an engine that tells NULL from NaN."""

    function: Literal["sum", "max", "count"]
    factors: tuple[Column, ...]


class Layout:
    def __init__(self) -> None:
        self.slots = {Aggregate("sum", (ZERO,)): NOTHING, Aggregate("count", ()): COUNT}
        self._products: dict[tuple[str, str], int] = {}

    def slot(self, aggregate: Aggregate) -> int:
        return self.slots.setdefault(aggregate, len(self.slots))

    def total(self, column: Column) -> int:
        return COUNT if column == ONE else self.slot(Aggregate("sum", (column,)))

    def product(self, one: Column, other: Column) -> int:
        if one.key > other.key:
            one, other = other, one
        if (one.key, other.key) not in self._products:
            self._products[one.key, other.key] = self._product(one, other)
        return self._products[one.key, other.key]

    def _product(self, one: Column, other: Column) -> int:
        if ZERO.key in (one.key, other.key) or _exclusive(one.support, other.support):
            return NOTHING
        for factor, rest in ((one, other), (other, one)):
            implied = rest.support is not None and factor.key == rest.support.key
            if implied or factor.key == ONE.key or (factor.key == rest.key and factor.yes_no):
                return self.total(rest)
        return self.slot(Aggregate("sum", (one, other)))

    def largest_square(self, column: Column) -> int:
        """The square is being computed for its sum anyway. A constant has no tail."""
        return NOTHING if column.is_constant else self.slot(Aggregate("max", (column, column)))


def _exclusive(one: Column | None, other: Column | None) -> bool:
    """Whether these say that the same column equals two different constants."""
    if one is None or other is None or one.key == other.key or one.inputs[0].key != other.inputs[0].key:
        return False
    return bool(one.inputs[1].is_constant and other.inputs[1].is_constant)


def in_batches(aggregates: list[Aggregate]) -> Iterator[list[Aggregate]]:
    """Each reads few columns, unless those all meet each other. So memory does not grow with the metrics."""
    places: dict[str, int] = {}
    runs: dict[int, list[Aggregate]] = {}  # by the last of its columns to appear
    for one in aggregates:
        last = max((places.setdefault(factor.key, len(places)) for factor in one.factors), default=0)
        runs.setdefault(last // _NARROW, []).append(one)
    batch, read = list[Aggregate](), set[str]()
    for _, run in sorted(runs.items()):
        own = {factor.key for one in run for factor in one.factors}
        if len(read - own) > len(own) / 2 and len(read | own) > 1.5 * _NARROW:
            yield batch
            batch, read = [], set()
        batch, read = batch + run, read | own
    yield from [batch] if batch else []
