"""What every engine does, and the bookkeeping of stages that they share."""

import os
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from undilute.engines.dialect import Dialect
from undilute.engines.sql import Stage, select, with_stages
from undilute.errors import UndiluteError
from undilute.sources import expressions
from undilute.sources.tables import NUMERIC, ColumnType, Needs, Table, with_operands
from undilute.spec.load import located
from undilute.spec.models import Source

Row = tuple[Any, ...]


@dataclass(frozen=True)
class Options:
    tables: dict[str, Any]
    folder: Path
    zone: str
    memory: str | None = None
    threads: int | None = None


class Engine:
    """A context manager: on the way out it drops what it made and restores what it set."""

    dialect: Dialect
    is_proven = True  # the conformance tests have run on the real engine
    keeps_zone = True  # users' expressions run in the window's
    _inlined = ""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.files: list[str] = []
        self.shown_as: dict[str, str] = {}  # what to call our temporary tables when SQL is shown
        self.log: list[Stage] = []  # the queries that the report shows
        self._stored: dict[Stage, str | None] = {}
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

    def _start(self) -> None:
        raise NotImplementedError

    def folder_of(self, source: Source) -> Path:
        return source.folder_from(self.options.folder)

    def remembered[Found](self, key: Hashable, find: Callable[[], Found]) -> Found:
        """What is true of a source, whichever experiment asks."""
        return find()

    def open(self, source: Source, expected: list[str]) -> Table:
        """Find a source. `expected` names some of its columns, which tells a header from a title."""
        return self._with_fields(self._found(source, expected), source)

    def _found(self, source: Source, expected: list[str]) -> Table:
        raise NotImplementedError

    def read(self, table: Table, source: Source, needs: Needs) -> Table:
        """The rows that meet the source's `where`, with their text read as the plan needs it."""
        if source.where is None:
            return self.typed(table, source, needs)
        return self._not_empty(self._meeting_where(table, source, needs), source)

    def _with_where(self, table: Table, source: Source, needs: Needs) -> Needs:
        with located("where"):
            uses = expressions.read(source.where, table, self.dialect).uses if source.where else ()
        return replace(needs, roles={}).add([*needs.uses, *uses])

    def _meeting_where(self, table: Table, source: Source, needs: Needs) -> Table:
        assert source.where is not None
        typed = self.typed(table, source, self._with_where(table, source, needs))
        with located("where"):
            expression = expressions.read(source.where, typed, self.dialect)
            typed = with_operands(typed, expression.columns, self.dialect)
            condition = self.condition(typed, expression)
        return replace(typed, sql=f"(SELECT * FROM {typed.sql} AS _source WHERE {condition})")

    def _not_empty(self, table: Table, source: Source) -> Table:
        with located("where"):
            if not self.any_row(table, "TRUE"):
                raise UndiluteError(f"no row of {table.name}{table.period} meets {source.where!r}.")
        return table

    def type_of(self, table: Table, expression: expressions.Expression) -> ColumnType:
        if expression.column:
            return table.columns[expression.column]
        [kind] = self.describe(select({"__typed": expression.sql}, f"{table.sql} AS _source")).values()
        return kind

    def condition(self, table: Table, expression: expressions.Expression) -> str:
        kind, text = self.type_of(table, expression), expression.text
        if kind not in NUMERIC:
            raise UndiluteError(
                f"{text!r} is not true or false. Compare it with something, like {text} = 'yes'."
            )
        return self.dialect.as_boolean(expression.sql, kind)

    def any_row(self, table: Table, condition: str) -> bool:
        """Stops at the first row that says yes."""
        return bool(self.fetch(f"SELECT 1 FROM {table.sql} AS _source WHERE {condition} LIMIT 1"))

    def is_usable(self, table: Table, column: str) -> bool:
        """Whether every part of the table holds it, in one spelling."""
        return True

    def ignores_case(self, table: Table, column: str) -> bool:
        """Whether the column's own type holds Bob and bob to be one value."""
        return False

    def all_differ(self, column: str, stage: Stage) -> bool:
        [(rows, values)] = self.fetch(f"SELECT COUNT(*), COUNT(DISTINCT {column}) FROM {stage}", stage)
        return bool(rows == values)

    def typed(self, table: Table, source: Source, needs: Needs) -> Table:
        """The table with its text read as the plan needs it."""
        return table

    def shown(self, sql: str) -> str:
        for internal, readable in reversed(self.shown_as.items()):  # a later one may read an earlier
            sql = sql.replace(internal, readable)
        return sql

    def _run(self, sql: str) -> list[Row]:
        raise NotImplementedError

    def describe(self, sql: str) -> dict[str, ColumnType]:
        raise NotImplementedError

    def store(self, sql: str) -> str | None:
        """A query that gives the same rows cheaply, if the engine can keep them."""
        return None

    def fetch(self, sql: str, *inputs: Stage, name: str | None = None) -> list[Row]:
        """Run a query over these stages. A named one is shown in the report."""
        if name:
            self.log.append(Stage(name, "", sql, inputs))
        return self._run(self._complete(sql, inputs))

    def _table(self, sql: str, name: str) -> Table:
        columns = self.describe(f"SELECT * FROM {sql} AS _source")
        return Table(
            sql,
            name,
            {column: kind for column, kind in columns.items() if not column.startswith("undilute_")},
        )

    def _with_fields(self, table: Table, source: Source) -> Table:
        """An id or a time like context.user_id gets a column of that name."""
        fields, quote = {}, self.dialect.quote
        for name in filter(None, (*source.ids, source.time)):
            root, *inner = name.split(".")
            column = table.lookup(root)
            if inner and column and table.columns[column] == "other" and not table.lookup(name):
                fields[name] = self.dialect.field(column, inner)
        if not fields:
            return table
        listed = {quote(name): sql for name, sql in fields.items()}
        kinds = self.describe(select(listed, f"{table.sql} AS _source")).values()
        sql = f"({select({'*': '*'} | listed, f'{table.sql} AS _source')})"
        return replace(table, sql=sql, columns=table.columns | dict(zip(fields, kinds, strict=True)))

    def _complete(self, sql: str, inputs: Iterable[Stage]) -> str:
        return with_stages(self._resolved(inputs), sql, self._inlined)

    def _resolved(self, stages: Iterable[Stage]) -> dict[str, str]:
        """The SQL of these stages and of all that they still need, by name."""
        found: dict[str, str] = {}
        for stage in stages:
            if stage.kept and stage not in self._stored:
                self._stored[stage] = self.store(self._complete(stage.sql, stage.inputs))
            stored = self._stored.get(stage)
            found |= {} if stored else self._resolved(stage.inputs)
            found[stage.name] = stored or stage.sql
        return found

    @staticmethod
    def _fresh_name() -> str:
        return f"undilute_{os.urandom(6).hex()}"
