"""Without `unit`, each row is taken for a unit. If ids repeat, the rows are not independent."""

import re
from dataclasses import dataclass

from undilute.engines.base import Engine
from undilute.engines.sql import nested, select, when
from undilute.sources.logs import Log
from undilute.sources.tables import Table

_ID = re.compile(
    r"(^|[\W_]|(?-i:[a-z](?=I)))(u?u?id|(user|customer|visitor|member|account|device)(id)?)$", re.IGNORECASE
)
_MOST_COLUMNS = 3
_SAMPLE = 50_000
_MANY = 10  # repeated ids in each of two arms


def candidates(table: Table, used: set[str]) -> list[str]:
    """Columns named like ids, then the first others. A hash bucket decides the arm, and is no id."""
    unused = [name for name in table.columns if name not in used and "bucket" not in name.lower()]
    named = [
        name for name in unused if _ID.search(name) and table.columns[name] in ("text", "integer", "float")
    ]
    others = [name for name in unused if table.columns[name] in ("text", "integer")]
    return list(dict.fromkeys(named + others[:_MOST_COLUMNS]))


@dataclass(frozen=True)
class Repeats:
    column: str
    randomised: bool  # each value's rows share their variant


def find(engine: Engine, log: Log, columns: list[str]) -> Repeats | None:
    named = None
    for column in columns:
        by_variant = _repeated(engine, log, column)
        mixed, kept = by_variant.pop(None, 0), sorted(by_variant.values())
        if len(kept) > 1 and kept[-2] >= _MANY and 10 * mixed < kept[-2]:
            return Repeats(column, randomised=True)
        if (mixed or kept) and _ID.search(column):
            named = named or Repeats(column, randomised=False)
    return named


def identical_rows(engine: Engine, table: Table) -> int:
    columns = ", ".join(engine.dialect.quote(name) for name, kind in table.columns.items() if kind != "other")
    copies = f"SELECT COUNT(*) - 1 AS copies FROM {table.sql} AS _source GROUP BY {columns}"
    [(repeats,)] = engine.fetch(f"SELECT SUM(copies) FROM {nested(copies, 'counted')}")
    return int(repeats)


def _repeated(engine: Engine, log: Log, column: str) -> dict[str | None, int]:
    """Among the first rows, how many ids repeat within each variant, and under None, across them."""
    variant = f"CAST({log.variant} AS {engine.dialect.string})"
    columns = {"id": engine.dialect.quote(column), "variant": variant}
    rows = nested(select(columns, f"{log.table.sql} AS _source", f"LIMIT {_SAMPLE}"), "first_rows")
    only = {"own": when("MIN(variant) = MAX(variant)", "MIN(variant)")}
    ids = select(only, rows, "WHERE id IS NOT NULL GROUP BY id HAVING COUNT(*) > 1")
    return dict(engine.fetch(f"SELECT own, COUNT(*) FROM {nested(ids, 'ids')} GROUP BY own"))
