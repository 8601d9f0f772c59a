"""The kernel's two structures, an index of ids and cells of tallies, and the memory that they may take."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from undilute import loops
from undilute.engines import arrow
from undilute.metrics.kind import Tally
from undilute.stats.moments import Array
from undilute.units.arrays.block import Block
from undilute.units.arrays.stores import block_rows

_SLOTS_PER_KEY, _FULL = 2, 0.75  # for the keys expected, and the share of slots at which there must be more
_FUNCTIONS = {"sum": loops.SUM, "count": loops.SUM, "max": loops.MAX, "min": loops.MIN}


class NoRoom(Exception):
    """The work does not fit in `memory`. SQL, which can spill, does it instead."""


@dataclass
class Room:
    left: int  # bytes

    def take(self, size: int) -> None:
        if size > self.left:
            raise NoRoom
        self.left -= size


def keys_of(ids: Any, words: int | None = None) -> Array:
    """Arrow's ids as word × row. Text takes as many words as its longest needs, unless `words` is given."""
    if "string" not in str(ids.type):
        return arrow.stored(ids)[None]
    offsets, text = arrow.text(ids)
    return loops.pack(offsets, text, words or -(-int(np.diff(offsets).max(initial=1)) // 8))


class Index:
    """Numbers keys from 0, in the order in which they are added."""

    def __init__(self, expected: int, room: Room) -> None:
        self.count, self._expected, self._room = 0, expected, room
        self._table = np.zeros((1, 2), np.int64)

    @property
    def words(self) -> int:
        return int(self._table.shape[1] - 1)

    def add(self, keys: Array) -> Array:
        needed = self.count + keys.shape[1]
        if needed > _FULL * len(self._table) or len(keys) > self.words:
            self._expected = (
                max(self._expected, needed)
                if needed <= _FULL * _SLOTS_PER_KEY * self._expected
                else 2 * needed
            )
            self._rebuild(max(len(keys), self.words))
        numbers = np.empty(keys.shape[1], np.int64)
        self.count = loops.add(self._table, _widened(keys, self.words), numbers, self.count)
        return numbers

    def find(self, keys: Array) -> Array:
        """A key that was not added gets `count`. The keys must have the index's `words`."""
        return loops.find(self._table, keys, self.count)

    def _rebuild(self, words: int) -> None:
        slots, old = _SLOTS_PER_KEY * self._expected + 1, self._table
        self._room.take(8 * slots * (1 + words))
        used, keys = old[old[:, 0] > 0], np.empty((self.words, self.count), np.int64)
        keys[:, used[:, 0] - 1] = used[:, 1:].T
        self._table = np.zeros((slots, 1 + words), np.int64)
        loops.add(self._table, _widened(keys, words), np.empty(self.count, np.int64), 0)
        self._room.left += old.nbytes


def _widened(keys: Array, words: int) -> Array:
    """Shorter text is padded as `loops.pack` does it."""
    return keys if len(keys) == words else np.pad(keys, ((0, words - len(keys)), (0, 0)), constant_values=-1)


class Cells:
    """Rows of tallies, side by side so that one trip to memory serves them all."""

    def __init__(self, rows: int, tallies: Sequence[Tally], *, ready: bool = True) -> None:
        """Unless `ready`, rows take no memory until they are asked to `begin`."""
        self._functions = [_FUNCTIONS[one.function] for one in tallies]
        self._cells = np.zeros((rows, len(tallies)))
        self.begin(slice(rows if ready else 0))

    def begin(self, rows: slice) -> None:
        if set(self._functions) != {loops.SUM}:
            self._cells[rows] = np.where(np.equal(self._functions, loops.SUM), 0.0, np.nan)

    def merge(self, places: Array, values: list[Array]) -> None:
        for column, (own, function) in enumerate(zip(values, self._functions, strict=True)):
            loops.merge(self._cells, column, places, own, function)

    def __getitem__(self, tally: int) -> Array:
        return self._cells[:, tally]


class Gathered:
    """Cells for keys that are not known beforehand. There can be at most `rows` of them."""

    def __init__(self, tallies: Sequence[Tally], rows: int, expected: int, room: Room) -> None:
        self._width, self._room, self._index = len(tallies), room, Index(expected, room)
        self._cells = Cells(min(rows, room.left // (8 * len(tallies))), tallies, ready=False)

    def add(self, keys: Array, values: list[Array]) -> None:
        before, numbers = self._index.count, self._index.add(keys)
        self._room.take(8 * self._width * (self._index.count - before))
        self._cells.begin(slice(before, self._index.count))
        self._cells.merge(numbers, values)

    def runs(self) -> Iterator[list[Array]]:
        """Each tally, for a block of keys at a time."""
        count, step = self._index.count, block_rows(self._width)
        for start in range(0, count, step):
            yield [self._cells[tally][start : min(start + step, count)] for tally in range(self._width)]


def values_of(block: Block, tallies: Iterable[Tally]) -> list[Array]:
    """What each row brings to these tallies, ready to `merge`."""
    return [np.ascontiguousarray(block.value(one.of_one_row()), float) for one in tallies]
