"""The SQL of an analysis, written out for a person or for another engine."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from undilute.columns import Column
from undilute.engines.base import Engine, Row
from undilute.engines.dialect import Dialect
from undilute.engines.sql import Stage, in_order, with_stages
from undilute.sources.expressions import one_statement
from undilute.sources.tables import ColumnType, Needs, Table
from undilute.spec.models import Source
from undilute.units.building import Units
from undilute.units.layout import COUNT, Layout
from undilute.units.plan import UnitPlan
from undilute.units.planning import plan_units
from undilute.units.sql.units import Stages
lazy from undilute.units.sql.table import sum_queries


def _commented(stage: Stage) -> str:
    return f"-- {stage.about}\n{stage.sql}" if stage.about else stage.sql


def what_ran(engine: Engine) -> str:
    """Each named query, after the stages that it reads."""
    seen = dict.fromkeys(f"-- {stage}\n{_commented(stage)};" for stage in in_order(engine.log))
    return engine.shown("\n\n".join(seen))


def statements(
    engine: Engine, units: Units, sums: Sequence[tuple[Layout, Sequence[Column]]], dialect: Dialect
) -> str:
    """One for each layout of sums and its keys."""
    plan = units.plan
    if dialect is not engine.dialect:
        plan = _translated(engine, units, dialect := dialect.for_copies())
    stage = (built := Stages(plan, dialect)).units()
    for metric in built.observed:
        conditions = {name: one for name, (own, one) in units.table.counts_made.items() if own == metric}
        stage = built.with_counts(stage, metric, conditions)
    stages = {one.name: _commented(one) for one in in_order([stage])}
    queries = (
        sql for layout, by in sums for _, sql in sum_queries(stage, list(layout.slots)[COUNT:], by, dialect)
    )
    return engine.shown(";\n\n".join(with_stages(stages, sql) + dialect.settings for sql in queries) + ";")


def _translated(engine: Engine, units: Units, dialect: Dialect) -> UnitPlan:
    """The plan depends on the data's types and labels. Those are asked here, and replayed in `dialect`."""
    recorder, experiment = _Recorder(engine, engine.dialect), units.experiment
    plan_units(recorder, experiment)
    plan = plan_units(_Recorder(engine, dialect, iter(recorder.answers)), experiment)
    return plan.narrowed(experiment, units.plan.metrics)


class _Recorder(Engine):
    def __init__(self, engine: Engine, dialect: Dialect, replies: Iterator[Any] | None = None) -> None:
        super().__init__(engine.options)
        self.engine, self.dialect, self.replies = engine, dialect, replies
        self.answers: list[Any] = []

    def _ask(self, question: str, *arguments: Any) -> Any:
        self.answers.append(
            next(self.replies) if self.replies else getattr(self.engine, question)(*arguments)
        )
        return self.answers[-1]

    def open(self, source: Source, expected: list[str]) -> Table:
        return Table(**vars(self._ask("open", source, expected)))

    def typed(self, table: Table, source: Source, needs: Needs) -> Table:
        read: Table = self._ask("typed", table, source, needs)
        if not self.replies:
            return read
        query = source.query and f"(\n{one_statement(source.query, self.engine.dialect)}\n)"
        return replace(
            read, sql=query or self.dialect.qualified(Path(read.name).stem if table.is_file else read.name)
        )

    def fetch(self, sql: str, *inputs: Stage, name: str | None = None) -> list[Row]:
        return list(self._ask("fetch", sql, *inputs))

    def all_differ(self, column: str, stage: Stage) -> bool:
        return bool(self._ask("all_differ", column, stage))

    def describe(self, sql: str) -> dict[str, ColumnType]:
        return dict(self._ask("describe", sql))
