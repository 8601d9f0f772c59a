"""Everything about one metric that a method may choose its columns from."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Literal

from undilute.columns import Column
from undilute.errors import UndiluteError
from undilute.methods.caps import Capping
from undilute.metrics.outcome import Outcome
from undilute.spec.load import located
from undilute.spec.models import Analysis, Metric
from undilute.spec.values import DAY
from undilute.spelling import counted
from undilute.units.building import Units
from undilute.units.plan import Scope
from undilute.units.table import SINCE, Sessions
lazy from undilute.methods import caps, covariates, strata
lazy from undilute.methods.strata import Stratified

NO_HISTORY = "needs history: set window.history, or give a numeric covariate from before assignment."
# What a row may take for granted: that the arms' triggered units are alike, that the effect stays in the
# triggered part, and that treatment leaves the denominator and TR alone.
Assumption = Literal["comparable", "contained", "denominator", "rate"]


@dataclass(frozen=True)
class TriggerUse:
    """How far the checks let a metric rely on the trigger."""

    sessions: Sessions
    scope: Scope | None  # the headline's
    broken: dict[Assumption, str] = field(default_factory=dict)  # with the reason
    treatment_only: bool = False
    outside_weight: float | None = None  # the complement's, where the arms can be compared on it


@dataclass(frozen=True)
class MetricPlan:
    name: str
    spec: Metric
    analysis: Analysis
    outcome: Outcome
    covariates: dict[str, tuple[Column, ...]]  # the user's own, by name
    first_number: tuple[Column, ...]  # of those
    entered: Column | None  # the day of entry, where it sets how long a unit is watched
    capping: Capping | None
    stratified: Stratified | None
    elsewhere: tuple[Column, ...]  # its history in other sources
    trigger: TriggerUse | None = None

    @cached_property
    def known(self) -> tuple[Column, ...]:
        """History and the user's covariates. The user's come early, to be the last that are dropped."""
        history = covariates.history(self.outcome, self.entered)
        return (*history[:1], *chain(*self.covariates.values()), *history[1:], *self.elsewhere)

    @property
    def own_history(self) -> tuple[Column, ...]:
        """Without events to take it from, the first numeric covariate stands for the metric's history."""
        return covariates.own_history(self.outcome) if self.outcome.has_history else self.first_number

    @property
    def capped(self) -> MetricPlan:
        return replace(self, outcome=replace(self.outcome, cap=self.capping.cap)) if self.capping else self

    @property
    def untriggered(self) -> MetricPlan:
        return replace(self, trigger=None) if self.trigger else self


def plan_metrics(units: Units) -> list[MetricPlan]:
    experiment, table, first = units.experiment, units.table, units.enrolled.first
    metrics = {name: experiment.metrics[name] for name in units.plan.metrics}
    named = dict.fromkeys(name for metric in metrics.values() for name in metric.covariates)
    columns = {name: covariates.of_column(table, name) for name in named}
    staggered = first is not None and first != units.enrolled.last and not units.plan.span.follow
    entered = (SINCE - (first or 0)) / float(DAY) if staggered else None
    plans = []
    for name, metric in metrics.items():
        outcome, own = table.schema.outcomes[name], {one: columns[one] for one in metric.covariates}
        number = next((own[one] for one in own if one in table.schema.numbers), ())
        with located(f"metrics.{name}.strata"):
            stratified = _stratified(units, metric, outcome.quantile.of if outcome.quantile else outcome)
        capping = caps.capping(table, metric, outcome)
        others, analysis = covariates.other_sources(table, outcome), experiment.analysis
        plans.append(
            MetricPlan(name, metric, analysis, outcome, own, number, entered, capping, stratified, others)
        )
    return plans


def _stratified(units: Units, metric: Metric, outcome: Outcome) -> Stratified | None:
    spec = units.experiment.strata_of(metric)
    if spec and spec.population and spec.weights:
        listed = sum(spec.weights.values() if isinstance(spec.weights, dict) else spec.weights)
        if listed < units.table.units.sum():
            raise UndiluteError(
                f"{spec.population} has {counted(listed, 'row')}, fewer than the experiment has units. It "
                "must list every unit of the platform; give counts or shares as `weights` instead."
            )
    found = strata.stratified(units.table, metric, outcome, spec) if spec else None
    if found is None and (metric.strata or metric.focus == "typical"):
        raise UndiluteError(f"This {NO_HISTORY} Or name a column with {{ by = … }}.")
    return found
