"""One DuckDB for many experiments in turn, which reads what they have in common once."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

lazy import pyarrow

from undilute.engines.base import Engine, Options, Row
from undilute.engines.connecting import connect
from undilute.engines.duck import DuckDB
from undilute.engines.sql import Stage
from undilute.sources.files import TextFile
from undilute.sources.tables import Needs, Table
from undilute.spec.models import Source

_LARGER = 4  # batches, since an experiment has only some of a shared log's units
_HELD = 0.25  # of the memory, for the decoded columns of sources


class SharingDuckDB(DuckDB):
    def __init__(self, options: Options, connection: Any = None) -> None:
        super().__init__(options, connection)
        self._lasting = self._cleanup
        self._known: dict[Hashable, Any] = {}
        self._lasting_names: dict[str, str] = {}
        self._decoded: dict[Hashable, list[Any]] = {}  # the least recently used first
        self._from_memory = False  # the source that was last asked for

    @contextmanager
    def turn(self, folder: Path, zone: str) -> Iterator[Self]:
        """What an experiment makes for itself is dropped when its turn ends."""
        self.options = replace(self.options, folder=folder, zone=zone)
        self.files, self.log, self._stored, self.shown_as = [], [], {}, dict(self._lasting_names)
        self._run(f"SET TimeZone = {self.dialect.literal(zone)}")
        try:
            with ExitStack() as self._cleanup:
                yield self
        finally:
            self._cleanup = self._lasting

    def remembered[Found](self, key: Hashable, find: Callable[[], Found]) -> Found:
        key = self.options.zone, key
        if key not in self._known:
            own, self._cleanup, names = self._cleanup, self._lasting, set(self.shown_as)
            try:
                self._known[key] = find()
            finally:
                self._cleanup = own
                self._lasting_names |= {name: sql for name, sql in self.shown_as.items() if name not in names}
        found: Found = self._known[key]
        return found

    def _key(self, source: Source) -> Hashable:
        """Of all that decides how its rows are read. Each experiment may have its own `where`."""
        keys = {"table", "query", "fill", "sheet", "encoding", "decimal", "date_format"}
        return (
            self.folder_of(source).resolve(),
            source.model_dump_json(include=keys),
            (*source.ids, source.time),
        )

    def open(self, source: Source, expected: list[str]) -> Table:
        def opened() -> tuple[Table, list[str]]:
            before = len(self.files)
            return DuckDB.open(self, source, expected), [
                str(Path(one).absolute()) for one in self.files[before:]
            ]

        table, files = self.remembered((self._key(source), frozenset(expected)), opened)
        self.files += files
        return table

    def _loaded(self, table: Table, source: Source, needs: Needs, file: TextFile) -> Table:
        key = table.sql, self._key(source), tuple(needs.uses), frozenset(needs.spare)
        return self.remembered(key, partial(super()._loaded, table, source, needs, file))

    def fetch(self, sql: str, *inputs: Stage, name: str | None = None) -> list[Row]:
        if inputs or name:
            return super().fetch(sql, *inputs, name=name)
        return self.remembered(sql, partial(super().fetch, sql))

    @cached_property
    def _room(self) -> float:
        return _HELD * super().free_memory()

    def _held(self) -> int:
        return sum(size for batches in self._decoded.values() for _, size in batches)

    def free_memory(self) -> int:
        return super().free_memory() - int(self._room)

    @property
    def spare_threads(self) -> int:
        return self.threads if self._from_memory else super().spare_threads

    def source_batches(self, sql: str, rows: Stage, size: int) -> Iterator[Any]:
        key = self.options.zone, self._complete(sql, [rows])
        self._from_memory = key in self._decoded
        if not self._from_memory:
            return self._keeping(key, self._room, super().source_batches(sql, rows, _LARGER * size))
        self._decoded[key] = _with_units_listed(self._decoded.pop(key))
        return (batch for batch, _ in self._decoded[key])

    def _keeping(self, key: Hashable, room: float, batches: Iterator[Any]) -> Iterator[Any]:
        kept, size, others = [], 0, self._held()
        for batch in batches:
            kept.append((batch, batch.nbytes))
            size += batch.nbytes
            while self._decoded and size + others > room:
                del self._decoded[next(iter(self._decoded))]
                others = self._held()
            if size > room:
                kept.clear()
            yield batch
        if size <= room:
            self._decoded[key] = kept


def _with_units_listed(batches: list[Any]) -> list[Any]:
    """Each id once, and each row's place in that list, so that an experiment looks an id up only once."""
    if not batches or pyarrow.types.is_dictionary(batches[0][0]["__unit"].type):
        return batches
    ids = pyarrow.chunked_array([batch["__unit"] for batch, _ in batches])
    ids = ids.dictionary_encode(null_encoding="encode")
    return [
        (batch.set_column(batch.schema.names.index("__unit"), "__unit", own), size)
        for (batch, size), own in zip(batches, ids.chunks, strict=True)
    ]


@contextmanager
def turns(
    engine: Any, tables: Any, **resources: Any
) -> Iterator[Callable[[Path, str], AbstractContextManager[Engine]]]:
    """Gives each experiment its engine, from its folder and time zone. Other engines do their own caching."""
    first = connect(engine, tables, Path(), "UTC", SharingDuckDB, **resources)
    if isinstance(first, SharingDuckDB):
        with first:
            yield first.turn
    else:
        yield partial(connect, engine, tables)
