"""Rankers' causal effects and their differences, from each unit's scores.

Units are the independent observations.
"""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np

from undilute.analysis import beliefs, looks, pairs, verdicts
from undilute.analysis.looks import Look, Schedule
from undilute.columns import named
from undilute.comparison import looking
from undilute.comparison.reading import Request
from undilute.comparison.scores import CAUSAL, ESTIMANDS, Scores, mean_of
from undilute.engines.base import Engine
from undilute.estimation.fields import finite, interval
from undilute.methods.recipe import Recipe
from undilute.records import Answer, Effect, Ranker
from undilute.stats.estimator import Fit
from undilute.stats.inference import Welch
from undilute.stats.moments import BASE_DENOMINATOR, BASE_NUMERATOR, DENOMINATOR, NUMERATOR
from undilute.stats.sequential import Bound
from undilute.stats.tails.skew import Shape

_NO_OWN_EFFECT = "Items that are always shown have no control, so the design gives the difference only."


def compare(engine: Engine, request: Request) -> Answer:
    scores, bound = looking.read(engine, request)
    scored, names = scores.scored, scores.scored.rankers
    answer = Answer(
        kind="comparison", control=names[0], findings=scored.findings, progress=scored.ending.progress
    )
    answer.rankers = [_ranker(scores, arm, bound, answer.units) for arm in range(len(names))]
    sizes = {
        names[arm]: _compare(scores, arm, request, bound, answer.effects) for arm in range(1, len(names))
    }
    waiting = looks.waiting(scored.ending, Schedule.of(scored.ending, scored.first_served))
    look = Look(request.alpha, request.sequential, waiting=waiting, has_end=request.span.end is not None)
    sign, headlines = 1 if request.better == "higher" else -1, answer.headlines
    answer.settings = {
        "alpha": request.alpha,
        "primary": request.outcome,
        "designs": scored.designs,
        "lower_is_better": [request.outcome] if sign < 0 else [],
        "before_end": look.before_end,
        "sequential": request.sequential,
        "spends_alpha": request.sequential,
        "waiting": scored.ending.waiting,
    }
    verdicts.correct(answer.effects, request.outcome)
    answer.verdicts = verdicts.invalidated(names[1:], answer.findings) or [
        verdicts.verdict(one, sign, None if look.peeking else one.p_adjusted, look, sizes[one.variant], {})
        for one in headlines
    ]
    for one in headlines:
        beliefs.add_chances(one, sign, bound.at(one.variant_units or 0), None)
    answer.pairs = pairs.corrected([*_pairs(scores, bound)])
    answer.best = pairs.best(answer, sign)
    return answer


def _pairs(scores: Scores, bound: Bound) -> Iterator[tuple[str, Effect]]:
    """Two rankers' differences from control, on the units where both are known, differ by their own."""
    names = scores.scored.rankers
    for base, arm in combinations(range(1, len(names)), 2) if not scores.scored.plan.drafted else ():
        new, old = (scores.causal(scores.headline, "", str(one)) for one in (arm, base))
        both = (named(f"told{arm}") > 0) & (named(f"told{base}") > 0)
        recipe = mean_of(new - old, both)
        found = _numbers(scores.fits([recipe])[recipe], bound, scores.shape(new - old, both))
        yield (
            names[base],
            Effect(metric="", variant=names[arm], method=scores.headline, estimand=CAUSAL, **found),
        )


def _compare(scores: Scores, arm: int, request: Request, bound: Bound, effects: list[Effect]) -> str:
    """Add one ranker's rows, and say how large its effect is."""
    drafted, told = scores.scored.plan.drafted, named(f"told{arm}") > 0
    headline = scores.headline
    recipes = {method: scores.recipe(method, arm) for method in ESTIMANDS if not scores.unavailable(method)}
    per_unit = recipes[headline] if drafted else mean_of(scores.causal(headline, "whole_", str(arm)), told)
    fits, shape = scores.fits([*recipes.values(), per_unit]), scores.shape(named(f"ips{arm}"), told, arm)
    found = {
        method: _numbers(fits[recipe], bound, shape if ESTIMANDS[method] == CAUSAL else Shape())
        for method, recipe in recipes.items()
    }
    for method, estimand in ESTIMANDS.items():
        own = found.get(method, {"unavailable": scores.unavailable(method)})
        if estimand == CAUSAL and own.get("se") and found["ips"].get("se"):
            own["variance_reduction"] = 1 - (own["se"] / found["ips"]["se"]) ** 2
        about: dict[str, Any] = {
            "metric": request.outcome,
            "variant": scores.scored.rankers[arm],
            "method": method,
        }
        effects.append(Effect(**about, headline=method == headline, estimand=estimand, **own))
    # A lift over what control's list causes would pass for a lift in all of the outcome.
    size, form = _numbers(fits[per_unit], bound, shape), "{:+.1%}" if drafted else "{:+.3g}"
    between = f", between {form} and {form}".format(*size["ci"]) if size.get("ci") else ""
    return (f"preferred by a net {form} of units" if drafted else f"{form} caused per unit").format(
        size["effect"] or 0
    ) + between


def _numbers(fit: Fit, bound: Bound, shape: Shape) -> dict[str, Any]:
    units = int(fit.evidence.sum())
    test = Welch(fit, fit.ratio(NUMERATOR, 0))
    found: dict[str, Any] = {"control_units": units, "variant_units": units, "effect": finite(test.effect[0])}
    if found["effect"] is None:
        return found | {"unavailable": "No unit's draws allow this comparison."}
    if np.isnan(test.se[0]):
        return found | {
            "unavailable": "The scores do not vary, as when the lists are identical, so there is no test."
        }
    score, margins = shape.test(test, bound.at(units))
    ends = np.diagonal([test.welch_interval(margin)[0] for margin in margins])
    found |= {"se": float(test.se[0]), "ci": interval(ends), "tail_aware": bool(shape)}
    found |= {"p": bound.p(score, units), "score": score}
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


def _ranker(scores: Scores, arm: int, bound: Bound, units: dict[str, int]) -> Ranker:
    """A ranker's outcome when shown and, where the design has one, its own causal effect."""
    name, met, drafted = scores.scored.rankers[arm], named(f"met{arm}") > 0, scores.scored.plan.drafted
    shown = Recipe((named(f"shown_gain{arm}"), named(f"shown{arm}")), counted=met)
    value, has_value = named(f"own_ips{arm}"), named(f"doubt{arm}").equals(0) & met
    fits = scores.fits([shown] if drafted else [shown, mean_of(value, has_value)])
    found = (
        {} if drafted else _numbers(fits[mean_of(value, has_value)], bound, scores.shape(value, has_value))
    )
    units[name], when_shown = (
        int(fits[shown].evidence.sum()),
        finite(fits[shown].ratio(NUMERATOR, 0).value[0]),
    )
    unavailable = _NO_OWN_EFFECT if found.get("effect") is None else None
    return Ranker(
        name, found.get("control_units", 0), found.get("effect"), found.get("ci"), when_shown, unavailable
    )
