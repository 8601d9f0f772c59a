"""A funnel's steps: the share of all units that reach each, and the effect on it."""

from collections.abc import Iterator
from dataclasses import replace

from undilute.analysis.looks import Look
from undilute.estimation.fields import fields
from undilute.estimation.summary import summarise
from undilute.methods.metric import MetricPlan
from undilute.methods.registry import headline_of, recipe_of
from undilute.records import FunnelStep
from undilute.spec.models import Step
from undilute.units.building import Units


def report(units: Units, metrics: list[MetricPlan], look: Look) -> Iterator[FunnelStep]:
    for metric in (one for one in metrics if one.spec.steps):
        steps = [*metric.outcome.related, metric.outcome]
        outcomes = (replace(one, related=tuple(steps[:place])) for place, one in enumerate(steps))
        recipes = [recipe_of(headline_of(metric), replace(metric, outcome=one)) for one in outcomes]
        summaries = summarise(units.table, recipes)
        for place, (step, recipe) in enumerate(zip(metric.spec.steps, recipes, strict=True), 1):
            about = metric.name, place, _label(step, metric)
            for arm, variant in list(enumerate(units.labels))[1:]:
                [found] = fields(
                    summaries[recipe].estimate(arm), look.bound(metric.name), units.table.units.sum()
                )
                if arm == 1:
                    yield FunnelStep(*about, units.labels[0], found["control_value"])
                yield FunnelStep(*about, variant, found["variant_value"], **found)


def _label(step: Step, metric: MetricPlan) -> str:
    source = None if step.events == metric.spec.events and step.where else step.events
    return ": ".join(filter(None, [source, step.where]))
