"""Inject a known overall lift into the user's own units, in the triggered part only."""

from dataclasses import dataclass, replace

import numpy as np

from undilute.analysis.prepared import Prepared
from undilute.sql.outcome import Outcome, total
from undilute.sql.table import flag, number, when
from undilute.sql.tallies import LIVE, Part
from undilute.sql.units import UNITS

_NEAR = 0.03


def unit_draw(prepared: Prepared, seed: int) -> str:
    """A random whole number in [0, 2³¹) that stays with its unit from query to query."""
    return prepared.engine.dialect.scramble("__unit" if prepared.bound.assignments.unit else "__key", seed)


@dataclass(frozen=True)
class Lifted:
    outcome: Outcome
    lift: float  # the one that was asked for, unless flipping whole values cannot come near it


def lifted(prepared: Prepared, outcome: Outcome, lift: float, seed: int) -> Lifted | str:
    """The metric under treatment, or why this lift cannot be had.

    Amounts are multiplied; yes/no values are flipped.
    """
    touched = outcome.top[Part.TOUCHED]
    if outcome.kind == "any":
        touched = flag(f"{touched} > 0")
    flips = _is_yes_no(prepared, outcome)
    room = _room_to_flip(prepared, outcome) if flips and lift > 0 else touched
    sign = -1 if flips and lift < 0 else 1

    def moved_by(amount: str) -> Outcome:
        return replace(outcome, top=outcome.top | {Part.TOUCHED: f"({touched} + {sign} * {amount})"})

    def flipped(share: float) -> Outcome:
        return moved_by(
            f"FLOOR({number(share)} * {room} + {unit_draw(prepared, seed + 1)} / {number(2**31)})"
        )

    # The overall value is linear in the share of the room that is used, so one trial gives the share needed.
    [at_most] = _lifts(prepared, outcome, [moved_by(room)])
    if abs(at_most) <= 1e-12:
        return "The metric, or its triggered part, is 0, so it cannot be lifted."
    share = lift / at_most
    if share > 1 if flips else share < -1:
        part = "triggered part" if prepared.plan.firing else "metric"
        return f"A lift of {lift:+.2%} is more than the {part} has room for."
    if not flips:
        return Lifted(moved_by(f"{number(share)} * {room}"), lift)
    # How many values flip is itself random, so where they are few, try shares around the expected one.
    tried = [flipped(share)]
    [found] = reached = _lifts(prepared, outcome, tried)
    if abs(found / lift - 1) > _NEAR / 3:
        shares = share * (lift / found if found else 3.0) ** np.linspace(0, 2, 21)
        tried = [flipped(min(one, 1.0)) for one in shares]
        reached = _lifts(prepared, outcome, tried)
    best, found = min(zip(tried, reached, strict=True), key=lambda pair: abs(pair[1] - lift))
    return Lifted(best, lift if abs(found / lift - 1) <= _NEAR else found)


def _lifts(prepared: Prepared, outcome: Outcome, changed: list[Outcome]) -> list[float]:
    values = (prepared.engine.dialect.as_double(one.value()[0].sql) for one in (outcome, *changed))
    [(now, *totals)] = prepared.engine.fetch(
        f"SELECT {', '.join(f'SUM({sql})' for sql in values)} FROM {UNITS}"
    )
    return [(total - now) / abs(now) if now else 0.0 for total in totals]


def _is_yes_no(prepared: Prepared, outcome: Outcome) -> bool:
    """Whether every unit's total counts successes out of its denominator."""
    if outcome.kind == "any":
        return True
    top = total(outcome.top, LIVE)
    most = total(outcome.bottom, LIVE) if outcome.has_denominator else "1"
    return not prepared.engine.fetch(
        f"SELECT 1 FROM {UNITS} WHERE {top} <> FLOOR({top}) OR {top} < 0 OR {top} > {most} LIMIT 1"
    )


def _room_to_flip(prepared: Prepared, outcome: Outcome) -> str:
    if outcome.has_denominator:
        return f"({outcome.bottom[Part.TOUCHED]} - {outcome.top[Part.TOUCHED]})"
    no = f"(1 - {outcome.value()[0].sql})"
    return when("triggered = 1", no, "0") if prepared.plan.firing else no
