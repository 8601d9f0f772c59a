"""Which rows a metric gets, and what each of them estimates."""

from dataclasses import dataclass, field, replace

from undilute.analysis.metrics import NO_HISTORY, Setup
from undilute.analysis.summary import Method
from undilute.spec.models import METHODS, Analysis
from undilute.sql import recipes
from undilute.sql.outcome import ONE, Outcome, Triggering
from undilute.sql.recipes import Recipe, Scope

PAPER_ROWS = ("triggered", "diluted", "model6", "model7")
TRIGGER_ROWS = (*PAPER_ROWS, "outside")
# These answer another question than `raw`, so their variances cannot be set against its.
OTHER_QUESTIONS = ("triggered", "outside", "capped", "population", "typical")


@dataclass(frozen=True)
class TriggerUse:
    """How far the checks let a metric rely on the trigger."""

    columns: Triggering | None = None
    scope: Scope | None = None  # the headline's
    treatment_only: bool = False
    refused: dict[str, str] = field(default_factory=dict)  # the reason, by row
    outside_weight: float | None = None  # the complement's, where the arms can be compared on it


def headline_of(setup: Setup) -> str:
    if setup.spec.focus == "typical":
        return "typical"
    if setup.stratified and setup.stratified.weights:
        return "population"
    return "capped" if setup.capping else "adjusted"


def row_names(setup: Setup, trigger: TriggerUse, asked: list[str]) -> list[str]:
    applies = {
        "cuped": bool(setup.own_history),
        **dict.fromkeys(PAPER_ROWS, trigger.columns is not None and setup.spec.uses_trigger),
        "outside": trigger.outside_weight is not None,
        "capped": setup.capping is not None,
        "population": bool(setup.stratified and setup.stratified.weights),
        "typical": setup.stratified is not None,
    }
    wanted = {"raw", "adjusted", headline_of(setup), *asked}
    wanted |= {
        name
        for name in (applies if "all" in asked else ("triggered", "outside", "capped", "population"))
        if applies[name]
    }
    return [name for name in METHODS if name in wanted or (name == "cuped" and setup.outcome.has_history)]


def methods_of(setup: Setup, trigger: TriggerUse, analysis: Analysis) -> list[Method]:
    return [
        method(name, setup, trigger, analysis.theta) for name in row_names(setup, trigger, analysis.methods)
    ]


def method(
    name: str, setup: Setup, trigger: TriggerUse, theta: str, outcome: Outcome | None = None
) -> Method:
    """`outcome` stands in for the metric's own, as when a lift has been injected."""
    outcome, trigger = outcome or setup.outcome, trigger if setup.spec.uses_trigger else TriggerUse()
    build = _papers_row if name in TRIGGER_ROWS else _overall_row
    found = trigger.refused.get(name) or build(name, setup, trigger, outcome)
    if isinstance(found, str):
        return Method(name, _estimand(name, setup), Recipe((ONE, ONE)), unavailable=found)
    return replace(found, theta=theta)


def _estimand(name: str, setup: Setup) -> str:
    what = "ratio of totals" if setup.spec.kind == "ratio" else "mean"
    who = "all assigned units" + (" that have a value" if setup.spec.kind == "mean" else "")
    return {
        "triggered": f"{what} over the triggered part of triggered units; not an overall effect",
        "outside": f"what the complement adds to the {what} over {who}; the headline assumes no effect there",
        "capped": f"{what} of capped values over {who}",
        "population": f"{what}{' of capped values' * bool(setup.capping)} over the platform's mix of strata",
        "typical": f"{what} for typical units, with strata weighted for precision",
    }.get(name, f"{what} over {who}")


def _overall_row(name: str, setup: Setup, trigger: TriggerUse, outcome: Outcome) -> Method | str:
    estimand, stratified = _estimand(name, setup), setup.stratified
    if name == "raw":
        return Method(name, estimand, recipes.plain(outcome))
    if name == "cuped":
        return (
            Method(name, estimand, recipes.plain(outcome, setup.own_history))
            if setup.own_history
            else f"This row {NO_HISTORY}"
        )
    if name in ("capped", "population") and setup.capping:
        outcome = replace(outcome, cap=setup.capping.cap)
    known = setup.known(outcome)
    strata = stratified.strata if stratified and (setup.spec.strata or name == "typical") else None
    found = Method(name, estimand, recipes.adjusted(outcome, known, trigger.columns, trigger.scope), strata)
    if name == "capped" and not setup.capping:
        return "Set the metric's `cap` to get this row."
    if name == "population":
        weights = stratified and stratified.weights
        return (
            replace(found, weights=weights)
            if weights
            else "Give the strata `weights` or a `population` to get this row."
        )
    if name == "typical":
        if not stratified:
            return f"This row {NO_HISTORY}"
        return replace(found, weights=stratified.typical_weights, untriggered=recipes.plain(outcome, known))
    return found


def _papers_row(name: str, setup: Setup, trigger: TriggerUse, outcome: Outcome) -> Method | str:
    if name == "outside":
        if trigger.outside_weight is None:
            return "This row needs a [trigger] that both arms log alike."
        recipe = recipes.outside(
            outcome, setup.known(outcome), trigger.scope or "user", trigger.outside_weight
        )
        return Method(name, _estimand(name, setup), recipe)
    if trigger.columns and trigger.treatment_only:
        estimand = (
            "effect on the units that met the trigger: the overall effect over treatment's trigger rate"
        )
        return Method(name, estimand, recipes.per_complier(outcome, setup.known(outcome)))
    if trigger.columns is None or trigger.scope is None:
        return "This row needs a [trigger]."
    if name in ("model6", "model7"):
        own: Recipe | None = (recipes.model6 if name == "model6" else recipes.model7)(
            outcome, trigger.columns, trigger.scope
        )
    else:
        own = (recipes.triggered if name == "triggered" else recipes.diluted)(outcome, trigger.scope)
    if own:
        return Method(name, _estimand(name, setup), own)
    if name == "model7":
        return "Model 7 is for per-unit means only. Use `model6` or `adjusted`."
    return "A ratio of totals has no exact dilution formula. Use `model6` or `adjusted`."
