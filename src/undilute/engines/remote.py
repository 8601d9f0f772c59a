"""What the engines on servers share. They bill by the scan, so a source is scanned at most twice.

A plain source of events is scanned once for its times and once to add it up. Of any other, the columns and
days that matter are copied to a temporary table. So is each stage that is read again.
"""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from undilute.engines.base import Engine, Options, Row
from undilute.engines.sql import select
from undilute.errors import UndiluteError
from undilute.sources import clocks
from undilute.sources.expressions import one_statement
from undilute.sources.tables import TIMES, Needs, Period, Table, twin
from undilute.spec.models import Source
from undilute.spec.values import DAY
lazy from undilute.engines import known

_SECRET = re.compile(r"(?i)[?&][^=&]*(?:pass|pwd|token|secret|key)[^=&]*=([^&]*)")


class Remote(Engine):
    title: str
    _temporary = "TEMPORARY TABLE"

    def __init__(self, options: Options, given: Any) -> None:
        super().__init__(options)
        self._url = given if isinstance(given, str) else ""
        self.client = given

    def _start(self) -> None:
        with self._explained():
            if self._url:
                self.client = self._connected(self._url)
            self._prepare()
        if not self.is_proven:
            known.check_briefly(self)

    def _connected(self, url: str) -> Any:
        """A client, which it closes afterwards."""
        raise NotImplementedError

    def _prepare(self) -> None:
        """Settle the session's settings."""

    def _execute(self, sql: str) -> list[Row]:
        """It cancels the query if it is interrupted."""
        raise NotImplementedError

    def _run(self, sql: str) -> list[Row]:
        with self._explained():
            return self._execute(sql)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Around a client's calls. They fail with errors of their own, of sockets and of other libraries."""
        try:
            yield
        except UndiluteError:
            raise
        except Exception as error:
            said = without_secrets(self._said(error), self._url).strip() or type(error).__name__
            raise UndiluteError(f"{self.title}: {said.splitlines()[0][:600]}") from None

    def _said(self, error: Exception) -> str:
        return str(error)

    def store(self, sql: str) -> str | None:
        name = self._fresh_name()
        try:
            self._create(name, sql)
        except UndiluteError:  # the role may not. If the SQL is at fault, it fails again without the table.
            return None
        except BaseException:  # it may have finished as it was cancelled
            self._cleanup.callback(self._drop, name)
            raise
        self._cleanup.callback(self._drop, name)
        self.shown_as[name] = f"(\n{sql}\n)"
        return f"SELECT * FROM {name} AS _stored"

    def _create(self, name: str, sql: str) -> None:
        self._run(f"CREATE {self._temporary} {name} AS {sql}")

    def _drop(self, name: str) -> None:
        try:
            self._run(f"DROP TABLE IF EXISTS {name}")
        except UndiluteError as error:
            warnings.warn(f"The table {name} could not be dropped. {error}", stacklevel=1)

    def _found(self, source: Source, expected: list[str]) -> Table:
        if self.options.tables:
            raise UndiluteError(
                f"{self.title} reads its own tables only. Leave out `tables`, or use embedded DuckDB."
            )
        if source.query is not None:
            return self._table(f"(\n{one_statement(source.query, self.dialect)}\n)", "the query")
        return self._table(self.dialect.qualified(source.table or ""), source.table or "")

    def read(self, table: Table, source: Source, needs: Needs) -> Table:
        if needs.period:
            table = self._within(table, source, needs.period)
        if source.where is None:
            table = self.typed(table, source, needs)
        else:
            table = self._meeting_where(table, source, needs)
        if not needs.two_scans:
            table = self._copied(table, needs)
        return table if source.where is None else self._not_empty(table, source)

    def _within(self, table: Table, source: Source, period: Period) -> Table:
        """The bare column meets constants, so that partitions are pruned. Rows with no time are counted."""
        name = table.read_as(period.column, "time")
        column, kind = self.dialect.quote(name), table.columns[name]
        ends = {sign: day for sign, day in ((">=", period.first), ("<", period.stop)) if day}
        if not ends or kind not in (*TIMES, "integer", "float"):
            return table
        meant = self._meeting_where(table, source, Needs()) if source.where else table
        step = clocks.as_stored(self, meant, name, self.options.zone).microseconds_per_step
        bounds = {
            sign: self.dialect.day(day)
            if kind in TIMES
            else round((day - date(1970, 1, 1)).days * DAY / step)
            for sign, day in ends.items()
        }
        inside = " AND ".join(f"{column} {sign} {bound}" for sign, bound in bounds.items())
        sql = f"(SELECT * FROM {table.sql} AS _source WHERE ({inside}) OR {column} IS NULL)"
        return replace(table, sql=sql, period=str(period))

    def typed(self, table: Table, source: Source, needs: Needs) -> Table:
        """In an expression, the day of a moment is the window's zone's."""
        dialect, zone = self.dialect, self.options.zone
        moments = [
            (name, role) for name, role in needs.uses if role != "time" and table.columns[name] == "instant"
        ]
        moved = {twin(name, role): dialect.in_zone(dialect.quote(name), zone) for name, role in moments}
        if not (moved and dialect.zoned):
            return table
        columns = {"*": "*"} | {dialect.quote(name): sql for name, sql in moved.items()}
        sql = f"({select(columns, f'{table.sql} AS _source')})"
        return replace(table, sql=sql, columns=table.columns | dict.fromkeys(moved, dialect.zoned))

    def _copied(self, table: Table, needs: Needs) -> Table:
        """It also holds still, though the log grows or a query samples."""
        spare = {name for name in needs.spare if table.columns.get(name) != "other"}
        wanted = {*needs.roles, *spare, *(table.read_as(*use) for use in needs.uses)}
        columns = {name: kind for name, kind in table.columns.items() if name in wanted}
        listed = ", ".join(map(self.dialect.quote, columns)) or "1 AS undilute_one"
        stored = self.store(f"SELECT {listed} FROM {table.sql} AS _source")
        return replace(table, sql=f"({stored})", columns=columns) if stored else table


def parts_of(url: str) -> tuple[SplitResult, list[str], dict[str, str]]:
    """A URL, the names in its path, and its options."""
    parts = urlsplit(url)
    return parts, [unquote(name) for name in parts.path.split("/") if name], dict(parse_qsl(parts.query))


def without_secrets(text: str, url: str) -> str:
    """Clients quote a URL that they cannot parse, whole or in pieces."""
    secrets = re.findall(r"(?s)://[^:@/]*:(.*)@", url) + _SECRET.findall(url)
    pieces = {*(secret, unquote(secret), *re.split(r"[@:/?#&=\[\]]", secret)) for secret in secrets}
    for piece in sorted(filter(None, pieces), key=len, reverse=True):
        text = re.sub(re.escape(piece), "***", text, flags=re.IGNORECASE)
    return text
