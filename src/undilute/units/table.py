"""The unit table: one row per analysed unit. It is never changed, and only small answers leave it."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from undilute import limits
from undilute.columns import ONE, Column, choice, constant, named
from undilute.metrics.outcome import Outcome
from undilute.metrics.windows import Part
from undilute.stats.moments import Array
from undilute.units.layout import COUNT, Aggregate, Layout, in_batches

SINCE = named("__since")  # the moment of assignment, where units have one
FROM_DAY, UNTIL_DAY = named("__from"), named("__until")  # of a row of `by_day`
SEGMENT = named("__segment")  # in `numbered`
VALUE = named("__value")  # in `observed`, beside the row's PART and TIME
type ByGroup = dict[tuple[int, ...], Array]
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
    earlier: dict[str, Column]  # each source's rows in the unit's history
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

    @cached_property
    def _known(self) -> dict[tuple[Column, ...], tuple[Array, dict[Aggregate, Array]]]:
        return {}

    def moments(self, layout: Layout, by: Sequence[Column], about: str | None = None) -> Grouped:
        """The layout's sums within each value of some whole-number keys. `about` names them in the report."""
        by, wanted = tuple(by), list(layout.slots)[COUNT:]
        keys, known = self._known.get(by, (np.zeros(0), {}))
        for some in in_batches([one for one in wanted if one not in known]):
            keys, sums = self._sums(some, by, about)
            known |= zip(some, sums.T, strict=True)
            self._known[by] = keys, known
        return Grouped(keys, np.array([np.zeros(len(keys)), *(known[one] for one in wanted)]).T)

    @abstractmethod
    def _sums(self, aggregates: list[Aggregate], by: Sequence[Column], about: str | None) -> Grouped:
        """With the groups in the order of their keys."""

    def totals(self, columns: Sequence[Column], by: Sequence[Column] = ()) -> Grouped:
        layout = Layout()
        slots = list(map(layout.total, columns))
        keys, sums = self.moments(layout, by)
        return Grouped(keys, np.nan_to_num(sums[:, slots], posinf=np.inf, neginf=-np.inf))

    def quantiles(self, column: Column, levels: list[float]) -> list[float]:
        """Exact, over the units where it is present. Zeros if there are none."""
        found = self.quantiles_by(column, (), {(): np.array(levels)}) if levels else {}
        return list(map(float, found.get((), np.zeros(len(levels)))))

    @abstractmethod
    def quantiles_by(self, column: Column, by: Sequence[Column], levels: ByGroup) -> ByGroup:
        """Each group's quantiles at its own levels. A group with no value is left out."""

    def counts(self, labels: Sequence[Column], name: str) -> dict[tuple[str, ...], int]:
        """Units for each combination of the labels, the most common first."""
        found, advice = self._counts(labels), "Is it an id? Group its values first."
        limits.at_most(limits.LEVELS, len(found), f"different values of {name!r}", advice)
        return dict(sorted(found.items(), key=lambda pair: (-pair[1], pair[0])))

    @abstractmethod
    def _counts(self, labels: Sequence[Column]) -> dict[tuple[str, ...], int]:
        """It may stop once they are past the limit."""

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
    counts_made: Mapping[str, tuple[str, Column]]  # each column of `counted`, with its metric and condition

    @property
    def units(self) -> Array:
        """In each arm."""
        return np.asarray(self.sizes.sum(0))

    @property
    def phases(self) -> int:
        return len(self.sizes)

    def described(self, schema: Schema) -> Self:
        """With another schema, and the sums that are known already."""
        table = copy(self)
        vars(table)["schema"] = schema
        return table

    def against(self, arm: int) -> Self:
        """With this arm and control in each other's place."""
        arms = list(range(len(self.units)))
        order = [arm if one == 0 else 0 if one == arm else one for one in arms]
        table = self.described(
            replace(self.schema, arm=choice(self.schema.arm, arms, list(map(constant, order))))
        )
        vars(table)["sizes"] = self.sizes[:, order]
        return table

    @abstractmethod
    def pooled(self, *, only_control: bool) -> UnitTable:
        """With no one known to have got any variant, for A/A tests."""

    @abstractmethod
    def where(self, condition: Column) -> UnitTable:
        """Some of its units. `sizes` stay those of all."""

    def kept(self) -> UnitTable:
        """The same, made cheap to ask many questions of."""
        return self

    @abstractmethod
    def observed(self, metric: str) -> Rows:
        """The rows that a quantile is of, with VALUE and their unit's columns."""

    def counted(self, metric: str, conditions: Sequence[Column]) -> tuple[UnitTable, list[Column]]:
        """With a column for each condition: how many of the unit's `observed` rows meet it."""
        names = [count_name(metric, one) for one in conditions]
        new = {name: one for name, one in zip(names, conditions, strict=True) if name not in self.counts_made}
        return self._counted(metric, new) if new else self, list(map(named, names))

    @abstractmethod
    def _counted(self, metric: str, conditions: dict[str, Column]) -> UnitTable: ...

    @abstractmethod
    def numbered(self, labels: Sequence[Column], values: Sequence[tuple[str, ...]]) -> UnitTable:
        """With the column SEGMENT: where the unit's labels are among these values, or one past the last."""

    @abstractmethod
    def by_day(self, first_day: date, days: int) -> UnitTable:
        """A row for each state of each unit, which held from FROM_DAY until just before UNTIL_DAY."""

    @abstractmethod
    def by_half(self, first_day: date, days: int) -> UnitTable:
        """With each half's own tallies too, which `in_half` names."""


def count_name(metric: str, condition: Column) -> str:
    return f"rows_{hashlib.sha256(f'{metric}{condition}'.encode()).hexdigest()[:16]}"


def in_half(half: int, name: str) -> str:
    return f"half{half}_{name}"
