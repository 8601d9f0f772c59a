"""The unit table: one row per analysed unit. It is never changed, and only small answers leave it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple, Self

import numpy as np

from undilute.columns import ONE, Column, named
from undilute.metrics.outcome import Outcome
from undilute.metrics.windows import Part
from undilute.stats.moments import Array
from undilute.units.layout import Layout

SINCE = named("__since")  # the moment of assignment, where units have one
FROM_DAY, UNTIL_DAY = named("__from"), named("__until")  # of a row of `by_day`
SEGMENT = named("__segment")  # in `numbered`
MISSING = "(missing)"


@dataclass(frozen=True)
class Sessions:
    """Of the trigger's source."""

    by_part: dict[Part, Column]
    fired: Column


@dataclass(frozen=True)
class Schema:
    arm: Column  # 0 is control
    phase: Column
    identity: Column
    outcomes: dict[str, Outcome]  # by metric
    gaps: dict[str, Column]  # each metric's rows that lack a value
    sessions: Sessions | None  # with a trigger, and so with the column TRIGGERED
    # By the spec's name for the column. A number may be missing, and a label is MISSING instead.
    numbers: dict[str, Column]
    labels: dict[str, Column]
    segments: dict[str, Column]


class Grouped(NamedTuple):
    keys: Array  # a row for each group
    values: Array


class Rows(ABC):
    """What any table with a row per unit can be asked."""

    @abstractmethod
    def moments(self, layout: Layout, by: Sequence[Column], about: str | None = None) -> Grouped:
        """The layout's sums within each value of some whole-number keys. `about` names them in the report."""

    def totals(self, columns: Sequence[Column], by: Sequence[Column] = ()) -> Grouped:
        layout = Layout()
        slots = list(map(layout.total, columns))
        keys, sums = self.moments(layout, by)
        return Grouped(keys, np.nan_to_num(sums[:, slots], posinf=np.inf, neginf=-np.inf))

    @abstractmethod
    def quantiles(self, column: Column, levels: list[float]) -> list[float]:
        """Exact, over the units where it is present. Zeros if there are none."""

    @abstractmethod
    def counts(self, labels: Sequence[Column], name: str) -> dict[tuple[str, ...], int]:
        """Units for each combination of the labels, the most common first."""

    @abstractmethod
    def largest(
        self, columns: Sequence[Column], size: Column, most: int, within: Sequence[Column] = ()
    ) -> Array:
        """These columns of the units that have the `most` of `size`. Ties go to the lowest first column."""

    @abstractmethod
    def read(self, columns: Sequence[Column], among: Column = ONE, most: int | None = None) -> Array:
        """These columns of every unit, for small tables."""

    def has(self, condition: Column) -> bool:
        return len(self.read([ONE], condition, 1)) > 0


class UnitTable(Rows):
    schema: Schema
    sizes: Array  # phase × arm

    @property
    def units(self) -> Array:
        """In each arm."""
        return np.asarray(self.sizes.sum(0))

    @property
    def phases(self) -> int:
        return len(self.sizes)

    @abstractmethod
    def pooled(self, *, only_control: bool) -> Self:
        """With no one known to have got any variant, for A/A tests."""

    @abstractmethod
    def numbered(self, labels: Sequence[Column], values: Sequence[tuple[str, ...]]) -> Self:
        """With the column SEGMENT: where the unit's labels are among these values, or one past the last."""

    @abstractmethod
    def by_day(self, first_day: date, days: int) -> Self:
        """A row for each state of each unit, which held from FROM_DAY until just before UNTIL_DAY."""

    @abstractmethod
    def by_half(self, first_day: date, days: int) -> tuple[Self, list[dict[str, str]]]:
        """With each half's own tallies too, and the names that turn an outcome into each half's."""
