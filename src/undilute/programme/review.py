"""What many experiments add up to, once the luck of the winners is taken out."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from undilute.errors import UndiluteError
from undilute.records import Answer, Effect, LearnedPrior, Reviewed
from undilute.stats.distributions import normal_bound
from undilute.stats.shrinkage import Shrinkage

FEWEST = 20  # comparisons, to learn a prior from
_ALPHA = 0.05


class _Lift(NamedTuple):
    row: Reviewed
    error: float


def review(results: list[Answer]) -> Answer:
    kept, left_out = _sorted_out(results)
    answer, by_metric = Answer(kind="review"), dict[str, list[_Lift]]()
    for name, result in kept:
        decisions, shipped = {one.variant: one.decision for one in result.verdicts}, _shipped(result)
        for one in result.headlines:
            decision = decisions.get(one.variant)
            row = Reviewed(name, one.metric, one.variant, one.lift, None, decision, one.variant == shipped)
            answer.review.append(row)
            if error := _error(one, result.settings.get("alpha", _ALPHA)):
                by_metric.setdefault(one.metric, []).append(_Lift(row, error))
    answer.priors = [_learned(metric, lifts) for metric, lifts in by_metric.items()]
    decided = [result for _, result in kept if result.verdicts]
    wins = sum(_shipped(result) is not None for result in decided)
    answer.settings = {"alpha": _ALPHA, "experiments": len(kept), "decided": len(decided), "wins": wins}
    answer.settings |= {"win_rate": wins / len(decided) if decided else None, "left_out": dict(left_out)}
    answer.settings["lower_is_better"] = sorted(
        {*result.settings.get("lower_is_better", ()) for _, result in kept}
    )
    return answer


def _sorted_out(results: list[Answer]) -> tuple[list[tuple[str, Answer]], Counter[str]]:
    """Those that count, each with a name, and how many are left out for each reason."""
    left_out, kept, seen = Counter[str](), list[tuple[str, Answer]](), set[str]()
    latest = {_identity(one): one for one in sorted(results, key=_progress)}
    for place, result in enumerate(results, 1):
        if result.kind != "analysis":
            raise UndiluteError(
                f"Result {place} is a {result.kind}. A review takes the results of `analyze` and `run`."
            )
        same = repr((result.name, [(one.metric, one.variant, one.effect) for one in result.effects]))
        superseded = result.name and result.spec and latest[_identity(result)] is not result
        if reason := "repeated" if same in seen or superseded else _unfit(result):
            left_out[reason] += 1
        else:
            kept.append((result.name or f"experiment {place}", result))
            seen.add(same)
    return kept, left_out


def _identity(result: Answer) -> tuple[str | None, ...]:
    """A spec without a name takes its file's, and other folders may hold one just like it."""
    return (
        result.name,
        result.spec,
        *(path for path in result.inputs if Path(path).name == f"{result.name}.toml"),
    )


def _progress(result: Answer) -> tuple[bool, int, str]:
    """Among equals, the one that was given last is the latest."""
    through = result.progress and result.progress.through
    return not result.settings.get("before_end"), sum(result.units.values()), through or ""


def _unfit(result: Answer) -> str | None:
    decisions = {one.decision for one in result.verdicts}
    if "invalid" in decisions or result.is_invalid:
        return "invalid"
    stopped = "ship" in decisions or decisions == {"do_not_ship"}
    return (
        "unfinished"
        if not stopped and (result.settings.get("before_end") or "keep_running" in decisions)
        else None
    )


def _shipped(result: Answer) -> str | None:
    """Only one variant of an experiment can. Results that were saved without `best` take the largest gain."""
    winners = {one.variant for one in result.verdicts if one.decision == "ship"}
    gains = {one.variant: abs(one.effect or 0) for one in result.primary_headlines if one.variant in winners}
    return next(iter(result.best), max(gains, key=gains.__getitem__, default=None))


def _error(effect: Effect, alpha: float) -> float | None:
    """Of the lift. The effect's interval shows how many errors wide both are, which looks may have raised."""
    if effect.lift is None or effect.lift_ci is None:
        return None
    if effect.ci is None and effect.score:
        return abs(effect.lift / effect.score)
    width = (effect.ci[1] - effect.ci[0]) / effect.se if effect.ci and effect.se else 2 * normal_bound(alpha)
    return (effect.lift_ci[1] - effect.lift_ci[0]) / width if width else None


def _learned(metric: str, lifts: list[_Lift]) -> LearnedPrior:
    values, errors = np.array([(one.row.lift, one.error) for one in lifts]).T
    shipped = np.array([one.row.shipped for one in lifts])
    found = LearnedPrior(
        metric=metric,
        comparisons=len(lifts),
        shipped=int(shipped.sum()),
        naive_total=float(values[shipped].sum()),
    )
    if len(lifts) < FEWEST:
        found.unavailable = (
            f"There are too few comparisons to learn a prior: {len(lifts)}, and it takes {FEWEST}."
        )
        return found
    shrinkage = Shrinkage(values, errors)
    for one, expected in zip(lifts, shrinkage.expected.tolist(), strict=True):
        one.row.expected_lift = expected
    found.mean, found.scale, found.degrees = (
        shrinkage.prior.mean,
        shrinkage.prior.scale,
        shrinkage.prior.degrees,
    )
    found.total, found.total_ci = float(shrinkage.expected[shipped].sum()), shrinkage.total(shipped, _ALPHA)
    return found
