"""The methods that survived the checks. Every verb starts here, so no two can disagree."""

from dataclasses import dataclass
from datetime import date, datetime

from undilute import progress
from undilute.analysis.platform import with_platform_weights
from undilute.checks import assignments, events, trigger
from undilute.checks.questions import Review
from undilute.engines.base import Engine
from undilute.estimation.effects import Planned
from undilute.methods import registry
from undilute.methods.metric import MetricPlan, plan_metrics
from undilute.records import Coverage
from undilute.spec.models import Experiment
from undilute.units.building import Units, build
from undilute.units.planning import plan_units


@dataclass(frozen=True)
class AnalysisPlan:
    units: Units
    metrics: list[MetricPlan]
    coverage: Coverage | None
    review: Review  # of the data and the trigger

    @property
    def rows(self) -> Planned:
        return [(metric, registry.rows_of(metric)) for metric in self.metrics]


def plan_analysis(
    engine: Engine, experiment: Experiment, as_of: date | datetime | None = None, *, compared: bool = True
) -> AnalysisPlan:
    """`compared` is off where the units are to be split at random, and so need no variants."""
    registry.check_names(experiment.analysis.methods)
    experiment = with_platform_weights(engine, experiment)
    plan = plan_units(engine, experiment, as_of, compared=compared)
    return reviewed(build(engine, plan, experiment, with_ids=not compared))


def reviewed(units: Units) -> AnalysisPlan:
    review = Review(findings=assignments.audit(units) + events.audit(units))
    progress.step("Comparing the arms")
    return AnalysisPlan(units, *trigger.review(units, plan_metrics(units), review), review)
