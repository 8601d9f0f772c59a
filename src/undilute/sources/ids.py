"""Ids in a form that is the same in every source, and the placeholders that only look like ids."""

from dataclasses import dataclass, replace

from undilute.engines.base import Engine
from undilute.engines.dialect import Dialect
from undilute.engines.sql import nested, when
from undilute.errors import UndiluteError
from undilute.sources.tables import ColumnType, Table, cleaned

_PLACEHOLDERS = ["undefined", "null", "(null)", "none", "nil", "nan", "n/a", "<na>", "unknown", "anonymous"]
_PLACEHOLDERS += ["guest", "(not set)", "[object object]", "00000000-0000-0000-0000-000000000000"]
# These may be real ids. They are placeholders where they have this many times the rows of any other.
_SENTINELS, _STANDS_OUT = ["0", "-1"], 10

_DIGITS = "0123456789"


@dataclass(frozen=True)
class IdColumn:
    table: Table
    name: str

    @property
    def kind(self) -> ColumnType:
        return self.table.columns[self.name]


def identifier(engine: Engine, column: IdColumn, peers: list[IdColumn]) -> str:
    """SQL for an id that matches its `peers`. The first of those lists the ids that matter."""
    dialect, kinds = engine.dialect, {peer.kind for peer in peers}
    sql = cleaned(column.table, column.name, dialect)
    if column.kind == "float":
        _check_float(engine, column, sql, meets_text="text" in kinds)
    if kinds <= {"integer", "float"}:
        mixed = column.kind == "float" and len(kinds) > 1
        return when(f"{sql} = FLOOR({sql})", f"CAST({sql} AS {dialect.bigint})") if mixed else sql
    if column.kind != "text":
        return dialect.as_text(sql, column.kind)
    text = _text(engine, column)
    if kinds & {"integer", "float"} and _is_padded(engine, column):
        number = f"CAST(CAST(NULLIF({text}, '') AS {dialect.long_number}) AS {dialect.string})"
        return when(dialect.made_of(text, _DIGITS), number, text)
    # Trimming is slow, and few ids need it.
    untidy = f"{text} LIKE '%.0' OR {text} LIKE ' %' OR {text} LIKE '% ' OR {text} = ''"
    tidy = when(untidy, dialect.without_point_zero(f"NULLIF(TRIM({text}), '')"), text)
    if any(engine.ignores_case(peer.table, peer.name) for peer in peers):
        return f"LOWER({tidy})"
    if engine.any_row(peers[0].table, _is_uuid(_text(engine, peers[0]), dialect)):
        return when(_is_uuid(text, dialect), f"LOWER({tidy})", tidy)
    return tidy


def _text(engine: Engine, column: IdColumn) -> str:
    return f"CAST({engine.dialect.quote(column.name)} AS {engine.dialect.string})"


def _is_uuid(text: str, dialect: Dialect) -> str:
    """Its letter case means nothing, and iOS writes it in capitals."""
    bare = when(f"LENGTH({text}) = 32", dialect.made_of(text, "0123456789abcdefABCDEF"), "FALSE")
    return when(f"LENGTH({text}) >= 36", dialect.holds_uuid(text), bare)


def _is_padded(engine: Engine, column: IdColumn) -> bool:
    """Digits filled with zeros to one width, which a column of numbers has no way to keep."""
    text = _text(engine, column)
    all_digits = engine.dialect.made_of(text, _DIGITS)
    source = f"{column.table.sql} AS _source WHERE {text} LIKE '0_%' AND {all_digits}"
    padded = engine.fetch(f"SELECT LENGTH({text}) FROM {source} LIMIT 1")
    if not padded or padded[0][0] > 38:
        return False
    [(digits,)] = padded
    width = f"LENGTH({text}) = {digits} OR (LENGTH({text}) BETWEEN {digits} AND 38 AND {text} NOT LIKE '0%')"
    return not engine.any_row(column.table, f"{text} <> '' AND {all_digits} AND NOT ({width})")


def _check_float(engine: Engine, column: IdColumn, sql: str, *, meets_text: bool) -> None:
    has_fractions = meets_text and engine.any_row(column.table, f"{sql} <> FLOOR({sql})")
    if has_fractions or _are_rounded(engine, column.table, sql):
        raise UndiluteError(
            f"{column.table.name} holds {column.name!r} as floats, which have rounded ids like these. "
            "Load the column as text or whole numbers."
        )


def _are_rounded(engine: Engine, table: Table, sql: str) -> bool:
    """Past what a double can tell apart or, if every id fits 32 bits exactly, past what those can."""
    if not engine.any_row(table, f"ABS({sql}) > {2**24}"):
        return False
    if engine.any_row(table, f"ABS({sql}) > {2**53}"):
        return True
    if engine.any_row(table, f"NOT ({engine.dialect.fits_32_bits(sql)})"):
        return False
    long_ids = f"SELECT DISTINCT {sql} FROM {table.sql} AS _source WHERE ABS({sql}) > {2**24} LIMIT 30"
    return len(engine.fetch(long_ids)) == 30


@dataclass(frozen=True)
class Placeholders:
    """What a logger wrote where it had no id. As one unit, all those visitors would be a whale."""

    rows: dict[str, int]
    condition: str


def placeholders(engine: Engine, column: IdColumn, *, sentinels: bool) -> Placeholders | None:
    dialect, source = engine.dialect, f"{column.table.sql} AS _source"
    quoted, text = dialect.quote(column.name), _text(engine, column)
    if column.kind == "text":
        words = ", ".join(map(dialect.literal, _PLACEHOLDERS + _SENTINELS))
        suspect = f"LOWER({text}) IN ({words})"
    elif column.kind in ("integer", "float") and sentinels:
        suspect = f"{quoted} BETWEEN -1 AND 0"
    else:
        return None
    rows: dict[str, int] = dict(
        engine.fetch(f"SELECT {text}, COUNT(*) FROM {source} WHERE {suspect} GROUP BY 1 ORDER BY 1")
    )
    numbers = {name: rows.pop(name) for name in list(rows) if name.lower() not in _PLACEHOLDERS}
    if sentinels and max(numbers.values(), default=0) >= _STANDS_OUT:
        others = f"SELECT COUNT(*) AS n FROM {source} WHERE NOT ({suspect}) GROUP BY {quoted}"
        [(most,)] = engine.fetch(f"SELECT MAX(n) FROM {nested(others, 'others')}")
        rows |= {name: count for name, count in numbers.items() if most and count >= _STANDS_OUT * most}
    listed = ", ".join(map(dialect.literal, rows))
    return Placeholders(rows, f"COALESCE({text} IN ({listed}), FALSE)") if rows else None


def without(table: Table, found: Placeholders) -> Table:
    rows = f"(SELECT * FROM {table.sql} AS _source WHERE NOT {found.condition})"
    return replace(table, sql=rows)
