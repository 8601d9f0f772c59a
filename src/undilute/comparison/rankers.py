"""Rankers' causal effects and their differences, from each unit's scores.

Units are the independent observations.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from undilute.analysis import verdicts
from undilute.analysis.verdicts import Look
from undilute.columns import ONE, ZERO, Column, named, where
from undilute.comparison.reading import Request, Scored, score
from undilute.engines.base import Engine
from undilute.estimation.fields import finite, interval
from undilute.estimation.sums import Slots
from undilute.methods.recipe import Recipe
from undilute.records import Answer, Effect, Ranker
from undilute.stats.estimator import Fit, Fitting
from undilute.stats.inference import Welch
from undilute.stats.moments import BASE_DENOMINATOR, BASE_NUMERATOR, DENOMINATOR, NUMERATOR
from undilute.stats.tails import skew
from undilute.stats.tails.skew import Shape
from undilute.units.layout import Layout
from undilute.units.sql.table import SqlRows
from undilute.units.table import Rows

_CAUSAL = "difference in the outcome that recommending causes, per unit and item served"
ESTIMANDS = {
    "ips": _CAUSAL,
    "rct": "difference in shown minus unshown outcomes; biased unless the design is epi",
    "doubly_robust": _CAUSAL,
    "preference": "share of units that prefer this ranker's items minus control's; not a causal effect",
}
_NO_OWN_EFFECT = "Items that are always shown have no control, so the design gives the difference only."


@dataclass(frozen=True)
class Scores:
    """Each unit's scores, and each method as a choice of them. A ranker's columns end in its number."""

    scored: Scored
    table: Rows

    @classmethod
    def read(cls, engine: Engine, request: Request) -> Scores:
        scored = score(engine, request)
        return cls(scored, SqlRows(engine, scored.plan.scores))

    def unavailable(self, method: str) -> str | None:
        if self.scored.plan.drafted and method != "preference":
            return "Team draft shows the top items for certain, so it cannot tell what recommending causes."
        if method == "doubly_robust" and not self.scored.plan.predicted:
            return "This row needs `prediction`, a log column that predicts the outcome before the draw."
        return None

    def recipe(self, method: str, arm: int) -> Recipe:
        rival, met = self.scored.plan.rival(arm), named(f"met{arm}") > 0
        if method == "preference":
            # Credits are sums, so a tie may differ in its last digits.
            new, old = named(f"credit{arm}"), named(f"credit{rival}")
            wins, losses = new - old > abs(new) * 1e-9, old - new > abs(new) * 1e-9
            return _mean(wins - losses, met, losses, ONE)
        if method == "rct":
            (new, has_new), (old, has_old) = _shown_less_unshown(str(arm)), _shown_less_unshown(rival)
            same = named(f"differs{arm}").equals(0) & met
            return _mean(where(same, 0, new - old), same | (has_new & has_old), old, has_old)
        own = self.causal(method, "own_", rival)
        return _mean(
            self.causal(method, "", str(arm)), named(f"told{arm}") > 0, own, named(f"doubt{rival}").equals(0)
        )

    def causal(self, method: str, scale: str, ranker: str) -> Column:
        """The score less β times the prediction's own score, which has mean 0.

        β is fitted on every other unit, from Σ score·guess and Σ guess², so the result is exactly unbiased.
        The unit's own spread, its guess² averaged over draws, shrinks β where its prediction is an outlier.
        """
        ips, guess, spread = (named(f"{scale}{name}{ranker}") for name in ("ips", "guess", "spread"))
        if method == "ips":
            return ips
        [[cross, squares]] = self.table.totals([ips * guess, guess * guess]).values
        if finite(cross + squares) is None:  # a prediction that is infinite is no use, and must not hurt
            return ips
        others = spread - guess * guess + squares
        return ips + where(others > 0, (ips * guess - cross) / others) * guess

    def shape(self, value: Column, counted: Column, arm: int | None = None) -> Shape:
        """Of the mean of an `ips` score. `arm` names it if it is a difference from control."""
        if self.scored.plan.drafted:
            return Shape()
        null = [named(f"null_square{arm}"), named(f"null_cube{arm}")] if arm else [ZERO, ZERO]
        terms = [ONE, value, abs(value), value * value, value * value * abs(value), *null]
        [[units, *sums]] = self.table.totals([where(counted, term) for term in terms]).values.tolist()
        return Shape(
            skew.skewness(*sums[4:]), skew.growth(units, *sums[:4]) * (2 if self.scored.amounts else 1)
        )

    def fits(self, recipes: list[Recipe]) -> dict[Recipe, Fit]:
        layout = Layout()
        slots = {one: Slots.of(one, layout) for one in recipes}
        sums = self.table.moments(layout, (), "sums of scores").values
        return {
            one: Fit(Fitting(), own.pool(sums, np.ones((1, 1)), np.zeros(1, int), (1, 1)))
            for one, own in slots.items()
        }


def _mean(value: Column, counted: Column, base: Column = ZERO, has_base: Column = ZERO) -> Recipe:
    """The mean of a score over the units that are counted, and control's own value where it can be had."""
    return Recipe(
        (where(counted, value), counted),
        base=(where(counted & has_base, base), counted & has_base),
        counted=counted,
    )


def _shown_less_unshown(ranker: str) -> tuple[Column, Column]:
    """The mean outcome of a ranker's shown items minus its unshown ones', and whether it has both."""
    size, listed, shown, gain, shown_gain = (
        named(f"{name}{ranker}") for name in ("size", "listed", "shown", "gain", "shown_gain")
    )
    return size * (shown_gain / shown - (gain - shown_gain) / (listed - shown)), (shown > 0) & (
        listed > shown
    )


def compare(engine: Engine, request: Request) -> Answer:
    scores = Scores.read(engine, request)
    scored, names = scores.scored, scores.scored.rankers
    answer = Answer(
        kind="comparison", control=names[0], findings=scored.findings, progress=scored.ending.progress
    )
    answer.rankers = [_ranker(scores, arm, request.alpha, answer.units) for arm in range(len(names))]
    sizes = {names[arm]: _compare(scores, arm, request, answer.effects) for arm in range(1, len(names))}
    look = Look(request.alpha, waiting=scored.ending.waiting, has_end=request.span.end is not None)
    sign = 1 if request.better == "higher" else -1
    answer.settings = {"alpha": request.alpha, "primary": request.outcome, "designs": scored.designs}
    answer.settings |= {
        "lower_is_better": [request.outcome] if sign < 0 else [],
        "before_end": look.before_end,
    }
    verdicts.correct(answer.effects, request.outcome)
    answer.verdicts = verdicts.invalidated(names[1:], answer.findings) or [
        verdicts.verdict(
            one, sign, None if look.peeking else one.p_adjusted, look, {}, size=sizes[one.variant]
        )
        for one in answer.effects
        if one.headline
    ]
    return answer


def _compare(scores: Scores, arm: int, request: Request, effects: list[Effect]) -> str:
    """Add one ranker's rows, and say how large its effect is."""
    drafted, told = scores.scored.plan.drafted, named(f"told{arm}") > 0
    headline = "preference" if drafted else "doubly_robust" if request.prediction else "ips"
    recipes = {method: scores.recipe(method, arm) for method in ESTIMANDS if not scores.unavailable(method)}
    per_unit = recipes[headline] if drafted else _mean(scores.causal(headline, "whole_", str(arm)), told)
    fits, shape = scores.fits([*recipes.values(), per_unit]), scores.shape(named(f"ips{arm}"), told, arm)
    found = {
        method: _numbers(fits[recipe], request.alpha, shape if ESTIMANDS[method] == _CAUSAL else Shape())
        for method, recipe in recipes.items()
    }
    for method, estimand in ESTIMANDS.items():
        own = found.get(method, {"unavailable": scores.unavailable(method)})
        if estimand == _CAUSAL and own.get("se") and found["ips"].get("se"):
            own["variance_reduction"] = 1 - (own["se"] / found["ips"]["se"]) ** 2
        about: dict[str, Any] = {
            "metric": request.outcome,
            "variant": scores.scored.rankers[arm],
            "method": method,
        }
        effects.append(Effect(**about, headline=method == headline, estimand=estimand, **own))
    # A lift over what control's list causes would pass for a lift in all of the outcome.
    size, form = _numbers(fits[per_unit], request.alpha, shape), "{:+.1%}" if drafted else "{:+.3g}"
    between = f", between {form} and {form}".format(*size["ci"]) if size.get("ci") else ""
    return (f"preferred by a net {form} of units" if drafted else f"{form} caused per unit").format(
        size["effect"] or 0
    ) + between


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


def _ranker(scores: Scores, arm: int, alpha: float, units: dict[str, int]) -> Ranker:
    """A ranker's outcome when shown and, where the design has one, its own causal effect."""
    name, met, drafted = scores.scored.rankers[arm], named(f"met{arm}") > 0, scores.scored.plan.drafted
    shown = Recipe((named(f"shown_gain{arm}"), named(f"shown{arm}")), counted=met)
    value, has_value = named(f"own_ips{arm}"), named(f"doubt{arm}").equals(0) & met
    fits = scores.fits([shown] if drafted else [shown, _mean(value, has_value)])
    found = {} if drafted else _numbers(fits[_mean(value, has_value)], alpha, scores.shape(value, has_value))
    units[name], when_shown = (
        int(fits[shown].evidence.sum()),
        finite(fits[shown].ratio(NUMERATOR, 0).value[0]),
    )
    unavailable = _NO_OWN_EFFECT if found.get("effect") is None else None
    return Ranker(
        name, found.get("control_units", 0), found.get("effect"), found.get("ci"), when_shown, unavailable
    )
