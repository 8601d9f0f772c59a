"""The SQL of an analysis, written out for a person or for another engine."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from undilute.analysis.methods import TriggerUse, methods_of
from undilute.analysis.metrics import set_up
from undilute.analysis.prepared import prepare
from undilute.analysis.stratify import with_platform_weights
from undilute.analysis.summary import EVERYONE, cell_keys, lay_out
from undilute.engines.base import Engine, Row, with_stages
from undilute.spec.models import Experiment, Source
from undilute.sql.dialect import Dialect
from undilute.sql.expressions import one_statement
from undilute.sql.table import ColumnType, Needs, Table


def what_ran(engine: Engine) -> str:
    """Each stage and named query, in the order in which the engine got them."""
    seen = dict.fromkeys((stage.name, stage.sql) for stage in engine.log)
    return engine.shown("\n\n".join(f"-- {name}\n{sql};" for name, sql in seen))


def explain(engine: Engine, experiment: Experiment, dialect: Dialect) -> str:
    """The plan depends on the data's labels, cuts and caps.

    Those are asked once, and replayed for `dialect`.
    """
    with _Recorder(engine) as recorder:
        _statements(recorder, experiment)
    with _Replayer(recorder, dialect) as replayer:
        return _statements(replayer, experiment)


def _statements(engine: Engine, experiment: Experiment) -> str:
    prepared = prepare(engine, with_platform_weights(engine, experiment))
    use = TriggerUse(prepared.plan.triggering, prepared.plan.scope)
    methods = [method for setup in set_up(prepared) for method in methods_of(setup, use, experiment.analysis)]
    stages, statements = {stage.name: stage.sql for stage in engine.log}, []
    for keys in dict.fromkeys(cell_keys(method, EVERYONE, prepared.plan.phases.count) for method in methods):
        layout, _, _ = lay_out(
            [method for method in methods if cell_keys(method, EVERYONE, prepared.plan.phases.count) == keys],
            {},
        )
        statements += [
            with_stages(stages, sql) for sql in layout.queries(EVERYONE.table, keys, engine.dialect)
        ]
    return engine.shown(";\n\n".join(statements) + ";")


class _Recorder(Engine):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.setup)
        self.engine, self.dialect, self._inlined = engine, engine.dialect, engine._inlined
        self.shown_as = engine.shown_as
        self.answers: list[Any] = []

    def _start(self) -> None:
        self.keeps = False

    def _ask(self, question: str, *arguments: Any) -> Any:
        self.answers.append(getattr(self.engine, question)(*arguments))
        return self.answers[-1]

    def open(self, source: Source, expected: list[str]) -> Table:
        table: Table = self._ask("open", source, expected)
        return table

    def typed(self, table: Table, source: Source, needs: Needs) -> Table:
        read: Table = self._ask("typed", table, source, needs)
        return read

    def _run(self, sql: str) -> list[Row]:
        return list(self._ask("_run", sql))

    def _describe(self, sql: str) -> dict[str, ColumnType]:
        return dict(self._ask("_describe", sql))


class _Replayer(_Recorder):
    def __init__(self, recorder: _Recorder, dialect: Dialect) -> None:
        super().__init__(recorder)
        self.dialect = dialect
        self._replies: Iterator[Any] = iter(recorder.answers)

    def _ask(self, question: str, *arguments: Any) -> Any:
        reply = next(self._replies)
        if question == "typed" and self.dialect is not self.engine.dialect:
            table, source, _ = arguments
            name = Path(reply.name).stem if table.is_file else reply.name
            query = source.query and f"(\n{one_statement(source.query, self.engine.dialect)}\n)"
            return replace(reply, sql=query or self.dialect.qualified(name))
        return reply
