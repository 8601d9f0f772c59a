"""The unit table that DuckDB's SQL builds, handed over to NumPy in the cheapest way that fits."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date

from undilute.engines import duck
from undilute.engines.duck import DuckDB
from undilute.engines.sql import Stage, same
from undilute.stats.moments import Array
from undilute.units.arrays import stores
from undilute.units.arrays.stores import InFrame, Labels, Sliced, Store
from undilute.units.arrays.table import ArrayTable
from undilute.units.sql import assigned
from undilute.units.sql.units import Stages
from undilute.units.table import Schema
lazy from undilute.sources import frames
lazy from undilute.units.sql.days import day_stages

SMALL = 2_000_000  # values, which are fetched whole
_NUMBERS_PER_ROW = 5  # of a frame, that take SQL as long to sum as a row of a log takes to join


def identity(engine: DuckDB, stages: Stages) -> dict[str, str]:
    """Random splits take the id as a whole number."""
    if not (stages.with_ids and stages.plan.assignments.unit) or stages.plan.unlisted:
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
    _observed: dict[str, Store] = field(default_factory=dict)

    @property
    def _width(self) -> int:
        plan = self.stages.plan
        return len(self.stages.fixed_columns()) + sum(len(one.columns) for one in plan.added)

    @property
    def is_small(self) -> bool:
        return self.size * self._width <= SMALL

    def table(self, schema: Schema, sizes: Array) -> ArrayTable | None:
        """None where SQL's own sums cost less than handing the rows over."""
        ids, frame = identity(self.engine, self.stages), self._in_frame()
        compiled = bool(frame) and self.size * len(frame) >= _NUMBERS_PER_ROW * duck.LARGE
        if not (
            self.is_small or compiled or len(schema.labels) > 1
        ):  # their indicators want a matrix product
            return None
        store = stores.beside(self._of(self.units, ids, self.is_small, list(frame)), frame)
        threads = None if self.is_small else self.engine.threads
        return ArrayTable(store, self.labels, threads, self, schema, sizes, compiled=compiled)

    def _of(self, stage: Stage, special: dict[str, str], small: bool, unread: Sequence[str] = ()) -> Store:
        if not small:
            return stores.streamed(
                self.engine, stage, special | {"__arm": "CAST(__arm AS TINYINT)"}, self.labels
            )
        stage = stage if stage is self.units else replace(stage, kept=False)  # it is read only once
        keyed = not self.stages.plan.assignments.unit or self.stages.plan.added or self.stages.plan.unlisted
        unread = [*special, *unread, *([] if keyed else ["__key"])]
        rest = f"* EXCLUDE ({', '.join(unread)})" if unread else "*"
        return stores.fetched(self.engine, stage, same(rest) | special, self.labels)

    def _in_frame(self) -> dict[str, Sliced]:
        """Where each row of a frame is a unit, the numbers that can be read in place."""
        plan, engine = self.stages.plan, self.engine
        table, as_number = plan.assignments.table, engine.dialect.as_double
        frame = (
            engine.frame_behind(table) if plan.one_row_each and not (plan.added or plan.unlisted) else None
        )
        if frame is None or engine.rows(table) != self.size:
            return {}
        bare = {as_number(engine.dialect.quote(name), kind): name for name, kind in table.columns.items()}
        columns: dict[str, Sliced] = {}
        for name, sql in assigned.own_columns(plan).items():
            if sql in bare and (found := frames.numbers(frame, bare[sql])) is not None:
                columns[name] = InFrame(found)
        return columns

    @property
    def keys(self) -> int:
        return sum(self.stages.plan.variants.rows) + 1

    def observed(self, metric: str) -> Store:
        if metric not in self._observed:
            stage = self.stages.observed[metric]
            [(rows,)] = self.engine.fetch(f"SELECT COUNT(*) FROM {stage}", stage)
            read = stores.fetched if rows <= SMALL else stores.streamed
            self._observed[metric] = read(self.engine, stage, same("*"), self.labels)
        return self._observed[metric]

    def by_day(self, first_day: date, days: int) -> Store:
        states = day_stages(self.stages, self.units, first_day, days).states()
        return self._of(
            states, identity(self.engine, self.stages), self.size * self._width * days <= 10 * SMALL
        )

    def by_half(self, first_day: date, days: int) -> Store:
        return self._of(day_stages(self.stages, self.units, first_day, days).halves(), {}, self.is_small)
