"""How many rows a source has in each quarter of an hour. One scan serves every question about its times."""

import math
from dataclasses import dataclass, replace
from datetime import date, time, timedelta
from itertools import pairwise
from typing import Any

import numpy as np

from undilute import threads
from undilute.engines import arrow
from undilute.engines.base import Engine
from undilute.engines.duck import DuckDB
from undilute.engines.sql import nested, select
from undilute.records import CHECK_ALPHA
from undilute.sources.clocks import Clock
from undilute.sources.tables import Table
from undilute.spec import values
from undilute.spec.values import DAY, HOUR, MINUTE, SECOND
from undilute.stats.moments import Array
lazy from undilute import loops

SLOT = 15 * MINUTE  # every zone's day begins on one
_STEPS = 1_000, SECOND, MINUTE, 5 * MINUTE, 10 * MINUTE, SLOT
# Which of those steps a moment is on, for each column of `loops.count_steps`.
_ON_STEPS = np.array([1, *_STEPS, 2 * SLOT])[:, None] % _STEPS == 0
_LONGER = {7: 2 * SLOT, 6: SLOT, 5: 10 * MINUTE}  # the last of those columns, whose steps do not nest
_EPOCH = date(1970, 1, 1)
# A busy midnight hour may hold twice its share of an hourly log. Over three times is another kind of row.
_EXCESS = 3
_CROWD = 5  # so many times, with so many rows at each, are on a grid


@dataclass(frozen=True)
class Activity:
    zone: str
    starts: Array  # of the slots that hold rows, in order
    rows: Array
    on_slot: Array  # the rows at each slot's very start
    on_step: dict[int, int]  # the rows whose time is a multiple of a shorter step

    def by_day(self, offset: int = 0) -> tuple[Array, Array]:
        """The days that hold rows, counted from 1970, and their rows. Days begin `offset` after midnight."""
        days, places = np.unique(local_days(self.starts - offset, self.zone), return_inverse=True)
        return days, np.bincount(places, self.rows)

    def until(self, moments: Array) -> Array:
        """About how many rows come before each moment."""
        edges, after = np.stack([self.starts, self.starts + SLOT - 1], 1), self.rows.cumsum()
        return np.asarray(np.interp(moments, edges.ravel(), np.stack([after - self.rows, after], 1).ravel()))

    @property
    def all_at_midnight(self) -> bool:
        """A change of the clocks can give a day two midnights, or none."""
        if self.on_slot.sum() < self.rows.sum():
            return False
        first = local_days(self.starts, self.zone) > local_days(self.starts - 1, self.zone)
        return all(values.local(int(one), self.zone).time() == time() for one in self.starts[~first])

    @property
    def tick(self) -> int:
        """The longest step of up to a day that every time is on, by UTC's clock or the zone's."""
        rows, on_step = self.rows.sum(), self.on_step
        if self.on_slot.sum() == rows:
            clocks = self.starts, self.starts + values.offset(self.zone) % HOUR
            grids = [(DAY, self.starts), *((step, own) for step in (HOUR, 2 * SLOT) for own in clocks)]
            return next((step for step, starts in grids if not (starts % step).any()), SLOT)
        # In a zone that is three quarters of an hour from UTC, no time is on UTC's ten minutes.
        if (
            on_step[5 * MINUTE] == rows
            and not on_step[10 * MINUTE]
            and values.offset(self.zone) % (10 * MINUTE)
        ):
            return 10 * MINUTE
        return max((step for step, count in on_step.items() if count == rows), default=1)

    @property
    def _shared_step(self) -> int:
        """The gap between times, if all rows crowd on a few: every six hours, or another zone's midnights."""
        if len(self.starts) < _CROWD or self.on_slot.sum() < max(self.rows.sum(), _CROWD * len(self.starts)):
            return 1
        gaps = np.diff(self.starts)
        step = int(gaps.min())
        if step > HOUR and step + HOUR == np.median(gaps):  # summer time takes an hour from one gap
            step += HOUR
        return min(step, DAY)

    def cut_short(self, day_end: int) -> int:
        """Where the rows stop within the day that ends here, if the week before had rows at later hours."""
        before = self.starts < day_end
        if not before.any() or (stop := int(self.starts[before][-1]) + SLOT) <= day_end - DAY:
            return day_end
        later = (self.starts - stop) % DAY < day_end - stop
        due = self.rows[before & later & (self.starts >= day_end - 8 * DAY)].sum() / 7
        return stop if math.exp(-due) < CHECK_ALPHA else day_end

    def doubting(self, clock: Clock, finest: int) -> Clock:
        """The clock, knowing its tick and the steps above `finest` that too many times fall on."""
        if clock.daily or clock.declared:
            return clock
        clock = replace(clock, tick=max(self.tick, self._shared_step))
        # An hour or a day may be UTC's or the zone's.
        hours = self.starts % HOUR == 0, (self.starts + values.offset(self.zone)) % HOUR == 0
        days = (
            self.starts % DAY == 0,
            local_days(self.starts, self.zone) > local_days(self.starts - 1, self.zone),
        )
        counts = {step: self.on_step[step] for step in (SECOND, MINUTE) if step >= finest} | {
            SLOT: self.on_slot.sum(),
            HOUR: max(self.on_slot[grid].sum() for grid in hours),
            DAY: max(self.on_slot[grid].sum() for grid in days),
        }
        counts = {clock.tick: self.rows.sum()} | {
            step: rows for step, rows in counts.items() if step > clock.tick
        }
        doubted, explained = [], 0
        for step, shorter in pairwise(sorted(counts, reverse=True)):
            by_chance = max(counts[shorter] - explained, 0) * shorter / step
            if counts[step] - explained > _EXCESS * (by_chance + math.sqrt(by_chance)):
                doubted.append(step)
                explained = counts[step]
        return replace(clock, doubted=tuple(step for step in doubted if step > finest))


def read(engine: Engine, table: Table, clock: Clock) -> Activity:
    dialect, rows = engine.dialect, f"{table.sql} AS _source"
    moments = nested(select({"moment": clock.start(dialect)}, rows, dialect.fence), "moments")
    if isinstance(engine, DuckDB) and engine.is_large(table):
        found = _streamed(engine, f"SELECT moment FROM {moments}")
    else:
        found = _counted(engine, moments)
    slots, counted, *on_step, on_slot = found.reshape(-1, 2 + len(_STEPS)).T
    totals = {step: int(count.sum()) for step, count in zip(_STEPS, on_step, strict=False)}
    return Activity(clock.zone, slots * SLOT, counted, on_slot, totals)


def _counted(engine: Engine, moments: str) -> Array:
    """Rows of a slot, its moments, and how many of them are on each step."""
    dialect = engine.dialect
    # Few moments are on a minute, so the longer steps are seldom tried.
    off = (
        f"WHEN {dialect.remainder('moment', str(step))} <> 0 THEN {i}" for i, step in enumerate(_STEPS[:4])
    )
    longer = (f"WHEN {dialect.remainder('moment', str(step))} = 0 THEN {i}" for i, step in _LONGER.items())
    slot = f"CAST(FLOOR(moment / {dialect.number(SLOT)}) AS {dialect.bigint})"
    kind = f"CASE {' '.join([*off, *longer])} ELSE 4 END"
    found = engine.fetch(f"SELECT {slot}, {kind}, COUNT(*) FROM {moments} GROUP BY 1, 2")
    slots, kinds, rows = np.array([one for one in found if one[0] is not None], np.int64).reshape(-1, 3).T
    return _by_step(np.column_stack([slots, np.eye(len(_ON_STEPS), dtype=np.int64)[kinds] * rows[:, None]]))


def _streamed(engine: DuckDB, sql: str) -> Array:
    """The same counts, several times as fast."""

    def count(batch: Any) -> Array:
        moments = arrow.stored(batch[0].drop_null() if batch[0].null_count else batch[0])
        first, last = (int(end(moments)) // SLOT for end in (np.min, np.max)) if len(moments) else (0, -1)
        if last - first < len(moments):
            return np.column_stack([np.arange(first, last + 1), loops.count_steps(moments, first, last)])
        # A stray time makes the range of slots far longer than the batch, so close the gaps. Half hours stay.
        halves, places = np.unique(moments // (2 * SLOT), return_inverse=True)
        counts = loops.count_steps(places * 2 * SLOT + moments % (2 * SLOT), 0, 2 * len(halves) - 1)
        return np.column_stack([(2 * halves[:, None] + [0, 1]).ravel(), counts])

    found = [np.zeros((0, 1 + len(_ON_STEPS)), np.int64)]
    for more in threads.in_order(count, engine.batches(sql, rows=2**17), engine.threads):
        found.append(more)
        if sum(map(len, found)) > 2 * len(found[0]) + 2**16:
            found = [_by_slot(np.vstack(found))]
    return _by_step(np.vstack(found))


def _by_step(rows: Array) -> Array:
    slots, counts = np.hsplit(_by_slot(rows), [1])
    return np.column_stack([slots, counts.sum(1), counts @ _ON_STEPS])


def _by_slot(rows: Array) -> Array:
    """One row for each slot that has any moment."""
    slots, places = np.unique((rows := rows[rows[:, 1:].any(1)])[:, 0], return_inverse=True)
    return np.column_stack([slots, *(np.bincount(places, one).astype(np.int64) for one in rows[:, 1:].T)])


def local_days(moments: Array, zone: str) -> Array:
    """Each moment's day in this zone, counted from 1970."""
    days = np.clip(moments // DAY, -350_000, 2_500_000)  # within the calendar
    if zone == "UTC" or not len(days):
        return np.asarray(days)
    near = np.unique(np.unique(days)[:, None] + [-1, 0, 1])
    places = np.searchsorted([day_start(day, zone) for day in near], moments, "right") - 1
    return np.asarray(near[np.maximum(places, 0)])


def as_date(day: int) -> date:
    return _EPOCH + timedelta(days=int(day))


def day_start(day: int, zone: str) -> int:
    return values.instant(as_date(day), zone)
