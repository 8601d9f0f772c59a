"""The SQL from raw rows to the sums behind each row of the analysis."""

from undilute.analysis.plan import AnalysisPlan, plan_analysis
from undilute.engines.base import Engine
from undilute.engines.dialect import Dialect
from undilute.estimation.effects import recipes_of
from undilute.estimation.summary import by_cell
from undilute.estimation.sums import Slots
from undilute.spec.models import Experiment
from undilute.units.layout import Layout
from undilute.units.sql.explain import statements


def explain(engine: Engine, experiment: Experiment, dialect: Dialect) -> str:
    return "\n\n".join(_explained(engine, one, dialect) for one in plan_analysis(engine, experiment).ready)


def _explained(engine: Engine, plan: AnalysisPlan, dialect: Dialect) -> str:
    table, sums = plan.units.table, []
    for cell, recipes in by_cell(table, recipes_of(plan.rows)).items():
        sums.append((layout := Layout(), (table.schema.arm, cell)))
        for summed in (one for recipe in recipes for one in recipe.summed):
            Slots.of(summed, layout)
    notes = [
        f"-- {metric.name!a}: {', '.join(row.method.name for row in rows if row.recipe)}"
        + (f", under {metric.trigger.scope} scope" if metric.trigger and metric.trigger.scope else "")
        for metric, rows in plan.rows
    ]
    return "\n".join([*notes, statements(engine, plan.units, sums, dialect)])
