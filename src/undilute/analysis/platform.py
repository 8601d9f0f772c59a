"""A `population` table is counted as an experiment of its own, for its cuts and its units per stratum."""

import numpy as np

from undilute.columns import ONE
from undilute.engines.base import Engine
from undilute.errors import UndiluteError
from undilute.metrics.kind import ROWS
from undilute.spec.load import located
from undilute.spec.models import Analysis, Assignments, Experiment, Strata, Window
from undilute.units.building import build
from undilute.units.planning import plan_units
lazy from undilute.methods.strata import stratified


def with_platform_weights(engine: Engine, experiment: Experiment) -> Experiment:
    metrics = dict(experiment.metrics)
    for name, metric in metrics.items():
        if metric.strata and metric.strata.population and not metric.strata.weights:
            with located(f"metrics.{name}.strata.population"):
                metrics[name] = metric.model_copy(
                    update={"strata": _counted(engine, experiment, name, metric.strata)}
                )
    return experiment.changed(metrics=metrics)


def _counted(engine: Engine, experiment: Experiment, name: str, spec: Strata) -> Strata:
    platform = _as_experiment(engine, experiment, name, spec)
    table = build(engine, plan_units(engine, platform, compared=False), platform).table
    found = stratified(table, platform.metrics[name], table.schema.outcomes[name], spec)
    assert found is not None
    keys, counts = table.totals([ONE], [found.strata.stratum])
    weights, cuts = np.bincount(keys[:, 0], counts[:, 0], len(found.strata.names)).tolist(), found.strata.cuts
    return spec.model_copy(
        update={
            "weights": found.spelled(weights),
            "cuts": None if cuts is None else list(cuts),
            "quantiles": None,
        }
    )


def _as_experiment(engine: Engine, experiment: Experiment, name: str, spec: Strata) -> Experiment:
    """On the platform's own column or, failing that, its units' history before the window's start."""
    source, window, metric = (
        Assignments(table=spec.population, folder=spec.folder),
        experiment.window,
        experiment.metrics[name],
    )
    if spec.by != "history" or engine.open(source, [spec.by]).lookup(spec.by):
        metric, window = ROWS, Window(timezone=window.timezone)
    elif window.start and window.history and metric.events and not metric.funnel and experiment.assignments:
        source = source.model_copy(update={"unit": experiment.assignments.unit})
    else:
        raise UndiluteError("It needs a column 'history', or unit ids with window.start and window.history.")
    return experiment.changed(
        assignments=source,
        window=window.model_copy(update={"follow": None}),
        trigger=None,
        attributes={},
        metrics={
            name: metric.model_copy(update={"covariates": [], "strata": spec, "follow": None, "after": None})
        },
        analysis=Analysis(),
    )
