"""Each method as a choice of per-unit columns. The arithmetic that follows is the same for all."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from undilute.sql.outcome import ONE, TRIGGERED, Column, Outcome, Parts, Triggering, share, total
from undilute.sql.table import number
from undilute.sql.tallies import HISTORY, LIVE, Part

Scope = Literal["user", "session"]
Pair = tuple[Column, Column]


@dataclass(frozen=True)
class Recipe:
    """Numerator and denominator pairs, then indicators, then covariates, as `stats.moments` orders them."""

    compared: Pair
    covariates: tuple[Column, ...] = ()
    touched: Pair | None = None
    base: Pair | None = None
    counted: Column = ONE
    informative: Column = ONE
    required: int = 0
    structural: int = 0
    counted_only: bool = False
    form: Literal["plain", "rebased", "diluted", "complier"] = "plain"

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        pairs = (*self.compared, *(self.touched or self.compared), *(self.base or self.compared))
        return (*pairs, self.counted, self.informative, *self.covariates)


def touched_parts(scope: Scope) -> Parts:
    return (Part.TOUCHED,) if scope == "session" else (Part.TOUCHED, Part.LATER)


def complement(scope: Scope) -> Parts:
    return tuple(part for part in LIVE if part not in touched_parts(scope))


def _useful(*columns: Column) -> tuple[Column, ...]:
    return tuple({column.sql: column for column in columns if column.sql not in ("0", "1")}.values())


def plain(outcome: Outcome, covariates: tuple[Column, ...] = (), parts: Parts = LIVE) -> Recipe:
    pair = outcome.value(parts)
    return Recipe(pair, _useful(*covariates), counted=pair[1] if outcome.kind == "mean" else ONE)


def own_history(outcome: Outcome) -> tuple[Column, ...]:
    return _useful(*outcome.value(HISTORY))


def history(outcome: Outcome, entered: str | None) -> tuple[Column, ...]:
    """The metric's history, its recent part, the number of events and whether there were any.

    Where units enter on different days, so do their totals: `entered`, and history times it, say how much.
    """
    if not outcome.has_history:
        return ()
    events = total(outcome.rows, HISTORY)
    columns = [
        *own_history(outcome),
        *outcome.value((Part.RECENT,)),
        Column(events),
        Column.of(f"{events} > 0"),
    ]
    if entered and outcome.kind != "mean":
        columns += [
            Column(entered),
            *(Column(f"{entered} * {column.sql}") for column in own_history(outcome)),
        ]
    return _useful(*columns)


def adjusted(
    outcome: Outcome, known: tuple[Column, ...], trigger: Triggering | None, scope: Scope | None
) -> Recipe:
    """The headline. `known` are the covariates from before assignment."""
    if trigger is None or scope is None:
        return plain(outcome, known)
    untriggered = _useful(TRIGGERED, *(column.given(False) for column in outcome.value()))
    inside = _session_covariates(outcome, known, trigger) if scope == "session" else ()
    # With few triggered units the later covariates are dropped, so the two that explain most come first.
    return replace(
        plain(outcome, (*untriggered, *inside[:2], *_settled_at_trigger(outcome, known), *inside[2:])),
        touched=outcome.touched(touched_parts(scope)),
        informative=informative(outcome),
        required=len(untriggered),
        structural=len(untriggered),
    )


def informative(outcome: Outcome) -> Column:
    """The triggered units, but for those with an empty denominator, which say nothing of the noise."""
    has_size = f"{total(outcome.bottom, LIVE)} <> 0"
    return Column.of(has_size).given(True) if outcome.has_denominator else TRIGGERED


def _settled_at_trigger(outcome: Outcome, known: tuple[Column, ...]) -> tuple[Column, ...]:
    """What is fixed when a unit first triggers. TR is not: treatment may make people trigger again."""
    before: list[Column] = []
    if outcome.rows:
        events = total(outcome.rows, [Part.BEFORE])
        before = [*outcome.value((Part.BEFORE,)), Column(events)]
        before += [] if outcome.kind == "mean" else [Column.of(f"{events} > 0")]
    return _useful(*(column.given(True) for column in (*before, *known) if column != ONE))


def _session_covariates(
    outcome: Outcome, known: tuple[Column, ...], trigger: Triggering
) -> tuple[Column, ...]:
    """X − Y, Model 6's covariates, and TR times what predicts the triggered sessions."""
    outside, size = outcome.value(complement("session"))
    rate = outcome.rate(touched_parts("session"), trigger)
    contribution = outside
    if outcome.kind == "mean":
        contribution = Column(share(total(outcome.top, complement("session")), total(outcome.bottom, LIVE)))
    scaled = [Column(f"{rate.sql} * {column.sql}") for column in (outside, *known)]
    columns = [contribution, rate, *_papers_covariates(outcome, trigger, "session"), size, *scaled]
    if not outcome.has_denominator:  # a total grows with the number of triggered sessions, not their share
        sessions = total(trigger.sessions, touched_parts("session"))
        typical = share(outside.sql, total(trigger.sessions, complement("session")))
        columns += [Column(sessions), Column(f"{sessions} * {typical}")]
    return tuple(column.given(True) for column in columns if column != ONE)


def _papers_covariates(outcome: Outcome, trigger: Triggering, scope: Scope) -> tuple[Column, ...]:
    """UnTrX, TR and I(TR = 1). UnTrX is 0 where TR is 1."""
    rate = outcome.rate(touched_parts(scope), trigger)
    outside, size = outcome.value(complement(scope))
    if not outcome.has_denominator:
        outside = Column(f"CASE WHEN {rate.sql} = 1 THEN 0 ELSE {outside.sql} END")
    denominator = (size,) if outcome.kind == "ratio" else ()
    return (outside, rate, Column.of(f"{rate.sql} = 1"), *denominator)


def triggered(outcome: Outcome, scope: Scope) -> Recipe:
    """The triggered part of triggered units."""
    top, size = (column.given(True) for column in outcome.value(touched_parts(scope)))
    return Recipe((top, size), counted=size if outcome.kind == "mean" else TRIGGERED)


def outside(outcome: Outcome, known: tuple[Column, ...], scope: Scope, weight: float) -> Recipe:
    """The metric on the complement, times the complement's `weight` in the whole."""
    recipe = plain(outcome, (TRIGGERED, *known), complement(scope))
    top, size = recipe.compared
    scaled = top if weight == 1 else Column(f"({number(weight)} * {top.sql})", presence=size)
    return replace(recipe, compared=(scaled, size), base=outcome.value(), form="rebased")


def outside_share(outcome: Outcome, scope: Scope) -> Pair:
    """Their totals' ratio is the complement's weight: 1 for a total, or its share of the denominator."""
    if not outcome.has_denominator:
        return ONE, ONE
    own, whole = total(outcome.bottom, complement(scope)), total(outcome.bottom, LIVE)
    return Column(share(own, whole) if outcome.kind == "mean" else own), outcome.value()[1]


def per_complier(outcome: Outcome, known: tuple[Column, ...]) -> Recipe:
    """The overall effect over treatment's trigger rate, for a trigger that control does not log."""
    top, size = outcome.value()
    return replace(plain(outcome, known), base=(top.given(True), size.given(True)), form="complier")


def diluted(outcome: Outcome, scope: Scope) -> Recipe | None:
    """Totals: the triggered effect × the triggered share. Means: Y = TR × TrX. A ratio has neither."""
    part, _ = outcome.touched(touched_parts(scope))
    if outcome.kind == "ratio":
        return None
    if outcome.kind != "mean":
        return Recipe((part, TRIGGERED), base=outcome.value(), counted=TRIGGERED, form="diluted")
    whole = plain(outcome)
    pair = part, whole.compared[1]
    return replace(
        whole,
        compared=pair,
        touched=outcome.touched(touched_parts(scope)),
        base=whole.compared,
        form="rebased",
    )


def model6(outcome: Outcome, trigger: Triggering, scope: Scope) -> Recipe:
    recipe = plain(outcome, _papers_covariates(outcome, trigger, scope))
    return replace(_as_in_paper(recipe), touched=outcome.touched(touched_parts(scope)))


def model7(outcome: Outcome, trigger: Triggering, scope: Scope) -> Recipe | None:
    recipe = diluted(outcome, scope) if outcome.kind == "mean" else None
    covariates = model6(outcome, trigger, scope).covariates
    return recipe and _as_in_paper(replace(recipe, covariates=covariates))


def _as_in_paper(recipe: Recipe) -> Recipe:
    """No covariate is dropped, and every unit has a value."""
    return replace(recipe, required=len(recipe.covariates), informative=recipe.counted, counted_only=True)


def leak(outcome: Outcome, known: tuple[Column, ...], scope: Scope) -> Recipe:
    """What must be equal between the arms if no effect leaves the triggered part."""
    if scope == "user":
        return plain(outcome, (TRIGGERED, *known), (Part.BEFORE,))
    # A leak would be in triggered units' later sessions. Over all units it is as diluted as the effect.
    pooled = replace(outcome, kind="ratio") if outcome.kind == "mean" else outcome
    top, size = pooled.value((Part.LATER,))
    pair = top.given(True), size.given(True)
    return _among_triggered(pair, outcome, known)


def denominator(outcome: Outcome, known: tuple[Column, ...], trigger: Triggering) -> Recipe:
    """The size of triggered units' denominators or, for a total, their number of sessions."""
    sizes = outcome.bottom if outcome.has_denominator else trigger.sessions
    return _among_triggered((Column(total(sizes, LIVE)).given(True), TRIGGERED), outcome, known)


def _among_triggered(pair: Pair, outcome: Outcome, known: tuple[Column, ...]) -> Recipe:
    covariates = (TRIGGERED, *_settled_at_trigger(outcome, known))
    return Recipe(pair, covariates, counted=TRIGGERED, informative=TRIGGERED, required=1, structural=1)


def rate(outcome: Outcome, known: tuple[Column, ...], trigger: Triggering, scope: Scope) -> Recipe:
    """TR of the units that trigger."""
    return _among_triggered((outcome.rate(touched_parts(scope), trigger), TRIGGERED), outcome, known)


def counted(headline: Recipe) -> Recipe:
    """The share of units that a mean counts, adjusted as the headline is."""
    pair, among = (headline.compared[1], ONE), TRIGGERED if headline.structural else ONE
    return replace(headline, compared=pair, touched=None, counted=ONE, informative=among)
