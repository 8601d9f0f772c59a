"""Each question to a table as one pass over its blocks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property, reduce
from typing import Protocol

import numpy as np

from undilute import threads
from undilute.columns import ONE, ZERO, Column, names_in
from undilute.stats.moments import Array
from undilute.units.arrays import groups
from undilute.units.arrays.block import Block
from undilute.units.arrays.groups import Groups, Summing
from undilute.units.arrays.stores import Labels, Store
from undilute.units.layout import Aggregate
from undilute.units.table import SEGMENT, Grouped, Rows, Schema, UnitTable


class Days(Protocol):
    """A table's other forms, as `UnitTable` describes them."""

    def by_day(self, first_day: date, days: int) -> Store: ...

    def by_half(self, first_day: date, days: int) -> Store: ...


@dataclass(frozen=True)
class ArrayRows(Rows):
    store: Store
    labels: Labels
    threads: int | None  # None for a small table, which is not worth arranging them for
    compiled: bool = field(default=False, kw_only=True)  # it is worth importing Numba for
    among: Column = field(default=ONE, kw_only=True)  # of the store's rows

    def _each[Answer](self, work: Callable[[Block], Answer], columns: Iterable[Column]) -> Iterator[Answer]:
        blocks = (block.only(self.among) for block in self.store(names_in([*columns, self.among])))
        return threads.in_order(work, (block for block in blocks if block.size), self.threads or 1)

    def _sums(self, aggregates: list[Aggregate], by: Sequence[Column], about: str | None) -> Grouped:
        summing, groups_of_nothing = Summing(aggregates, by, compiled=self.compiled), 0 if by else 1
        found = None
        with threads.blas_alone() if self.threads else nullcontext():
            for more in self._each(summing.of, [*by, *summing.factors]):
                found = summing.joined(found, more) if found else more
        return found or Grouped(
            np.zeros((groups_of_nothing, len(by)), int), np.zeros((groups_of_nothing, len(aggregates)))
        )

    def quantiles(self, column: Column, levels: list[float]) -> list[float]:
        present = self._each(lambda block: block[column][block.holds(column.present())], [column])
        values = np.concatenate([np.zeros(0), *(present if levels else ())])
        found = np.quantile(values, levels, overwrite_input=True) if len(values) else np.zeros(len(levels))
        return [float(one) for one in found]

    def _counts(self, labels: Sequence[Column]) -> dict[tuple[str, ...], int]:
        keys, units = self.totals([ONE], labels)
        texts = list(self.labels.codes)
        return {
            tuple(texts[code] for code in key): int(n)
            for key, n in zip(keys.tolist(), units[:, 0], strict=True)
        }

    def largest(
        self, columns: Sequence[Column], size: Column, most: int, within: Sequence[Column] = ()
    ) -> Array:
        asked = [size, *within, *columns]

        def of_block(block: Block) -> Array:
            chosen = groups.largest(block[size], block[columns[0]], [block[key] for key in within], most)
            return _matrix(block.rows(chosen), asked)

        def of_both(one: Array, other: Array) -> Array:
            rows = np.vstack([one, other])
            keys = list(rows[:, 1 : 1 + len(within)].T)
            return np.asarray(rows[groups.largest(rows[:, 0], rows[:, 1 + len(within)], keys, most)])

        return reduce(of_both, self._each(of_block, asked), np.zeros((0, len(asked))))[:, 1 + len(within) :]

    @cached_property
    def _read(self) -> dict[tuple[Column, ...], Array]:
        return {}

    def read(self, columns: Sequence[Column], among: Column = ONE, most: int | None = None) -> Array:
        if most is None and (key := (among, *columns)) in self._read:
            return self._read[key]
        found = [np.zeros((0, len(columns)))]
        for rows in self._each(lambda block: _matrix(block.only(among), columns), [among, *columns]):
            found.append(rows)
            if most is not None and sum(map(len, found)) >= most:
                break
        return np.vstack(found)[:most] if most is not None else self._read.setdefault(key, np.vstack(found))


def _matrix(block: Block, columns: Sequence[Column]) -> Array:
    return np.array([block[column] for column in columns], float).T


@dataclass(frozen=True)
class ArrayTable(ArrayRows, UnitTable):
    days: Days
    schema: Schema
    sizes: Array

    def pooled(self, *, only_control: bool) -> ArrayTable:
        sizes = self.sizes[:, :1] if only_control else self.sizes
        among = self.among & self.schema.arm.equals(0) if only_control else self.among
        return replace(
            self, schema=replace(self.schema, arm=ZERO), sizes=sizes.sum(1, keepdims=True), among=among
        )

    def numbered(self, labels: Sequence[Column], values: Sequence[tuple[str, ...]]) -> ArrayTable:
        places = {tuple(self.labels.codes[text] for text in own): place for place, own in enumerate(values)}

        def store(names: list[str]) -> Iterator[Block]:
            [name] = SEGMENT.inputs
            for block in self.store(sorted({*names, *names_in(labels)} - {name})):
                found = Groups.of([block[label] for label in labels], block.size)
                segments = [places.get(tuple(key), len(values)) for key in found.keys.tolist()]
                block.named[name] = np.empty(block.size, np.int16)
                block.named[name][found.order] = np.repeat(segments, found.ends - found.starts)
                yield block

        return replace(self, store=store)

    def by_day(self, first_day: date, days: int) -> ArrayTable:
        return replace(self, store=self.days.by_day(first_day, days))

    def by_half(self, first_day: date, days: int) -> ArrayTable:
        return replace(self, store=self.days.by_half(first_day, days))
