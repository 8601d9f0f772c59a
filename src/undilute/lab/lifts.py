"""Inject a known overall lift into the user's own units, in the triggered part only."""

from dataclasses import replace

from undilute.analysis.prepared import Prepared
from undilute.sql.outcome import Outcome, total
from undilute.sql.table import flag, number, when
from undilute.sql.tallies import LIVE, Part
from undilute.sql.units import UNITS


def unit_draw(prepared: Prepared, seed: int) -> str:
    """A random whole number in [0, 2³¹) that stays with its unit from query to query."""
    return prepared.engine.dialect.scramble("__unit" if prepared.bound.assignments.unit else "__key", seed)


def lifted(prepared: Prepared, outcome: Outcome, lift: float, seed: int) -> Outcome | str:
    """The metric under treatment, or why this lift cannot be had.

    Amounts are multiplied; yes/no values are flipped.
    """
    engine = prepared.engine
    touched = outcome.top[Part.TOUCHED]
    if outcome.kind == "any":
        touched = flag(f"{touched} > 0")
    flips = _is_yes_no(prepared, outcome)
    room = _room_to_flip(prepared, outcome) if flips and lift > 0 else touched

    def moved_by(amount: str) -> Outcome:
        return replace(outcome, top=outcome.top | {Part.TOUCHED: f"({touched} + {amount})"})

    # The overall value is linear in the share of the room that is used, so one trial gives the share needed.
    sign = -1 if flips and lift < 0 else 1
    values = (engine.dialect.as_double(one.value()[0].sql) for one in (outcome, moved_by(f"{sign} * {room}")))
    [(now, at_most)] = engine.fetch(f"SELECT {', '.join(f'SUM({value})' for value in values)} FROM {UNITS}")
    if not now or abs(at_most - now) <= 1e-12 * abs(now):
        return "The metric, or its triggered part, is 0, so it cannot be lifted."
    share = lift * abs(now) / (at_most - now)
    if share > 1 if flips else share < -1:
        return (
            f"A lift of {lift:+.2%} is more than the "
            f"{'triggered part' if prepared.plan.firing else 'metric'} has room for."
        )
    if not flips:
        return moved_by(f"{number(share)} * {room}")
    return moved_by(
        f"{sign} * FLOOR({number(share)} * {room} + {unit_draw(prepared, seed + 1)} / {number(2**31)})"
    )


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
