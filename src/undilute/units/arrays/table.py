"""Each question to a table as one pass over its blocks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cache, cached_property, reduce
from typing import Protocol

import numpy as np

from undilute import threads
from undilute.columns import ONE, ZERO, Column, named, names_in
from undilute.stats.moments import Array
from undilute.units.arrays import groups, stores
from undilute.units.arrays.block import Block
from undilute.units.arrays.groups import Groups, Summing
from undilute.units.arrays.stores import Labels, Store
from undilute.units.layout import Aggregate
from undilute.units.table import SEGMENT, ByGroup, Grouped, Rows, Schema, UnitTable

_KEY = named("__key")
_OF_A_ROW = {"__key", "__value", "__part", "__time", "__member"}


class Origin(Protocol):
    """What built a table, and can give its other forms as `UnitTable` describes them."""

    @property
    def keys(self) -> int:
        """More than any unit's `__key`."""

    def observed(self, metric: str) -> Store: ...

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
        with threads.blas_alone():  # on a busy machine, its own threads make even a small product slow
            for more in self._each(summing.of, [*by, *summing.factors]):
                found = summing.joined(found, more) if found else more
        return found or Grouped(
            np.zeros((groups_of_nothing, len(by)), int), np.zeros((groups_of_nothing, len(aggregates)))
        )

    @cached_property
    def _sorted(self) -> dict[tuple[Column, ...], ByGroup]:
        return {}

    def quantiles_by(self, column: Column, by: Sequence[Column], levels: ByGroup) -> ByGroup:
        if (column, *by) not in self._sorted:
            pieces: dict[tuple[int, ...], list[Array]] = {}
            for key, values in (
                *own for own in self._each(lambda one: groups.values(one, column, by), [column, *by])
            ):
                pieces.setdefault(key, []).append(values)
            ordered = threads.in_order(groups.ordered, pieces.values(), self.threads or 1)
            self._sorted[column, *by] = dict(zip(pieces, ordered, strict=True))
        found = self._sorted[column, *by]
        return {key: groups.quantiles(found[key], own) for key, own in levels.items() if key in found}

    def _counts(self, labels: Sequence[Column]) -> dict[tuple[str, ...], int]:
        keys, units = self.totals([ONE], labels)
        texts = {code: text for text, code in self.labels.codes.items()}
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
    origin: Origin
    schema: Schema
    sizes: Array
    counts_made: Mapping[str, tuple[str, Column]] = frozendict()

    def pooled(self, *, only_control: bool) -> ArrayTable:
        sizes = self.sizes[:, :1] if only_control else self.sizes
        among = self.among & self.schema.arm.equals(0) if only_control else self.among
        return replace(
            self, schema=replace(self.schema, arm=ZERO), sizes=sizes.sum(1, keepdims=True), among=among
        )

    def where(self, condition: Column) -> ArrayTable:
        return replace(self, among=self.among & condition)

    def kept(self) -> ArrayTable:
        return replace(self, store=stores.remembered(self.store, self.labels))

    def _by_key(self, column: Column) -> Array:
        """Each unit's value in the place of its key, and 0 for the keys of no unit."""
        found = None
        for keys, values in self._each(lambda block: (block[_KEY], block[column]), [_KEY, column]):
            found = np.zeros(self.origin.keys, values.dtype) if found is None else found
            found[keys] = values
        return np.zeros(self.origin.keys) if found is None else found

    @cached_property
    def _observed(self) -> dict[str, ArrayRows]:
        return {}

    def observed(self, metric: str) -> ArrayRows:
        # The rows refer to a copy, since a circle of references would keep the arrays after the analysis.
        by_key, values = cache(replace(self)._by_key), self.origin.observed(metric)

        def store(names: list[str]) -> Iterator[Block]:
            is_member = by_key(_KEY.equals(_KEY))
            theirs = {name: by_key(named(name)) for name in names if name not in _OF_A_ROW}
            theirs |= {} if is_member.all() else {"__member": is_member}
            for block in values(sorted({"__key", *_OF_A_ROW.intersection(names)} - {"__member"})):
                block.named |= {"__member": True} | {
                    name: one.take(block[_KEY]) for name, one in theirs.items()
                }
                yield block

        rows = ArrayRows(store, self.labels, self.threads, compiled=self.compiled, among=named("__member"))
        return self._observed.setdefault(metric, rows)

    def _counted(self, metric: str, conditions: dict[str, Column]) -> ArrayTable:
        counts = {name: np.zeros(self.origin.keys, np.int32) for name in conditions}

        def keys(block: Block) -> list[Array]:
            return [block[_KEY].compress(block.holds(one)) for one in conditions.values()]

        for found in self.observed(metric)._each(keys, [_KEY, *conditions.values()]):
            for count, own in zip(counts.values(), found, strict=True):
                np.add.at(count, own, np.int32(1))

        def store(names: list[str]) -> Iterator[Block]:
            for block in self.store(sorted({"__key", *names} - counts.keys())):
                block.named |= {name: counts[name].take(block[_KEY]) for name in names if name in counts}
                yield block

        made = {**self.counts_made} | {name: (metric, one) for name, one in conditions.items()}
        table = replace(self, store=store, counts_made=made)
        vars(table)["_observed"] = self._observed  # the same units, so the same rows
        return table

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
        return replace(self, store=self.origin.by_day(first_day, days))

    def by_half(self, first_day: date, days: int) -> ArrayTable:
        return replace(self, store=self.origin.by_half(first_day, days))
