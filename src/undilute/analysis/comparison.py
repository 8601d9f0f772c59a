"""Rankers' causal effects and their differences, from each unit's scores.

Units are the independent observations.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from undilute.analysis import verdicts
from undilute.analysis.cells import ARM, Cells, Slots, pool
from undilute.analysis.interleaved import Scored, score
from undilute.analysis.numbers import finite, interval
from undilute.analysis.verdicts import Look
from undilute.engines.base import Engine
from undilute.records import Answer, Effect, Ranker
from undilute.spec.models import Source
from undilute.sql import interleaved
from undilute.sql.assigned import Period
from undilute.sql.interleaved import SCORES
from undilute.sql.outcome import Column
from undilute.sql.recipes import Recipe
from undilute.sql.summaries import Layout
from undilute.sql.table import flag, number, when
from undilute.stats import skew
from undilute.stats.estimator import Design, Fit
from undilute.stats.inference import Welch
from undilute.stats.moments import BASE_DENOMINATOR, BASE_NUMERATOR, DENOMINATOR, NUMERATOR
from undilute.stats.skew import Shape

_CAUSAL = "difference in the outcome that recommending causes, per unit and item served"
ESTIMANDS = {
    "ips": _CAUSAL,
    "rct": "difference in shown minus unshown outcomes; biased unless the design is epi",
    "doubly_robust": _CAUSAL,
    "preference": "share of units that prefer this ranker's items minus control's; not a causal effect",
}
_NO_OWN_EFFECT = "Items that are always shown have no control, so the design gives the difference only."


@dataclass(frozen=True)
class Question:
    outcome: str
    control: str | None
    prediction: str | None
    better: str
    alpha: float
    names: dict[str, str]  # what the outcomes call `unit`, `item` and perhaps `time`
    period: Period


def compare(engine: Engine, log: Source, outcomes: Source, question: Question) -> Answer:
    scored = score(
        engine,
        log,
        outcomes,
        question.outcome,
        question.control,
        question.prediction,
        question.names,
        question.period,
    )
    arms = range(1, len(scored.rankers))
    asked = {(method, arm): recipe(engine, scored, method, arm) for arm in arms for method in ESTIMANDS}
    own = [_own_recipes(arm, drafted=scored.plan.drafted) for arm in range(len(scored.rankers))]
    wanted = [one for one in asked.values() if isinstance(one, Recipe)]
    headline = "preference" if scored.plan.drafted else "doubly_robust" if question.prediction else "ips"
    per_unit = {} if scored.plan.drafted else {arm: _per_unit(engine, headline, arm) for arm in arms}
    fits = _fits(engine, [*wanted, *per_unit.values(), *(one for recipes in own for one in recipes)])
    answer = Answer(kind="comparison", control=scored.rankers[0], findings=scored.findings)
    shapes = {arm: _shape(engine, scored, f"ips{arm}", f"told{arm} > 0", arm) for arm in arms}
    for (method, arm), found in asked.items():
        if isinstance(found, str):
            fields: dict[str, Any] = {"unavailable": found}
        else:
            causal = ESTIMANDS[method] == _CAUSAL
            fields = _numbers(fits[found], question.alpha, shapes[arm] if causal else Shape())
        about: dict[str, Any] = {"metric": question.outcome, "variant": scored.rankers[arm], "method": method}
        answer.effects.append(
            Effect(**about, headline=method == headline, estimand=ESTIMANDS[method], **fields)
        )
    for arm, (name, recipes) in enumerate(zip(scored.rankers, own, strict=True)):
        shape = _shape(engine, scored, f"own_ips{arm}", _has_own_effect(arm))
        answer.rankers.append(_ranker(name, question.alpha, shape, *(fits[one] for one in recipes)))
        answer.units[name] = int(fits[recipes[0]].evidence.sum())
    answer.settings = {"alpha": question.alpha, "primary": question.outcome, "designs": scored.designs}
    answer.settings["lower_is_better"] = [question.outcome] * (question.better == "lower")
    answer.settings["before_end"], answer.progress = scored.ending.waiting is not None, scored.ending.progress
    sizes = {
        scored.rankers[arm]: _caused(_numbers(fits[one], question.alpha, shapes[arm]))
        for arm, one in per_unit.items()
    }
    _conclude(answer, question, scored, sizes)
    return answer


def _per_unit(engine: Engine, method: str, arm: int) -> Recipe:
    column = f"whole_{{}}{arm}"
    score = _robust(engine, column) if method == "doubly_robust" else column.format("ips")
    return _mean(score, f"told{arm} > 0")


def _caused(found: dict[str, Any]) -> str:
    """A lift over what control's list causes would pass for a lift in all of the outcome."""
    between = ", between {:+.3g} and {:+.3g}".format(*found["ci"]) if found.get("ci") else ""
    return f"{found['effect'] or 0:+.3g} caused per unit{between}"


def _preferred(effect: Effect) -> str:
    between = ", between {:+.1%} and {:+.1%}".format(*effect.ci) if effect.ci else ""
    return f"preferred by a net {effect.effect or 0:+.1%} of units{between}"


def _conclude(answer: Answer, question: Question, scored: Scored, sizes: dict[str, str]) -> None:
    plain = {effect.variant: effect.se for effect in answer.effects if effect.method == "ips"}
    for effect in answer.effects:
        if effect.estimand == _CAUSAL and effect.se and (se := plain[effect.variant]):
            effect.variance_reduction = 1 - (effect.se / se) ** 2
    verdicts.correct(answer.effects, question.outcome)
    sign = 1 if question.better == "higher" else -1
    look = Look(question.alpha, waiting=scored.ending.waiting, has_end=question.period.end is not None)
    answer.verdicts = verdicts.invalidated(scored.rankers[1:], answer.findings) or [
        verdicts.verdict(
            effect,
            sign,
            None if look.peeking else effect.p_adjusted,
            look,
            {},
            size=sizes.get(effect.variant) or _preferred(effect),
        )
        for effect in answer.effects
        if effect.headline
    ]


def _mean(value: str, counted: str, base: str = "0", base_counted: str = "FALSE") -> Recipe:
    """The mean of a score over the units that are counted, and control's own value where it can be had."""
    size, base_size = Column.of(counted), Column.of(f"{counted} AND {base_counted}")
    pair = Column(when(counted, value, "0")), size
    return Recipe(
        pair, base=(Column(when(f"{counted} AND {base_counted}", base, "0")), base_size), counted=size
    )


def recipe(engine: Engine, scored: Scored, method: str, arm: int) -> Recipe | str:
    """A method's columns, or why it has none."""
    rival, met = scored.plan.rival(arm), f"met{arm} > 0"
    if method == "preference":
        # Credits are sums, so a tie may differ in its last digits.
        gap, slack = f"(credit{arm} - credit{rival})", f"1e-9 * ABS(credit{arm})"
        wins, losses = flag(f"{gap} > {slack}"), flag(f"{gap} < -{slack}")
        return _mean(f"{wins} - {losses}", met, losses, "TRUE")
    if scored.plan.drafted:
        return "Team draft shows the top items for certain, so it cannot tell what recommending causes."
    if method == "rct":
        (new, has_new), (old, has_old) = interleaved.rct(arm), interleaved.rct(rival)
        same = f"differs{arm} = 0 AND {met}"
        return _mean(when(same, "0", f"{new} - {old}"), f"({same} OR {has_new} AND {has_old})", old, has_old)
    if method == "doubly_robust" and not scored.plan.predicted:
        return "This row needs `prediction`, a log column that predicts the outcome before the draw."
    difference, own = (f"{name}{{}}{ranker}" for name, ranker in (("", arm), ("own_", rival)))
    scores = [
        _robust(engine, column) if method == "doubly_robust" else column.format("ips")
        for column in (difference, own)
    ]
    return _mean(scores[0], f"told{arm} > 0", scores[1], f"doubt{rival} = 0")


def _robust(engine: Engine, column: str) -> str:
    ips, guess = column.format("ips"), column.format("guess")
    [sums] = engine.fetch(f"SELECT SUM({ips} * {guess}), SUM({guess} * {guess}) FROM {SCORES}")
    if finite(sums[0] + sums[1]) is None:  # a prediction that is infinite is no use, and must not hurt
        return ips
    return interleaved.doubly_robust(ips, guess, column.format("spread"), number(sums[0]), number(sums[1]))


def _own_recipes(arm: int, *, drafted: bool) -> list[Recipe]:
    """A ranker's outcome when shown and, where the design has one, its own causal effect."""
    shown = Recipe((Column(f"shown_gain{arm}"), Column(f"shown{arm}")), counted=Column.of(f"met{arm} > 0"))
    return [shown] if drafted else [shown, _mean(f"own_ips{arm}", _has_own_effect(arm))]


def _has_own_effect(arm: int) -> str:
    return f"doubt{arm} = 0 AND met{arm} > 0"


def _fits(engine: Engine, recipes: list[Recipe]) -> dict[Recipe, Fit]:
    layout = Layout()
    slots = {one: Slots.of(one, layout) for one in recipes}
    cells = Cells.fetch(engine, layout, SCORES, ("0", "0"), "sums of scores")
    return {
        one: Fit(pool(cells, own, np.ones((1, 1)), cells.keys[:, ARM], (1, 1)), Design())
        for one, own in slots.items()
    }


def _shape(engine: Engine, scored: Scored, score: str, counted: str, arm: int | None = None) -> Shape:
    """Of the mean of an `ips` score. `arm` names it if it is a difference from control."""
    if scored.plan.drafted:
        return Shape()
    size = f"ABS({score})"
    terms = [score, size, f"{size} * {size}", f"{size} * {size} * {size}"]
    terms += [f"null_square{arm}", f"null_cube{arm}"] if arm else ["0", "0"]
    listed = ", ".join(f"COALESCE(SUM({term}), 0)" for term in terms)
    [(units, *found)] = engine.fetch(f"SELECT COUNT(*), {listed} FROM {SCORES} WHERE {counted}")
    sums = [float(one) for one in found]
    return Shape(skew.skewness(*sums[4:]), skew.growth(units, *sums[:4]) * (2 if scored.amounts else 1))


def _numbers(fit: Fit, alpha: float, shape: Shape) -> dict[str, Any]:
    units = int(fit.evidence.sum())
    test = Welch(fit, fit.ratio(NUMERATOR, 0))
    found: dict[str, Any] = {"control_units": units, "variant_units": units, "effect": finite(test.effect[0])}
    if found["effect"] is None:
        return found | {"unavailable": "No unit's draws allow this comparison."}
    if np.isnan(test.se[0]):
        return found | {
            "unavailable": "The scores do not vary, as when the lists are identical, so there is no test."
        }
    p, margins = shape.test(test, alpha)
    ends = np.diagonal([test.welch_interval(margin)[0] for margin in margins])
    found |= {"se": float(test.se[0]), "ci": interval(ends), "p": p, "tail_aware": bool(shape)}
    totals = fit.moments.total[0, 0, 0]
    if totals[BASE_DENOMINATOR] < totals[DENOMINATOR]:
        return found | {"unavailable": f"{_NO_OWN_EFFECT} There is no lift."}
    control = fit.ratio(BASE_NUMERATOR, 0)
    found |= {
        "control_value": float(control.value[0]),
        "variant_value": float(control.value[0] + test.effect[0]),
    }
    found["lift_ci"] = interval(np.diagonal([test.fieller(abs(control), margin)[0] for margin in margins]))
    found["lift"] = found["effect"] / abs(found["control_value"]) if found["lift_ci"] else None
    return found | {
        "unavailable": None if found["lift_ci"] else "Control's own effect may be 0, so there is no lift."
    }


def _ranker(name: str, alpha: float, shape: Shape, shown: Fit, own: Fit | None = None) -> Ranker:
    found = _numbers(own, alpha, shape) if own else {}
    return Ranker(
        name,
        found.get("control_units", 0),
        found.get("effect"),
        found.get("ci"),
        finite(shown.ratio(NUMERATOR, 0).value[0]),
        _NO_OWN_EFFECT if found.get("effect") is None else None,
    )
