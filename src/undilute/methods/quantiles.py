"""A quantile is a ratio in disguise: the share of values above a threshold, which can be adjusted."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from undilute.columns import ONE, TRIGGERED, Column, constant
from undilute.metrics import outcomes
from undilute.metrics.outcome import Line, Outcome, Quantile
from undilute.metrics.windows import HISTORY, LIVE, Parts
from undilute.stats.moments import divide
from undilute.units.building import Units
from undilute.units.table import VALUE, Rows, UnitTable
lazy from undilute.stats import quantiles
lazy from undilute.units.placing import PART


def straightened(units: Units) -> Units:
    """Each quantile's outcome becomes its tangent, which checks and rehearsals treat as a mean."""
    table, found = units.table, {}
    for name in units.plan.metrics:
        if (level := units.experiment.metrics[name].level) is not None:
            outcome = table.schema.outcomes[name]
            quantile = Quantile(name, level, outcome, outcome.kind.keeps_rows and outcome.has_rows)
            if outcome.has_history:
                quantile = replace(quantile, past=_pooled(table, quantile, HISTORY)[1])
            table, found[name] = straight(table, quantile)
    if not found:
        return units
    return replace(
        units, table=table.described(replace(table.schema, outcomes=table.schema.outcomes | found))
    )


def straight(table: UnitTable, quantile: Quantile) -> tuple[UnitTable, Outcome]:
    value, threshold, slope, step = _pooled(table, quantile, LIVE)
    table, [outcome] = above(table, quantile, [constant(threshold)])
    [[amount, size]] = table.totals(outcome.value()).values
    line = Line(float(f"{value - slope * divide(amount, size):.12g}"), slope)
    return table, replace(outcome, line=line, quantile=replace(quantile, step=step))


def _pooled(table: UnitTable, quantile: Quantile, parts: Parts) -> quantiles.Tangent:
    rows, value = values(table, quantile, parts)
    levels = quantiles.around(np.array(quantile.level))
    return quantiles.tangent(
        quantile.level, np.array(rows.quantiles(value, levels.tolist())), table.units.sum()
    )


def values(table: UnitTable, quantile: Quantile, parts: Parts) -> tuple[Rows, Column]:
    """What the quantile is of, on these parts. Parts after a trigger are those of the units that have one."""
    if quantile.over_rows:
        return table.observed(quantile.metric), VALUE.only(_in(quantile, parts))
    value, has_value = quantile.of.value(parts)
    among = ONE if parts in (LIVE, HISTORY) else TRIGGERED
    if parts == HISTORY and quantile.of.has_rows:  # or most units' history of nothing would be the quantile
        among = quantile.of.totals(HISTORY).rows > 0
    return table, value.only(has_value.differs(0) & among)


def _in(quantile: Quantile, parts: Parts) -> Column:
    own = [int(part) for part in parts if part in quantile.of.parts]
    return PART.is_in(own) & (ONE if parts[0] in HISTORY else quantile.among)


def above(
    table: UnitTable, quantile: Quantile, thresholds: Sequence[Column]
) -> tuple[UnitTable, list[Outcome]]:
    """The share of the values that are above each threshold, and a table that has the columns for it."""
    past, parts = constant(quantile.past), quantile.of.parts
    if not quantile.over_rows:
        return table, [outcomes.units_above(quantile.of, one, past) for one in thresholds]
    conditions = {
        (one, part): _in(quantile, (part,)) & (VALUE > (past if part in HISTORY else one))
        for one in thresholds
        for part in parts
    }
    in_time = {part: _in(quantile, (part,)) for part in parts if part in LIVE and quantile.among != ONE}
    table, columns = table.counted(quantile.metric, [*conditions.values(), *in_time.values()])
    counts = dict(zip(conditions, columns, strict=False))
    sizes = {part: own.size for part, own in parts.items()} | dict(
        zip(in_time, columns[len(conditions) :], strict=True)
    )
    shares = ({part: (counts[one, part], sizes[part]) for part in parts} for one in thresholds)
    return table, [outcomes.rows_above(quantile.of, own) for own in shares]
