"""A source's columns of the unit table, laid out as cells by unit and part."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from undilute import loops
from undilute.metrics.windows import Part
from undilute.stats.moments import Array
from undilute.units.arrays.block import Block
from undilute.units.kernel.memory import Cells, values_of
from undilute.units.kernel.placed import TallyOf
from undilute.units.kernel.sessions import KEY
from undilute.units.placing import LEFT_OUT, PART, Placing
from undilute.units.plan import Counted, LeftOut

_WIDTH = 4  # tallies. More would make each column slow to read on its own.
Entries = tuple[Array, list[Array]]  # places in the cells, and values to merge there


@dataclass(frozen=True)
class Sheet:
    """A few tallies for each part, or one tally over several parts. Rows past the units are for `LeftOut`."""

    placing: Placing
    units: int
    tallies: list[Counted]
    parts: tuple[Part, ...]  # none, if it is the one tally

    @property
    def _rows(self) -> int:
        return (self.units + len(LeftOut)) * max(len(self.parts), 1)

    @property
    def size(self) -> int:
        """In bytes."""
        return 8 * self._rows * len(self.tallies)

    def blank(self) -> Cells:
        return Cells(self._rows, [one.tally for one in self.tallies])

    def entries(self, block: Block, tally_of: TallyOf) -> Entries:
        tallies = [tally_of(one) for one in self.tallies]
        if not self.parts:  # few rows reach it, and cells that none does take no memory
            tallies = [tallies[0].only(self.placing.within(self.tallies[0]))]
            block = block.only(tallies[0].of.present())
        reasons, parts = (block[column].astype(np.int8, copy=False) for column in (LEFT_OUT, PART))
        return loops.places(block[KEY], reasons, parts, self.units, self._place_of), values_of(block, tallies)

    @cached_property
    def _place_of(self) -> Array:
        """Each part's place among the sheet's."""
        return np.asarray(np.maximum(np.cumsum([part in self.parts for part in Part]) - 1, 0))

    def columns(self, cells: Cells) -> dict[str, Array]:
        names = self.placing.source.columns
        if not self.parts:
            return {names[self.tallies[0]]: cells[0]}
        return {
            names[own]: cells[column][place :: len(self.parts)]
            for column, one in enumerate(self.tallies)
            for place, part in enumerate(self.parts)
            if (own := replace(one, parts=(part,))) in names
        }


def sheets(placing: Placing, units: int, wanted: list[Counted]) -> list[Sheet]:
    whole = [one for one in wanted if one.is_audit or len(one.parts) > 1]
    by_part = [one for one in wanted if not (one.is_audit or len(one.parts) > 1)]
    parts = tuple(sorted({part for one in by_part for part in one.parts}))
    lanes = list(dict.fromkeys(replace(one, parts=()) for one in by_part))
    found = [Sheet(placing, units, lanes[i : i + _WIDTH], parts) for i in range(0, len(lanes), _WIDTH)]
    return found + [Sheet(placing, units, [one], ()) for one in whole]
