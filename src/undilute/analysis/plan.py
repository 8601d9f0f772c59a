"""The methods that survived the checks. Every verb starts here, so no two can disagree."""

from dataclasses import dataclass, replace
from datetime import date, datetime

from undilute import progress
from undilute.analysis.platform import with_platform_weights
from undilute.checks import assignments, events, trigger
from undilute.checks.questions import Review
from undilute.engines.base import Engine
from undilute.estimation.effects import Planned
from undilute.methods import quantiles, registry
from undilute.methods.metric import MetricPlan, plan_metrics
from undilute.records import Coverage
from undilute.spec import values
from undilute.spec.models import Experiment
from undilute.units.building import StillFollowed, Units, build
from undilute.units.plan import UnitPlan
from undilute.units.planning import plan_units


@dataclass(frozen=True)
class AnalysisPlan:
    """For the metrics that share a window, and so their units."""

    units: Units
    metrics: list[MetricPlan]
    coverage: Coverage | None
    review: Review  # of the data and the trigger

    @property
    def rows(self) -> Planned:
        return [(metric, registry.rows_of(metric)) for metric in self.metrics]


@dataclass(frozen=True)
class Plans:
    ready: list[AnalysisPlan]  # the one with the most units first
    waiting: dict[str, str]  # why each other metric has no units yet

    @property
    def coverage(self) -> Coverage | None:
        found = [plan.coverage for plan in self.ready if plan.coverage]
        scopes = {**one.scope_used for one in found}
        return replace(found[0], scope_used=scopes) if found else None


def plan_analysis(
    engine: Engine,
    experiment: Experiment,
    as_of: date | datetime | None = None,
    *,
    compared: bool = True,
    with_ids: bool = False,
) -> Plans:
    """`compared` is off where the units are to be split at random, and so need no variants."""
    registry.check_names(experiment.analysis.methods)
    experiment = with_platform_weights(engine, experiment)
    plan, spends = (
        plan_units(engine, experiment, as_of, compared=compared),
        compared and experiment.spends_alpha,
    )
    if spends:
        plan = _at_last_whole_day(engine, experiment, plan)
    return by_window(engine, plan, experiment, with_ids=with_ids or spends or not compared)


def _at_last_whole_day(engine: Engine, experiment: Experiment, plan: UnitPlan) -> UnitPlan:
    """α is spent once a day, so every look within a day sees the same rows."""
    day, ending = plan.ending.last_whole_day, plan.ending
    began = plan.assignments.activity.starts[:1].tolist() if plan.assignments.activity else []
    if not (ending.waiting and day) or (cut := values.just_after(day, plan.span.zone)) == plan.span.as_of:
        return plan
    if cut <= max([*began, plan.span.start or 0]):  # the first day is still running
        return plan
    earlier = plan_units(engine, experiment, day, sources=plan.sources)
    return replace(earlier, ending=replace(ending, span=earlier.span, followed=cut))


def by_window(engine: Engine, plan: UnitPlan, experiment: Experiment, with_ids: bool) -> Plans:
    plans = Plans([], {})
    windows = (plan.narrowed(experiment, names) for names in experiment.by_window.values())
    for own in (*_fitting(one, experiment, engine.dialect.widest) for one in windows):
        try:
            units = build(engine, own, experiment, with_ids=with_ids)
        except StillFollowed as reason:
            if not plans.ready:
                raise
            plans.waiting.update(dict.fromkeys(own.metrics, str(reason)))
        else:
            plans.ready.append(_reviewed(units))
    return plans


def _fitting(plan: UnitPlan, experiment: Experiment, widest: int | None) -> list[UnitPlan]:
    """In halves, until the engine has room for each one's columns."""
    if widest is None or plan.width <= widest or not (half := len(plan.metrics) // 2):
        return [plan]
    halves = (plan.narrowed(experiment, names) for names in (plan.metrics[:half], plan.metrics[half:]))
    return [*_fitting(one, experiment, widest) for one in halves]


def _reviewed(units: Units) -> AnalysisPlan:
    review = Review(findings=assignments.audit(units) + events.audit(units))
    progress.step("Comparing the arms")
    units = quantiles.straightened(units)
    return AnalysisPlan(units, *trigger.review(units, plan_metrics(units), review), review)
