"""An analysis from counts, means and variances, which are all the moments that `raw` needs."""

from itertools import combinations
from typing import Any

import numpy as np

from undilute.analysis import beliefs, pairs, run
from undilute.analysis.looks import Look
from undilute.checks import split
from undilute.errors import UndiluteError, listing
from undilute.estimation.effects import Estimated
from undilute.estimation.fields import fields
from undilute.methods.registry import ADJUSTED, RAW, Method
from undilute.records import Answer, Effect, Finding
from undilute.sources import variants
from undilute.sources.summaries import Summaries, Summarised
from undilute.spec.models import Experiment
from undilute.spec.values import label_key
from undilute.stats.distributions import normal_bound
from undilute.stats.estimator import Fit, Fitting
from undilute.stats.inference import Estimate
from undilute.stats.moments import (
    BASE_NUMERATOR,
    COUNTED,
    FIRST_COVARIATE,
    NUMERATOR,
    TOUCHED_NUMERATOR,
    TRIGGERED,
    Moments,
)
from undilute.stats.sequential import Bound

_UNCHECKED = (
    "From summaries, only the split can be checked. These could not: heavy tails, ramps, the end of the "
    "logs, units in several variants, and triggers. Intervals are Welch's, with no variance reduction."
)
_NO_ROWS: dict[str, Summarised] = {}
_VALUES = [NUMERATOR, TOUCHED_NUMERATOR, BASE_NUMERATOR]


def spec_of(name: str | None, summaries: Summaries, given: dict[str, Any]) -> Experiment:
    """From the keys that were given for all the experiments. A guardrail that this one lacks cannot pass."""
    guardrails = (name for name, keys in given["metrics"].items() if "guardrail" in keys)
    metrics = {
        one: {"mean": "mean"} | dict(given["metrics"].get(one, {})) for one in (*summaries, *guardrails)
    }
    return Experiment(**given | {"name": name, "metrics": metrics})


def analyse(experiment: Experiment, summaries: Summaries) -> Answer:
    assert experiment.assignments is not None
    sizes: dict[str, int] = {}
    for variant, one in (*own.items() for own in summaries.values()):
        sizes[variant] = max(sizes.get(variant, 0), one.units)
    if len(sizes) < 2 or len(set(map(label_key, sizes))) < len(sizes):
        raise UndiluteError(f"the variants are {listing(sizes)}. A test needs two, each spelled one way.")
    arranged = variants.arrange(
        {label_key(name): {name: units} for name, units in sizes.items()}, experiment.assignments
    )
    labels, look = arranged.labels, Look(experiment.analysis.alpha, has_end=False)
    answer = Answer(name=experiment.name, control=labels[0], units={one: sizes[one] for one in labels})
    answer.settings, bound = run.settings(experiment, look, {}), Bound(look.alpha)
    rows = [
        _row(metric, method, labels[arm], own.get(labels[0]), own.get(labels[arm]), bound)
        for metric, own in (dict.fromkeys(experiment.metrics, _NO_ROWS) | summaries).items()
        for arm in range(1, len(labels))
        for method in (RAW, ADJUSTED)
    ]
    answer.effects, review = [row.effect for row in rows], split.of_counts(answer.units, arranged.planned[0])
    answer.checks, answer.findings = (
        review.checks,
        [*review.findings, Finding("from_summaries", "info", None, _UNCHECKED)],
    )
    for effect in answer.headlines:
        beliefs.add_chances(effect, experiment.metrics[effect.metric].sign, normal_bound(look.alpha), None)
    if primary := experiment.primary:
        own = summaries.get(primary, {})
        answer.pairs = pairs.corrected(
            [
                (base, _row(primary, RAW, one, own.get(base), own.get(one), bound).effect)
                for base, one in combinations(labels[1:], 2)
            ]
        )
    blocked = {
        (metric, variant): f"The units that have {metric} are not in the planned split, so it cannot decide."
        for metric in summaries.keys() & experiment.deciding
        if split.of_counts(_sizes(summaries[metric], labels), arranged.planned[0]).findings
        for variant in labels[1:]
    }
    run.conclude(answer, experiment, rows, look, blocked, {})
    return answer


def _sizes(own: dict[str, Summarised], labels: list[str]) -> dict[str, int]:
    return {label: own[label].units if label in own else 0 for label in labels}


def _row(
    metric: str,
    method: Method,
    name: str,
    control: Summarised | None,
    variant: Summarised | None,
    bound: Bound,
) -> Estimated:
    about: dict[str, Any] = {
        "metric": metric,
        "variant": name,
        "method": method.name,
        "headline": method is ADJUSTED,
    }
    about["estimand"] = "difference in means over all units"
    if control is None or variant is None or np.isnan(control.mean + variant.mean):
        return Estimated(
            Effect(**about, unavailable="An arm's units, mean or variance is missing."), method, 1, None
        )
    moments = Moments.joined([_moments(one, control.mean) for one in (control, variant)], 1)
    estimate = Estimate(Fit(Fitting(offsets=(control.mean, 0.0) * (COUNTED // 2)), moments), 1)
    [numbers] = fields(estimate, bound, 0)
    return Estimated(
        Effect(**about, **numbers, variance_reduction=numbers["se"] and 0.0), method, 1, None, estimate
    )


def _moments(arm: Summarised, offset: float) -> Moments:
    """About the offset, so that a large mean cannot round the variance away."""
    means = np.ones(FIRST_COVARIATE)
    means[_VALUES], means[TRIGGERED] = arm.mean - offset, 0
    products = arm.units * np.outer(means, means)
    products[np.ix_(_VALUES, _VALUES)] += max(arm.units - 1, 0) * arm.variance
    return Moments(
        np.full((1, 1, 1), float(arm.units)), arm.units * means[None, None, None], products[None, None, None]
    )
