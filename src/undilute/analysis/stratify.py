"""Turn a metric's `strata` into SQL, names and weights, on the experiment's units or the platform's."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from undilute import limits
from undilute.analysis import levels
from undilute.analysis.binding import open_table
from undilute.analysis.prepared import Prepared, prepare
from undilute.analysis.summary import Strata
from undilute.engines.base import Engine
from undilute.errors import UndiluteError, listing
from undilute.spec import models
from undilute.spec.load import located
from undilute.spec.models import AUTO_QUANTILES, Analysis, Assignments, Experiment, Metric, Source, Weights
from undilute.sql.logs import cleaned
from undilute.sql.table import Stage, flag, number, select
from undilute.sql.tallies import HISTORY
from undilute.sql.units import UNITS


@dataclass(frozen=True)
class Stratifier:
    """What strata are made from: a number to cut, or a label."""

    sql: str
    numeric: bool
    table: str = UNITS


@dataclass(frozen=True)
class Stratified:
    strata: Strata
    spec: models.Strata  # with quantiles turned into cuts
    weights: tuple[float, ...] | None
    typical_weights: tuple[float, ...] | None

    def spelled(self, weights: list[float]) -> Any:
        """Weights as the spec takes them."""
        return weights if self.strata.ordered else dict(zip(self.strata.names, weights, strict=True))


def stratifier(prepared: Prepared, name: str, spec: models.Strata) -> Stratifier | None:
    bound, metric = prepared.bound, prepared.experiment.metrics[name]
    if spec.by in bound.numbers and (spec.is_cut or spec.by not in bound.labels):
        return Stratifier(bound.numbers[spec.by].name, numeric=True)
    if spec.by in bound.labels:
        if spec.cuts is not None or spec.quantiles is not None:
            raise UndiluteError(f"{spec.by!r} holds labels, so it takes no `cuts` or `quantiles`.")
        return Stratifier(bound.labels[spec.by].name, numeric=False)
    outcome = prepared.outcome(name)
    if outcome.has_history:
        return Stratifier(outcome.value(HISTORY)[0].sql, numeric=True)
    numeric = [bound.numbers[column].name for column in metric.covariates if column in bound.numbers]
    return Stratifier(numeric[0], numeric=True) if numeric else None


def stratify(engine: Engine, by: Stratifier, spec: models.Strata) -> Stratified:
    strata, spec = _by_cuts(engine, by, spec) if by.numeric else (_by_labels(engine, by, spec), spec)
    return Stratified(strata, spec, _weights(spec.weights, strata), _weights(spec.typical_weights, strata))


def _by_cuts(engine: Engine, by: Stratifier, spec: models.Strata) -> tuple[Strata, models.Strata]:
    """A stratum holds the values above one cut and up to the next. Missing values go to the lowest."""
    dialect, value = engine.dialect, engine.dialect.as_double(by.sql)
    # Sums differ in their last digits with row order, which must not move a unit across a cut.
    [(size,)] = engine.fetch(f"SELECT AVG(ABS({value})) FROM {by.table} WHERE {dialect.finite(value)}")
    slack = 1e-11 * float(size or 0)
    floor = [0.0] if spec.by == "history" else []  # those who spent nothing stand apart
    if spec.cuts is not None:
        cuts = spec.cuts if not floor or 0 in spec.cuts else sorted([0.0, *spec.cuts])
    else:
        wanted = list(AUTO_QUANTILES if spec.quantiles is None else spec.quantiles)
        among = f"{dialect.finite(value)}" + (f" AND {value} > {number(slack)}" if floor else "")
        [(found,)] = engine.fetch(
            f"SELECT {dialect.quantiles(value, wanted or [0.5])} FROM {by.table} WHERE {among}"
        )
        cuts = floor + [float(f"{cut:.13g}") for cut in (found or [0.0] * len(wanted))[: len(wanted)]]
    sql = " + ".join(flag(f"{by.sql} > {number(cut + slack + 1e-12 * abs(cut))}") for cut in cuts) or "0"
    shown = [f"{cut:,.6g}" for cut in cuts]
    names = (
        [f"up to {shown[0]}", *(f"{low} to {high}" for low, high in pairwise(shown)), f"over {shown[-1]}"]
        if cuts
        else ["all"]
    )
    return Strata(f"({sql})", tuple(names), ordered=True), spec.model_copy(
        update={"cuts": cuts, "quantiles": None}
    )


def _by_labels(engine: Engine, by: Stratifier, spec: models.Strata) -> Strata:
    seen = {label for (label,) in levels.count(engine, [by.sql], spec.by, by.table)}
    weighted = {
        label for given in (spec.weights, spec.typical_weights) if isinstance(given, dict) for label in given
    }
    names = sorted(
        seen | weighted, key=lambda label: (label == levels.MISSING, len(label) * label.isdigit(), label)
    )
    limits.at_most(limits.STRATA, len(names), "strata", "For a number, give `quantiles` or `cuts`.")
    dialect = engine.dialect
    cases = " ".join(f"WHEN {dialect.literal(name)} THEN {place}" for place, name in enumerate(names))
    return Strata(f"CASE {levels.filled(by.sql, dialect)} {cases} END", tuple(names), ordered=False)


def _weights(given: Weights | None, strata: Strata) -> tuple[float, ...] | None:
    if given is None:
        return None
    if isinstance(given, dict):
        if set(given) != set(strata.names):
            raise UndiluteError(
                f"The weights are for {listing(given)}, but the strata are {listing(strata.names)}."
            )
        given = [given[name] for name in strata.names]
    if len(given) != len(strata.names) or not sum(given):
        raise UndiluteError(
            f"{len(given)} weights summing to {sum(given):g} do not fit the {len(strata.names)} strata "
            f"{listing(strata.names)}. Give one for each, in that order."
        )
    if sum(given) < 2 and abs(sum(given) - 1) > 0.02:
        raise UndiluteError(
            f"The weights sum to {sum(given):g}. Give shares that sum to 1, or counts of units."
        )
    return tuple(weight / sum(given) for weight in given)


def with_platform_weights(engine: Engine, experiment: Experiment) -> Experiment:
    """The same experiment, with each `population` table replaced by its cuts and its units per stratum."""
    metrics = dict(experiment.metrics)
    for name, metric in metrics.items():
        if metric.strata and metric.strata.population:
            with located(f"metrics.{name}.strata.population"):
                metrics[name] = metric.model_copy(
                    update={"strata": _counted(engine, experiment, name, metric.strata)}
                )
    return experiment.changed(metrics=metrics)


def _counted(engine: Engine, experiment: Experiment, name: str, spec: models.Strata) -> models.Strata:
    by = _platform(engine, experiment, name, spec)
    found = stratify(engine, by, spec)
    counts: dict[int, int] = dict(
        engine.fetch(f"SELECT {found.strata.sql}, COUNT(*) FROM {by.table} GROUP BY 1")
    )
    weights = [float(counts.get(place, 0)) for place in range(len(found.strata.names))]
    return found.spec.model_copy(update={"weights": found.spelled(weights)})


def _platform(engine: Engine, experiment: Experiment, name: str, spec: models.Strata) -> Stratifier:
    """The platform's own column or, failing that, its units' history before the window's start."""
    table, dialect = open_table(engine, Source(table=spec.population), {spec.by: "value"}), engine.dialect
    if spec.by != "history" or table.lookup(spec.by):
        column = table.find(spec.by)
        kind, sql = table.columns[column], cleaned(table, column, dialect)
        numeric = kind == "float" or (kind == "integer" and spec.is_cut)
        value = dialect.as_double(sql) if numeric else dialect.as_text(sql, kind)
        engine.define(Stage("_platform", select({"stratifier": value}, f"{table.sql} AS source")))
        return Stratifier("stratifier", numeric, "_platform")
    if not (experiment.window.start and experiment.window.history and experiment.metrics[name].events):
        raise UndiluteError("It needs a column 'history', or unit ids with window.start and window.history.")
    assert experiment.assignments is not None
    metric: Metric = experiment.metrics[name].model_copy(update={"covariates": [], "strata": None})
    platform = experiment.changed(
        assignments=Assignments(table=spec.population, unit=experiment.assignments.unit),
        window=experiment.window.model_copy(update={"follow": None}),
        trigger=None,
        metrics={name: metric},
        analysis=Analysis(),
    )
    return Stratifier(
        prepare(engine, platform, compared=False).outcome(name).value(HISTORY)[0].sql, numeric=True
    )
