"""The unit table that DuckDB's SQL builds, handed over to NumPy in the cheapest way that fits."""

from dataclasses import dataclass
from datetime import date

import numpy as np

from undilute.engines.duck import DuckDB
from undilute.engines.sql import Stage, same
from undilute.sources import frames
from undilute.units.arrays import stores
from undilute.units.arrays.stores import InArrow, Labels, Sliced, Store
from undilute.units.sql import assigned
from undilute.units.sql.days import day_stages
from undilute.units.sql.units import Stages

SMALL = 2_000_000  # values, which are fetched whole


def identity(engine: DuckDB, stages: Stages) -> dict[str, str]:
    """Random splits take the id as a whole number."""
    if not stages.plan.assignments.unit:
        return {}
    whole = engine.exact_type("__unit", stages.usable) in ("INTEGER", "BIGINT")
    return {"__unit": "CAST(__unit AS BIGINT)" if whole else "CAST(hash(__unit) >> 11 AS BIGINT)"}


@dataclass(frozen=True)
class SqlBuilt:
    engine: DuckDB
    stages: Stages
    units: Stage
    labels: Labels
    size: int
    with_ids: bool

    @property
    def _width(self) -> int:
        plan = self.stages.plan
        return len(self.stages.fixed_columns(with_ids=True)) + sum(len(one.columns) for one in plan.added)

    @property
    def is_small(self) -> bool:
        return self.size * self._width <= SMALL

    def store(self) -> Store:
        ids = identity(self.engine, self.stages) if self.with_ids else {}
        return self._in_frame(ids) or self._of(self.units, ids, self.is_small)

    def _of(self, stage: Stage, special: dict[str, str], small: bool) -> Store:
        if not small:
            return stores.streamed(self.engine, stage, special, self.labels)
        keyed = not self.stages.plan.assignments.unit or self.stages.plan.added
        unread = [*special, *([] if keyed else ["__key"])]
        rest = f"* EXCLUDE ({', '.join(unread)})" if unread else "*"
        return stores.fetched(self.engine, stage, same(rest) | special, self.labels)

    def _in_frame(self, ids: dict[str, str]) -> Store | None:
        """Where each row of a frame is a unit, its numbers are read in place. SQL gives only the rest."""
        plan, engine = self.stages.plan, self.engine
        table = plan.assignments.table
        frame = None if self.is_small or plan.added or not plan.one_row_each else engine.frame_behind(table)
        if frame is None or engine.rows(table) != self.size:
            return None
        bare = {
            engine.dialect.as_double(engine.dialect.quote(one), kind): one
            for one, kind in table.columns.items()
        }
        columns: dict[str, Sliced] = {}
        for name, sql in assigned.own_columns(plan).items():
            if sql in bare and (found := frames.numbers(frame, bare[sql])) is not None:
                columns[name] = found if isinstance(found, np.ndarray) else InArrow(found)
        if not columns:
            return None
        rest = stores.streamed(engine, self.units, ids | {"__arm": "CAST(__arm AS TINYINT)"}, self.labels)
        return stores.beside(rest, columns)

    def by_day(self, first_day: date, days: int) -> Store:
        states = day_stages(self.stages, self.units, first_day, days).states()
        return self._of(states, {}, self.size * self._width * days <= 10 * SMALL)

    def by_half(self, first_day: date, days: int) -> Store:
        return self._of(day_stages(self.stages, self.units, first_day, days).halves(), {}, self.is_small)
