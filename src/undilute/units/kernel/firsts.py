"""Each unit's first row with each value, for counts of distinct values."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from undilute.columns import NOTHING, ONE, names_in
from undilute.engines import arrow
from undilute.engines.duck import DuckDB
from undilute.engines.sql import Stage
from undilute.metrics.kind import Tally
from undilute.sources.logs import Measure, given, given_condition
from undilute.stats.moments import Array
from undilute.units.arrays.block import Block
from undilute.units.kernel.assigned import FITS_A_WORD, Assigned
from undilute.units.kernel.memory import Gathered, Room, keys_of, values_of
from undilute.units.kernel.sessions import KEY
from undilute.units.placing import COUNTS, Placing
from undilute.units.plan import ERA, Counted

Keyed = tuple[Array, list[Array]]
_ROWS_PER_VALUE = 3  # a first guess


def as_key(engine: DuckDB, sql: str, rows: Stage) -> str:
    kind = engine.exact_type(sql, rows)
    if kind == "DATE":
        return f"CAST({sql} - DATE '1970-01-01' AS BIGINT)"
    if kind in ("DOUBLE", "FLOAT"):
        sql = f"CASE WHEN {sql} = 0 THEN 0 ELSE {sql} END"  # -0.0 is spelled otherwise, but is the same
    return f"CAST({sql} AS {'BIGINT' if kind in FITS_A_WORD else 'VARCHAR'})"


class Firsts(Gathered):
    def __init__(self, placing: Placing, measure: Measure, rows: int, room: Room) -> None:
        self.measure, self.tallies = measure, [Tally("max", KEY * 2 + (ERA > 0)), Tally("min", placing.rank)]
        self.among = COUNTS & given_condition(measure.where) & given(measure.values[0]).present()
        self.reads = [self.among, placing.rank]
        super().__init__(self.tallies, rows, rows // _ROWS_PER_VALUE, room)

    def prepare(self, block: Block, labels: Any) -> Keyed:
        """This is safe in any thread."""
        own = block.only(self.among)
        keys = [
            own[self.tallies[0].of].astype(np.int64),
            keys_of(arrow.kept(labels, block.holds(self.among))),
        ]
        return np.vstack(keys), values_of(own, self.tallies)

    def blocks(self, units: Assigned) -> Iterator[Block]:
        for whose, ranks in self.runs():
            whose, ranks = whose.astype(np.int64), ranks.astype(np.int64)
            named = {"__key": whose >> 1, "__era": whose & 1, "__left_out": 0, "__part": 7 - (ranks & 7)}
            since = units.columns["__since"].take(whose >> 1) if "__since" in units.columns else 0
            yield Block(len(whose), named | {"__time": since + (ranks >> 3)})

    def tally(self, counted: Counted) -> Tally:
        """Each first row counts for this measure, and for nothing else."""
        is_own = self.measure.first_flag in names_in([counted.tally.of])
        return Tally(counted.tally.function, ONE if is_own else NOTHING)
