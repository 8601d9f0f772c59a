"""Sums and extreme rows of one block, within groups."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from undilute.columns import Column
from undilute.stats.moments import Array
from undilute.units.arrays.block import Block
from undilute.units.layout import Aggregate
from undilute.units.table import Grouped

_LONG_RUN = 2_000  # products in a group, from which one matrix product beats summing each


@dataclass(frozen=True)
class Groups:
    order: Array  # of the rows, by group
    starts: Array  # of each group, in that order
    keys: Array  # group × key

    @classmethod
    def of(cls, keys: Sequence[Array], rows: int) -> "Groups":
        ranges = [(key, low, int(key.max()) - low + 1) for key in keys for low in [int(key.min())]]
        # NumPy sorts small whole numbers in linear time.
        code = np.zeros(rows, np.min_scalar_type(math.prod(span for *_, span in ranges)))
        for key, low, span in (one for one in ranges if one[2] > 1):
            code = code * code.dtype.type(span) + (key - low if low else key).astype(code.dtype)
        order = np.argsort(code, kind="stable") if code.any() else np.arange(rows)
        ordered = code.take(order)
        starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
        firsts = [key.take(order[starts]) for key in keys]
        return cls(order, starts, np.array(firsts, np.int64).reshape(len(keys), len(starts)).T)

    @property
    def ends(self) -> Array:
        return np.append(self.starts[1:], len(self.order))


class Summing:
    """Some aggregates, ready to be taken of many blocks."""

    def __init__(self, aggregates: list[Aggregate], by: Sequence[Column]) -> None:
        self.by, self.factors = by, list({f.key: f for one in aggregates for f in one.factors}.values())
        places = {factor.key: place for place, factor in enumerate(self.factors)}
        self.rows = [[places[factor.key] for factor in one.factors] for one in aggregates]
        functions = np.array([one.function for one in aggregates])
        self.sums, self.highs, self.counts = (np.flatnonzero(functions == f) for f in ("sum", "max", "count"))
        ones = len(self.factors)  # the matrix's last row
        self.left, self.right = (
            np.array([[*self.rows[one], ones][:2] for one in self.sums], int).reshape(-1, 2).T
        )

    def of(self, block: Block) -> Grouped:
        groups = Groups.of([block[key] for key in self.by], block.size)
        matrix, found = (
            np.empty((len(self.factors) + 1, block.size)),
            np.empty((len(groups.keys), len(self.rows))),
        )
        for row, factor in zip(matrix, self.factors, strict=False):
            if len(found) == 1:
                row[:] = block.value(factor)
            else:
                np.take(block[factor].astype(float, copy=False), groups.order, out=row, mode="clip")
            if factor.may_miss:
                row[np.isnan(row)] = 0.0
        matrix[-1] = 1.0
        with np.errstate(all="ignore"):
            if len(self.sums) > len(matrix) and block.size * len(self.sums) > _LONG_RUN * len(found):
                for sums, start, end in zip(found, groups.starts, groups.ends, strict=True):
                    sums[self.sums] = (matrix[:, start:end] @ matrix[:, start:end].T)[self.left, self.right]
            else:
                for one in self.sums.tolist():
                    found[:, one] = np.add.reduceat(self._product(matrix, one), groups.starts)
            for one in self.highs.tolist():
                found[:, one] = np.maximum.reduceat(self._product(matrix, one), groups.starts)
        found[:, self.counts] = (groups.ends - groups.starts)[:, None]
        return Grouped(groups.keys, found)

    def _product(self, matrix: Array, aggregate: int) -> Array:
        first, *second = self.rows[aggregate]
        return np.asarray(matrix[first] * matrix[second[0]] if second else matrix[first])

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
            found = one + other
        found[:, self.highs] = np.maximum(one[:, self.highs], other[:, self.highs])
        return np.asarray(found)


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
