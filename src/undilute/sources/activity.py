"""How many rows a source has in each quarter of an hour. One scan serves every question about its times."""

import math
from dataclasses import dataclass, replace
from datetime import date, timedelta
from itertools import pairwise

import numpy as np

from undilute.engines.base import Engine
from undilute.engines.sql import nested, number, select, when
from undilute.records import CHECK_ALPHA
from undilute.sources.clocks import Clock
from undilute.sources.tables import Table
from undilute.spec import values
from undilute.spec.values import DAY, HOUR, MINUTE, SECOND
from undilute.stats.moments import Array

SLOT = 15 * MINUTE  # every zone's day begins on one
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
        """The clock, knowing the steps above `finest` on which more times fall than chance explains."""
        if clock.daily or clock.declared:
            return clock
        clock = replace(clock, tick=max(clock.tick, self._shared_step))
        # An hour or a day may be UTC's or the zone's.
        hours = self.starts % HOUR == 0, (self.starts + values.offset(self.zone)) % HOUR == 0
        days = (
            self.starts % DAY == 0,
            local_days(self.starts, self.zone) > local_days(self.starts - 1, self.zone),
        )
        counts = self.on_step | {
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


def read(engine: Engine, table: Table, clock: Clock, finest: int = SLOT) -> Activity:
    """`finest` is the step of the clock that this one is set against. Shorter ones cannot matter."""
    steps = [step for step in (SECOND, MINUTE) if step >= finest and step > clock.tick]
    counts = "".join(f", COUNT({when(f'moment % {step} = 0', '1')})" for step in (SLOT, *steps))
    moments = select({"moment": clock.start(engine.dialect)}, f"{table.sql} AS source")
    found = engine.fetch(
        f"SELECT {slot_of('moment')}, COUNT(*){counts} FROM {nested(moments, 'moments')} "
        "WHERE moment IS NOT NULL GROUP BY 1 ORDER BY 1"
    )
    slots, rows, on_slot, *on_step = np.array(found, np.int64).reshape(len(found), 3 + len(steps)).T
    totals = {step: int(count.sum()) for step, count in zip(steps, on_step, strict=True)}
    return Activity(clock.zone, slots * SLOT, rows, on_slot, totals)


def slot_of(moment: str, length: int = SLOT) -> str:
    return f"CAST(FLOOR({moment} / {number(length)}) AS BIGINT)"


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
