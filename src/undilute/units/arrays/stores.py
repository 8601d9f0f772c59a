"""Where a table's named columns come from: memory, files of ours, or a query that is read as it runs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from undilute import limits
from undilute.columns import named
from undilute.engines.duck import DuckDB
from undilute.engines.sql import Stage, select
from undilute.stats.moments import Array
from undilute.units.arrays.block import Block
from undilute.units.table import MISSING
lazy from undilute.engines import arrow

# Each gives blocks with at least these columns. It is called again for each question.
Store = Callable[[list[str]], Iterator[Block]]
_MOST_ROWS = 2**16


class Sliced(Protocol):
    def __getitem__(self, rows: slice, /) -> Any: ...


def block_rows(columns: int) -> int:
    """Few enough to stay in the processor's cache, and enough to be worth a call of NumPy."""
    return max(min(2**21 // max(columns, 1), _MOST_ROWS), 2**11)


@dataclass
class Labels:
    """A code for each label, which it gets when first asked for, in any thread."""

    codes: dict[str, int] = field(default_factory=lambda: defaultdict(count(1).__next__, {MISSING: 0}))
    _seen: dict[str, set[str]] = field(default_factory=dict)

    def coded(self, column: str, labels: list[str]) -> Array:
        """Of labels that all differ. Past the limit they need no code, since the column will be refused."""
        seen = self._seen.setdefault(column, set())
        for label in labels:
            if len(seen) <= limits.LEVELS + 1:
                seen.add(label)
        return np.array([self.codes[label] if label in seen else 0 for label in labels], np.int32)

    def of_objects(self, column: str, values: Array) -> Array:
        places: dict[str, int] = {}
        listed = [places.setdefault(MISSING if one is None else one, len(places)) for one in values.tolist()]
        return self.coded(column, list(places))[listed]

    def of_arrow(self, column: str, values: Any) -> Array:
        found = values.dictionary_encode(null_encoding="encode")
        labels = [MISSING if one is None else one for one in found.dictionary.to_pylist()]
        return self.coded(column, labels).take(arrow.stored(found.indices))

    def numbers(self, column: str, values: Any) -> Array:
        """Any column of a batch."""
        return self.of_arrow(column, values) if "string" in str(values.type) else arrow.numbers(values)


def held(columns: Mapping[str, Sliced], size: int, labels: Labels) -> Store:
    def blocks(names: list[str]) -> Iterator[Block]:
        step = block_rows(len(names))
        for start in range(0, size, step):
            rows = slice(start, min(start + step, size))
            yield Block(rows.stop - start, {name: columns[name][rows] for name in names}, labels.codes)

    return blocks


def streamed(engine: DuckDB, stage: Stage, columns: dict[str, str], labels: Labels) -> Store:
    """`columns` has the SQL of those that are not read as they are."""

    def blocks(names: list[str]) -> Iterator[Block]:
        sql = select({name: columns.get(name, name) for name in names} or {"one": "1"}, stage)
        for batch in engine.batches(sql, stage, rows=block_rows(len(names))):
            named = {name: labels.numbers(name, batch[name]) for name in names}
            yield Block(len(batch), named, labels.codes)

    return blocks


def beside(store: Store, columns: Mapping[str, Sliced]) -> Store:
    """With more columns, whose rows are in the store's order."""

    def blocks(names: list[str]) -> Iterator[Block]:
        start = 0
        for block in store([name for name in names if name not in columns]):
            rows, start = slice(start, start + block.size), start + block.size
            block.named |= {name: columns[name][rows] for name in names if name in columns}
            yield block

    return blocks


def remembered(store: Store, labels: Labels) -> Store:
    """Each column is read from the store once. Its rows must come in the same order each time."""
    columns: dict[str, Array] = {}

    def blocks(names: list[str]) -> Iterator[Block]:
        if new := [name for name in names if name not in columns]:
            found = [[block[named(name)] for name in new] for block in store(new)]
            columns.update(zip(new, map(np.concatenate, zip(*found, strict=True)), strict=True))
        return held(columns, len(columns[names[0]]), labels)(names)

    return blocks


def fetched(engine: DuckDB, stage: Stage, columns: dict[str, str], labels: Labels) -> Store:
    """A small stage, whole."""
    found = engine.arrays(select(columns, stage), stage)
    for name, values in found.items():
        if values.dtype == object:
            found[name] = labels.of_objects(name, values)
        elif hasattr(values, "mask"):
            found[name] = values.astype(float).filled(np.nan)
    return held(found, len(next(iter(found.values()))), labels)


class OnDisk:
    """A column that memory has no room for."""

    def __init__(self, path: Path, values: Array) -> None:
        self.path = path
        np.ascontiguousarray(values).tofile(path)

    def __getitem__(self, rows: slice) -> Array:
        return np.fromfile(self.path, float, rows.stop - rows.start, offset=8 * rows.start)


@dataclass(frozen=True)
class InFrame:
    """A frame's own column, read where it lies."""

    values: Any  # NumPy's array, or Arrow's chunks

    def __getitem__(self, rows: slice) -> Array:
        if isinstance(self.values, np.ndarray):
            return np.asarray(self.values[rows], float)
        first, *others = (arrow.numbers(one) for one in self.values[rows].chunks if len(one))
        return np.asarray(np.concatenate([first, *others]) if others else first, float)
