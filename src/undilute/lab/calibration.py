"""Judge each method on the user's own units: its errors in A/A tests, and its power against a lift."""

import math
from dataclasses import dataclass, replace

import numpy as np

from undilute import progress
from undilute.analysis import audits, effects, triggers
from undilute.analysis.methods import TriggerUse, headline_of, method, methods_of
from undilute.analysis.metrics import Setup, set_up
from undilute.analysis.prepared import Prepared, prepare
from undilute.analysis.stratify import with_platform_weights
from undilute.analysis.summary import Summariser, Summary
from undilute.analysis.variants import planned_pair
from undilute.engines.base import Engine
from undilute.lab import lifts, power
from undilute.lab.splits import Batch, Pair, Splits, define_buckets
from undilute.records import CHECK_ALPHA, Answer, Calibration, Finding
from undilute.spec.models import Experiment
from undilute.sql.outcome import Outcome
from undilute.sql.units import UNITS
from undilute.stats.distributions import normal_bound
from undilute.stats.inference import Estimate
from undilute.stats.moments import Array, divide
from undilute.stats.sequential import Bound

_POWER = 0.8
_POWER_SCORE = normal_bound(2 * (1 - _POWER))


@dataclass(frozen=True)
class Trial:
    splits: int
    sizes: Array  # of control and treatment, in each phase
    seed: int
    bound: float  # the normal score that is significant


def calibrate(
    engine: Engine, experiment: Experiment, splits: int, share: float | None, lift: float | None, seed: int
) -> Answer:
    experiment = with_platform_weights(engine, experiment)
    prepared, analysis = prepare(engine, experiment, compared=False), experiment.analysis
    answer = Answer(kind="calibration", name=experiment.name, findings=audits.audit(prepared))
    sizes = _sizes(prepared, share)
    units = round(sizes.sum())
    answer.findings += remove_real_effects(prepared)
    bound = Bound(analysis.alpha, analysis.planned_units if analysis.sequential else None)
    trial = Trial(splits, sizes, seed, float(bound.score(np.array([units]))[0]))
    summariser = Summariser(prepared)
    for setup in set_up(prepared):
        answer.calibration += _metric(summariser, setup, trial, lift)
    answer.units = {"in each split": int(units)}
    answer.settings = {
        "alpha": analysis.alpha,
        "splits": splits,
        "share": round(sizes[:, 1].sum() / sizes.sum(), 12),
        "seed": seed,
    }
    return answer


def _sizes(prepared: Prepared, share: float | None) -> Array:
    """As many units as control and the smallest variant have, split as each phase plans."""
    units, pair = prepared.by_phase, planned_pair(prepared.experiment)
    both = units[:, 0]
    if len(prepared.units) > 1:
        both = both + units[:, 1 + prepared.units[1:].argmin()]
    if share:
        return np.outer(both, [1 - share, share])
    return np.asarray(divide(pair, pair.sum(1, keepdims=True)) * (both * pair.all(1))[:, None])


def trigger_use(prepared: Prepared) -> TriggerUse:
    """A random split breaks none of a trigger's assumptions, so only one that never fires is refused."""
    columns = prepared.plan.triggering
    fires = columns and prepared.engine.fetch(f"SELECT 1 FROM {UNITS} WHERE triggered = 1 LIMIT 1")
    return TriggerUse(columns, prepared.plan.scope) if fires else TriggerUse()


def remove_real_effects(prepared: Prepared) -> list[Finding]:
    """Pool the arms as one. If they differ, a real effect would pass for noise, so keep control alone."""
    moved, findings = [], _drop_failed_triggers(prepared)
    if len(prepared.units) > 1:
        use = trigger_use(prepared)
        asked = [
            method(name, setup, use, "pooled") for setup in set_up(prepared) for name in ("raw", "adjusted")
        ]
        fits = [summary.fit for summary in Summariser(prepared).summarise(asked)]
        moved = [Estimate(fit, arm).score()[0] for fit in fits for arm in range(1, len(prepared.units))]
    differ = any(abs(score) > normal_bound(CHECK_ALPHA) for score in moved) or _triggers_differ(prepared)
    prepared.pool_arms(only_control=differ)
    message = (
        "The arms differ, so only control's units are split, repeated at random to make up the "
        "experiment's size."
    )
    return findings + [Finding("real_effect_removed", "info", None, message)] * differ


def _drop_failed_triggers(prepared: Prepared) -> list[Finding]:
    """A random split passes every check, and would promise a gain that `analyze` refuses on the real arms."""
    if not prepared.plan.firing or len(prepared.units) == 1:
        return []
    review = triggers.review(Summariser(prepared), set_up(prepared))
    metrics = {
        name: metric.model_copy(update={"trigger": review.uses[name].scope is not None})
        for name, metric in prepared.experiment.metrics.items()
    }
    prepared.experiment = prepared.experiment.changed(metrics=metrics)
    return review.findings


def _triggers_differ(prepared: Prepared) -> bool:
    """As when only treatment logs the trigger."""
    if not prepared.plan.firing or len(prepared.units) == 1:
        return False
    fired = prepared.engine.fetch(f"SELECT MAX(triggered) FROM {UNITS} GROUP BY __arm")
    return len(set(fired)) > 1


def fitted_methods(summariser: Summariser, setup: Setup, use: TriggerUse, names: list[str]) -> list[Summary]:
    analysis = summariser.prepared.experiment.analysis
    return summariser.summarise(methods_of(setup, use, analysis.model_copy(update={"methods": names})))


def pairs_of(fitted: list[Summary], setup: Setup, use: TriggerUse, treated: Outcome) -> list[Pair]:
    twins = (method(summary.method.name, setup, use, summary.method.theta, treated) for summary in fitted)
    return [Pair(summary, twin.recipe, twin.untriggered) for summary, twin in zip(fitted, twins, strict=True)]


def _metric(summariser: Summariser, setup: Setup, trial: Trial, lift: float | None) -> list[Calibration]:
    prepared, use = summariser.prepared, trigger_use(summariser.prepared)
    every = fitted_methods(summariser, setup, use, prepared.experiment.analysis.methods)
    rows = {
        s.method.name: Calibration(
            metric=setup.name,
            method=s.method.name,
            headline=s.method.name == headline_of(setup),
            unavailable=s.method.unavailable,
        )
        for s in every
    }
    if not every[0].finite:
        return [replace(row, unavailable=effects.infinite(setup).message) for row in rows.values()]
    fitted = [summary for summary in every if not summary.method.unavailable]
    usable = [rows[summary.method.name] for summary in fitted]
    define_buckets(fitted, trial.sizes, trial.seed)
    null = _run(
        f"A/A tests of {setup.name}", pairs_of(fitted, setup, use, setup.outcome), trial, lifted=False
    )
    for row, found in zip(usable, null, strict=True):
        _error_rates(row, found, setup.spec.sign, trial.bound)
    sign = setup.spec.sign if lift is None else int(np.sign(lift))
    for row, summary, found in zip(usable, fitted, null, strict=True):
        progress.step(f"Finding the smallest lift of {setup.name} that {row.method} detects")
        guess = (trial.bound + _POWER_SCORE) * _relative_noise(found)
        if row.method == "triggered":  # its noise is on the scale of the triggered part, and no lift is
            guess = next(one.detectable_lift or guess for one in usable if one.method == "adjusted")
        row.detectable_lift = detectable_lift(summary, setup, use, trial, sign * guess, _POWER)
        if lift is None and row.headline:
            lift = sign * (row.detectable_lift or min(guess, _largest_lift(sign)))
    treated = (
        lifts.lifted(prepared, setup.outcome, lift, trial.seed)
        if lift
        else "The metric is 0 or does not vary."
    )
    if isinstance(treated, str) or not treated.lift:
        reason = treated if isinstance(treated, str) else "This lift is too small to flip even one value."
        return [replace(row, unavailable=row.unavailable or reason) for row in rows.values()]
    moved = _run(f"Lifts of {setup.name}", pairs_of(fitted, setup, use, treated.outcome), trial, lifted=True)
    for row, before, after in zip(usable, null, moved, strict=True):
        _sensitivity(row, treated.lift, trial.bound, before, after, (null[0], moved[0]))
    return list(rows.values())


def _largest_lift(sign: float) -> float:
    return 100.0 if sign > 0 else 0.99


def detectable_lift(
    summary: Summary, setup: Setup, use: TriggerUse, trial: Trial, guess: float, wanted: float
) -> float | None:
    """The size of the smallest lift, in the direction of `guess`, that this method finds with this power."""
    sign = math.copysign(1, guess)

    def attempt(size: float) -> power.Tried | None:
        treated = lifts.lifted(summary.source.prepared, setup.outcome, sign * size, trial.seed)
        if isinstance(treated, str):
            return None
        splits = Splits(pairs_of([summary], setup, use, treated.outcome))
        return power.Tried(abs(treated.lift), sign * splits.scores(trial.splits, trial.sizes, trial.seed))

    return power.detectable(attempt, abs(guess), trial.bound, wanted, _largest_lift(sign)) if guess else None


Runs = dict[str, Array]


def _run(doing: str, pairs: list[Pair], trial: Trial, *, lifted: bool) -> list[Runs]:
    """What each split found, for each method."""
    found: list[list[Runs]] = []
    for batches in Splits(pairs).run(trial.splits, trial.sizes, trial.seed):
        progress.step(
            f"{doing}: {sum(len(done[0]['effect']) for done in found):,} of {trial.splits:,} splits"
        )
        found.append([_observed(batch, trial.bound, lifted) for batch in batches])
    return [
        {name: np.concatenate([run[name] for run in runs]) for name in runs[0]}
        for runs in zip(*found, strict=True)
    ]


def _observed(batch: Batch, bound: float, lifted: bool) -> Runs:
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
