"""The kernel's table as it stood on each day, by replaying the rows that count."""

from collections.abc import Iterator
from datetime import date, timedelta

import numpy as np

from undilute.sources.activity import SLOT
from undilute.spec import values
from undilute.stats.moments import Array
from undilute.units.arrays.block import Block
from undilute.units.arrays.groups import Groups
from undilute.units.arrays.stores import block_rows
from undilute.units.kernel.memory import Cells, Room
from undilute.units.kernel.placed import Passes, TallyOf
from undilute.units.kernel.sheets import Entries, Sheet, sheets
from undilute.units.placing import COUNTS
from undilute.units.plan import ERA, TIME
from undilute.units.sql.events import Placed
from undilute.units.table import in_half


class Replay:
    def __init__(
        self, passes: Passes, placed: list[Placed], table: dict[str, Array], first_day: date, days: int
    ) -> None:
        """`table` is how it stands at the end."""
        self.plan, self.units, self.table, self.days = placed[0].plan, passes.units, table, days
        starts = [values.instant(first_day + timedelta(day), self.plan.span.zone) for day in range(days + 1)]
        self._origin, self._day_of_slot = (
            starts[0],
            np.searchsorted(starts, range(starts[0], starts[-1] + 1, SLOT), "right") - 1,
        )
        self.sheets: list[Sheet] = []
        self.entries: list[list[tuple[int, Entries]]] = [[] for _ in range(days + 1)]  # the last is too late
        room = Room(passes.room.left)
        for one in (one for one in placed if one.source.growing):
            self._collect(passes, one, room)

    def _day(self, moments: Array) -> Array:
        """From 0, up to `days` for all that is later. Every zone's day begins with a slot."""
        slots = (moments.astype(np.int64) - self._origin) // SLOT
        return np.asarray(self._day_of_slot.take(slots, mode="clip"))

    def _collect(self, passes: Passes, placed: Placed, room: Room) -> None:
        own, first = sheets(placed, self.units.count, [*placed.source.growing.values()]), len(self.sheets)
        room.take(2 * sum(sheet.size for sheet in own))
        self.sheets += own

        def by_day(block: Block, tally_of: TallyOf) -> list[tuple[int, int, Entries]]:
            block, found = block.only(COUNTS & ERA.equals(0)), []
            groups = Groups.of([self._day(block[TIME])], block.size) if block.size else None
            for (day,), start, end in (
                zip(groups.keys, groups.starts, groups.ends, strict=True) if groups else ()
            ):
                assert groups is not None
                rows = block if len(groups.keys) == 1 else block.rows(groups.order[start:end])
                for place, sheet in enumerate(own, first):
                    found.append((day, place, sheet.entries(rows, tally_of)))
            return found

        for found in passes.over(placed, [one for sheet in own for one in sheet.tallies], by_day):
            for day, sheet, entries in found:
                room.take(entries[0].nbytes * (1 + len(entries[1])))
                self.entries[day].append((sheet, entries))

    def _columns(self, cells: list[Cells]) -> dict[str, Array]:
        pairs = zip(self.sheets, cells, strict=True)
        return {name: column for sheet, own in pairs for name, column in sheet.columns(own).items()}

    def halves(self) -> dict[str, Array]:
        found: dict[str, Array] = {}
        for half, days in enumerate((self.entries[: self.days // 2], self.entries[self.days // 2 :])):
            cells = [sheet.blank() for sheet in self.sheets]
            for sheet, entries in (one for day in days for one in day):
                cells[sheet].merge(*entries)
            found |= {in_half(half, name): column for name, column in self._columns(cells).items()}
        return found

    def states(self, names: list[str]) -> Iterator[Block]:
        """A unit's state comes when it ends: on a day when the unit acts or triggers, or after the last."""
        count, cells = self.units.count, [sheet.blank() for sheet in self.sheets]
        columns = self.table | self._columns(cells)
        since = self._day(Block(count + 1, self.units.columns)[self.plan.entry][:count])
        triggers = np.full(count, self.days)
        if self.plan.trigger_is_timed:
            fired = np.flatnonzero(self.table["triggered"])
            triggers[fired] = self._day(self.table["__first"][fired])
        for day in range(self.days + 1):
            changes = np.append((triggers == day) | (day == self.days), np.zeros(1, bool))
            for sheet, (places, _) in self.entries[day]:
                changes[places // max(len(self.sheets[sheet].parts), 1)] = True
            ended = np.flatnonzero(changes[:count] & (since < day))
            for units in np.array_split(ended, len(ended) // block_rows(len(names)) + 1):
                own = {"__from": since[units], "__until": day}
                if self.plan.trigger_is_timed:
                    own["triggered"] = triggers[units] <= own["__from"]
                named = {name: own[name] if name in own else columns[name][units] for name in names}
                yield Block(len(units), named, self.units.labels.codes)
            since[ended] = day
            for sheet, entries in self.entries[day]:
                cells[sheet].merge(*entries)
