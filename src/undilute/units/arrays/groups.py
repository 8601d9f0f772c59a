"""Sums and extreme rows of one block, within groups."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from undilute.columns import ONE, Column
from undilute.stats.moments import Array
from undilute.units.arrays.block import Block
from undilute.units.layout import Aggregate
from undilute.units.table import Grouped
lazy from undilute import loops

_DENSE = 16  # sums for each column, from which one matrix product beats taking each
_LONG_RUN = 2_000  # products in a group, from which the same holds in a small table


def _coded(keys: Sequence[Array], rows: int) -> tuple[Array, Array, Array]:
    """One whole number for each row's keys, in their order. Also each key's lowest value, and its span."""
    lows = np.array([key.min() for key in keys], np.int64)
    spans = np.array([key.max() for key in keys], np.int64) - lows + 1
    code = np.zeros(rows, np.min_scalar_type(math.prod(spans.tolist())))  # small ones sort in linear time
    for key, low, span in zip(keys, lows.tolist(), spans.tolist(), strict=True):
        if span > 1:
            code = code * span + (key - low if low else key).astype(code.dtype)
    return code, lows, spans


@dataclass(frozen=True)
class Groups:
    order: Array  # of the rows, by group
    starts: Array  # of each group, in that order
    keys: Array  # group × key

    @classmethod
    def of(cls, keys: Sequence[Array], rows: int) -> Groups:
        code, lows, spans = _coded(keys, rows)
        order = np.argsort(code, kind="stable")
        ordered = code.take(order)
        starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
        return cls(order, starts, _decoded(ordered[starts], lows, spans))

    @property
    def ends(self) -> Array:
        return np.append(self.starts[1:], len(self.order))


def _decoded(codes: Array, lows: Array, spans: Array) -> Array:
    if not len(spans):
        return np.zeros((len(codes), 0), int)
    return np.asarray(np.column_stack(np.unravel_index(codes.astype(np.int64), spans.tolist())) + lows)


class Summing:
    """Some aggregates, ready to be taken of many blocks. Each is of the product of two columns."""

    def __init__(self, aggregates: list[Aggregate], by: Sequence[Column], *, compiled: bool) -> None:
        factors = {ONE.key: ONE} | {factor.key: factor for one in aggregates for factor in one.factors}
        places = {key: place for place, key in enumerate(factors)}
        self.by, self.factors = by, list(factors.values())
        self.is_max = np.array([one.function == "max" for one in aggregates])
        # NaN shows in a column's sum, so its count need not look for it.
        multiplied = (() if one.function == "count" else one.factors for one in aggregates)
        self.pairs = np.array([[*(places[factor.key] for factor in own), 0, 0][:2] for own in multiplied])
        self.compiled = compiled and len(aggregates) < _DENSE * len(factors)

    def of(self, block: Block) -> Grouped:
        keys = [block[key] for key in self.by]
        columns = [np.asarray(block.value(one.filled()), float) for one in self.factors]
        columns = [one if one.ndim else np.broadcast_to(one, block.size) for one in columns]
        with np.errstate(all="ignore"):
            return self._by_loops(keys, columns) if self.compiled else self._by_numpy(keys, columns)

    def _by_loops(self, keys: list[Array], columns: list[Array]) -> Grouped:
        code, lows, spans = _coded(keys, len(columns[0]))
        codes = np.arange(math.prod(spans.tolist())) if code.itemsize == 1 else None
        if codes is None:
            codes, code = _renumbered(code)
        order = np.argsort(self.is_max, kind="stable")
        pairs, sums = np.vstack([[0, 0], self.pairs[order]]), 1 + int((~self.is_max).sum())
        found = loops.products(columns, code.astype(np.uint32), len(codes), pairs, sums)
        used = found[:, 0] > 0
        return Grouped(_decoded(codes[used], lows, spans), found[used][:, 1 + np.argsort(order)])

    def _by_numpy(self, keys: list[Array], columns: list[Array]) -> Grouped:
        groups = Groups.of(keys, len(columns[0]))
        matrix, found = np.array(columns).take(groups.order, 1), np.empty((len(groups.keys), len(self.pairs)))
        left, right = self.pairs.T
        each = np.ones(len(left), bool)
        if len(groups.order) * len(left) > _LONG_RUN * len(found):
            each = self.is_max
            for sums, start, end in zip(found, groups.starts, groups.ends, strict=True):
                sums[:] = (matrix[:, start:end] @ matrix[:, start:end].T)[left, right]
        for one in np.flatnonzero(each):
            function = np.maximum if self.is_max[one] else np.add
            found[:, one] = function.reduceat(matrix[left[one]] * matrix[right[one]], groups.starts)
        return Grouped(groups.keys, found)

    def joined(self, one: Grouped, other: Grouped) -> Grouped:
        if np.array_equal(one.keys, other.keys):
            return Grouped(one.keys, self._merged(one.values, other.values))
        keys, values = np.vstack([one.keys, other.keys]), np.vstack([one.values, other.values])
        groups = Groups.of(list(keys.T), len(keys))
        found, twice = values[groups.order[groups.starts]], groups.ends - groups.starts > 1
        found[twice] = self._merged(found[twice], values[groups.order[groups.starts[twice] + 1]])
        return Grouped(groups.keys, found)

    def _merged(self, one: Array, other: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.where(self.is_max, np.maximum(one, other), one + other)


def _renumbered(code: Array) -> tuple[Array, Array]:
    """The codes that occur, and each row's place among them."""
    if code.itemsize > 2:
        return np.unique(code, return_inverse=True)
    occurs = np.bincount(code) > 0
    return np.flatnonzero(occurs), (occurs.cumsum() - 1).take(code)


def largest(size: Array, first: Array, within: Sequence[Array], most: int) -> Array:
    """The places of each group's rows that have the `most` of `size`. Ties go to the lowest `first`."""
    groups, size, chosen = Groups.of(within, len(size)), np.nan_to_num(size, nan=np.inf), []
    for start, end in zip(groups.starts, groups.ends, strict=True):
        rows = groups.order[start:end]
        if len(rows) > most:
            own = size.take(rows)
            least = np.partition(own, -most)[-most]
            above, tied = rows[own > least], rows[own == least]
            room = most - len(above)
            rows = np.append(above, tied[np.argpartition(first.take(tied), room - 1)[:room]])
        chosen.append(rows)
    return np.concatenate(chosen)


def values(block: Block, column: Column, by: Sequence[Column]) -> list[tuple[tuple[int, ...], Array]]:
    """Each group's keys, and the values that it has."""
    present = np.flatnonzero(block.holds(column.present()))
    own = block[column.inputs[1] if column.op == "only" else column].take(present)
    if not (by and len(present)):
        return [((), own)] if len(present) else []
    groups = Groups.of([block[key].take(present) for key in by], len(present))
    return list(
        zip(
            map(tuple, groups.keys.tolist()), np.split(own.take(groups.order), groups.starts[1:]), strict=True
        )
    )


def ordered(pieces: list[Array]) -> Array:
    joined = np.concatenate(pieces, dtype=float)
    joined.sort()
    return joined


def quantiles(ordered: Array, levels: Array) -> Array:
    """Between neighbours they are interpolated, as in SQL."""
    places = levels * (len(ordered) - 1)
    low, high = ordered[np.floor(places).astype(int)], ordered[np.ceil(places).astype(int)]
    with np.errstate(invalid="ignore"):
        return np.asarray(np.where(low == high, low, low + (high - low) * (places % 1)))
