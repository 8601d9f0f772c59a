"""What is added up for each unit, and in which parts of its time."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal

from undilute.sql.logs import Measure
from undilute.sql.table import flag, when


class Part(IntEnum):
    """Where a row falls for its unit."""

    TOUCHED = 0  # treatment may have touched it; without a trigger, the whole experiment
    LATER = 1  # an untriggered session after the first trigger; under session scope only
    BEFORE = 2  # certainly before any trigger
    RECENT = 3  # the last quarter of history
    OLDER = 4


LIVE = (Part.TOUCHED, Part.LATER, Part.BEFORE)
HISTORY = (Part.RECENT, Part.OLDER)


class LeftOut(IntEnum):
    NO = 0
    UNMATCHED = 1
    REPEATED = 2
    UNTIMED = 3
    OUTSIDE = 4
    EARLY = 5  # after assignment but before the window: not counted, though it can trigger
    DOUBTFUL = 6  # before assignment as written, and after it if its time was rounded. It can trigger too.


@dataclass(frozen=True)
class Tally:
    """The sum of an expression, or the count of rows where it is not NULL, over some parts."""

    function: Literal["SUM", "COUNT"]
    sql: str
    parts: tuple[Part, ...] = ()

    def over(self, *parts: Part) -> "Tally":
        return replace(self, parts=parts)

    def aggregate(self, present: tuple[Part, ...] = ()) -> str:
        """`present` lists the parts that rows can be in, so that a tally of them all needs no condition."""
        if set(present) <= set(self.parts):
            return f"{self.function}({self.sql})"
        low, high = int(min(self.parts)), int(max(self.parts))
        within = f"__part = {low}" if low == high else f"__part BETWEEN {low} AND {high}"
        return f"{self.function}({when(within, self.sql)})"

    def of_one_row(self) -> str:
        if self.sql == "1":
            return "1"
        return f"COALESCE({self.sql}, 0)" if self.function == "SUM" else flag(f"{self.sql} IS NOT NULL")


def tallies(measure: Measure) -> dict[str, Tally]:
    """A metric's `top` and `bottom`, from which each unit's value follows, and its `gaps`."""
    value = measure.values[0]
    complete = " AND ".join(f"{sql} IS NOT NULL" for sql in measure.values if sql != "1")

    def where(sql: str, *conditions: str) -> str:
        condition = " AND ".join(filter(None, [measure.where, *conditions]))
        return when(condition, sql) if condition else sql

    present = Tally("COUNT", where(value))
    match measure.kind:
        case "count":
            return {"top": present}
        case "any":
            found = {"top": Tally("COUNT", where("1", f"{value} <> 0"))}
        case "sum":
            found = {"top": Tally("SUM", where(value))}
        case "mean":
            found = {"top": Tally("SUM", where(value)), "bottom": present}
        case "ratio":
            top, bottom = (
                Tally("COUNT" if sql == "1" else "SUM", where(sql, complete)) for sql in measure.values
            )
            found = {"top": top, "bottom": bottom}
    return found | ({"gaps": Tally("COUNT", where("1", f"NOT ({complete})"))} if complete else {})
