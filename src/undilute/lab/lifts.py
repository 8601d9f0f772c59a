"""Inject a known overall lift into the user's own units, in the triggered part only."""

from dataclasses import dataclass, replace

import numpy as np

from undilute.columns import ONE, TRIGGERED, Column
from undilute.methods.metric import MetricPlan
from undilute.metrics.outcome import Outcome
from undilute.metrics.windows import Part
from undilute.units.table import UnitTable

_NEAR = 0.03


class NoSuchLift(Exception):
    """Its message says why."""


def unit_draw(table: UnitTable, seed: int) -> Column:
    """A random whole number in [0, 2³¹) that stays with its unit from query to query."""
    return table.schema.identity.scrambled(seed)


@dataclass(frozen=True)
class Lifted:
    metric: MetricPlan  # under treatment
    lift: float  # the one that was asked for, unless the values cannot come near it


def lifted(table: UnitTable, metric: MetricPlan, lift: float, seed: int) -> Lifted:
    """Amounts are multiplied; yes/no values are flipped."""
    outcome = metric.outcome
    if outcome.quantile and outcome.quantile.step:
        [[amount, size]] = table.totals(outcome.value()).values
        if abs(lift * amount) < outcome.quantile.step * size:
            raise NoSuchLift(
                "Values are tied at this quantile, and this lift is less than the step to the next."
            )
    flips, direct = _is_yes_no(table, outcome), outcome.kind.yes_no or outcome.line is not None
    # Where the value is no sum of the parts' amounts, the effect is added to the value itself.
    touched = outcome.parts[Part.TOUCHED].amount
    if direct:
        touched = outcome.touched((Part.TOUCHED,))[0] if table.schema.sessions else outcome.value()[0]
    room = (
        _room_to_flip(table, outcome) if flips and lift > 0 else touched > 0 if direct and flips else touched
    )
    sign = -1 if flips and lift < 0 else 1

    def moved(share: float) -> Outcome:
        amount = (room * share + unit_draw(table, seed + 1) * 2.0**-31).floor() if flips else room * share
        return (
            replace(outcome, injected=amount * sign)
            if direct
            else outcome.with_touched(touched + amount * sign)
        )

    # For most kinds the overall value is linear in the share of the room that is used, so one trial gives it.
    [at_most] = _lifts(table, outcome, [moved(1)])
    if abs(at_most) <= 1e-12:
        raise NoSuchLift("The metric, or its triggered part, is 0, so it cannot be lifted.")
    share = lift / at_most
    if share > 1 if flips else share < -1:
        part = "triggered part" if table.schema.sessions else "metric"
        raise NoSuchLift(f"A lift of {lift:+.2%} is more than the {part} has room for.")
    # How many values flip is itself random, so where they are few, try shares around the expected one.
    tried = [moved(share)]
    [found] = reached = _lifts(table, outcome, tried) if flips or not outcome.tallies.amount.adds else [lift]
    if abs(found / lift - 1) > _NEAR / 3:
        shares = share * (lift / found if found else 3.0) ** np.linspace(0, 2, 21)
        tried = [moved(min(one, 1.0) if flips else one) for one in shares]
        reached = _lifts(table, outcome, tried)
    best, found = min(zip(tried, reached, strict=True), key=lambda pair: abs(pair[1] - lift))
    return Lifted(replace(metric, outcome=best), lift if abs(found / lift - 1) <= _NEAR else found)


def _lifts(table: UnitTable, outcome: Outcome, changed: list[Outcome]) -> list[float]:
    [[now, *totals]] = table.totals([one.value()[0] for one in (outcome, *changed)]).values.tolist()
    return [(total - now) / abs(now) if now else 0.0 for total in totals]


def _counts_successes(outcome: Outcome) -> bool:
    return outcome.kind.has_size and outcome.tallies.amount.adds


def _is_yes_no(table: UnitTable, outcome: Outcome) -> bool:
    """Whether every unit's total counts successes out of its denominator."""
    amount, size, _ = outcome.totals()
    most = size if _counts_successes(outcome) else ONE
    if outcome.line:
        return False
    return outcome.kind.yes_no or not table.has(
        amount.differs(amount.floor()) | (amount < 0) | (amount > most)
    )


def _room_to_flip(table: UnitTable, outcome: Outcome) -> Column:
    if _counts_successes(outcome):
        return outcome.parts[Part.TOUCHED].size - outcome.parts[Part.TOUCHED].amount
    return (ONE - outcome.value()[0]).given(TRIGGERED if table.schema.sessions else ONE)
