"""DuckDB: embedded, or the user's own connection."""

import os
import re
import tempfile
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from undilute.engines import duck_errors, embedded
from undilute.engines.base import Engine, Options, Row
from undilute.engines.dialect import Dialect
from undilute.engines.sql import Stage, nested, select
from undilute.errors import UndiluteError, suggestion
from undilute.sources.expressions import one_statement
from undilute.sources.tables import ColumnType, Needs, Table, type_named
from undilute.spec.models import Source
lazy from undilute.sources import files, frames, lakes, locations, queries, text
lazy from undilute.sources.unpacking import Unpacker

_TYPES: dict[str, ColumnType] = {
    "BOOLEAN": "boolean",
    "U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|DECIMAL.*,0[)]": "integer",
    'FLOAT|DOUBLE|DECIMAL.*[)]|"?NULL"?': "float",
    "VARCHAR|ENUM.*[)]|UUID": "text",
    "DATE": "date",
    "TIMESTAMP(_[MN]?S)?": "timestamp",
    "TIMESTAMP WITH TIME ZONE|TIMESTAMPTZ.*": "instant",
}
_FIRST_ROWS = 20_000  # of a text file, from which its casts are guessed
_CHANCE_TIES = 10  # among the 64-bit hashes of even a billion ids, one is rare
LARGE = 2_000_000  # rows. On fewer, SQL has finished before Numba is imported.


class DuckDialect(Dialect):
    name = "duckdb"
    numbers_units = True

    def microseconds(self, sql: str, kind: ColumnType, zone: str) -> str:
        if kind == "instant":  # the cast is for nanoseconds, which epoch_us does not take with a zone
            return f"epoch_us(CAST({sql} AS TIMESTAMPTZ))"
        if zone == "UTC":
            return f"epoch_us({sql})"
        return f"epoch_us(timezone({self.literal(zone)}, CAST({sql} AS TIMESTAMP)))"

    def local_time(self, microseconds: str, zone: str) -> str:
        if zone == "UTC":
            return f"make_timestamp({microseconds})"
        return f"timezone({self.literal(zone)}, make_timestamptz({microseconds}))"

    def quantiles(self, sql: str, levels: list[float]) -> str:
        return f"quantile_cont({sql}, [{', '.join(map(self.number, levels))}])"

    def scramble(self, sql: str, seed: int) -> str:
        return f"CAST(hash(xor(hash({sql}), hash({seed}))) >> 33 AS BIGINT)"


class DuckDB(Engine):
    dialect = DuckDialect()
    _inlined = "NOT MATERIALIZED "  # or DuckDB would copy a stored stage that a query reads twice

    def __init__(self, options: Options, connection: Any = None) -> None:
        super().__init__(options)
        self._text_files: dict[str, files.TextFile] = {}
        self._layouts: dict[str, list[files.Headers]] = {}  # of the files behind each scan or query
        self._passed_on: dict[str, files.TextFile] = {}  # a text file behind rows that are still its text
        self._frames: dict[str, str] = {}
        self._views: dict[str, Any] = {}  # the frame behind each
        self._rows: dict[str, int] = {}
        self._given = connection

    @cached_property
    def _unpacker(self) -> Unpacker:
        folder, numbers = cache(self.scratch), count()
        return Unpacker(lambda: folder() / str(next(numbers)))

    def _start(self) -> None:
        with self._explained():
            if self._given is None:
                self.connection = self._cleanup.enter_context(embedded.connection(self.options))
            else:
                self.connection = self._borrowed(self._given)
        self._run(f"SET TimeZone = {self.dialect.literal(self.options.zone)}")

    def _borrowed(self, connection: Any) -> duckdb.DuckDBPyConnection:
        if (
            not isinstance(connection, duckdb.DuckDBPyConnection)
            or self.options.memory
            or self.options.threads
        ):
            raise UndiluteError(
                "Pass a DuckDB connection as the engine, and set its memory and threads on it."
            )
        [(zone,)] = connection.execute("SELECT current_setting('TimeZone')").fetchall()
        self._afterwards(connection.execute, f"SET TimeZone = {self.dialect.literal(zone)}")
        return connection

    def _afterwards(self, action: Any, argument: str) -> None:
        def tidy() -> None:
            with suppress(duckdb.Error):  # a failed transaction undoes our work itself
                action(argument)

        self._cleanup.callback(tidy)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (duckdb.Error, OSError) as error:  # Arrow's reader passes DuckDB's on as OSError
            raise UndiluteError(duck_errors.message(error)) from None
        except RuntimeError as error:
            if isinstance(error.__cause__, KeyboardInterrupt) or "interrupted" in str(error):
                self.connection.interrupt()
                raise KeyboardInterrupt from None
            raise

    def _run(self, sql: str) -> list[Row]:
        with self._explained():
            return self.connection.execute(sql).fetchall()

    def arrays(self, sql: str, *inputs: Stage) -> dict[str, Any]:
        """A small answer, by column. NumPy masks what is missing."""
        sql = self._complete(sql, inputs)
        with self._explained():
            return dict(self.connection.execute(sql).fetchnumpy())

    def batches(self, sql: str, *inputs: Stage, rows: int) -> Iterator[Any]:
        """A large answer, as Arrow's batches. No other query may run until the last is read."""
        sql = self._complete(sql, inputs)
        with self._explained(), self.connection.sql(sql).to_arrow_reader(rows) as reader:
            yield from reader

    def source_batches(self, sql: str, rows: Stage, size: int) -> Iterator[Any]:
        """Of a whole source, which another experiment may ask for too."""
        return self.batches(sql, rows, rows=size)

    def all_differ(self, column: str, stage: Stage) -> bool:
        """Sorting hashes is several times as fast as counting values. Only equal ones need the count."""
        hashes = np.sort(self.arrays(f"SELECT hash({column}) AS hashes FROM {stage}", stage)["hashes"])
        ties = np.count_nonzero(hashes[1:] == hashes[:-1])
        return not ties or (int(ties) <= _CHANCE_TIES and super().all_differ(column, stage))

    def exact_type(self, sql: str, stage: Stage) -> str:
        sql = self._complete(f"SELECT {sql} FROM {stage}", [stage])
        with self._explained():
            return str(self.connection.sql(sql).types[0])

    def rows(self, table: Table) -> int:
        if table.sql not in self._rows:
            [(self._rows[table.sql],)] = self._run(f"SELECT COUNT(*) FROM {table.sql} AS _source")
        return self._rows[table.sql]

    def is_large(self, table: Table) -> bool:
        return self.rows(table) >= LARGE

    @cached_property
    def threads(self) -> int:
        return int(self._run("SELECT current_setting('threads')")[0][0])

    @property
    def spare_threads(self) -> int:
        """Beside those that read a source."""
        return self.threads // 2

    def free_memory(self) -> int:
        """The bytes that the limit leaves, beside the tables that DuckDB holds."""
        limit = "parse_formatted_bytes(current_setting('memory_limit'))"
        return int(self._run(f"SELECT {limit} - SUM(memory_usage_bytes) FROM duckdb_memory()")[0][0])

    def scratch(self) -> Path:
        """A new folder, which is removed afterwards."""
        return Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="undilute-")))

    def frame_behind(self, table: Table) -> Any:
        """The frame that a table is, if queries give its rows in their order. Otherwise None."""
        frame = self._views.get(table.sql)
        ordered = frame is not None and self._run("SELECT current_setting('preserve_insertion_order')")[0][0]
        return frame if ordered else None

    def describe(self, sql: str) -> dict[str, ColumnType]:
        with self._explained():
            relation = self.connection.sql(sql)
            return {
                name: _type(str(kind)) for name, kind in zip(relation.columns, relation.types, strict=True)
            }

    def store(self, sql: str) -> str:
        return f"SELECT * FROM {self._temporary(sql)}"

    def _temporary(self, sql: str) -> str:
        name = self._fresh_name()
        self._afterwards(self.connection.execute, f"DROP TABLE IF EXISTS temp.{name}")
        self._run(f"CREATE TEMPORARY TABLE {name} AS {sql}")
        self.shown_as[name] = f"(\n{sql}\n)"
        return name

    def open(self, source: Source, expected: list[str]) -> Table:
        with self._by_own_names():
            table = self._found(source, expected)
            found = self._with_fields(table, source)
        if table.sql in self._layouts:
            self._layouts[found.sql] = self._layouts[table.sql]
        for texts in (self._text_files, self._passed_on):
            if table.sql in texts:
                texts[found.sql] = texts[table.sql]
        return found

    @contextmanager
    def _by_own_names(self) -> Iterator[None]:
        """An error names the user's file, and not our copy of it."""
        try:
            yield
        except UndiluteError as error:
            raise UndiluteError(self._unpacker.named(str(error))) from None
        except OSError as error:
            raise UndiluteError(duck_errors.message(error)) from None

    def shown(self, sql: str) -> str:
        return self._unpacker.named(super().shown(sql))

    def _found(self, source: Source, expected: list[str]) -> Table:
        name, folder = source.table or "the query", self.folder_of(source)
        if source.query is not None:
            return self._table(self._from_query(source, expected), name)
        if name in self.options.tables:
            return self._table(self._frame(name), name)
        if self._given and name in self._tables():
            return self._table(self.dialect.quote(name), name)
        if (lake := lakes.at(locations.resolved(name, folder))) is not None:
            self.files += locations.find(name, folder)
            return self._table(self._register(name, lake), name)
        paths = locations.of_source(name, folder)
        if not paths:
            return self._table(self._catalogued(name, folder), name)
        self.files += paths
        scan = files.scan(self, self._unpacker.plain(paths, source, expected), source, expected)
        self._layouts[scan.sql] = [scan.layout]
        if scan.text:
            self._text_files[scan.sql] = scan.text
        return replace(self._table(scan.sql, name), is_file=True)

    def to_arrow(self, table: Table, columns: Container[str]) -> Any:
        """Some columns, in types that Spark has too."""
        wide = {
            "integer": "BIGINT",
            "float": "DOUBLE",
            "text": "VARCHAR",
            "timestamp": "TIMESTAMP",
            "instant": "TIMESTAMPTZ",
        }
        quoted = {self.dialect.quote(name): kind for name, kind in table.columns.items() if name in columns}
        listed = ", ".join(
            f"CAST({sql} AS {wide[kind]}) AS {sql}" if kind in wide else sql for sql, kind in quoted.items()
        )
        with self._explained():
            return self.connection.sql(f"SELECT {listed} FROM {table.sql}").to_arrow_table()

    def _from_query(self, source: Source, expected: list[str]) -> str:
        """Run once and kept, so that a query which samples gives every stage the same rows."""
        written = one_statement(source.query or "", self.dialect)
        tree, texts = queries.parsed(written), []
        layouts: list[files.Headers] = []

        @cache
        def read(name: str) -> str:
            assert tree is not None
            file = source.model_copy(update={"table": name, "query": None})
            table = self.open(file, [*expected, *re.findall(r"\w+", written)])
            texts.append(self._text_files.get(table.sql))
            layouts.extend(self._layouts.get(table.sql, []))
            return self.typed(table, file, queries.needs_of(tree, table, source.ids)).sql

        query = (
            written if tree is None else queries.with_own_reading(written, tree, self.folder_of(source), read)
        )
        named = [
            f"{self.dialect.quote(name)} AS (SELECT * FROM {self._frame(name)})"
            for name in self.options.tables
            if name.casefold() in written.casefold()
        ]
        head = f"WITH {', '.join(named)} " if named else ""
        with self._searching(self.folder_of(source)):
            stored = self._temporary(f"{head}SELECT * FROM {nested(query, 'query')}")
        self._layouts[stored] = layouts
        if file := next(filter(None, texts), None):
            self._passed_on[stored] = file
        return stored

    @contextmanager
    def _searching(self, folder: Path) -> Iterator[None]:
        """For files, unless the user's own connection already says where."""
        [(theirs,)] = self._run("SELECT current_setting('file_search_path')")
        self._run(f"SET file_search_path = {self.dialect.literal(theirs or str(folder.resolve()))}")
        try:
            yield
        finally:
            with suppress(duckdb.Error):
                self.connection.execute(f"SET file_search_path = {self.dialect.literal(theirs or '')}")

    def _frame(self, name: str) -> str:
        if name not in self._frames:
            self._frames[name] = self._register(name, self.options.tables[name])
        return self._frames[name]

    def _register(self, name: str, frame: Any) -> str:
        if isinstance(frame, str | os.PathLike):
            raise UndiluteError(f"tables[{name!r}] must be a frame. Name a file in the spec's `table`.")
        view = self._fresh_name()
        try:
            self._views[view] = frames.scannable(frame)
            self.connection.register(view, self._views[view])
        except (duckdb.Error, TypeError, ValueError) as error:
            raise UndiluteError(
                f"tables[{name!r}] is not a frame that DuckDB can read: {duck_errors.message(error)}"
            ) from None
        self._afterwards(self.connection.unregister, view)
        self.shown_as[view] = self.dialect.quote(name)
        # A stream can be read only once.
        return (
            self._temporary(f"SELECT * FROM {view}")
            if hasattr(self._views[view], "read_next_batch")
            else view
        )

    def _tables(self) -> list[str]:
        return [table for (table,) in self._run("SHOW TABLES") if not table.startswith("undilute_")]

    def _catalogued(self, name: str, folder: Path) -> str:
        for quoted in (self.dialect.qualified(name), self.dialect.quote(name)):
            with suppress(UndiluteError):
                if Path(name).suffix.lower() not in locations.SUFFIXES:
                    self.describe(f"SELECT * FROM {quoted}")
                    return quoted
        known = [*self.options.tables, *self._tables(), *locations.beside(name, folder)]
        advice = suggestion(name, known) if known else "Paths are relative to the spec."
        raise UndiluteError(f"There is no file or table {name!r}. {advice}")

    def read(self, table: Table, source: Source, needs: Needs) -> Table:
        """Rows that `where` leaves out have no say in how the others' text is read."""
        if source.where is None:
            return self.typed(table, source, needs)
        kept = super().read(
            table, source, Needs(spare=needs.spare).add((name, "text") for name in needs.roles)
        )
        quote = self.dialect.quote
        columns = {
            quote(name): quote(kept.read_as(name, "text")) for name in table.columns if name in kept.columns
        }
        rows = self._table(f"({select(columns, kept.sql)})", table.name)
        if file := self._text_files.get(table.sql) or self._passed_on.get(table.sql):
            self._passed_on[rows.sql] = file
        return self.typed(rows, source, needs)

    def typed(self, table: Table, source: Source, needs: Needs) -> Table:
        with self._by_own_names():
            return self._typed(table, source, needs)

    def is_usable(self, table: Table, column: str) -> bool:
        return not any(layout.fault(column) for layout in self._layouts.get(table.sql, []))

    def _typed(self, table: Table, source: Source, needs: Needs) -> Table:
        for layout in self._layouts.get(table.sql, []):
            for fault in filter(None, map(layout.fault, sorted(needs.roles))):
                raise UndiluteError(fault)
        if file := self._text_files.get(table.sql):
            return self._loaded(table, source, needs, file)
        passed_on = self._passed_on.get(table.sql)
        reading = text.read(self, table, source, needs, passed_on)
        if not reading.casts:
            return table
        typed = reading.select(list(table.columns), table.sql)
        return self._table(self._temporary(typed) if passed_on else f"({typed})", table.name)

    def _loaded(self, table: Table, source: Source, needs: Needs, file: files.TextFile) -> Table:
        file.check_quotes(self)
        rows = file.load(table, needs.columns)
        loaded = self._table(self._temporary(f"{rows} LIMIT {_FIRST_ROWS}"), table.name)
        self.shown_as[loaded.sql] = f"(\n{rows}\n)"
        if self._run(f"SELECT COUNT(*) FROM {loaded.sql}") == [(_FIRST_ROWS,)]:
            if stored := self._like_first_rows(table, loaded, source, needs, file):
                return self._table(stored, table.name)
            loaded = replace(loaded, sql=self._temporary(rows))
        stored = self._temporary(
            text.read(self, loaded, source, needs, file).select(list(loaded.columns), loaded.sql)
        )
        self._run(f"DROP TABLE {loaded.sql}")
        return self._table(stored, table.name)

    def _like_first_rows(
        self, table: Table, first: Table, source: Source, needs: Needs, file: files.TextFile
    ) -> str | None:
        """The whole file in one pass, with the casts that fit its first rows, unless a later row objects."""
        try:
            reading = text.read(self, first, source, needs, file)
        except UndiluteError:  # later rows may settle what these leave open
            return None
        if text.ALWAYS in reading.unseen:
            return None
        rows = nested(file.load(table, needs.columns, untrimmed=reading.casts), "loaded")
        stored = self._temporary(reading.select(list(first.columns), rows, flagged=True))
        if not self._run(f"SELECT 1 FROM {stored} WHERE {text.DOUBT} LIMIT 1"):
            self.shown_as[stored] = f"(\n{reading.select(list(first.columns), rows)}\n)"
            return stored
        self._run(f"DROP TABLE {stored}")
        return None


@cache
def _type(name: str) -> ColumnType:
    return type_named(name, _TYPES)
