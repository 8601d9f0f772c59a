"""One pass over a source: its rows or sessions, a block at a time, each placed in its unit's time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from undilute import loops, threads
from undilute.columns import NOTHING, ZERO, Column, leaves, names_in
from undilute.engines import arrow
from undilute.engines.duck import DuckDB
from undilute.engines.sql import select
from undilute.metrics.kind import Tally
from undilute.stats.moments import Array
from undilute.units.arrays.block import Block
from undilute.units.arrays.stores import block_rows
from undilute.units.kernel.assigned import Assigned
from undilute.units.kernel.firsts import Firsts, Keyed, as_key
from undilute.units.kernel.memory import Cells, Index, Room, values_of
from undilute.units.kernel.sessions import KEY, Sessions, session_keys
from undilute.units.placing import COUNTS, LEFT_OUT, SESSION, TRIGGERS
from undilute.units.plan import ERA, FIRED, REACHED, START, TIME, Counted
from undilute.units.sql.events import Placed

TallyOf = Callable[[Counted], Tally]  # over the block's rows, which may be sessions
type Work[Answer] = Callable[[Block, TallyOf], Answer]
# What the kernel gives a row. Every other name is read from the source.
_OURS = {"__key", "__since", "__status", "__first", "__hit", "__left_out", "__era", "__fired", "__part"}
_OURS |= set(REACHED)
_MOSTLY = 0.7  # with fewer of a block's rows matched, it pays to drop the rest


class Passes:
    """The trigger's source must be passed over first, since the others are split at its times."""

    def __init__(self, engine: DuckDB, units: Assigned, room: Room, placed: list[Placed]) -> None:
        self.engine, self.units, self.room, plan = engine, units, room, placed[0].plan
        self.first: Array | None = None  # each unit's first trigger
        self.reached: dict[str, dict[str, Array]] = {}  # for a funnel's step, the last one's times
        self.strangers: dict[
            str, list[int]
        ] = {}  # a source's rows of no unit that its last pass only counted
        self.hits = Index(2**10, room) if any(one.source.shares_sessions for one in placed) else None
        room.take(8 * units.count if plan.firing else 0)
        if plan.firing and plan.fires_in_one_row:
            since = units.columns["__since"] if plan.firing.clock else 0
            self.first = np.where(units.columns["__fired"], since, np.nan)

    def over[Answer](self, placed: Placed, wanted: list[Counted], work: Work[Answer]) -> Iterator[Answer]:
        """`work` runs in any thread, on blocks that can give the `wanted` tallies."""
        if placed.source.log.by_session:
            return self._by_session(placed, wanted, work)
        if placed.source.log.fired and self.first is None:
            fired = self._rows(placed, [_start(placed)], lambda block, _: block, placed.source.log.fired)
            self._find_firsts(placed, fired)
        return self._by_row(placed, wanted, work)

    def _by_row[Answer](self, placed: Placed, wanted: list[Counted], work: Work[Answer]) -> Iterator[Answer]:
        names, room = names_in(one.tally.of for one in wanted), replace(self.room)
        measures = (one for one in placed.source.log.measures if one.first_flag in names)
        firsts = [Firsts(placed, one, self.engine.rows(placed.source.log.table), room) for one in measures]
        labels = {
            one.measure.first_flag: as_key(self.engine, one.measure.label or "", placed.rows)
            for one in firsts
        }

        def each(block: Block, batch: Any) -> tuple[Answer, list[Keyed]]:
            self._parted(placed, block)
            block.named |= {name: block.value(~COUNTS) for name in labels}  # the first rows come afterwards
            return work(block, placed.tally), [
                one.prepare(block, batch[one.measure.first_flag]) for one in firsts
            ]

        reads = [placed.part, *(one.tally.of for one in wanted), *(*one.reads for one in firsts)]
        for answer, prepared in self._rows(placed, reads, each, more=labels):
            yield answer
            for one, own in zip(firsts, prepared, strict=True):
                one.add(*own)
        for one in firsts:
            yield from (work(block, one.tally) for block in one.blocks(self.units))

    def _rows[Answer](
        self,
        placed: Placed,
        reads: list[Column],
        work: Callable[[Block, Any], Answer],
        where: str = "",
        more: Mapping[str, str] = frozendict(),
    ) -> Iterator[Answer]:
        """`work` gets each block with Arrow's batch, which has the ids and `more` columns."""
        needed = {*leaves(one) for one in (*reads, *placed.row_columns.values())}
        theirs = sorted(
            {leaf for leaf in needed if leaf.inputs[0] not in {*_OURS, *more}} - {SESSION}, key=str
        )
        ids = [
            "__unit",
            *(["__session"] if placed.source.log.by_session or placed.source.shares_sessions else []),
        ]
        columns = {f"c{place}": _read(leaf) for place, leaf in enumerate(theirs)}
        columns |= {name: f"CAST({name} AS {self.units.id_types[name]})" for name in ids} | dict(more)

        strangers: list[int] = []
        self.strangers[placed.source.log.stage] = strangers

        def each(batch: Any) -> Answer:
            key = self.units.find(batch["__unit"])
            known = key < self.units.count
            if np.count_nonzero(known) < _MOSTLY * len(key):
                rows = np.flatnonzero(known) if known.any() else np.zeros(1, int)  # no block is empty
                strangers.append(len(key) - len(rows))
                key, batch = key.take(rows), batch.take(rows)
            key = key.astype(np.int64, copy=False)
            read = {leaf.inputs[0]: arrow.numbers(batch[place]) for place, leaf in enumerate(theirs)}
            sessions = batch["__session"] if "__session" in ids else None
            block = self._block(placed, Block(len(batch), read), key, sessions)
            return work(block, batch)

        sql = select(columns, placed.rows, where and f"WHERE {where}")
        batches = self.engine.source_batches(sql, placed.rows, block_rows(len(columns)))
        return threads.in_order(each, batches, self.engine.spare_threads)

    def _block(self, placed: Placed, block: Block, key: Array, sessions: Any) -> Block:
        block.named |= self.units.of_rows(key) | {"__key": key, "__hit": np.nan}
        if sessions is not None:
            known = arrow.present(sessions)
            block.named["__session"] = 0.0 if known is None else np.where(known, 0.0, np.nan)
        if placed.source.shares_sessions and self.hits and self.hits.count:
            found = self.hits.find(session_keys(key, sessions, self.hits.words - 1)) < self.hits.count
            block.named["__hit"] = np.where(found, block[SESSION], np.nan)
        block.named |= {name: block.value(column) for name, column in placed.row_columns.items()}
        return block

    def _parted(self, placed: Placed, block: Block) -> Block:
        if self.first is not None:
            block.named["__first"] = loops.gather(self.first, block[KEY])
        for name, times in self.reached.get(placed.source.log.stage, {}).items():
            block.named[name] = loops.gather(times, block[KEY])
        block.named["__part"] = block.value(placed.part)
        return block

    def _find_firsts(self, placed: Placed, blocks: Iterator[Block]) -> None:
        earliest = [Tally("min", _start(placed))]
        cells = Cells(self.units.count + 1, earliest)
        for block in (one.only(TRIGGERS) for one in blocks):
            cells.merge(block[KEY], values_of(block, earliest))
        self.first = np.ascontiguousarray(cells[0])

    def _by_session[Answer](
        self, placed: Placed, wanted: list[Counted], work: Work[Answer]
    ) -> Iterator[Answer]:
        log, room = placed.source.log, replace(self.room)  # the sessions' memory is free again afterwards
        asked = [KEY, LEFT_OUT, placed.part, *(placed.tally(one).of for one in wanted)]
        asked += [*([TIME] if log.clock else []), *([TRIGGERS, _start(placed)] if log.fired else [])]
        sessions, finds_triggers = (
            Sessions(placed, asked, self.engine.rows(log.table), room),
            self.first is None,
        )

        def split(
            block: Block, batch: Any
        ) -> tuple[list[Answer], list[tuple[Array, list[Array]]], Array | None]:
            ids = batch["__session"]
            rest, gathered = block.only(~placed.gathered), block.holds(placed.gathered)
            rest.named["__part"] = rest.value(ERA)
            own = (
                [sessions.prepare(block.only(placed.gathered), arrow.kept(ids, gathered))]
                if gathered.any()
                else []
            )
            hits = None
            if log.fired and finds_triggers and self.hits:
                fired = block.holds(FIRED & COUNTS & SESSION.present())
                hits = session_keys(block[KEY][fired], arrow.kept(ids, fired))
            return [work(rest, _of_rows)] if rest.size else [], own, hits

        for answers, gathered, hits in self._rows(placed, sessions.reads, split):
            yield from answers
            for keys, values in gathered:
                sessions.add(keys, values)
            if self.hits and hits is not None:
                self.hits.add(hits)
        if log.fired and finds_triggers:
            self._find_firsts(placed, sessions.blocks())
        yield from threads.in_order(
            lambda block: work(self._parted(placed, block), placed.tally),
            sessions.blocks(),
            self.engine.threads,
        )


def _read(leaf: Column) -> str:
    [sql] = leaf.inputs
    if leaf.op == "given condition":
        return f"({sql}) IS TRUE"
    return f"CAST({sql} AS {'DOUBLE' if leaf.op == 'given' else 'BIGINT'})"


def _start(placed: Placed) -> Column:
    return START if placed.source.log.clock else ZERO


def _of_rows(counted: Counted) -> Tally:
    """Rows that are in no session add nothing to a tally of sessions."""
    return Tally(counted.tally.function, NOTHING) if counted.of_sessions else counted.tally
