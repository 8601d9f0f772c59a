"""What every engine does, and the bookkeeping of stages that they share."""

import os
import re
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from undilute.errors import UndiluteError
from undilute.spec.load import located
from undilute.spec.models import Source
from undilute.sql import expressions
from undilute.sql.dialect import Dialect
from undilute.sql.table import NUMERIC, ColumnType, Needs, Stage, Table, select

Row = tuple[Any, ...]


@dataclass(frozen=True)
class Setup:
    tables: dict[str, Any]
    folder: Path
    zone: str
    memory: str | None = None
    threads: int | None = None


class Engine(ABC):
    """A context manager: on the way out it drops what it made and restores what it set."""

    dialect: Dialect

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.keeps = True  # off when the stages are only to be shown
        self.files: list[str] = []
        self.shown_as: dict[str, str] = {}  # what to call our temporary tables when SQL is shown
        self.log: list[Stage] = []
        self._stages: dict[str, str] = {}
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *failure: object) -> None:
        self._cleanup.close()

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def open(self, source: Source, expected: list[str]) -> Table:
        """Find a source. `expected` names some of its columns, which tells a header from a title."""

    def read(self, table: Table, source: Source, needs: Needs) -> Table:
        """The rows that meet the source's `where`, with their text read as the plan needs it."""
        if source.where is None:
            return self.typed(table, source, needs)
        with located("where"):
            uses = expressions.read(source.where, table, self.dialect).uses
        typed = self.typed(table, source, replace(needs, roles={}).add([*needs.uses, *uses]))
        with located("where"):
            condition = self.condition(typed, expressions.read(source.where, typed, self.dialect))
            if not self.any_row(typed, condition):
                raise UndiluteError(f"no row of {table.name} meets {source.where!r}.")
        return replace(typed, sql=f"(SELECT * FROM {typed.sql} AS source WHERE {condition})")

    def type_of(self, table: Table, expression: expressions.Expression) -> ColumnType:
        if expression.column:
            return table.columns[expression.column]
        return self.describe(select({"value": expression.sql}, f"{table.sql} AS source"))["value"]

    def condition(self, table: Table, expression: expressions.Expression) -> str:
        kind, text = self.type_of(table, expression), expression.text
        if kind not in NUMERIC:
            raise UndiluteError(
                f"{text!r} is not true or false. Compare it with something, like {text} = 'yes'."
            )
        return self.dialect.as_boolean(expression.sql, kind)

    def any_row(self, table: Table, condition: str) -> bool:
        """Stops at the first row that says yes."""
        return bool(self.fetch(f"SELECT 1 FROM {table.sql} AS source WHERE {condition} LIMIT 1"))

    def typed(self, table: Table, source: Source, needs: Needs) -> Table:
        """The table with its text read as the plan needs it."""
        return table

    def shown(self, sql: str) -> str:
        for internal, readable in reversed(self.shown_as.items()):  # a later one may read an earlier
            sql = sql.replace(internal, readable)
        return sql

    @abstractmethod
    def _run(self, sql: str) -> list[Row]: ...

    @abstractmethod
    def _describe(self, sql: str) -> dict[str, ColumnType]: ...

    def _store(self, sql: str) -> str:
        """A query that gives the same rows, cheaply if the engine can keep them."""
        return sql

    def define(self, stage: Stage) -> None:
        self.log.append(stage)
        self._stages.pop(stage.name, None)
        self._stages[stage.name] = (
            self._store(self._complete(stage.sql)) if stage.kept and self.keeps else stage.sql
        )

    def rename(self, stage: str, name: str) -> None:
        self._stages.pop(name, None)  # or it would keep its old place, before the stages that it reads
        self._stages[name] = self._stages.pop(stage)

    def fetch(self, sql: str, name: str | None = None) -> list[Row]:
        """Run a query over the stages. A named one is shown in the report."""
        if name:
            self.log.append(Stage(name, sql))
        return self._run(self._complete(sql))

    def describe(self, sql: str) -> dict[str, ColumnType]:
        return self._describe(self._complete(sql))

    def _table(self, sql: str, name: str) -> Table:
        columns = self._describe(f"SELECT * FROM {sql} AS source")
        return Table(
            sql,
            name,
            {column: kind for column, kind in columns.items() if not column.startswith("undilute_")},
        )

    def _complete(self, sql: str) -> str:
        return with_stages(self._stages, sql, self._inlined)

    _inlined = ""

    @staticmethod
    def _fresh_name() -> str:
        return f"undilute_{os.urandom(6).hex()}"


def with_stages(stages: dict[str, str], sql: str, hint: str = "") -> str:
    """One statement: the query, under a WITH of just the stages that it reads."""
    read = _names_read(sql)
    needed = []
    for name, stage in reversed(stages.items()):
        if name in read:
            needed.append(f"{name} AS {hint}(\n{stage}\n)")
            read |= _names_read(stage)
    return "WITH " + ",\n".join(reversed(needed)) + "\n" + sql if needed else sql


def _names_read(sql: str) -> set[str]:
    return set(re.findall(r"(?:FROM|JOIN) (\w+)", sql))
