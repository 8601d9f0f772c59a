"""Judge each method on the user's own units: its errors in A/A tests, and its power against a lift."""

import math
from dataclasses import replace

import numpy as np

from undilute import progress
from undilute.analysis.plan import plan_analysis
from undilute.columns import Column
from undilute.engines.base import Engine
from undilute.estimation.effects import infinite
from undilute.estimation.summary import Summary, summarise
from undilute.lab import power
from undilute.lab.lifts import Lifted, NoSuchLift, lifted
from undilute.lab.rehearsal import rehearse
from undilute.lab.splits import Drawn, Splits, Trial, buckets
from undilute.methods.metric import MetricPlan
from undilute.methods.registry import ADJUSTED, RAW, Method, headline_of, recipe_of, rows_of
from undilute.records import Answer, Calibration
from undilute.sources.variants import planned_pair
from undilute.spec.models import Experiment
from undilute.stats.distributions import normal_bound
from undilute.stats.moments import Array, divide
from undilute.stats.sequential import Anytime, Bound
from undilute.units.table import UnitTable

_POWER = 0.8
_TRIED = (1, 1 / 2, 4, 1 / 8, 32)  # times the smallest detectable lift
Runs = dict[str, Array]  # what each split found


def calibrate(
    engine: Engine, experiment: Experiment, splits: int, share: float | None, lift: float | None, seed: int
) -> Answer:
    plans, analysis = plan_analysis(engine, experiment, compared=False), experiment.analysis
    answer = Answer(kind="calibration", name=experiment.name, coverage=plans.coverage)
    # Spent α is held over all the looks together, so one look's test is what there is to judge.
    anytime = analysis.sequential and not experiment.spends_alpha and analysis.planned_units
    bound = Anytime(analysis.alpha, anytime) if anytime else Bound(analysis.alpha)
    for plan in plans.ready:
        rehearsal, sizes = rehearse(plan), _sizes(plan.units.table, experiment, share)
        answer.findings += [one for one in rehearsal.findings if one not in answer.findings]
        trial = Trial(splits, sizes, seed, bound.at(sizes.sum()))
        for metric in rehearsal.metrics:
            answer.calibration += _metric(rehearsal.table, metric, trial, lift)
    for name, reason in plans.waiting.items():
        answer.calibration.append(
            Calibration(metric=name, method=ADJUSTED.name, headline=True, unavailable=reason)
        )
    answer.calibration.sort(key=lambda row: list(experiment.metrics).index(row.metric))
    sizes = _sizes(plans.ready[0].units.table, experiment, share)
    answer.units = {"in each split": round(sizes.sum())}
    share = round(sizes[:, 1].sum() / sizes.sum(), 12)
    answer.settings = {"alpha": analysis.alpha, "splits": splits, "share": share, "seed": seed}
    return answer


def _sizes(table: UnitTable, experiment: Experiment, share: float | None) -> Array:
    """As many units as control and the smallest variant have, split as each phase plans."""
    both, pair = table.sizes[:, 0], planned_pair(experiment)
    if len(table.units) > 1:
        both = both + table.sizes[:, 1 + table.units[1:].argmin()]
    if share:
        return np.outer(both, [1 - share, share])
    return np.asarray(divide(pair, pair.sum(1, keepdims=True)) * both[:, None])


def _metric(table: UnitTable, metric: MetricPlan, trial: Trial, lift: float | None) -> list[Calibration]:
    planned, headline = rows_of(metric), headline_of(metric)
    rows = {
        row.method: Calibration(
            metric=metric.name, method=row.method.name, headline=row.headline, unavailable=row.unavailable
        )
        for row in planned
    }
    recipes = {row.method: row.recipe for row in planned if row.recipe}
    summaries = dict(
        zip(recipes, map(summarise(table, [*recipes.values()]).__getitem__, recipes.values()), strict=True)
    )
    if not summaries[ADJUSTED].finite:
        return [replace(row, unavailable=infinite(metric)) for row in rows.values()]
    bucket, sign = (
        buckets([*summaries.values()], trial),
        metric.spec.sign if lift is None else math.copysign(1, lift),
    )
    null = _run(f"A/A tests of {metric.name}", summaries, metric, bucket, trial, lifted=False)
    guesses = {}
    for method, summary in summaries.items():
        _error_rates(rows[method], null[method], metric.spec.sign, trial.bound)
        progress.step(f"Finding the smallest lift of {metric.name} that {method.name} detects")
        # A row for the triggered part has its noise on that part's scale, and a lift is overall.
        noise = _relative_noise(null[method if method.same_question or not method.assumes else ADJUSTED])
        guesses[method] = sign * min(
            (trial.bound + normal_bound(2 * (1 - _POWER))) * noise, power.largest_lift(sign)
        )
        rows[method].detectable_lift = power.detectable(
            method, metric, summary, bucket, trial, guesses[method], _POWER
        )
    try:
        usual = sign * (rows[headline].detectable_lift or abs(guesses[headline]))
        treated = _injected(table, metric, [lift] if lift else [usual * one for one in _TRIED], trial.seed)
    except NoSuchLift as reason:
        return [replace(row, unavailable=row.unavailable or str(reason)) for row in rows.values()]
    moved = _run(f"Lifts of {metric.name}", summaries, treated.metric, bucket, trial, lifted=True)
    for method in summaries:
        _sensitivity(
            rows[method], treated.lift, trial.bound, null[method], moved[method], (null[RAW], moved[RAW])
        )
    return list(rows.values())


def _injected(table: UnitTable, metric: MetricPlan, lifts: list[float], seed: int) -> Lifted:
    """The first of these lifts that the values have room for."""
    reasons = []
    for lift in filter(None, lifts):
        try:
            if (treated := lifted(table, metric, lift, seed)).lift:
                return treated
            reasons.append("This lift is too small to flip even one value.")
        except NoSuchLift as reason:
            reasons.append(str(reason))
    raise NoSuchLift(reasons[0] if reasons else "The metric is 0 or does not vary.")


def _run(
    doing: str,
    summaries: dict[Method, Summary],
    treated: MetricPlan,
    bucket: Column,
    trial: Trial,
    *,
    lifted: bool,
) -> dict[Method, Runs]:
    splits = Splits({summary: recipe_of(method, treated) for method, summary in summaries.items()}, bucket)
    found: dict[Summary, list[Runs]] = {summary: [] for summary in splits.slots}
    for drawn in splits.run(trial):
        for runs, one in zip(found.values(), drawn, strict=True):
            runs.append(_observed(one, trial.bound, lifted))
        progress.step(f"{doing}: {sum(len(run['effect']) for run in runs):,} of {trial.splits:,} splits")
    return {
        method: {name: np.concatenate([run[name] for run in found[summary]]) for name in found[summary][0]}
        for method, summary in summaries.items()
    }


def _observed(batch: Drawn, bound: float, lifted: bool) -> Runs:
    estimate = batch.estimate
    found = {"truth": batch.truth, "miss": estimate.misses(batch.truth, bound)} if lifted else {}
    found |= {"effect": estimate.effect, "base": estimate.comparison.base.value}
    return found | {"score": estimate.score(), "welch": estimate.welch_score()}


def _rate(happened: Array) -> tuple[float, float]:
    rate = float(happened.mean())
    return rate, math.sqrt(rate * (1 - rate) / len(happened))


def _noise(null: Runs) -> float:
    effects = null["effect"][np.isfinite(null["effect"])]
    return float(effects.std()) if len(effects) else 0.0


def _mean(values: Array) -> float:
    return float(values[np.isfinite(values)].mean()) if np.isfinite(values).any() else 0.0


def _relative_noise(null: Runs) -> float:
    return _noise(null) / (_mean(null["base"]) or math.inf)


def _error_rates(row: Calibration, null: Runs, sign: int, bound: float) -> None:
    row.false_wins, row.false_wins_error = _rate(sign * null["score"] > bound)
    row.false_losses, row.false_losses_error = _rate(sign * null["score"] < -bound)
    row.welch_false_wins, row.welch_false_losses = (
        _rate(side * sign * null["welch"] > bound)[0] for side in (1, -1)
    )
    row.spread = _noise(null)
    if len(scores := null["score"][np.isfinite(null["score"])]):
        row.score_quantiles = np.quantile(scores, (np.arange(200) + 0.5) / 200).round(3).tolist()


def _sensitivity(
    row: Calibration, lift: float, bound: float, null: Runs, moved: Runs, raw: tuple[Runs, Runs]
) -> None:
    """Signal is the method's estimand. Noise is its A/A spread, since a fitted error flatters an overfit."""
    row.lift = lift
    tested = moved["miss"][np.isfinite(moved["miss"])]
    if not len(tested):
        row.unavailable = "No split has the units or the variation for a test."
        return
    row.coverage, row.coverage_error = _rate(tested == 0)
    row.too_low, row.too_high = _rate(tested < 0)[0], _rate(tested > 0)[0]
    row.power, row.power_error = _rate(np.sign(lift) * moved["score"] > bound)
    own, plain = _signal_to_noise(null, moved), _signal_to_noise(*raw)
    if own and plain:
        squares, raw_squares = (np.nan_to_num(runs["effect"] / _noise(runs)) ** 2 for runs in (null, raw[0]))
        root = math.sqrt(len(squares))
        row.detectable_lift_error = (
            row.detectable_lift and row.detectable_lift * float(squares.std()) / 2 / root
        )
        row.traffic_multiple = (own / plain) ** 2
        row.traffic_multiple_error = row.traffic_multiple * float((squares - raw_squares).std()) / root


def _signal_to_noise(null: Runs, moved: Runs) -> float:
    """Each on the scale of its own control, since a lift shifts `typical`'s weights and so its scale."""
    noise = _relative_noise(null)
    return (
        abs(_mean(moved["truth"])) / _mean(moved["base"]) / noise if noise and _mean(moved["base"]) else 0.0
    )
