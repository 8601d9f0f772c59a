"""An analysis plan made ready for random splits: one arm, and no real effect left in it."""

from dataclasses import dataclass, replace

from undilute.analysis.plan import AnalysisPlan
from undilute.columns import TRIGGERED
from undilute.estimation.summary import summarise
from undilute.methods.metric import MetricPlan, plan_metrics
from undilute.methods.registry import ADJUSTED, RAW
from undilute.records import CHECK_ALPHA, Finding
from undilute.stats.distributions import normal_bound
from undilute.stats.inference import Estimate
from undilute.stats.moments import Array
from undilute.units.table import UnitTable


@dataclass(frozen=True)
class Rehearsal:
    table: UnitTable
    metrics: list[MetricPlan]
    entered: Array  # the units of each phase, in all the arms
    findings: list[Finding]


def rehearse(plan: AnalysisPlan, *, removes_effects: bool = True) -> Rehearsal:
    """If the arms differ, a real effect would pass for noise, so control alone is kept."""
    units, metrics, findings = plan.units, plan.metrics, list(plan.review.findings)
    differ = removes_effects and len(units.labels) > 1 and _arms_differ(plan)
    table = units.table.pooled(only_control=differ)
    if differ:
        message = (
            "The arms differ, so only control's units are split, repeated at random to make up the "
            "experiment's size."
        )
        findings.append(Finding("real_effect_removed", "info", None, message))
        metrics = plan_metrics(replace(units, table=table))
    metrics = [as_reviewed(metric, real) for metric, real in zip(metrics, plan.metrics, strict=True)]
    return Rehearsal(table, metrics, units.table.sizes.sum(1), findings)


def as_reviewed(metric: MetricPlan, real: MetricPlan) -> MetricPlan:
    """A random split passes every check, and must not promise a gain that the real arms refuse."""
    if not (real.trigger and real.trigger.scope):
        return metric.untriggered
    sessions = (metric.trigger or real.trigger).sessions
    return replace(metric, trigger=replace(real.trigger, sessions=sessions, outside_weight=None))


def _arms_differ(plan: AnalysisPlan) -> bool:
    table = plan.units.table
    summaries = summarise(
        table, [method.recipe(metric) for metric in plan.metrics for method in (RAW, ADJUSTED)]
    )
    scores = (
        Estimate(one.fit, arm).score()[0] for one in summaries.values() for arm in range(1, len(table.units))
    )
    if any(abs(score) > normal_bound(CHECK_ALPHA) for score in scores):
        return True
    # As when only treatment logs the trigger.
    return (
        bool(table.schema.sessions)
        and len(set(table.totals([TRIGGERED], [table.schema.arm]).values[:, 0] > 0)) > 1
    )
