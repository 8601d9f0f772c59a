"""Spark, classic or Connect. Only sums and bounded samples come back to the driver."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from undilute.engines import spark_files
from undilute.engines.base import Options, Row
from undilute.engines.dialect import Dialect, with_backslashes
from undilute.engines.duck import DuckDB
from undilute.engines.remote import Remote
from undilute.engines.sql import Stage
from undilute.errors import UndiluteError, extra
from undilute.sources import locations
from undilute.sources.expressions import one_statement
from undilute.sources.tables import ColumnType, Needs, Table
from undilute.spec.models import Source

_TYPES: dict[str, ColumnType] = {
    **dict.fromkeys(("tinyint", "smallint", "int", "bigint"), "integer"),
    **dict.fromkeys(("float", "double", "decimal", "void"), "float"),
    **dict.fromkeys(("string", "varchar", "char"), "text"),
    "boolean": "boolean",
    "date": "date",
    "timestamp_ntz": "timestamp",
    "timestamp": "instant",
}
_ZONE, _SUBSTITUTES = "spark.sql.session.timeZone", "spark.sql.variable.substitute"
_SETTINGS = {
    "spark.sql.parser.escapedStringLiterals": "false",
    _SUBSTITUTES: "false",  # or a name that holds ${…} would lose it
    # A broadcast goes through the driver, so only lists of labels may be, never a table of units.
    "spark.sql.autoBroadcastJoinThreshold": "256k",
    # Or every cache keeps 200 partitions, however small it is.
    "spark.sql.optimizer.canChangeCachedPlanOutputPartitioning": "true",
}
_QUOTED_OR_READ = re.compile(r"'(?:[^'\\]|\\.)*'|`[^`]*`|(FROM|JOIN) (\w+)( AS \w+)?")


class SparkDialect(Dialect):
    """It does not depend on the session's settings, which may be refused."""

    name = "spark"
    string = "STRING"
    timestamp = "TIMESTAMP_NTZ"
    instant = "TIMESTAMP"
    _first_group = "'$1'"

    def quote(self, name: str) -> str:
        return "`" + name.replace("`", "``") + "`"

    def _quoted(self, text: str) -> str:
        return with_backslashes(text).replace("${", r"$\{")

    def scramble(self, sql: str, seed: int) -> str:
        return f"pmod(xxhash64({sql}, {seed}), 2147483648)"

    def microseconds(self, sql: str, kind: ColumnType, zone: str) -> str:
        if kind == "instant":
            return f"unix_micros({sql})"
        sql = f"CAST({sql} AS TIMESTAMP_NTZ)"
        utc = sql if zone == "UTC" else f"convert_timezone({self.literal(zone)}, 'UTC', {sql})"
        return f"timestampdiff(MICROSECOND, {_EPOCH}, {utc})"

    def local_time(self, microseconds: str, zone: str) -> str:
        utc = f"({_EPOCH} + INTERVAL '0.000001' SECOND * {microseconds})"
        return utc if zone == "UTC" else f"convert_timezone('UTC', {self.literal(zone)}, {utc})"

    def days_since(self, day: date, local_time: str) -> str:
        return f"datediff(CAST({local_time} AS DATE), {self.day(day)})"

    def row_id(self) -> str:
        return "monotonically_increasing_id()"

    def quantiles(self, sql: str, levels: list[float]) -> str:
        return f"percentile({sql}, array({', '.join(map(self.number, levels))}))"


_EPOCH = "TIMESTAMP_NTZ '1970-01-01 00:00:00'"


class Spark(Remote):
    title, dialect = "Spark", SparkDialect()

    def __init__(self, options: Options, given: Any) -> None:
        super().__init__(options, given)
        self._refused: set[str] = set()  # settings
        self._local_tables: dict[str, list[str]] = {}  # the files behind each

    def _connected(self, url: str) -> Any:
        sessions = extra("pyspark.sql", "spark").SparkSession
        builder, running = sessions.builder.appName("undilute"), sessions.getActiveSession()
        if url.startswith("sc://"):
            session = builder.remote(url).create()
        else:
            session = builder.master(url).config("spark.ui.showConsoleProgress", "false").getOrCreate()
        if session is not running:
            self._cleanup.callback(session.stop)
        return session

    def _prepare(self) -> None:
        for key, value in (_SETTINGS | {_ZONE: self.options.zone}).items():
            try:
                self._set(key, value)
            except UndiluteError:  # as on serverless compute
                self._refused.add(key)
        self.is_proven, self.keeps_zone = not self._refused, _ZONE not in self._refused

    def _set(self, key: str, value: str) -> None:
        with self._explained():
            if (before := self.client.conf.get(key)) != value:
                self.client.conf.set(key, value)
                self._cleanup.callback(self.client.conf.set, key, before)

    @property
    def _is_connect(self) -> bool:
        return type(self.client).__module__.startswith("pyspark.sql.connect")

    def _said(self, error: Exception) -> str:
        return str(getattr(error, "java_exception", error))

    def _frame(self, sql: str) -> Any:
        if _SUBSTITUTES in self._refused and "${" in sql:
            raise UndiluteError(f"Spark would drop ${{…}} from the SQL. Set {_SUBSTITUTES} to false.")
        with self._explained():
            return self.client.sql(sql)

    def _execute(self, sql: str) -> list[Row]:
        """Classic Spark cancels its jobs on Ctrl-C. Through Connect, that takes a tag."""
        if not self._is_connect:
            return [tuple(row) for row in self._frame(sql).collect()]
        self.client.addTag(tag := self._fresh_name())
        try:
            return [tuple(row) for row in self._frame(sql).collect()]
        except KeyboardInterrupt:
            with suppress(Exception):
                self.client.interruptTag(tag)
            raise
        finally:
            self.client.removeTag(tag)

    def describe(self, sql: str) -> dict[str, ColumnType]:
        with self._explained():
            return {name: _type(kind) for name, kind in self._frame(sql).dtypes}

    def store(self, sql: str) -> str | None:
        frame = self._frame(sql)
        try:
            with self._explained():
                frame = self._kept(frame)
        except UndiluteError:  # as on serverless compute
            return None
        self.shown_as[view := self._view(frame)] = f"(\n{sql}\n)"
        return f"SELECT * FROM {view} AS _stored"

    def _kept(self, frame: Any) -> Any:
        """A cache brings its whole plan into each query, and a checkpoint does not. But Connect can only
        drop a cache."""
        if self._is_connect:
            self._cleanup.callback(frame.persist().unpersist)
            return frame
        frame = frame.localCheckpoint()
        self._cleanup.callback(frame._jdf.logicalPlan().rdd().unpersist, True)
        return frame

    def _complete(self, sql: str, inputs: Iterable[Stage]) -> str:
        """Stages become subqueries. Spark finds a cache by its plan, and a WITH around it changes that."""
        stages = self._resolved(inputs)

        def nest(found: re.Match[str]) -> str:
            word, name, alias = found.groups()
            if name not in stages:
                return found[0]
            return f"{word} (\n{_QUOTED_OR_READ.sub(nest, stages[name])}\n){alias or f' AS {name}'}"

        return _QUOTED_OR_READ.sub(nest, sql)

    def _view(self, frame: Any) -> str:
        name = self._fresh_name()
        with self._explained():
            frame.createTempView(name)
        self._cleanup.callback(self._run, f"DROP VIEW IF EXISTS {name}")
        return name

    def _own_view(self, frame: Any) -> str:
        """Dropping a view also uncaches its plan, so the view of a user's frame must not be that plan."""
        return self._view(frame.selectExpr("*", f"1 AS {self._fresh_name()}"))

    def _named(self, view: str, name: str, *, is_file: bool = False) -> Table:
        self.shown_as[view] = self.dialect.quote(Path(name).stem if is_file else name)
        return replace(self._table(view, name), is_file=is_file)

    def _found(self, source: Source, expected: list[str]) -> Table:
        name, frame = source.table or "the query", self.options.tables.get(source.table or "")
        if source.query is not None:
            return self._table(self._with_frames(one_statement(source.query, self.dialect)), name)
        if hasattr(frame, "sparkSession"):
            return self._named(self._own_view(frame), name)
        paths = [] if frame is not None else locations.find(name, self.folder_of(source))
        locations.check_plain_files(list(map(Path, paths)))
        if frame is None and not paths and "://" in name:
            with self._explained():
                return self._named(self._own_view(spark_files.at_url(self.client, name)), name, is_file=True)
        if frame is None and not paths:
            return self._table(self.dialect.qualified(name), name)
        table = self._driver.open(source, expected)
        self._local_tables[table.sql] = paths
        self.files += paths
        return table

    def _with_frames(self, query: str) -> str:
        for name, frame in self.options.tables.items():
            if hasattr(frame, "sparkSession") and name.casefold() in query.casefold():
                named = f"{self.dialect.quote(name)} AS (SELECT * FROM {self._own_view(frame)})"
                query = f"WITH {named} SELECT * FROM (\n{query}\n) AS _query"
        self.shown_as[view := self._own_view(self._frame(query))] = f"(\n{query}\n)"
        return view

    @cached_property
    def _driver(self) -> DuckDB:
        """Local files and frames are on the driver already, so DuckDB reads them by its usual rules."""
        return self._cleanup.enter_context(DuckDB(self.options))

    def read(self, table: Table, source: Source, needs: Needs) -> Table:
        if table.sql in self._local_tables:
            table = self._sent(table, source, self._with_where(table, source, needs))
        return super().read(table, source, needs)

    def _sent(self, table: Table, source: Source, needs: Needs) -> Table:
        """Executors read Parquet themselves, unless its columns need DuckDB's help."""
        typed, paths = self._driver.typed(table, source, needs), self._local_tables[table.sql]
        wanted = {*needs.columns, *(typed.read_as(*use) for use in needs.uses)} or {next(iter(typed.columns))}
        with self._explained():
            kinds = {name: typed.columns[name] for name in wanted}
            frame = spark_files.as_it_lies(self.client, paths, kinds) if typed is table else None
            if frame is None:
                frame = self.client.createDataFrame(self._driver.to_arrow(typed, wanted))
        return self._named(self._own_view(frame), table.name, is_file=table.is_file)

    def typed(self, table: Table, source: Source, needs: Needs) -> Table:
        moments = [name for name, roles in needs.roles.items() if roles != {"time"}]
        if not self.keeps_zone and any(table.columns[name] == "instant" for name in moments):
            raise UndiluteError(
                f"Spark would read its times in another zone. Set {_ZONE} to {self.options.zone}."
            )
        return table


def _type(name: str) -> ColumnType:
    return "integer" if name.endswith(",0)") else _TYPES.get(name.partition("(")[0], "other")
