"""Rows gathered into sessions, in memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from undilute.columns import ONE, Column, named, names_in
from undilute.engines import arrow
from undilute.metrics.kind import Tally
from undilute.sources.logs import given, given_condition
from undilute.stats.moments import Array
from undilute.units.arrays.block import Block
from undilute.units.kernel.memory import Gathered, Room, keys_of, values_of
from undilute.units.placing import HIT, LEFT_OUT, SESSION, Placing

KEY = named("__key")
_WHOSE = named("__whose")  # a session's unit, its reason to be left out, and whether it has an id
_ROWS_PER_SESSION = 6  # a first guess, counting history's rows


def session_keys(first: Array, ids: Any, words: int | None = None) -> Array:
    """Some words of ours, and then the session's id. A missing one must be told apart by ours."""
    own, known = keys_of(ids, words), arrow.present(ids)
    return np.vstack([first, own if known is None else np.where(known, own, -1)])


def measured(placing: Placing) -> tuple[dict[str, Tally], dict[str, Column]]:
    """For metrics of sessions: what to tally from the rows, and the values that SQL would aggregate."""
    tallies, values = {}, {}
    for measure in (one for one in placing.source.log.measures if one.per_session):
        among = given_condition(measure.where)
        tallies[f"__{measure.prefix}_rows"] = Tally("count", ONE.only(among))
        for place, (function, sql) in enumerate(measure.aggregates):
            name, of = f"__{measure.prefix}_{place}", given(sql).only(among)
            if function in ("max", "min", "count"):
                tallies[name] = Tally(function, of)  # type: ignore[arg-type]
                continue
            tallies |= {f"{name}_sum": Tally("sum", of), f"{name}_count": Tally("count", of)}
            total, count = named(f"{name}_sum"), named(f"{name}_count")
            values[name] = (total / count if function == "avg" else total).only(count > 0)
    return tallies, values


class Sessions(Gathered):
    def __init__(self, placing: Placing, wanted: list[Column], rows: int, room: Room) -> None:
        """`wanted` is what will be asked of them."""
        tallies, values = measured(placing)
        self.values = {name: one for name, one in values.items() if name in names_in(wanted)}
        tallies |= placing.session_columns
        tallies |= {name: Tally("max", named(name)) for name in names_in([_WHOSE, HIT])}
        needed = names_in([_WHOSE, *wanted, *self.values.values()])
        self.tallies = {name: one for name, one in tallies.items() if name in needed}
        self.placing = placing
        super().__init__([*self.tallies.values()], rows, rows // _ROWS_PER_SESSION, room)

    @property
    def reads(self) -> list[Column]:
        return [
            *(one.of for one in self.tallies.values() if one.of != _WHOSE),
            *self.placing.apart,
            *self.placing.alone,
        ]

    def prepare(self, block: Block, ids: Any) -> tuple[Array, list[Array]]:
        """Of the rows that are gathered. This is safe in any thread."""
        word = block[KEY] * 16 + (block[LEFT_OUT] * 2 + block.holds(SESSION.present()))
        block.named["__whose"] = word
        for column in self.placing.apart:  # each is under 8
            word = word * 8 + block[column]
        alone = (block[column.filled()].astype(np.int64) for column in self.placing.alone)
        return session_keys(np.array([word, *alone]), ids), values_of(block, self.tallies.values())

    def blocks(self) -> Iterator[Block]:
        for columns in self.runs():
            block = Block(len(columns[0]), dict(zip(self.tallies, columns, strict=True)))
            whose = block[_WHOSE].astype(np.int64)
            block.named |= {"__key": whose >> 4, "__left_out": (whose >> 1 & 7).astype(np.int8)}
            block.named["__session"] = 0.0 if (whose & 1).all() else np.where(whose & 1, 0.0, np.nan)
            block.named |= {name: block.value(column) for name, column in self.values.items()}
            yield block
