"""From what was tallied for each metric to the outcome that its keys define."""

from dataclasses import replace

from undilute.columns import ONE, ZERO, Column, total
from undilute.metrics.kind import Totals, kind_of
from undilute.metrics.kinds.thresholds import AtLeast, RowsAbove, UnitAbove
from undilute.metrics.outcome import Outcome
from undilute.metrics.windows import HISTORY, Part
from undilute.spec.models import Experiment

# Each part, in the order in which it is settled. In history the recent part must stand alone.
_IN_ORDER = (Part.BEFORE, Part.LATER, Part.TOUCHED), HISTORY


def defined(experiment: Experiment, name: str, tallied: dict[str, list[Outcome]]) -> Outcome:
    """`tallied` has one outcome for each metric that reads rows or, for a funnel, one for each step."""
    metric = experiment.metrics[name]
    if metric.ratio_of:
        top, bottom = (defined(experiment, one, tallied) for one in metric.ratio_of)
        amounts, sizes = _contributions(top), _contributions(bottom)
        parts = {}
        for part in sorted(amounts | sizes):
            rows = total(dict.fromkeys(one.totals((part,)).rows for one in (top, bottom)))
            parts[part] = Totals(amounts.get(part, ZERO), sizes.get(part, ZERO), rows)
        return Outcome(kind_of(metric), kind_of(metric).tallies(ZERO, ZERO), parts)
    *steps, outcome = tallied[name]
    if metric.at_least is not None:
        return replace(outcome, kind=AtLeast(outcome.kind, metric.at_least), related=(outcome,))
    return replace(outcome, related=tuple(steps))


def _contributions(outcome: Outcome) -> dict[Part, Column]:
    """What each part adds to a total. A yes counts in the part that first made it so."""
    if not outcome.kind.yes_no:
        return {part: totals.amount for part, totals in outcome.parts.items()}
    found = {}
    for order in _IN_ORDER:
        parts, so_far = tuple(part for part in order if part in outcome.parts), ZERO
        for count, part in enumerate(parts, 1):
            now = outcome.value(parts[:count])[0]
            found[part], so_far = now - so_far, now
    return found


def units_above(outcome: Outcome, threshold: Column, past: Column) -> Outcome:
    """Whether each unit's value is above a threshold, and its history above another."""
    kind, past_kind = (UnitAbove(outcome.kind, one) for one in (threshold, past))
    return replace(outcome, kind=kind, past_kind=past_kind, related=(outcome,))


def rows_above(outcome: Outcome, counts: dict[Part, tuple[Column, Column]]) -> Outcome:
    """The share of rows above a threshold, from how many are in each part, and how many rows it has."""
    parts = {part: Totals(*counts[part], own.rows) for part, own in outcome.parts.items()}
    return Outcome(RowsAbove(), RowsAbove().tallies(ONE, ONE), parts)
