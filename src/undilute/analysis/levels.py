"""The values of a label column, and how many units have each."""

from undilute import limits
from undilute.engines.base import Engine
from undilute.sql.dialect import Dialect
from undilute.sql.units import UNITS

MISSING = "(missing)"
OTHER = "(other)"


def filled(label: str, dialect: Dialect) -> str:
    return f"COALESCE({label}, {dialect.literal(MISSING)})"


def count(engine: Engine, labels: list[str], name: str, table: str = UNITS) -> dict[tuple[str, ...], int]:
    """Units for each combination of the labels, the most common first."""
    keys = ", ".join(filled(label, engine.dialect) for label in labels)
    rows = engine.fetch(f"SELECT {keys}, COUNT(*) FROM {table} GROUP BY {keys} LIMIT {limits.LEVELS + 1}")
    limits.at_most(
        limits.LEVELS, len(rows), f"different values of {name!r}", "Is it an id? Group its values first."
    )
    return {tuple(row[:-1]): row[-1] for row in sorted(rows, key=lambda row: (-row[-1], row[:-1]))}
