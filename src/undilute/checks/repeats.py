"""Without `unit`, each row is taken for a unit. If ids repeat, the rows are not independent."""

import re

from undilute.engines.base import Engine
from undilute.records import Finding
from undilute.sql.logs import Log
from undilute.sql.table import Table, nested, select, when

_ID = re.compile(
    r"(^|[\W_]|(?-i:[a-z](?=I)))(u?u?id|user|customer|visitor|member|account|device)$", re.IGNORECASE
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
    return list(dict.fromkeys(named + others))[:_MOST_COLUMNS]


def review(engine: Engine, log: Log, columns: list[str]) -> list[Finding]:
    """An id whose rows always share their variant is what was randomised."""
    findings = []
    for column in columns:
        by_variant = _repeated(engine, log, column)
        mixed, kept = by_variant.pop(None, 0), sorted(by_variant.values())
        if len(kept) > 1 and kept[-2] >= _MANY and 10 * mixed < kept[-2]:
            message = (
                f"Values of {column!r} repeat, each within one variant, so those were randomised and not the "
                "rows. Every interval is too narrow until you name that column as `unit` (--unit)."
            )
            return [Finding("repeated_ids", "invalid", None, message)]
        if (mixed or kept) and _ID.search(column):
            message = f"Values of {column!r} repeat. If those were randomised, name it as `unit` (--unit)."
            findings.append(Finding("repeated_ids", "info", None, message))
    return findings[:1]


def _repeated(engine: Engine, log: Log, column: str) -> dict[str | None, int]:
    """Among the first rows, how many ids repeat within each variant, and under None, across them."""
    variant = f"CAST({log.extra['__variant']} AS {engine.dialect.string})"
    columns = {"id": engine.dialect.quote(column), "variant": variant}
    rows = nested(select(columns, f"{log.table.sql} AS source", f"LIMIT {_SAMPLE}"), "first_rows")
    only = {"variant": when("MIN(variant) = MAX(variant)", "MIN(variant)")}
    ids = select(only, rows, "WHERE id IS NOT NULL GROUP BY id HAVING COUNT(*) > 1")
    return dict(engine.fetch(f"SELECT variant, COUNT(*) FROM {nested(ids, 'ids')} GROUP BY variant"))
