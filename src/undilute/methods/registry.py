"""Every method, once: its name, what it estimates, when it applies, and its columns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from undilute.errors import UndiluteError, suggestion
from undilute.methods.metric import NO_HISTORY, Assumption, MetricPlan
from undilute.methods.recipe import Recipe, plain
from undilute.metrics.windows import LIVE, Parts
lazy from undilute.methods import trigger
lazy from undilute.methods.trigger import Split

Test = Callable[[MetricPlan], object]


@dataclass(frozen=True, eq=False)
class Method:
    name: str
    recipe: Callable[[MetricPlan], Recipe]
    estimand: str = "{what} over {who}"
    needs: tuple[Test, str] | None = None  # where it applies, and what to say elsewhere
    suits: tuple[Test, str] | None = None  # the kinds that it has a formula for, and what to say of others
    assumes: tuple[Assumption, ...] = ()
    shown: Test = lambda metric: False  # where it applies, though no one asked for it
    leads: Test = lambda metric: False  # it is the headline, unless a later method leads too
    same_question: bool = True  # as `raw`, so that their variances compare
    in_segments: Literal["always", "if asked", "never"] = "always"
    legend: str | None = None
    # A quantile is read off each arm's values on `parts`, or follows its tangent, or has no such row.
    of_quantile: Literal["read off", "tangent", "none"] = "read off"
    parts: Callable[[MetricPlan], Parts] = lambda metric: LIVE
    baseline: bool = False  # it is there to set the headline against, and is not printed where it equals it


def _always(metric: MetricPlan) -> bool:
    return True


def _adjusted(metric: MetricPlan) -> Recipe:
    uses_trigger = metric.trigger and metric.trigger.scope
    recipe = trigger.headline(Split.of(metric)) if uses_trigger else plain(metric.outcome, metric.known)
    return replace(
        recipe, strata=metric.stratified.strata if metric.stratified and metric.spec.strata else None
    )


def _population(metric: MetricPlan) -> Recipe:
    return replace(_adjusted(metric.capped), weights=_platform_weights(metric))


def _platform_weights(metric: MetricPlan) -> tuple[float, ...] | None:
    return metric.stratified.weights if metric.stratified else None


def _typical(metric: MetricPlan) -> Recipe:
    assert metric.stratified is not None
    strata, weights = metric.stratified.strata, metric.stratified.typical_weights
    return replace(
        _adjusted(metric), strata=strata, weights=weights, weighed_by=plain(metric.outcome, metric.known)
    )


def _triggered(metric: MetricPlan) -> Recipe:
    treatment_only = metric.trigger and metric.trigger.treatment_only
    return trigger.per_complier(metric) if treatment_only else trigger.triggered(Split.of(metric))


def _outside_weight(metric: MetricPlan) -> float:
    return (metric.trigger and metric.trigger.outside_weight) or 0.0


_TRIGGER: tuple[Test, str] = lambda metric: metric.trigger, "This row needs a [trigger]."
_PER_COMPLIER = "effect on the units that met the trigger: the overall effect over treatment's trigger rate"

RAW = Method("raw", lambda metric: plain(metric.outcome), shown=_always, baseline=True)
ADJUSTED = Method("adjusted", _adjusted, shown=_always, leads=_always)
METHODS = (
    RAW,
    Method(
        "cuped",
        lambda metric: plain(metric.outcome, metric.own_history),
        needs=(lambda metric: metric.own_history, f"This row {NO_HISTORY}"),
        shown=lambda metric: metric.outcome.has_history,
        in_segments="if asked",
        baseline=True,
    ),
    ADJUSTED,
    Method(
        "triggered",
        _triggered,
        "{what} over the triggered part of triggered units; not an overall effect",
        needs=_TRIGGER,
        assumes=("comparable",),
        shown=_always,
        same_question=False,
        parts=lambda metric: Split.of(metric).inside,
        legend="only where the feature fired, so not the overall effect",
    ),
    OUTSIDE := Method(
        "outside",
        lambda metric: trigger.outside(Split.of(metric), _outside_weight(metric)),
        "what the complement adds to the {what} over {who}; the headline assumes no effect there",
        needs=(_outside_weight, "This row needs a [trigger] that both arms log alike."),
        shown=_always,
        same_question=False,
        in_segments="never",
        of_quantile="tangent",
        legend="everywhere else, as a part of the overall effect; the headline takes it to be 0",
    ),
    Method(
        "diluted",
        lambda metric: trigger.diluted(Split.of(metric)),
        needs=_TRIGGER,
        suits=(
            lambda metric: not metric.outcome.kind.has_size or trigger.dilutes_exactly(metric),
            "A {what} has no exact dilution formula. Use `model6` or `adjusted`.",
        ),
        assumes=("comparable", "contained", "denominator"),
        of_quantile="none",
    ),
    Method(
        "model6",
        lambda metric: trigger.as_in_paper(plain(metric.outcome), Split.of(metric)),
        needs=_TRIGGER,
        assumes=("comparable", "contained", "rate"),
        of_quantile="none",
    ),
    Method(
        "model7",
        lambda metric: trigger.as_in_paper(trigger.diluted(Split.of(metric)), Split.of(metric)),
        needs=_TRIGGER,
        suits=(trigger.dilutes_exactly, "Model 7 is for per-unit means only. Use `model6` or `adjusted`."),
        assumes=("comparable", "contained", "denominator", "rate"),
        of_quantile="none",
    ),
    Method(
        "capped",
        lambda metric: _adjusted(metric.capped),
        "{what} of capped values over {who}",
        needs=(lambda metric: metric.capping, "Set the metric's `cap` to get this row."),
        shown=_always,
        leads=_always,
        same_question=False,
        legend="the largest values are cut down to a cap",
    ),
    Method(
        "population",
        _population,
        "{what}{capped} over the platform's mix of strata",
        needs=(_platform_weights, "Give the strata `weights` or a `population` to get this row."),
        shown=_always,
        leads=_always,
        same_question=False,
        legend="strata are weighted as on the whole platform",
    ),
    Method(
        "typical",
        _typical,
        "{what} for typical units, with strata weighted for precision",
        needs=(lambda metric: metric.stratified, f"This row {NO_HISTORY}"),
        leads=lambda metric: metric.spec.focus == "typical",
        same_question=False,
        of_quantile="none",
        legend="the largest spenders count less",
    ),
)


@dataclass(frozen=True)
class Row:
    """A method on one metric. It has a recipe, or the reason why not."""

    method: Method
    estimand: str
    headline: bool
    recipe: Recipe | None
    unavailable: str | None


def check_names(asked: list[str]) -> None:
    names = [*(method.name for method in METHODS), "all"]
    for name in asked:
        if name not in names:
            raise UndiluteError(f"analysis.methods: {name!r} is not a method. {suggestion(name, names)}")


def _applies(method: Method, metric: MetricPlan) -> bool:
    return method.needs is None or bool(method.needs[0](metric))


def headline_of(metric: MetricPlan) -> Method:
    return next(one for one in reversed(METHODS) if _applies(one, metric) and one.leads(metric))


def methods_of(metric: MetricPlan) -> list[Method]:
    """`raw` comes first."""
    asked, headline = metric.analysis.methods, headline_of(metric)
    offered = {one.name for one in METHODS if _applies(one, metric) and ("all" in asked or one.shown(metric))}
    return [one for one in METHODS if one is headline or one.name in (*offered, *asked)]


def recipe_of(method: Method, metric: MetricPlan) -> Recipe:
    return replace(method.recipe(metric), theta=metric.analysis.theta)


def row_of(method: Method, metric: MetricPlan) -> Row:
    kind, broken = metric.outcome.kind, metric.trigger.broken if metric.trigger else {}
    words = {"what": kind.estimand, "capped": " of capped values" if metric.capping else ""}
    words["who"] = "all assigned units that have a value" if kind.skips_empty else "all assigned units"
    reasons = [broken[one] for one in method.assumes if one in broken]
    reasons += [
        test[1].format(**words) for test in (method.needs, method.suits) if test and not test[0](metric)
    ]
    if quantile := metric.outcome.quantile:
        words["what"], per_complier = quantile.estimand, metric.trigger and metric.trigger.treatment_only
        if method.of_quantile == "none" or (per_complier and method.parts(metric) != LIVE):
            reasons = ["This row has no formula for a quantile."]
    recipe = None if reasons else recipe_of(method, metric)
    estimand = _PER_COMPLIER if recipe and recipe.form == "complier" else method.estimand.format(**words)
    return Row(method, estimand, method is headline_of(metric), recipe, reasons[0] if reasons else None)


def rows_of(metric: MetricPlan) -> list[Row]:
    return [row_of(method, metric) for method in methods_of(metric)]
