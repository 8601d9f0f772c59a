"""What was known of a unit before assignment."""

from undilute.columns import Column
from undilute.methods.recipe import useful
from undilute.metrics.outcome import Outcome
from undilute.metrics.windows import HISTORY, Part
from undilute.units.table import UnitTable

# A category's rarer values share one indicator, since each costs a product with every other column.
_MOST_INDICATORS = 32
_MOST_SOURCES = 8
_LEVELS_OFF = 4  # events


def own_history(outcome: Outcome) -> tuple[Column, ...]:
    return useful(*outcome.value(HISTORY))


def history(outcome: Outcome, entered: Column | None) -> tuple[Column, ...]:
    """The metric's history, its recent part, the number of events and whether there were any.

    Where units enter on different days, so do their totals: `entered`, and history times it, say how much.
    """
    if not outcome.has_history:
        return ()
    events = outcome.totals(HISTORY).rows
    columns = [*outcome.predictors(HISTORY), *outcome.value((Part.RECENT,)), events, events > 0]
    if entered and not outcome.kind.skips_empty:
        columns += [entered, *(entered * column for column in own_history(outcome))]
    return useful(*columns)


def other_sources(table: UnitTable, outcome: Outcome) -> tuple[Column, ...]:
    """The unit's earlier events in the sources that the metric does not read.

    A first purchase has no history of its own, but it has visits. Their effect levels off, and so does this.
    """
    own = outcome.totals(HISTORY).rows
    others = [rows for rows in table.schema.earlier.values() if rows != own][:_MOST_SOURCES]
    return useful(*(*(rows / (rows + _LEVELS_OFF), rows) for rows in others))


def of_column(table: UnitTable, name: str) -> tuple[Column, ...]:
    """A number, filled beside an indicator of its gaps, or an indicator for each label."""
    if number := table.schema.numbers.get(name):
        return useful(number.filled().scaled_by(number.present()), number.present())
    label = table.schema.labels[name]
    counts = table.counts([label], name)
    fewest = 10 if len(counts) > _MOST_INDICATORS else 1
    common = [value for (value,), units in counts.items() if units >= fewest][:_MOST_INDICATORS]
    return tuple(map(label.equals, common))
