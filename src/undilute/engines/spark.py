"""Spark, classic or Connect. Only sums and bounded samples come back to the driver."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from itertools import accumulate
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from undilute.engines.base import Engine, Options, Row
from undilute.engines.dialect import Dialect
from undilute.engines.duck import DuckDB
from undilute.engines.sql import Stage, number
from undilute.errors import UndiluteError, extra
from undilute.sources import files, locations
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
_QUOTED_OR_READ = re.compile(r"'(?:[^'\\]|\\.)*'|`[^`]*`|(FROM|JOIN) (\w+)( AS \w+)?")


class SparkDialect(Dialect):
    name = "spark"
    string = "STRING"
    _first_group = "'$1'"

    def quote(self, name: str) -> str:
        return "`" + name.replace("`", "``") + "`"

    def literal(self, text: str) -> str:
        return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"

    def microseconds(self, sql: str, kind: ColumnType, zone: str) -> str:
        # The engine sets the session's zone to the experiment's, and this cast uses it.
        return f"unix_micros(CAST({sql} AS TIMESTAMP))"

    def local_time(self, microseconds: str, zone: str) -> str:
        return f"CAST(timestamp_micros({microseconds}) AS TIMESTAMP_NTZ)"

    def days_since(self, day: date, local_time: str) -> str:
        return f"datediff(CAST({local_time} AS DATE), DATE '{day.isoformat()}')"

    def quantiles(self, sql: str, levels: list[float]) -> str:
        return f"percentile({sql}, array({', '.join(map(number, levels))}))"

    def row_id(self) -> str:
        return "monotonically_increasing_id()"

    def scramble(self, sql: str, seed: int) -> str:
        return f"pmod(xxhash64({sql}, {seed}), 2147483648)"


class Spark(Engine):
    dialect = SparkDialect()

    def __init__(self, options: Options, session: Any) -> None:
        super().__init__(options)
        self.session = session
        self._local: DuckDB | None = None
        self._local_tables: set[str] = set()

    def _start(self) -> None:
        with self._explained():
            if isinstance(self.session, str):
                self.session = self._own_session(self.session)
            self._set("spark.sql.session.timeZone", self.options.zone)
            self._set("spark.sql.parser.escapedStringLiterals", "false")
            self._set("spark.sql.variable.substitute", "false")  # or a label that holds ${…} would lose it
            # A broadcast goes through the driver, so only lists of labels may be, never a table of units.
            self._set("spark.sql.autoBroadcastJoinThreshold", "256k")
            # Or every cache keeps 200 partitions, however small it is.
            self._set("spark.sql.optimizer.canChangeCachedPlanOutputPartitioning", "true")

    def _own_session(self, url: str) -> Any:
        sessions = extra("pyspark.sql", "spark").SparkSession
        builder, running = sessions.builder.appName("undilute"), sessions.getActiveSession()
        if url.startswith("sc://"):
            session = builder.remote(url).create()
        else:
            session = builder.master(url).config("spark.ui.showConsoleProgress", "false").getOrCreate()
        if session is not running:
            self._cleanup.callback(session.stop)
        return session

    def _set(self, key: str, value: str) -> None:
        before = self.session.conf.get(key)
        if before != value:
            self._cleanup.callback(self.session.conf.set, key, before)
            self.session.conf.set(key, value)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not type(error).__module__.startswith(("pyspark", "py4j")):
                raise
            said = str(getattr(error, "java_exception", error)).strip()
            raise UndiluteError(f"Spark: {said.splitlines()[0][:600]}") from None

    def _run(self, sql: str) -> list[Row]:
        with self._explained():
            return [tuple(row) for row in self.session.sql(sql).collect()]

    def describe(self, sql: str) -> dict[str, ColumnType]:
        with self._explained():
            return {name: _type(kind) for name, kind in self.session.sql(sql).dtypes}

    def store(self, sql: str) -> str:
        with self._explained():
            frame = self.session.sql(sql).persist()
            self._cleanup.callback(frame.unpersist)
            return f"SELECT * FROM {self._view(frame)}"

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
        frame.createTempView(name)
        self._cleanup.callback(self.session.catalog.dropTempView, name)
        return name

    def _own_view(self, frame: Any) -> str:
        """Dropping a view also uncaches its plan, so the view of a user's frame must not be that plan."""
        return self._view(frame.selectExpr("*", f"1 AS {self._fresh_name()}"))

    def open(self, source: Source, expected: list[str]) -> Table:
        name, frame = source.table or "the query", self.options.tables.get(source.table or "")
        with self._explained():
            if source.query is not None:
                written = one_statement(source.query, self.dialect)
                stored = f"({self.store(self._with_frames(written))})"
                self.shown_as[stored] = f"(\n{written}\n)"
                return self._table(stored, name)
            if hasattr(frame, "sparkSession"):
                return self._named(self._own_view(frame), name)
            paths = [] if frame is not None else locations.of_source(name, self.folder_of(source))
            is_parquet = {locations.format_of(path) for path in paths} == {"parquet"}
            if ("://" in name and not paths) or (is_parquet and self._alike(source, paths)):
                return self._parquet(name, paths, self.folder_of(source) / name)
        if frame is None and not paths:
            return self._table(self.dialect.qualified(name), name)
        table = self._on_driver().open(source, expected)
        self._local_tables.add(table.sql)
        self.files += paths
        return table

    def _with_frames(self, query: str) -> str:
        frames = {
            name: frame for name, frame in self.options.tables.items() if hasattr(frame, "sparkSession")
        }
        named = [
            f"{self.dialect.quote(name)} AS (SELECT * FROM {self._own_view(frame)})"
            for name, frame in frames.items()
        ]
        return (f"WITH {', '.join(named)} " if named else "") + f"SELECT * FROM (\n{query}\n) AS query"

    def _alike(self, source: Source, paths: list[str]) -> bool:
        """Spark takes one file's columns for all, so local files that differ are read on the driver."""
        columns = files.scan(self._on_driver(), paths, source, []).layout.columns.values()
        return not source.fill and len(set(map(frozenset, columns))) <= 1

    def _check_plain_files(self, url: str) -> None:
        scheme, _, path = url.rstrip("/").partition("://")
        for parent in accumulate(path.split("/"), lambda above, part: f"{above}/{part}"):
            for kind, log in locations.TABLE_LOGS.items():
                if self._exists(f"{scheme}://{parent}/{log}"):
                    raise locations.not_plain_files(f"{scheme}://{parent}", kind)

    def _exists(self, pattern: str) -> bool:
        try:
            with self._explained():
                return bool(self.session.read.format("binaryFile").load(pattern).inputFiles())
        except UndiluteError:
            return False

    def _parquet(self, name: str, paths: list[str], folder: Path) -> Table:
        self.files += paths
        if not paths:
            self._check_plain_files(name)
        # Spark's working folder need not be ours.
        local = [str(Path(path).absolute()) for path in ([folder] if folder.is_dir() else paths)]
        frame = self.session.read.parquet(*(local or [name]))
        # Spark takes the folders ver=1.1 and ver=1.10 for one number.
        folders = {*re.findall(r"/([^/=]+)=", unquote(path)) for path in frame.inputFiles()[:1]}
        numbers = {one for one, kind in frame.dtypes if one in folders and _type(kind) == "float"}
        if numbers:
            schema = frame.withColumns({one: frame[one].cast("string") for one in numbers}).schema
            frame = self.session.read.schema(schema).parquet(*(local or [name]))
        return self._named(self._own_view(frame), name, is_file=True)

    def _on_driver(self) -> DuckDB:
        """Local text files and frames are on the driver already, so DuckDB reads them by its usual rules."""
        self._local = self._local or self._cleanup.enter_context(DuckDB(self.options))
        return self._local

    def typed(self, table: Table, source: Source, needs: Needs) -> Table:
        if table.sql not in self._local_tables:
            return table
        local = self._on_driver()
        typed = local.typed(table, source, needs)
        wanted = {*needs.columns, *(typed.read_as(*use) for use in needs.uses)}
        rows = local.to_arrow(typed, wanted or list(typed.columns)[:1])
        with self._explained():
            return self._named(
                self._view(self.session.createDataFrame(rows)), table.name, is_file=table.is_file
            )

    def _named(self, view: str, name: str, *, is_file: bool = False) -> Table:
        self.shown_as[view] = self.dialect.quote(Path(name).stem if is_file else name)
        return replace(self._table(view, name), is_file=is_file)


def _type(name: str) -> ColumnType:
    return "integer" if name.endswith(",0)") else _TYPES.get(name.partition("(")[0], "other")
