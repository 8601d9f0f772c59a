"""A unit table that lives in an engine. Each answer is one query."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import chain

import numpy as np

from undilute import limits
from undilute.columns import ONE, ZERO, Column
from undilute.engines.base import Engine
from undilute.engines.dialect import Dialect
from undilute.engines.sql import Stage, group_by, grouped, in_order, nested, same, select
from undilute.stats.moments import Array
from undilute.units.layout import Aggregate
from undilute.units.sql import quantiles, render
from undilute.units.sql.days import day_stages
from undilute.units.sql.units import Stages
from undilute.units.table import ByGroup, Grouped, Rows, Schema, UnitTable

_WIDEST_QUERY = 1_000  # PostgreSQL allows 1,664 columns


@dataclass(frozen=True)
class SqlRows(Rows):
    engine: Engine
    stage: Stage

    @cached_property
    def _answers(self) -> dict[str, Array]:
        return {}

    def _sql(self, column: Column) -> str:
        return render.value(column, self.engine.dialect)

    def _sums(self, aggregates: list[Aggregate], by: Sequence[Column], about: str | None) -> Grouped:
        found = [
            np.array(self.engine.fetch(sql, self.stage, name=about), float).reshape(-1, len(by) + len(some))
            for some, sql in sum_queries(self.stage, aggregates, by, self.engine.dialect)
        ]
        return Grouped(found[0][:, : len(by)].astype(int), np.hstack([one[:, len(by) :] for one in found]))

    def quantiles_by(self, column: Column, by: Sequence[Column], levels: ByGroup) -> ByGroup:
        keys = {f"k{place}": self._sql(one) for place, one in enumerate(by)}
        values = select(keys | {"v": self.engine.dialect.as_double(self._sql(column))}, self.stage)
        return quantiles.exact(self.engine, Stage("_valued", "", values, (self.stage,)), list(keys), levels)

    def _counts(self, labels: Sequence[Column]) -> dict[tuple[str, ...], int]:
        keys = {f"k{place}": self._sql(one) for place, one in enumerate(labels)}
        sql = f"{grouped(keys, {'units': 'COUNT(*)'}, self.stage)} LIMIT {limits.LEVELS + 1}"
        return {tuple(row[:-1]): row[-1] for row in self.engine.fetch(sql, self.stage)}

    def largest(
        self, columns: Sequence[Column], size: Column, most: int, within: Sequence[Column] = ()
    ) -> Array:
        inner, names = _unit_columns(self.stage, [*columns, size, *within], self.engine.dialect)
        order, listed = (
            f"ORDER BY {names[size]} DESC, {names[columns[0]]}",
            ", ".join(names[one] for one in columns),
        )
        if not within:
            return self._rows(f"SELECT {listed} FROM {inner} {order} LIMIT {most}", len(columns))
        groups = ", ".join(self.engine.dialect.partition(names[one]) for one in within)
        place = f"row_number() OVER (PARTITION BY {groups} {order})"
        ranked = nested(select({"*": "*", "place": place}, inner), "ranked")
        return self._rows(f"SELECT {listed} FROM {ranked} WHERE place <= {most}", len(columns))

    def read(self, columns: Sequence[Column], among: Column = ONE, most: int | None = None) -> Array:
        dialect = self.engine.dialect
        listed = {f"c{place}": dialect.as_double(self._sql(column)) for place, column in enumerate(columns)}
        limit = "" if most is None else f"LIMIT {most}"
        return self._rows(
            select(listed, self.stage, f"WHERE {render.condition(among, dialect)}", limit), len(columns)
        )

    def _rows(self, sql: str, width: int) -> Array:
        if sql not in self._answers:
            self._answers[sql] = np.array(self.engine.fetch(sql, self.stage), float).reshape(-1, width)
        return self._answers[sql]


@dataclass(frozen=True)
class SqlTable(SqlRows, UnitTable):
    stages: Stages
    schema: Schema
    sizes: Array
    counts_made: Mapping[str, tuple[str, Column]] = frozendict()

    def _over(self, stage: Stage) -> SqlTable:
        return replace(self, stage=stage)

    def pooled(self, *, only_control: bool) -> SqlTable:
        table = self.where(self.schema.arm.equals(0)) if only_control else self
        sizes = self.sizes[:, :1] if only_control else self.sizes
        return replace(table, schema=replace(self.schema, arm=ZERO), sizes=sizes.sum(1, keepdims=True))

    def where(self, condition: Column) -> SqlTable:
        sql = f"SELECT * FROM {self.stage} WHERE {render.condition(condition, self.engine.dialect)}"
        return self._over(
            Stage(f"_some{len(in_order([self.stage]))}", "Some of the units.", sql, (self.stage,))
        )

    def observed(self, metric: str) -> SqlRows:
        return SqlRows(self.engine, self.stages.with_values(self.stage, metric))

    def _counted(self, metric: str, conditions: dict[str, Column]) -> SqlTable:
        made = {**self.counts_made} | {name: (metric, one) for name, one in conditions.items()}
        return replace(self, stage=self.stages.with_counts(self.stage, metric, conditions), counts_made=made)

    def numbered(self, labels: Sequence[Column], values: Sequence[tuple[str, ...]]) -> SqlTable:
        source, place, dialect = str(self.stage), "0", self.engine.dialect
        if values:
            rows = [[str(i), *map(dialect.literal, own)] for i, own in enumerate(values)]
            names = {f"__value{i}": self._sql(label) for i, label in enumerate(labels)}
            matches = " AND ".join(f"{sql} = {name}" for name, sql in names.items())
            source += f" LEFT JOIN {nested(dialect.rows(['__place', *names], rows), 'listed')} ON {matches}"
            place = f"COALESCE(__place, {len(values)})"
        sql = select(same(f"{self.stage}.*") | {"__segment": place}, source)
        return self._over(Stage("_segments", "Each unit's segment.", sql, (self.stage,)))

    def by_day(self, first_day: date, days: int) -> SqlTable:
        return self._over(day_stages(self.stages, self.stage, first_day, days).states())

    def by_half(self, first_day: date, days: int) -> SqlTable:
        return self._over(day_stages(self.stages, self.stage, first_day, days).halves())


def _unit_columns(stage: Stage, columns: Sequence[Column], dialect: Dialect) -> tuple[str, dict[Column, str]]:
    """A subquery of these columns, and the name of each."""
    names = {column: f"c{place}" for place, column in enumerate(dict.fromkeys(columns))}
    listed = {name: dialect.as_double(render.value(column, dialect)) for column, name in names.items()}
    return nested(select(listed, stage, dialect.fence), "unit_columns"), names


def sum_queries(
    stage: Stage, aggregates: list[Aggregate], by: Sequence[Column], dialect: Dialect
) -> Iterator[tuple[list[Aggregate], str]]:
    """Each gives the keys and then some of the aggregates, with the groups in the same order."""
    keys = {f"k{place}": render.value(column, dialect) for place, column in enumerate(by)}
    for start in range(0, len(aggregates), _WIDEST_QUERY):
        some = aggregates[start : start + _WIDEST_QUERY]
        terms = [[_factor(column, one, dialect) for column in one.factors] for one in some]
        names = {sql: f"c{place}" for place, sql in enumerate(dict.fromkeys(chain(*terms)))}
        sums = (
            f"{one.function.upper()}({' * '.join(names[sql] for sql in own) or '*'})"
            for one, own in zip(some, terms, strict=True)
        )
        values = keys | {name: sql for sql, name in names.items()} or {"one": "1"}
        inner = nested(select(values, stage, dialect.fence), "unit_columns")
        grouping = f"{group_by(list(keys))} ORDER BY {', '.join(keys)}" if keys else ""
        yield some, f"SELECT {', '.join([*keys, *sums])}\nFROM {inner}\n{grouping}"


def _factor(column: Column, aggregate: Aggregate, dialect: Dialect) -> str:
    value = dialect.as_double(render.value(column, dialect))
    return dialect.factor(value) if len(aggregate.factors) > 1 else value
