"""The assigned units in memory, with the index that finds a row's unit by its id."""

from dataclasses import replace
from threading import Lock
from typing import Any

import numpy as np

from undilute import loops
from undilute.engines import arrow
from undilute.engines.duck import DuckDB
from undilute.engines.sql import select
from undilute.stats.moments import Array
from undilute.units.arrays.reading import identity
from undilute.units.arrays.stores import Labels
from undilute.units.kernel.memory import Index, Room, keys_of
from undilute.units.sql.units import Stages

FITS_A_WORD = {"TINYINT", "SMALLINT", "INTEGER", "BIGINT", "UTINYINT", "USMALLINT", "UINTEGER"}


def id_types(engine: DuckDB, stages: Stages) -> dict[str, str]:
    """What each kind of id is cast to, alike in every source. Text loses nothing of any other type."""
    units = [stages.usable, *(one.rows for one in stages.placed)]
    sessions = [one.rows for one in stages.placed if one.source.log.session]
    return {
        name: "BIGINT" if {engine.exact_type(name, one) for one in some} <= FITS_A_WORD else "VARCHAR"
        for name, some in (("__unit", units), ("__session", sessions))
    }


def _address(ids: Any) -> int:
    return int(ids.buffers()[1].address)


class Assigned:
    """Each column has a last row for the events of no unit."""

    def __init__(self, engine: DuckDB, stages: Stages, room: Room) -> None:
        plan, self.labels, self.id_types = stages.plan, Labels(), id_types(engine, stages)
        most = sum(plan.variants.rows)
        if not plan.one_row_each:  # then they are stored, and cheap to count
            [(most,)] = engine.fetch(f"SELECT COUNT(*) FROM {stages.assigned}", stages.assigned)
        small = ["__arm", "__status", "__phase", "__several", *(["__fired"] if plan.fires_in_one_row else [])]
        wanted = {name: name for name in stages.fixed_columns()}
        wanted |= {name: f"CAST({name} AS TINYINT)" for name in small}
        wanted |= identity(engine, stages)
        kinds: dict[str, Any] = dict.fromkeys(wanted, float) | dict.fromkeys(small, np.int8)
        kinds["__status"] = np.float32
        kinds |= {name: np.int64 for name in ("__since", "__unit") if name in wanted}
        room.take(most * sum(np.dtype(kind).itemsize for kind in kinds.values()))
        self.columns: dict[str, Array] = {name: np.zeros(most + 1, kind) for name, kind in kinds.items()}
        self.index, self.count = Index(most, room), most
        self._listing = Lock()
        self._listed: tuple[Any, Array] | None = None  # the ids that a source lists, and their units
        self.columns["__status"][most] = np.nan
        stage = replace(stages.assigned, kept=False) if plan.one_row_each else stages.assigned
        sql = select(wanted | {"__id": f"CAST(__unit AS {self.id_types['__unit']})"}, stage)
        for batch in engine.batches(sql, stage, rows=2**16):
            rows = slice(self.index.count, self.index.count + len(batch))
            self.index.add(keys_of(batch["__id"]))
            for name, values in self.columns.items():
                values[rows] = self.labels.numbers(name, batch[name])
        self.all_analysed = not self.columns["__status"][:most].any()

    def of_rows(self, units: Array) -> dict[str, Any]:
        """What placing a row needs to know of its unit."""
        found = {"__since": loops.gather(self.columns["__since"], units)} if "__since" in self.columns else {}
        if not self.all_analysed:
            return found | {"__status": loops.gather(self.columns["__status"], units)}
        unmatched = units == self.count
        return found | {"__status": np.where(unmatched, np.float32("nan"), 0) if unmatched.any() else 0}

    def find(self, ids: Any) -> Array:
        """Each id's unit, or `count`."""
        if hasattr(ids, "dictionary"):
            with self._listing:
                if self._listed is None or _address(self._listed[0]) != _address(ids.dictionary):
                    self._listed = ids.dictionary, self.find(ids.dictionary).astype(np.int32)
                units = self._listed[1]
            return np.asarray(loops.gather(units, arrow.stored(ids.indices)))
        numbers, known = self.index.find(keys_of(ids, self.index.words)), arrow.present(ids)
        return numbers if known is None else np.where(known, numbers, self.count)
