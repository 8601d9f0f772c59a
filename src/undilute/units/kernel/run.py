"""Fold every source into the unit table, in as few passes as memory allows."""

from collections.abc import Iterator
from datetime import date

import numpy as np

from undilute.columns import ONE, Column, names_in
from undilute.engines.duck import DuckDB
from undilute.engines.sql import Stage
from undilute.metrics.kind import Tally
from undilute.stats.moments import Array
from undilute.units.arrays.block import Block
from undilute.units.arrays.reading import SqlBuilt
from undilute.units.arrays.stores import OnDisk, Sliced, Store, held
from undilute.units.arrays.table import ArrayRows, ArrayTable
from undilute.units.kernel.assigned import Assigned
from undilute.units.kernel.days import Replay
from undilute.units.kernel.memory import NoRoom, Room
from undilute.units.kernel.placed import Passes, TallyOf
from undilute.units.kernel.sessions import KEY
from undilute.units.kernel.sheets import Entries, Sheet, sheets
from undilute.units.placing import COUNTS, PART, STATUS
from undilute.units.plan import TIME, Counted, LeftOut, SourcePlan, Status
from undilute.units.sql.events import Placed
from undilute.units.sql.units import Stages
from undilute.units.table import Rows, Schema

__all__ = ["Kernel", "NoRoom"]
_SHARE = 0.9  # of the memory. The rest is for DuckDB's reading, and the blocks under way.
_MOST_SHEETS = 32  # in one pass, since DuckDB reads whole row groups of every column


class Kernel:
    def __init__(self, engine: DuckDB, stages: Stages, units: Stage) -> None:
        self.engine, self.placed, room = engine, stages.placed, Room(int(_SHARE * engine.free_memory()))
        self.units = Assigned(engine, stages, room)
        self.passes, count = Passes(engine, self.units, room, self.placed), self.units.count
        self._by_sql = SqlBuilt(engine, stages, units, self.units.labels, count)
        self._replays: dict[tuple[date, int], Replay | None] = {}
        wanted = [(one, sheets(one, count, list(one.source.columns))) for one in self.placed]
        self.spills = sum(sheet.size for _, own in wanted for sheet in own) > room.left
        self.columns: dict[str, Sliced] = dict(self.units.columns)
        self._values: dict[str, list[dict[str, Array]]] = {}  # of each quantile, in runs
        self.keys = count
        if stages.observed:
            self.columns["__key"] = np.arange(count + len(LeftOut))
        for one, own in sorted(wanted, key=lambda pair: not pair[0].source.log.fired):
            if one.source.previous:
                self._look_back(one.source, room)
            for some in self._runs(own, room):
                self._fold(one, some, room)
        if (first := self.passes.first) is not None:
            self.columns |= {"__first": first, "triggered": ~np.isnan(first[:count])}

    def _look_back(self, source: SourcePlan, room: Room) -> None:
        reached, rows = source.reached(source.log.measures[0]), slice(0, self.units.count + 1)
        room.take(8 * len(reached) * rows.stop)
        block = Block(rows.stop, {name: self.columns[name][rows] for name in names_in(reached.values())})
        self.passes.reached[source.log.stage] = {name: block[one] for name, one in reached.items()}

    def _runs(self, own: list[Sheet], room: Room) -> Iterator[list[Sheet]]:
        run: list[Sheet] = []
        for sheet in own:
            size = sum(one.size for one in (*run, sheet))
            if run and (len(run) == _MOST_SHEETS or (self.spills and size > room.left / 2)):
                yield run
                run = []
            run.append(sheet)
        yield run

    def _fold(self, placed: Placed, some: list[Sheet], room: Room) -> None:
        room.take(size := sum(sheet.size for sheet in some))
        filled = [(sheet, sheet.blank()) for sheet in some]

        measures = (one for one in placed.source.log.measures if one.kind.keeps_rows)
        kept = {one.name: placed.source.observed(one) for one in measures if one.name not in self._values}
        self._values |= {name: [] for name in kept}
        # A row that is tallied alone is not one of the sessions that a quantile may be of.
        probes = {
            name: Counted(Tally("max", one), (), placed.source.log.by_session) for name, one in kept.items()
        }

        def entries(block: Block, tally_of: TallyOf) -> tuple[list[Entries], list[dict[str, Array]]]:
            values = [_values(block, tally_of(one).of) for one in probes.values()]
            return [sheet.entries(block, tally_of) for sheet in some], values

        wanted = [*(*sheet.tallies for sheet in some), *probes.values()]
        for found, values in self.passes.over(placed, wanted, entries):
            for name, columns in zip(kept, values, strict=True):
                room.take(sum(one.nbytes for one in columns.values()))
                self._values[name].append(columns)
            for (_, cells), own in zip(filled, found, strict=True):
                cells.merge(*own)
        columns = {**sheet.columns(cells) for sheet, cells in filled}
        stage = placed.source.log.stage
        for name in (
            names_in(placed.source.by_part(stage, "rows").values())[:1] if not placed.source.previous else ()
        ):
            if name in columns:
                columns[name][self.units.count + LeftOut.UNMATCHED] += sum(self.passes.strangers[stage])
        if not self.spills:
            self.columns |= columns
            return
        folder, room.left = self.engine.scratch(), room.left + size
        self.columns |= {name: OnDisk(folder / name, one) for name, one in columns.items()}

    def _rows(self, columns: dict[str, Sliced], size: int) -> ArrayRows:
        return ArrayRows(
            held(columns, size, self.units.labels), self.units.labels, self.engine.threads, compiled=True
        )

    @property
    def assigned(self) -> Rows:
        return self._rows(self.columns, self.units.count)

    @property
    def totals(self) -> list[Rows]:
        reasons = np.append(np.zeros(self.units.count, np.int8), np.arange(len(LeftOut), dtype=np.int8))
        return [self._rows(self.columns | {"__left_out": reasons}, len(reasons))] * len(self.placed)

    def table(self, schema: Schema, sizes: Array) -> ArrayTable:
        rows = self._rows(self.columns, self.units.count)
        among = ONE if sizes.sum() == self.units.count else STATUS.equals(int(Status.ANALYSED))
        return ArrayTable(
            rows.store, rows.labels, rows.threads, self, schema, sizes, among=among, compiled=True
        )

    def observed(self, metric: str) -> Store:
        def blocks(names: list[str]) -> Iterator[Block]:
            for columns in self._values[metric]:
                yield Block(
                    len(columns["__key"]), {name: columns[name] for name in names}, self.units.labels.codes
                )

        return blocks

    def _replay(self, first_day: date, days: int) -> Replay | None:
        if (first_day, days) not in self._replays:
            in_memory = {name: one for name, one in self.columns.items() if isinstance(one, np.ndarray)}
            try:
                found = None if self.spills else Replay(self.passes, self.placed, in_memory, first_day, days)
            except NoRoom:
                found = None
            self._replays[first_day, days] = found
        return self._replays[first_day, days]

    def by_day(self, first_day: date, days: int) -> Store:
        replay = self._replay(first_day, days)
        return replay.states if replay else _analysed(self._by_sql.by_day(first_day, days))

    def by_half(self, first_day: date, days: int) -> Store:
        if replay := self._replay(first_day, days):
            return held(self.columns | replay.halves(), self.units.count, self.units.labels)
        return _analysed(self._by_sql.by_half(first_day, days))


def _values(block: Block, value: Column) -> dict[str, Array]:
    own = block.only(COUNTS & value.present())
    columns = {"__key": own[KEY].astype(np.int32), "__value": own[value], "__part": own[PART].astype(np.int8)}
    return columns | ({"__time": own[TIME]} if "__time" in own.named else {})


def _analysed(store: Store) -> Store:
    """SQL's tables hold only the analysed units, and so have no status."""

    def blocks(names: list[str]) -> Iterator[Block]:
        for block in store([name for name in names if name != "__status"]):
            block.named["__status"] = int(Status.ANALYSED)
            yield block

    return blocks
