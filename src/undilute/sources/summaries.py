"""A table of each variant's count, mean and variance, for teams whose rows stay in their warehouse."""

import math
from typing import NamedTuple

from undilute import limits
from undilute.engines.base import Engine
from undilute.errors import UndiluteError
from undilute.sources.opening import with_roles
from undilute.sources.tables import Role, cleaned
from undilute.spec.models import Source

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("experiment", "variant", "metric"), "label"),
    **dict.fromkeys(("units", "mean", "variance"), "number"),
}


class Summarised(NamedTuple):
    units: int
    mean: float  # NaN if it or the variance is missing
    variance: float  # over units, with n − 1


type Summaries = dict[str, dict[str, Summarised]]  # by metric and variant


def read(engine: Engine, source: Source) -> dict[str | None, Summaries]:
    """By experiment, which is None without that column."""
    table = engine.open(source, list(_ROLES))
    table, dialect = with_roles(engine, table, source, _ROLES, list(_ROLES)[1:]), engine.dialect
    columns = []
    for name, role in _ROLES.items():
        column = table.lookup(name) and table.read_as(name, role)
        spell = dialect.as_text if role == "label" else dialect.as_double
        columns.append(spell(cleaned(table, column, dialect), table.columns[column]) if column else "NULL")
    rows = engine.fetch(
        f"SELECT {', '.join(columns)} FROM {table.sql} AS _source LIMIT {limits.SUMMARY_ROWS + 1}"
    )
    limits.at_most(limits.SUMMARY_ROWS, len(rows), "rows of summaries")
    found: dict[str | None, Summaries] = {}
    for experiment, variant, metric, *numbers in rows:
        if None in (variant, metric) or (experiment is None and table.lookup("experiment")):
            raise UndiluteError(f"{table.name} has a row with no experiment, variant or metric.")
        about = f"{table.name}: {metric!r} of {variant!r}" + (f" in {experiment!r}" if experiment else "")
        own = found.setdefault(experiment, {}).setdefault(metric, {})
        if variant in own:
            raise UndiluteError(f"{about} has several rows. Keep one, such as the last day's.")
        own[variant] = _checked(about, *numbers)
    if not found:
        raise UndiluteError(f"{table.name} has no rows.")
    return found


def _checked(about: str, units: float | None, mean: float | None, variance: float | None) -> Summarised:
    if units is None or mean is None or variance is None:
        return _checked(about, units or 0.0, 0.0, 0.0)._replace(mean=math.nan)
    if not (math.isfinite(units + mean + variance) and units >= 0 and units.is_integer() and variance >= 0):
        raise UndiluteError(
            f"{about} needs a whole number of `units`, a finite `mean`, and a `variance` of 0 or more."
        )
    return Summarised(int(units), mean, variance)
